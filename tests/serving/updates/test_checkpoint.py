"""`ctrserve update` from a packed model's next checkpoint."""

import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from embedding_backend import InputError, open_tables
from embedding_backend.store import writer
from serving import Engine
from serving.convert.graph import Builder, matrix
from serving.training.checkpoint import Checkpoint, TrainedTable, load_checkpoint, save_checkpoint
from serving.training.dlrm import DenseNet
from serving.training.synthetic import write_synthetic_log
from serving.updates import checkpoint as steps
from serving.updates.compact import compact
from tests.support.checkpoints import Job, ctrserve, last_delta
from tests.support.kept import KEPT
from tests.support.states import TABLE, TOP, facebook_state, saved, torchrec_state
from tests.support.stores import PATIENT

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

STATE = torchrec_state()
USER, ITEM, BIAS = TABLE.format("user"), TABLE.format("item"), f"{TOP[0]}.bias"
ORDER = ("--option", "tables=user,item,country")
RULES = """
[tables.user]
modulo = true
dtype = "int8"
[tables.item]
padding_id = 0
default = [1, 2, 3, 4]
"""


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


@pytest.fixture
def no_recipe(monkeypatch):
    """Make conversion write a version as it was before it had notes."""
    monkeypatch.setattr("serving.convert.pipeline.write_notes", lambda *_: None)


def moved(state, key, rows, by=0.25):
    tensor = state[key].clone()
    tensor[rows] += by
    return state | {key: tensor}


def as_safetensors(folder, state, name):
    save_file(state, folder / f"{name}.safetensors")
    return folder / f"{name}.safetensors"


def as_dcp(folder, state, name):
    dcp.save({"model": state}, checkpoint_id=folder / name)
    return folder / name


def as_torch(folder, state, name):
    return saved(folder, state, f"{name}.pt")


@pytest.mark.parametrize(
    ("save", "dtype"), [(as_torch, "fp32"), (as_safetensors, "fp16"), (as_dcp, "int8")]
)
def test_only_changed_rows_are_published_hour_after_hour(job, tmp_path, save, dtype):
    first = save(tmp_path, STATE, "first")
    job.convert(first, *ORDER, "--dtype", dtype, *job.spec(RULES))
    (tmp_path / "spec.toml").rename(tmp_path / "elsewhere")
    assert job.update(first) == {}
    second = moved(moved(STATE, USER, [3, 29]), ITEM, [7])
    assert job.update(save(tmp_path, second, "second")) == {
        "user": ([3, 29], []),
        "item": ([7], []),
    }
    third = moved(second, ITEM, [8]) | {USER: moved(STATE, USER, [3])[USER]}
    third[ITEM] = torch.cat([third[ITEM], torch.ones(2, 4)])
    path = save(tmp_path, third, "third")
    assert job.update(path, *ORDER) == {"user": ([29], []), "item": ([8, 50, 51], [])}
    assert job.update(path) == {}
    (tmp_path / "elsewhere").rename(tmp_path / "spec.toml")
    job.assert_rows_match(path)


def test_a_change_that_rounding_hides_is_not_published(job, tmp_path):
    state = STATE | {USER: (STATE[USER] + 4).half().float()}
    job.convert(saved(tmp_path, state), "--dtype", "fp16")
    assert job.update(saved(tmp_path, moved(moved(state, USER, [1], 1e-5), USER, [2]))) == {
        "user": ([2], [])
    }


@pytest.mark.parametrize("has_recipe", [True, False])
def test_after_deletions_and_a_compaction_the_checkpoint_is_restored(
    job, tmp_path, request, has_recipe
):
    if not has_recipe:
        request.getfixturevalue("no_recipe")
    path = saved(tmp_path, torchrec_state(cross=2))
    job.convert(path)
    np.savez(tmp_path / "rows.npz", item=np.ones((2, 4), np.float32), ids=[4, 900])
    (tmp_path / "gone").write_text("5")
    job.update(tmp_path / "rows.npz", "--delete", f"item={tmp_path / 'gone'}")
    assert compact(job.model).now_hashed == ("item",)
    assert job.update(path) == {"item": ([4, 5], [900])}
    job.assert_rows_match(path)


