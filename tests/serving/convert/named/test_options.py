"""A spec's tables, --dtype, --example, and new versions of a named model."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from embedding_backend import InputError
from serving.repository.layout import versions
from tests.support.graphs import TABLE, weights

LOOKUP = "y = Gather(item, ids)"
KEYS = np.array([2**63 - 1, -(2**63), -1, 2**53 + 1, 2**32 + 5, 5])
ROWS = weights(len(KEYS), 4, seed=1)
SOURCE = """[tables.item]
source = "dump"
options = { key_dtype = "int64", value_dtype = "float32" }
"""
ALLOW = ["--allow-changed-inputs"]


@pytest.fixture(autouse=True)
def dump(tmp_path):
    (folder := tmp_path / "dump").mkdir()
    KEYS.tofile(folder / "item_mht_1of1_rank0_size1-keys")
    ROWS.tofile(folder / "item_mht_1of1_rank0_size1-values")


@pytest.mark.parametrize("example", [None, {"ids": KEYS}])
def test_a_source_has_its_own_raw_ids(convert, example):
    model = convert(LOOKUP, spec=SOURCE + "default = 0.5", example=example)
    assert model.batched
    assert "warning" not in model.printed
    assert_array_equal(model.infer(ids=KEYS), ROWS)
    assert_array_equal(model.infer(ids=[2**53, -2, 49]), np.full((3, 4), 0.5))
    assert model.unknown == 3


def test_raw_ids_are_pooled_beside_the_graphs_own_rows(convert):
    model = convert(
        "h = Gather(item, history) m = ReduceMean<axes=[1], keepdims=0>(h) u = Gather(user, ids) "
        "y = Concat<axis=1>(m, u)",
        *("int64[N] ids, int64[N,3] history", "float[N,8] y"),
        user=TABLE,
        spec=SOURCE,
    )
    served = model.infer(ids=[-1], history=[[-1, 2**53 + 1, 77]])
    assert_allclose(served[0], [*(ROWS[2] + ROWS[3]) / 3, *TABLE[-1]], rtol=1e-6)


@pytest.mark.parametrize(
    ("nodes", "inputs", "dtype"),
    [
        ("i = Cast<to=6>(ids) y = Gather(item, i)", "int64[N] ids", "int32"),
        (
            "c = Gather<axis=1>(x, i0) i = Cast<to=7>(c) y = Gather(item, i)",
            "float[N,2] x",
            "float32",
        ),
    ],
)
def test_raw_ids_that_the_graph_would_cut_short_are_refused(convert, repo, nodes, inputs, dtype):
    with pytest.raises(InputError, match=f"table item has the id .* as {dtype}.* int64"):
        convert(nodes, inputs, spec=SOURCE)
    assert not repo.exists()


@pytest.mark.parametrize(
    ("nodes", "spec", "message"),
    [
        (LOOKUP, SOURCE.replace("item", "user"), "no table 'user'; its tables are item"),
        (LOOKUP, "[tables.item]\npadding_id = 0", "the graph does its own masking"),
        (LOOKUP, '[dense]\ntransform = "log1p"', "describe a packed model"),
        ("t = Concat<axis=1>(item, item) y = Gather(t, ids)", SOURCE, "8 wide, but .* 4 wide"),
        ("r = Gather(item, ids) m = ReduceMax(item) y = Div(r, m)", SOURCE, "in another way"),
    ],
)
def test_a_spec_that_does_not_suit_the_graph_is_refused(convert, nodes, spec, message):
    with pytest.raises(InputError, match=message):
        convert(nodes, outputs="float[N,M] y", spec=spec)


def test_rows_that_the_graph_takes_as_bytes_cannot_be_replaced_or_rounded(convert):
    nodes = "r = Gather(item, ids) f = Flatten(r) y = DequantizeLinear(f, step)"
    constants = {"item": np.uint8(TABLE * 9 + 99), "step": np.float32(0.1)}
    for options in ({"spec": SOURCE}, {"flags": ["--dtype", "int8"]}):
        with pytest.raises(InputError, match="computes with the uint8 values of table item"):
            convert(nodes, **constants, **options)


@pytest.mark.parametrize(("dtype", "tolerance"), [("fp16", 2e-3), ("int8", 2e-2)])
def test_dtype_rounds_the_rows_and_says_by_how_much(convert, dtype, tolerance):
    model = convert(LOOKUP, flags=["--dtype", dtype])
    assert model.tables["item"].dtype == dtype
    assert "Rounding moved sampled values by up to" in model.printed
    model.check(tolerance, ids=np.arange(50))


def test_an_example_serves_a_graph_that_takes_no_made_up_request(convert):
    nodes = "h = Gather(item, ids) s = Reshape(h, shape) y = ReduceSum<keepdims=0>(s, a1)"
    given = {"inputs": "int64[N,L] ids", "shape": np.int64([0, 131, 4])}
    with pytest.raises(InputError, match="Give --example"):
        convert(nodes, **given)
    ids = np.arange(3 * 131).reshape(3, 131) % 50
    model = convert(nodes, **given, example={"ids": np.int32(ids), "label": np.ones(3)})
    assert model.batched
    model.check(1e-5, ids=ids[:1])


@pytest.mark.parametrize(
    ("example", "message"),
    [
        ({"id": [1]}, "no array 'ids', only id"),
        ({"ids": [[1]]}, r"ids: expected shape \[-1\]"),
        ({"ids": [1.5]}, "does not suit the graph: ids"),
        ({"ids": np.zeros(0, int)}, "has no rows"),
    ],
)
def test_an_example_that_does_not_suit_is_refused(convert, example, message):
    with pytest.raises(InputError, match=message):
        convert(LOOKUP, example=example)


def test_an_example_with_ids_beyond_a_table_is_warned_of(convert):
    assert "ids beyond the rows of item" in convert(LOOKUP, example={"ids": [1, 50]}).printed


def fields(item="i0", user="i1", ending="Identity"):
    return (
        f"a = Gather<axis=1>(ids, {item}) b = Gather<axis=1>(ids, {user}) r = Gather(item, a) "
        f"u = Gather(user, b) s = Add(r, u) y = {ending}(s)"
    )


FIELDS = {"inputs": "int64[N,2] ids", "user": weights(60, 4)}


def test_a_retrained_and_grown_model_is_the_next_version(convert, repo):
    convert(fields(), **FIELDS)
    model = convert(fields(ending="Neg"), **FIELDS, item=weights(70, 4, seed=2))
    assert len(versions(repo / "m")) == 2
    assert "warning" not in model.printed
    model.check(ids=[[69, -1]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": fields("i1", "i0")}, "columns of ids have changed places"),
        ({"item": FIELDS["user"], "user": TABLE}, "columns of ids have changed places"),
        ({"model": fields(ending="Sigmoid")}, "y ends in a sigmoid, and did not"),
        ({"spec": SOURCE}, "table item takes its source's ids, not row numbers"),
    ],
    ids=["columns", "sizes", "sigmoid", "raw_ids"],
)
def test_a_version_that_changes_what_tensors_mean_needs_leave(convert, repo, change, message):
    convert(fields(), **FIELDS)
    changed = {"model": fields()} | FIELDS | change
    with pytest.raises(InputError, match=f"{message}.* --allow-changed-inputs"):
        convert(**changed)
    assert len(versions(repo / "m")) == 1
    assert message in convert(**changed, flags=ALLOW).printed


def test_ids_that_wrapped_around_must_go_on_doing_so(convert):
    assert_array_equal(
        convert(LOOKUP, spec="[tables.item]\nmodulo = true").infer(ids=[51]), TABLE[1:2]
    )
    with pytest.raises(InputError, match="table item does not wrap its ids"):
        convert(LOOKUP)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"inputs": "int32[N] ids"}, "has ids INT64 .* where this version has ids INT32"),
        (
            {"flags": ["--unbatched"]},
            "is batched, but .* unbatched, since --unbatched",
        ),
    ],
)
def test_a_version_that_is_called_in_another_way_needs_another_name(convert, change, message):
    convert(LOOKUP)
    with pytest.raises(InputError, match=f"{message}.* another --name"):
        convert(LOOKUP, **change)
