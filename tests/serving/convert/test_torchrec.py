"""State dicts of TorchRec's DLRM and DLRM_DCN."""

import numpy as np
import pytest
import safetensors.torch
import torch
from numpy.testing import assert_allclose
from typer.testing import CliRunner

from embedding_backend.base.errors import InputError
from serving import Engine
from serving.cli.main import app
from tests.support.states import (
    SIZES,
    TABLE,
    TOP,
    Payload,
    request,
    saved,
    torchrec_scores,
    torchrec_state,
)


def features(*entries):
    form = '[[features]]\nname = "{}"\ntable = "{}"\npooling = "{}"\n'
    return "".join(form.format(*entry) for entry in entries)


def assert_scores(repo, state):
    dense, ids, pooled = request(state)
    expected = torchrec_scores(state, dense, pooled)
    assert expected.std() > 0.01
    assert_allclose(Engine.load(repo / "m").predict(dense, ids), expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize(("cross", "kind"), [(0, "DLRM,"), (2, "DLRM_DCN,")])
def test_a_state_dict_scores_as_its_definition_says(tmp_path, repo, run, cross, kind):
    state = torchrec_state(cross=cross)
    printed = run(saved(tmp_path, state))
    assert_scores(repo, state)
    for said in (kind, "in this order: user, item, country", 'transform = "none"', "row number"):
        assert said in printed


SAVES = {
    "prefixed": lambda state: {f"module._orig_mod.model.{key}": t for key, t in state.items()},
    "nested": lambda state: {"epoch": 3, "loss": np.float64(0.5), "model_state_dict": state},
    "float64": lambda state: {key: tensor.double() for key, tensor in state.items()},
    "parameters": lambda state: {key: torch.nn.Parameter(t) for key, t in state.items()},
}


@pytest.mark.parametrize("form", [*SAVES, "legacy"])
def test_ways_of_saving(tmp_path, repo, run, form):
    state = torchrec_state()
    content = SAVES.get(form, dict)(state)
    run(saved(tmp_path, content, "model", _use_new_zipfile_serialization=form != "legacy"))
    assert_scores(repo, state)


def test_safetensors_sorts_its_keys_so_the_order_must_be_given(tmp_path, repo, run):
    state, path = torchrec_state(), tmp_path / "model.safetensors"
    safetensors.torch.save_file(state, path)
    with pytest.raises(InputError, match=r"do not record the order.*--option tables="):
        run(path)
    with pytest.raises(InputError, match="must name each table once"):
        run(path, "--option", "tables=user,item")
    run(path, "--option", "tables=user,item,country")
    assert_scores(repo, state)


@pytest.mark.parametrize("prefix", ["", "model."])
def test_a_state_dict_with_sorted_keys_needs_its_order(tmp_path, repo, run, prefix):
    state = torchrec_state()
    path = saved(tmp_path, {prefix + key: state[key] for key in sorted(state)})
    with pytest.raises(InputError, match=r"do not record the order.*--option tables="):
        run(path)
    run(path, "--option", "tables=user,item,country")
    assert_scores(repo, state)


def test_tables_that_come_last_but_unsorted_keep_their_order(tmp_path, repo, run):
    state = torchrec_state()
    run(saved(tmp_path, {key: state[key] for key in sorted(state, key=lambda k: "bags" in k)}))
    assert_scores(repo, state)


def test_tables_that_come_last_in_numerical_order_keep_it(tmp_path, repo, run):
    names = {
        TABLE.format(old): TABLE.format(f"t_{n}") for old, n in zip(SIZES, (1, 2, 10), strict=True)
    }
    state = torchrec_state()
    keys = sorted(state, key=lambda key: key in names)
    run(saved(tmp_path, {names.get(key, key): state[key] for key in keys}))
    assert_scores(repo, state)


def test_tables_in_the_order_of_their_names_as_text_get_a_warning(tmp_path, run):
    names = {
        TABLE.format(old): TABLE.format(f"t_{n}") for old, n in zip(SIZES, (1, 10, 2), strict=True)
    }
    state = {names.get(key, key): tensor for key, tensor in torchrec_state().items()}
    assert "names as text (t_1, t_10, t_2)" in run(saved(tmp_path, state))


def test_the_summary_claims_no_parity_with_the_framework(tmp_path, run):
    printed = run(saved(tmp_path, torchrec_state()))
    assert "of torch's" not in printed
    assert "does not test the features' order" in printed


def test_a_real_distributed_model_parallel(reference_data, repo, run):
    folder = reference_data / "awkward/dmp-table-order"
    with pytest.raises(InputError, match="do not record the order"):
        run(folder / "model.pt")
    run(folder / "model.pt", "--option", "tables=t_user,t_item,t_shop")
    flags = ("--log", folder / "rows.csv", "--scores", folder / "expected.csv")
    result = CliRunner().invoke(app, list(map(str, ("verify", repo / "m", *flags))))
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize(
    ("transform", "function"),
    [("log1p", lambda x: np.log1p(np.maximum(x, 0))), ("log3p", lambda x: np.log(x + 3))],
)
def test_a_spec_gives_what_the_checkpoint_lacks(tmp_path, repo, run, transform, function):
    state = torchrec_state(features=4)
    spec = f"""
        [dense]
        transform = "{transform}"
        [tables.user]
        modulo = true
        [tables.item]
        padding_id = 0
        [tables.country]
        default = [1, 2, 3, 4]
    """
    spec += features(
        ("user", "user", "sum"),
        ("item", "item", "sum"),
        ("history", "item", "mean"),
        ("country", "country", "sum"),
    )
    assert "Assumed" not in run(saved(tmp_path, state), spec=spec)
    user, item = (state[TABLE.format(name)].numpy() for name in ("user", "item"))
    pooled = [user[[2]], item[[7]], (item[[3]] + item[[4]]) / 2, np.array([[1, 2, 3, 4]])]
    expected = torchrec_scores(state, function(np.array([[0, -1, 20]])), pooled)
    engine = Engine.load(repo / "m")
    scores = engine.predict([[np.nan, -1, 20]], [[32, 7, 3, 0, 4, 99]], [[1, 1, 3, 1]])
    assert_allclose(scores, expected, atol=1e-6, rtol=0)


def test_features_out_of_the_checkpoints_order_get_a_warning(tmp_path, run):
    spec = features(*((name, name, "sum") for name in ("item", "user", "country")))
    assert "do not follow the checkpoint's" in run(saved(tmp_path, torchrec_state()), spec=spec)


def changed(key, value):
    state = torchrec_state() | {key: value}
    return {key: tensor for key, tensor in state.items() if tensor is not None}


ITEM = TABLE.format("item")
REFUSED = {
    "shared table": (torchrec_state(features=5), "means 5 sparse features, not 3"),
    "shared, crossed": (torchrec_state(features=4, cross=1), "means 4 sparse features, not 3"),
    "no bias": (changed(f"{TOP[1]}.bias", None), r"model\.pt: the tensor .*bias is missing"),
    "extra": (changed("inter_arch.scale", torch.ones(1)), "change its scores: inter_arch.scale"),
    "narrow table": (changed(ITEM, torch.ones(9, 2)), "'item' is 2 wide, but the bottom MLP"),
    "integer table": (changed(ITEM, torch.ones(9, 4).int()), "not floating-point"),
    "meta": (changed(ITEM, torch.ones(9, 4, device="meta")), "on the meta device"),
    "expanded": (changed(ITEM, torch.ones(4).expand(1 << 40, 4)), "but fewer values"),
    "NaN row": (changed(ITEM, torch.full((9, 4), np.nan)), r"model\.pt: the row of id 0 .* NaN"),
    "NaN layer": (changed(f"{TOP[1]}.bias", torch.tensor([np.nan])), r"model\.pt: layer 1 .* NaN"),
    "layer shape": (changed(f"{TOP[1]}.weight", torch.ones(1, 7)), "do not fit each other"),
    "another model": (torch.nn.Linear(2, 9), r"weight \[9, 2\].*convert_module.*--from pytorch"),
    "no weights": ({"epoch": 1, "args": {}}, r"holds no weights \(its keys: epoch, args\)"),
    "a vector": (torch.ones(3), r"expected a floating-point \[rows, width\] tensor"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refusals(tmp_path, repo, run, case):
    content, cause = REFUSED[case]
    with pytest.raises(InputError, match=cause):
        run(saved(tmp_path, content))
    assert not repo.exists()


@pytest.mark.parametrize("zipped", [True, False])
def test_no_code_runs_from_a_checkpoint(tmp_path, repo, run, zipped):
    state, payload = torchrec_state(), Payload(tmp_path / "ran")
    run(saved(tmp_path, state | {"hook": payload}, _use_new_zipfile_serialization=zipped))
    assert_scores(repo, state)
    with pytest.raises(InputError, match=r"item\.weight is made by posix\.mkdir, .* run code"):
        run(saved(tmp_path, state | {ITEM: payload}, _use_new_zipfile_serialization=zipped))
    assert not (tmp_path / "ran").exists()


def test_a_truncated_checkpoint_is_refused_by_name(tmp_path, run):
    path = saved(tmp_path, torchrec_state())
    data = path.read_bytes()
    for size in (0, 3, len(data) // 2, len(data) - 1):
        path.write_bytes(data[:size])
        with pytest.raises(InputError, match=r"model\.pt cannot be read .* truncated"):
            run(path)


SHARED = features(
    ("user_id", "user", "sum"),
    ("item_id", "item", "sum"),
    ("click_history", "item", "sum"),
    ("tags", "tags", "mean"),
    ("country", "country", "sum"),
)
DCN = features(*((n, f"t_{n}", "sum") for n in ("site", "app", "device", "hour", "banner", "ad")))


@pytest.mark.parametrize(
    ("name", "spec"),
    [
        ("dlrm_criteo_onehot/model.pt", None),
        ("dlrm_multihot_shared/model.pt", SHARED),
        ("dlrm_multihot_shared/dcp", SHARED),
        ("dcn_onehot/model.pt", None),
        ("dcn_onehot/dcp_2ranks", DCN),
    ],
    ids=lambda value: value if value and "/" in value else "",
)
def test_real_checkpoints_match_torchrec(reference_data, repo, run, name, spec):
    path = reference_data / "checkpoints/torchrec" / name
    run(path, spec=spec)
    io = np.load(path.parent / "io.npz")
    lengths = io["lengths"].reshape(len(io["keys"]), -1).T
    bags = np.split(io["ids"], io["lengths"].cumsum()[:-1])
    ids = np.zeros((len(lengths), lengths.sum(axis=1).max()), np.int64)
    for row, size in enumerate(lengths.sum(axis=1)):
        ids[row, :size] = np.concatenate(bags[row :: len(lengths)])
    scores = Engine.load(repo / "m").predict(io["dense"], ids, lengths)
    assert_allclose(scores, 1 / (1 + np.exp(-np.float64(io["logits"]))), atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("torchrec/dcn_onehot/dcp_2ranks", "do not record the order"),
        ("torchrec/dcn_onehot", "name the checkpoint in it: .*dcp_2ranks, .*model.pt"),
        ("torchrec/dlrm_multihot_shared/model.pt", "means 5 sparse features, not 4"),
        ("fuxictr_DeepFM_avazu.model", "tallest matrices are .*embedding.*convert_module"),
    ],
)
def test_real_files_that_need_more(reference_data, run, name, cause):
    with pytest.raises(InputError, match=cause):
        run(reference_data / "checkpoints" / name)