@pytest.mark.parametrize("has_recipe", [True, False])
def test_changed_dense_weights_need_tables_only(job, tmp_path, request, caplog, has_recipe):
    if not has_recipe:
        request.getfixturevalue("no_recipe")
    job.convert(saved(tmp_path, STATE))
    path = saved(tmp_path, moved(moved(STATE, BIAS, [0], 1e-6), USER, [1]))
    job.refuses("dense weights of .* differ .*`ctrserve convert`.* --tables-only", path)
    assert job.update(path, "--tables-only") == {"user": ([1], [])}
    assert "The served ones stay" in caplog.text
    job.refuses("dense weights", path)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (STATE | {ITEM: STATE[ITEM][:40]}, "table item, which shrank from 50 to 40 rows"),
        (STATE | {USER: STATE[ITEM]}, r"table user, which wraps its ids \(modulo\) and grew"),
        (STATE | {ITEM: STATE[ITEM][:, :2].clone()}, "width of table item, 2 for 4"),
        ({k.replace("item", "ad"): v for k, v in STATE.items()}, "also has ad and lacks item"),
        (torchrec_state(cross=1), "the layers of its dense part"),
        (moved(STATE, ITEM, [9], torch.nan), "id 9 .* NaN"),
    ],
)
def test_what_a_delta_cannot_carry_is_refused_even_with_tables_only(job, tmp_path, state, message):
    job.convert(saved(tmp_path, STATE), *job.spec(RULES))
    job.refuses(message, saved(tmp_path, state), "--tables-only")


def test_flags_that_contradict_the_version_or_the_source_are_refused(job, tmp_path):
    job.convert(path := saved(tmp_path, STATE))
    job.refuses("default vector of table item", path, *job.spec("[tables.item]\ndefault = 1"))
    job.refuses("modulo of table item", path, *job.spec("[tables.item]\nmodulo = true"))
    job.refuses("transform, log1p for none", path, *job.spec('[dense]\ntransform = "log1p"'))
    job.refuses("--table and --delete do not apply", path, "--delete", "item=gone")
    np.save(tmp_path / "item.npy", STATE[ITEM].numpy())
    job.refuses("are for a whole model", tmp_path / "item.npy", "--min-count", "2")


def test_facebook_with_its_option_and_its_pooling_weights(job, tmp_path):
    state = facebook_state(8, width=2) | {"v_W_l.0": torch.linspace(0.5, 2, 30)}
    job.convert(saved(tmp_path, state), "--option", "interaction=cat")
    path = saved(tmp_path, moved(moved(state, "v_W_l.0", [2]), "emb_l.0.weight", [5]))
    assert job.update(path) == {"emb_0": ([2, 5], [])}
    job.assert_rows_match(path)


def test_under_a_dense_graph_the_checkpoints_own_weights_are_compared(job, tmp_path):
    graph = Builder("own")
    graph.op("ReduceMax", "embeddings", axes=[1], output="score")
    onnx.save(graph.model([matrix("embeddings", 12)]), tmp_path / "dense.onnx")
    flags = ("--dense", tmp_path / "dense.onnx", *job.spec('[dense]\noutput = "logit"'))
    job.convert(saved(tmp_path, STATE), *flags)
    assert job.update(saved(tmp_path, moved(STATE, USER, [1]))) == {"user": ([1], [])}
    job.refuses("dense weights", saved(tmp_path, moved(STATE, BIAS, [1])))


@pytest.mark.parametrize("is_absolute", [False, True])
def test_a_table_with_its_own_source_is_found_beside_the_next_checkpoint(
    job, tmp_path, is_absolute
):
    rows = np.random.default_rng(0).random((3, 4), np.float32)
    for hour, ids in (("1", [10, -20, 1 << 60]), ("2", [10, -20, 7])):
        (tmp_path / hour).mkdir()
        saved(tmp_path / hour, STATE)
        np.savez(tmp_path / hour / "dump.npz", rows=rows, ids=ids)
    text = '[tables.item]\nsource = "dump.npz"'
    first = text.replace("dump", f"{tmp_path}/1/dump") if is_absolute else text
    job.convert(tmp_path / "1/model.pt", *job.spec(first, "1/spec.toml"))
    alone = saved(tmp_path, STATE)
    assert job.update(alone) == {}
    assert job.update(tmp_path / "2/model.pt") == {"item": ([7], [1 << 60])}
    job.refuses("dump.npz is missing, .* might undo an update", alone)
    assert job.update(alone, *job.spec(text, "1/spec.toml")) == {"item": ([1 << 60], [7])}


