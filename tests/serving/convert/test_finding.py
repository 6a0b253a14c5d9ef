"""Finding a model's weights in whatever a training script saved."""

import argparse
import collections
import dataclasses
import datetime
import enum
import pickle
import random
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from embedding_backend.base.errors import InputError
from serving.convert.pipeline import read_source
from tests.serving.convert.test_torchrec import assert_scores
from tests.support.checkpoints import ctrserve
from tests.support.states import (
    SIZES,
    TABLE,
    TOP,
    assert_same_model,
    facebook_state,
    saved,
    torchrec_state,
)

STATE, OTHER = torchrec_state(), torchrec_state(seed=1)


@dataclasses.dataclass
class Run:
    weights: dict
    folder: Path = Path("/runs/7")


class Stage(enum.Enum):
    FIT = "fit"


def prefixed(prefix, state=STATE):
    return {prefix + key: tensor for key, tensor in state.items()}


def renamed(old, new):
    return {key.replace(old, new): tensor for key, tensor in STATE.items()}


def under(module):
    """The state dict of one of the model's modules."""
    return {key.partition(".")[2]: t for key, t in STATE.items() if key.startswith(module)}


def as_module(state=STATE):
    root = nn.Module()
    for key, tensor in state.items():
        *path, name = key.split(".")
        module = root
        for part in path:
            if part not in module._modules:
                module.add_module(part, nn.Module())
            module = module._modules[part]
        module.register_parameter(name, nn.Parameter(tensor.clone()))
    root.dense_arch.register_buffer("cached", torch.ones(2), persistent=False)
    return root


def adam_state():
    parameters = list(as_module().parameters())
    optimiser = torch.optim.Adam(parameters)
    sum(parameter.sum() for parameter in parameters).backward()
    optimiser.step()
    return optimiser.state_dict()


def bookkeeping():
    loop = {"epoch": 3}
    loop["self"] = loop
    return {
        "args": argparse.Namespace(out=Path("/runs"), dense_arch=[8, 4], inter_arch="dot"),
        "saved_at": datetime.datetime(2026, 1, 2, tzinfo=datetime.UTC),
        "history": collections.defaultdict(list, auc=[0.7, np.float32(0.8)]),
        "seen": collections.Counter(a=1),
        "window": collections.deque([1.0], 5),
        "odds": ({1, 2}, frozenset("a"), b"\xff", bytearray(2), range(3), 1j, torch.float16),
        "stage": {Stage.FIT: torch.device("cpu")},
        "rng": (random.Random(0).getstate(), np.random.default_rng(0), torch.get_rng_state()),
        "curve": np.ones((3, 2)),
        "loop": loop,
        "adam": adam_state(),
        "optimizer": {"exp_avg": OTHER},
    }


SAVES = {
    **{key: lambda key=key: {key: STATE, "epoch": 3} for key in ("model_state", "net", "module")},
    "deep": lambda: {"run": [{"best": {"weights": STATE}}]},
    "a tuple": lambda: (STATE, adam_state(), 3),
    "in an object": lambda: Run(STATE),
    "any prefix": lambda: {"state_dict": prefixed("ctr.module._orig_mod.backbone.")},
    "a compiled part": lambda: renamed("dense_arch.", "dense_arch._orig_mod."),
    "a parallel part": lambda: renamed("over_arch.model.0.", "over_arch.module.model.0.module."),
    "checkpointed": lambda: renamed("over_arch.", "over_arch._checkpoint_wrapped_module."),
    "averaged": lambda: torch.optim.swa_utils.AveragedModel(as_module()).state_dict(),
    "a whole module": as_module,
    "NumPy": lambda: {key: tensor.numpy() for key, tensor in STATE.items()},
    "by column": lambda: {key: t.t().contiguous().t() for key, t in STATE.items()},
    "counters": lambda: STATE | {"batches": torch.tensor(9), "best_auc": torch.tensor(0.8)},
    "bookkeeping in it": lambda: STATE | bookkeeping(),
    "figures by module": lambda: {
        "model": STATE,
        "norms": {name: torch.ones(()) for name in ("dense_arch", "inter_arch")},
    },
    "twice": lambda: {"model": STATE, "best": STATE},
}


@pytest.mark.parametrize("form", SAVES)
def test_ways_of_nesting(tmp_path, form):
    assert_same_model(read_source(saved(tmp_path, SAVES[form]())), STATE)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_bookkeeping_in_each_pickle_protocol(tmp_path, protocol, zipped):
    content = {"net": collections.OrderedDict(STATE), **bookkeeping()}
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": zipped}
    assert_same_model(read_source(saved(tmp_path, content, "last.ckpt", **options)), STATE)


