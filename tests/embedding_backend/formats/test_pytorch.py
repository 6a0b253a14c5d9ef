"""Tables in PyTorch's checkpoints, and in DynamicEmb's dumps."""

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

from embedding_backend.base.errors import InputError
from embedding_backend.formats.registry import detect, read_tables
from serving.convert.pipeline import read_source
from tests.support import writers
from tests.support.states import Payload, saved
from tests.support.torchrec_saves import save_snapshot
from tests.support.writers import as_dict, contents, random_rows, read

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

USER, ITEM = torch.arange(8.0).reshape(4, 2), -torch.arange(6.0).reshape(3, 2)
TABLES = {"user.weight": USER, "item.weight": ITEM, "item.ids": torch.tensor([7, -1, 1 << 40])}
LAYER = {"fc.weight": torch.ones(1, 4), "fc.bias": torch.ones(1)}
EXPECTED = {"item": as_dict([7, -1, 1 << 40], ITEM), "user": as_dict(range(4), USER)}


def as_safetensors(folder, state):
    safetensors.torch.save_file(state, folder / "t.safetensors")
    return folder / "t.safetensors"


def as_dcp(folder, state):
    dcp.save({"model": state}, checkpoint_id=folder / "dcp")
    return folder / "dcp"


def nested(folder, state):
    wrapped = {f"module.{key}": tensor for key, tensor in state.items()}
    optimiser = {"state": {0: {"sum": USER + 1}}, "param_groups": []}
    content = {"net": wrapped, "adagrad": optimiser, "hook": Payload(folder / "ran")}
    return saved(folder, content, "last.ckpt")


@pytest.mark.parametrize(
    "save", [as_safetensors, saved, nested, as_dcp, lambda f, s: save_snapshot(f / "snap", s)]
)
def test_each_container_gives_the_same_tables(tmp_path, save):
    path = save(tmp_path, TABLES | LAYER)
    assert read(path) == EXPECTED
    source = read_source(path, None, {"tables": "user.weight,item"})
    assert [(t.table.name, contents(t)[0]) for t in source.tables] == [*EXPECTED.items()][::-1]
    assert not (tmp_path / "ran").exists()


def test_a_file_of_tables_alone_converts_with_no_option(tmp_path):
    source = read_source(saved(tmp_path, TABLES))
    assert {item.table.name: contents(item)[0] for item in source.tables} == EXPECTED


def test_a_tensor_in_each_file(tmp_path):
    for name, tensor in {"user": USER, "item": ITEM, "item_ids": TABLES["item.ids"]}.items():
        saved(tmp_path, tensor, f"{name}.pt")
    assert read(tmp_path) == EXPECTED
    assert read(tmp_path / "item.pt") == {"item": EXPECTED["item"]}
    assert len(read_source(tmp_path).tables) == 2


def test_ids_in_a_list_and_rows_in_numpy(tmp_path):
    path = saved(tmp_path, {"ids": [7, -1, 1 << 40], "embeddings": ITEM.numpy()}, "item.pt")
    assert read(path) == {"item": EXPECTED["item"]}
    with pytest.raises(InputError, match="needs as many integer ids"):
        read(saved(tmp_path, {"ids": ["a", "b", "c"], "embeddings": ITEM}))


def test_two_copies_of_the_tables_need_an_option(tmp_path):
    path = saved(tmp_path, {"model": {"user.weight": USER}, "ema": {"user.weight": USER + 1}})
    with pytest.raises(InputError, match="2 sets of weights: model, ema"):
        read(path)
    assert read(path, weights="ema") == {"user": as_dict(range(4), USER + 1)}


def test_an_average_has_the_ids_that_are_saved_with_the_model(tmp_path):
    path = saved(tmp_path, {"model": TABLES, "ema": {"item.weight": ITEM + 1}})
    assert read(path, weights="ema") == {"item": as_dict([7, -1, 1 << 40], ITEM + 1)}


def test_a_table_that_is_named_like_an_optimiser_keeps_its_ids(tmp_path):
    path = saved(tmp_path, {"email_opt.weight": ITEM, "email_opt.ids": TABLES["item.ids"]})
    assert read(path) == {"email_opt": EXPECTED["item"]}


@pytest.mark.parametrize(
    "dtype",
    [
        "float16",
        "bfloat16",
        "float8_e4m3fn",
        "float8_e4m3fnuz",
        "float8_e5m2",
        "float8_e5m2fnuz",
    ],
)
def test_narrow_types_have_torchs_values(tmp_path, dtype):
    values = torch.arange(256, dtype=torch.uint8).view(getattr(torch, dtype))
    rows = values[values.float().isfinite()][:, None]
    assert read(saved(tmp_path, {"t": rows})) == {"t": as_dict(range(len(rows)), rows.float())}


@pytest.mark.parametrize("columns", [slice(1, 3), slice(0, 40, 3), slice(39, 40)])
def test_a_view_of_a_larger_tensor(tmp_path, columns):
    view = torch.arange(400.0).reshape(10, 40)[2::2, columns]
    assert read(saved(tmp_path, {"t": view})) == {"t": as_dict(range(4), view)}


def test_tables_beside_a_checkpoints_files_are_not_part_of_it(tmp_path):
    folder = as_dcp(tmp_path, {"other.weight": USER}) / "tables"
    folder.mkdir()
    saved(folder, TABLES, "tables.bin")
    assert read(folder) == EXPECTED


def test_real_tables(reference_data):
    path = reference_data / "awkward/tables-from-pt/model.pt"
    user, _ = read_source(path, None, {"tables": "user.weight,item.weight"}).tables
    assert (user.table.name, contents(user)[0][1]) == ("user", [2, 3])


IDS, ROWS = random_rows()


@pytest.mark.parametrize(("strategy", "counted"), [("KLfu", True), ("KLru", False)])
def test_dynamicemb_scores_are_counts_only_under_lfu(tmp_path, strategy, counted):
    rows = ROWS.astype(np.float16)
    writers.dynamicemb(tmp_path, IDS, rows, 2, evict_strategy=f"EvictStrategy.{strategy}")
    (table,) = read_tables(tmp_path)
    counts = {key: key % 7 for key in IDS.tolist()} if counted else {}
    assert contents(table) == (as_dict(IDS, rows), counts)


def test_dynamicemb_notices_a_missing_rank(tmp_path):
    writers.dynamicemb(tmp_path, IDS, ROWS, 3)
    for path in tmp_path.glob("*/*rank_2*"):
        path.unlink()
    with pytest.raises(InputError, match=r"rank_2\.world_size_3 is missing"):
        read(tmp_path)


def test_dynamicemb_without_its_description_is_float32(tmp_path, caplog):
    writers.dynamicemb(tmp_path, IDS, ROWS, 2)
    next(tmp_path.glob("*/*.json")).unlink()
    with caplog.at_level("INFO", "embedding_backend"):
        assert read(tmp_path) == {"emb": as_dict(IDS, ROWS)}
    assert "read as float32" in caplog.text


def test_dynamicemb_rows_that_end_in_the_optimisers_state(tmp_path):
    writers.dynamicemb_gathered(tmp_path, IDS, np.hstack([ROWS, ROWS + 1]))
    (tmp_path / "model.embeddings/emb_opt_args.json").write_text('{"lr": 0.1}')
    assert detect(tmp_path) == "dynamicemb"
    with pytest.raises(InputError, match=r"optimiser's state.*--option dim=N"):
        read(tmp_path)
    assert read(tmp_path, dim=3) == {"emb": as_dict(IDS, ROWS)}