def trained(path, counts, *, features=1, dense=3, nudge=0.0):
    """Save a trainer's checkpoint, whose tables have the keys of `counts` as ids."""
    torch.manual_seed(0)
    net, ids = DenseNet(dense, features, (32, 16), (32, 1)), np.array(list(counts))
    net.state_dict()["top.0.weight"][0, 0] += nudge
    rows = np.sin(ids[:, None] * np.arange(1, 17)).astype(np.float32)
    table = TrainedTable("", ids, rows, np.array(list(counts.values())))
    tables = tuple(replace(table, name=f"C{n + 1}") for n in range(features))
    save_checkpoint(Checkpoint(tables, net), path)
    return path


def test_the_conversions_min_count_is_applied_again(job, tmp_path):
    job.convert(trained(tmp_path / "a", {1: 9, 2: 9, 3: 1, 4: 2}), "--min-count", "3")
    path = trained(tmp_path / "b", {5: 2, 4: 3, 3: 2, 1: 12, 6: 5})
    assert job.update(path) == {"C1": ([4, 6], [2])}
    job.assert_rows_match(path)


@pytest.mark.usefixtures("no_recipe")
def test_with_no_recipe_a_min_count_is_asked_for_only_if_it_could_matter(job, tmp_path):
    job.convert(trained(tmp_path / "a", {1: 9, 2: 5, 3: 1}), "--min-count", "3")
    whole = ("--from", "ctrserve")
    assert job.update(trained(tmp_path / "b", {1: 9, 4: 5}), *whole) == {"C1": ([4], [2])}
    compact(job.model)
    path = trained(tmp_path / "c", {1: 9, 4: 9, 5: 4, 6: 2})
    job.refuses("does not record its --min-count", path, *whole)
    assert job.update(path, *whole, "--min-count", "3") == {"C1": ([5], [])}


@pytest.mark.usefixtures("no_recipe")
def test_with_no_recipe_a_stand_in_never_replaces_a_sources_rows(job, tmp_path):
    np.save(tmp_path / "item.npy", torchrec_state(1)[ITEM].numpy())
    flags = job.spec('[tables.item]\nsource = "item.npy"')
    job.convert(saved(tmp_path, STATE), *flags)
    path = saved(tmp_path, moved(STATE, USER, slice(None), 0.05))
    job.refuses("rows of table item are unlike all the served ones.* Give --spec", path)
    assert job.update(path, *flags) == {"user": (list(range(30)), [])}


@pytest.mark.parametrize("has_recipe", [True, False])
def test_an_int8_dense_part_neither_looks_changed_nor_hides_a_change(
    job, tmp_path, request, has_recipe
):
    if not has_recipe:
        request.getfixturevalue("no_recipe")
    write_synthetic_log(tmp_path / "log", 120, seed=0)
    sizes = {"features": 26, "dense": 13}
    flags = ("--dense-dtype", "int8", "--calibrate", tmp_path / "log")
    job.convert(trained(tmp_path / "a", {1: 1}, **sizes), *flags)
    path = trained(tmp_path / "b", {1: 1, 2: 1}, **sizes)
    if has_recipe:
        job.refuses("weights .* differ", trained(tmp_path / "c", {1: 1}, nudge=1e-6, **sizes))
        assert job.update(path)["C26"] == ([2], [])
    else:
        job.refuses("cannot be compared .*int8.* --tables-only", path)
        assert job.update(path, "--tables-only")["C26"] == ([2], [])


def test_a_kept_folder_takes_its_next_checkpoint(job, tmp_path):
    shutil.copytree(KEPT / "sharing", job.model)
    assert job.update(KEPT / "checkpoint.safetensors") == {}
    checkpoint = load_checkpoint(KEPT / "checkpoint.safetensors")
    first, other = checkpoint.tables
    fewer = TrainedTable(first.name, first.ids[1:], first.rows[1:].copy(), first.counts[1:])
    fewer.rows[0] += 1
    checkpoint = replace(checkpoint, tables=(fewer, other))
    save_checkpoint(checkpoint, tmp_path / "next")
    assert job.update(tmp_path / "next") == {first.name: ([first.ids[1]], [first.ids[0]])}
    dense = np.ones((2, checkpoint.net.dense_features), np.float32)
    ids = np.column_stack([first.ids[:2], other.ids[:2]])
    scores = Engine.load(job.model).predict(dense, ids)
    np.testing.assert_allclose(scores, checkpoint.predict(dense, ids), atol=1e-6)