def test_what_is_read_and_what_is_left_out_is_printed(tmp_path, repo, run):
    content = {"net": STATE, "calibrator": {"scale": torch.ones(1)}, "optimizer": adam_state()}
    printed = run(saved(tmp_path, content))
    assert_scores(repo, STATE)
    assert "weights under net." in printed
    assert "no part of the model: calibrator.scale\n" in printed


@pytest.mark.parametrize(
    "extra", ["temperature", "model.temperature", "lr.weight", f"{TOP[1]}.bias"]
)
def test_a_wrappers_own_weights_are_refused(tmp_path, extra):
    path = saved(tmp_path, {"state_dict": prefixed("model.") | {extra: torch.ones(1)}})
    with pytest.raises(InputError, match=f"would change its scores: .*{extra.split('.')[-1]}"):
        read_source(path)


@pytest.mark.parametrize("table", ["module", "email_opt", "top_l"])
def test_a_table_may_have_any_name(tmp_path, table):
    source = read_source(saved(tmp_path, {"net": renamed(".item.", f".{table}.")}))
    assert [item.table.name for item in source.tables] == ["user", table, "country"]


def test_two_tensors_for_one_name_are_refused(tmp_path):
    again = {f"{TOP[1]}.bias".replace("over_arch", "over_arch.module"): torch.ones(1)}
    with pytest.raises(InputError, match="bias twice"):
        read_source(saved(tmp_path, STATE | again))


SPLIT = {
    "by module": lambda: {name: under(name) for name in ("sparse_arch", "dense_arch", "over_arch")},
    "tables apart": lambda: {
        "sparse": {key: t for key, t in STATE.items() if "bags" in key},
        "dense": {key: t for key, t in STATE.items() if "bags" not in key},
    },
}


@pytest.mark.parametrize("form", SPLIT)
def test_a_model_in_several_dicts(tmp_path, form):
    assert_same_model(read_source(saved(tmp_path, SPLIT[form]())), STATE)


def test_sorted_tables_need_their_order_even_if_they_come_first(tmp_path):
    keys = sorted(sorted(STATE), key=lambda key: "bags" not in key)
    assert not read_source(saved(tmp_path, {key: STATE[key] for key in keys})).ordered


TWO_MODELS = {
    "two dicts": ({"net": STATE, "ema": prefixed("module.", OTHER)}, "net", "ema"),
    "one dict": (prefixed("student.") | prefixed("teacher.", OTHER), "student", "teacher"),
    "a list": ({"folds": [STATE, OTHER]}, "folds.0", "1"),
}


@pytest.mark.parametrize("form", TWO_MODELS)
def test_two_candidates_are_listed_and_an_option_chooses(tmp_path, form):
    content, first, second = TWO_MODELS[form]
    path = saved(tmp_path, content)
    with pytest.raises(InputError, match=f"2 sets of weights: {first}.*{second}.*weights=NAME"):
        read_source(path)
    assert_same_model(read_source(path, None, {"weights": first}), STATE)
    assert_same_model(read_source(path, None, {"weights": second}), OTHER)
    with pytest.raises(InputError, match=f"weights=swa fits none .*{second}"):
        read_source(path, None, {"weights": "swa"})
    with pytest.raises(InputError, match="did you mean weights"):
        read_source(path, None, {"weight": second})


@pytest.mark.parametrize(
    ("content", "other"),
    [
        ({"ema": OTHER, "model": STATE}, "ema"),
        ({"model": OTHER, "state_dict": STATE}, "model"),
        (STATE | {"ema": OTHER}, "ema"),
    ],
)
def test_the_candidate_under_a_usual_key_is_read_with_a_warning(tmp_path, caplog, content, other):
    path = saved(tmp_path, content)
    assert_same_model(read_source(path), STATE)
    assert re.search(f"2 sets of weights: .*{other}.*--option weights=NAME", caplog.text)
    assert_same_model(read_source(path, None, {"weights": other}), OTHER)


def test_a_dict_saved_under_two_keys_can_be_chosen_by_either(tmp_path):
    path = saved(tmp_path, {"model": STATE, "best": STATE})
    assert_same_model(read_source(path, None, {"weights": "best"}), STATE)


def test_two_candidates_in_safetensors(tmp_path):
    path = tmp_path / "model.safetensors"
    safetensors.torch.save_file(prefixed("online.") | prefixed("ema.", OTHER), path)
    options = {"weights": "ema", "tables": ",".join(SIZES)}
    assert_same_model(read_source(path, None, options), OTHER)