def test_a_checkpoint_that_is_given_as_tables_stays_rows_to_set(job, tmp_path):
    job.convert(as_safetensors(tmp_path, STATE, "first"), *ORDER)
    path = as_safetensors(tmp_path, torchrec_state(1), "other")
    flags = ("--table", "user", "--option", f"tables={USER.removesuffix('.weight')}")
    assert job.update(path, *flags) == {"user": (list(range(30)), [])}
    tables = Job(tmp_path / "tables")
    tables.convert(tmp_path / "first.safetensors", "--from", "safetensors")
    assert sorted(len(ids) for ids, _ in tables.update(path).values()) == [5, 30, 50]


def test_too_many_changes_stop_the_comparison_early(job, tmp_path, monkeypatch):
    job.convert(saved(tmp_path, STATE))
    monkeypatch.setattr(writer, "CHUNK_BYTES", 160)
    path = saved(tmp_path, moved(STATE, USER, slice(None)))
    job.refuses("after 20 rows .* Make a version with `ctrserve convert`", path, "--limit", "500")
    job.update(path)
    assert job.update(path, "--limit", "500") == {}
    job.refuses("`ctrserve compact` frees", saved(tmp_path, STATE), "--limit", "1200")


def test_progress_is_shown_in_a_log_too(job, tmp_path):
    job.convert(path := saved(tmp_path, STATE))
    said = ctrserve("update", job.model, path)
    assert "Comparing user: 30 of 85 rows" in said
    assert "Compared 85 rows" in said


@pytest.mark.parametrize("meanwhile", ["compact", "update", "update compact", "compact update"])
def test_a_difference_is_published_only_on_the_rows_it_was_taken_from(
    job, tmp_path, monkeypatch, meanwhile
):
    job.convert(saved(tmp_path, STATE))
    np.savez(tmp_path / "rows.npz", item=np.ones((1, 4), np.float32), ids=[4])
    job.update(tmp_path / "rows.npz")
    actions = {"compact": [], "update": [tmp_path / "rows.npz"]}

    def interfere(*_):
        for command in meanwhile.split():
            ctrserve(command, job.model, *actions[command])

    monkeypatch.setattr(steps, "require_updatable", interfere)
    if meanwhile == "compact":
        job.update(tmp_path / "model.pt")
        assert last_delta(job.model / "2") == {"item": ([4], [])}
    else:
        with pytest.raises(InputError, match="changed while the checkpoint was compared"):
            job.update(tmp_path / "model.pt")


@pytest.mark.server
def test_a_store_gets_the_difference(job, tmp_path, server):
    job.convert(saved(tmp_path, STATE))
    ctrserve("push", job.model, "--store", server.url)
    replica = shutil.copytree(job.model / "1", tmp_path / "replica/m/1")
    state = moved(STATE, ITEM, [6])
    assert job.update(saved(tmp_path, state), "--store", server.url) == {"item": ([6], [])}
    rows = open_tables(replica, store=server.url, **PATIENT).rows("item", np.arange(50))
    np.testing.assert_array_equal(rows, state[ITEM])


def test_the_chosen_weights_are_those_of_each_update(tmp_path, job):
    def both(name, model, ema):
        return saved(tmp_path, {"model": model, "ema": ema}, name)

    other = torchrec_state(seed=1)
    job.convert(both("0.pt", other, STATE), "--option", "weights=ema")
    later = both("1.pt", moved(other, USER, [1]), moved(STATE, ITEM, [3, 4]))
    assert job.update(later) == {"item": ([3, 4], [])}
    job.assert_rows_match(later)
    job.refuses("dense weights", later, "--option", "weights=model")


def test_a_model_of_one_table_is_whole_under_the_option_weights(tmp_path, job):
    state = {key: t for key, t in torchrec_state(features=1).items() if "bags" not in key}
    state[USER] = STATE[USER]
    job.convert(saved(tmp_path, {"ema": state}, "0.pt"))
    later = saved(tmp_path, {"ema": moved(state, BIAS, [0])}, "1.pt")
    job.refuses("dense weights", later, "--option", "weights=ema")


def test_a_torch_file_of_bare_tables_sets_their_rows(tmp_path, job):
    job.convert(saved(tmp_path, STATE))
    rows = {"item.weight": torch.ones(2, 4), "item.ids": torch.tensor([3, 4])}
    assert job.update(saved(tmp_path, rows, "rows.pt")) == {"item": ([3, 4], [])}