def test_tables_are_not_borrowed_from_another_model(tmp_path, run):
    dense_only = {key: tensor for key, tensor in OTHER.items() if "bags" not in key}
    with pytest.raises(InputError, match="has no tables"):
        run(saved(tmp_path, {"model": STATE, "ema": dense_only}), "--option", "weights=ema")


def with_table(state, old, *new):
    kept = {key: tensor for key, tensor in state.items() if key != old}
    return kept | {key: torch.ones(3, 4) for key in new}


COLLECTION = "sparse_arch.embedding_bag_collection"
UNSUPPORTED = {
    "quotient-remainder .* plain emb_l": with_table(
        facebook_state(10), "emb_l.0.weight", "emb_l.0.weight_q", "emb_l.0.weight_r"
    ),
    "mixed-dimension .* plain emb_l": with_table(
        facebook_state(10), "emb_l.1.weight", "emb_l.1.embs.weight", "emb_l.1.proj.weight"
    ),
    "managed-collision .*convert_module": with_table(
        STATE, "", f"{COLLECTION}._managed_collision_collection.user._mch_sorted_raw_ids"
    ),
    "feature processors.* send the weights": with_table(
        STATE, "", f"{COLLECTION}._feature_processors.position_weights.user"
    ),
    "DLRM_Projection .*convert_module": with_table(
        STATE, "", "inter_arch.interaction_branch1.model._mlp.0._linear.weight"
    ),
    "rows were pruned .*--dtype": with_table(
        STATE, "", f"{COLLECTION}.tbes.0.index_remappings_array"
    ),
    "torch.ao .*--dense-dtype": renamed("_linear.weight", "_linear._packed_params.scale"),
    r"pruned or parametrised .*prune\.remove": renamed("_linear.weight", "_linear.weight_orig"),
    "flat parameters .*checkpoint.save": {"_flat_param": torch.ones(9)},
}


@pytest.mark.parametrize("message", UNSUPPORTED)
def test_what_is_unsupported_is_named_with_its_way_out(tmp_path, message):
    with pytest.raises(InputError, match=message) as refusal:
        read_source(saved(tmp_path, {"state_dict": UNSUPPORTED[message]}))
    assert "not supported" in str(refusal.value)


def write_plain_pickle(path):
    path.write_bytes(pickle.dumps(STATE))


def write_after_an_error(path):
    with pytest.raises((pickle.PicklingError, AttributeError)):
        torch.save({"schedule": lambda step: step}, path)


def write_zipped_again(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(saved(path.parent, STATE, "inner.pt"), "inner.pt")


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (write_plain_pickle, "a plain pickle"),
        (write_after_an_error, "as torch.save leaves it after an error"),
        (write_zipped_again, "zip archive with no data.pkl.* Unpack it"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git-lfs"),
    ],
)
def test_a_whole_file_of_another_kind_is_not_called_truncated(tmp_path, write, cause):
    write(tmp_path / "model.pt")
    with pytest.raises(InputError, match=cause) as refusal:
        read_source(tmp_path / "model.pt")
    assert "is truncated" not in str(refusal.value)


def test_a_file_that_is_saved_over_while_it_is_read_is_refused(tmp_path):
    source = read_source(saved(tmp_path, STATE))
    saved(tmp_path, OTHER | {"epoch": 2})
    with pytest.raises(InputError, match="changed while it was being read"):
        list(source.tables[0].chunks)


def test_the_spec_replaces_a_table_that_cannot_be_read(tmp_path, repo, run):
    item = TABLE.format("item")
    np.save(tmp_path / "item.npy", STATE[item].numpy())
    path = saved(tmp_path, STATE | {item: torch.empty(1, 1, device="meta")})
    run(path, spec='[tables.item]\nsource = "item.npy"')
    assert_scores(repo, STATE)


@pytest.mark.parametrize(
    "name",
    [
        "dmp-sharded-tensor/model.pt",
        "nested-under-other-key/model.pt",
        "path-in-args/model.pt",
        "pickle-protocol-4/model.pt",
        "quantised-torchrec/model.pt",
        "torchsnapshot/snap",
    ],
)
def test_real_files_score_as_torchrec_did(reference_data, repo, run, name):
    path = reference_data / "awkward" / name
    run(path)
    rows, scores = path.with_name("rows.csv"), path.with_name("expected.csv")
    ctrserve("verify", repo / "m", "--log", rows, "--scores", scores, "--tolerance", 1e-6)


def test_real_quotient_remainder_tables(reference_data):
    with pytest.raises(InputError, match=r"quotient-remainder tables .* are not supported"):
        read_source(reference_data / "awkward/qr-embeddings/model.pt")
