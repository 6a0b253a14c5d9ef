"""Requests are joined if, and only if, no row's output depends on the others."""

import numpy as np
import pytest

from embedding_backend import InputError
from tests.support.graphs import weights

INPUTS = "int64[N] ids, int64[N,5] history, int64[N] length, float[N,4] x"
CONSTANTS = {
    "rare": np.int64(100_000),
    "many": np.int64(64),
    "steep": np.float32(500),
    "slight": np.float32(1e-3),
    "gain": np.ones(4, np.float32),
    "mean": weights(4),
    "var": np.full(4, 2, np.float32),
    "positions": np.arange(5),
    "square": weights(4, 4),
}
ROWS = "r = Gather(item, ids) h = Gather(item, history) "
TRIM = "most = ReduceMax(length) cut = Slice(h, a0, most, a1) "
COUPLED = {
    "mean": "m = ReduceMean<axes=[0]>(r) y = Sub(r, m)",
    "softmax": "y = Softmax<axis=0>(r)",
    "running_sum": "y = CumSum(r, i0)",
    "attention": "t = Transpose(r) s = MatMul(r, t) y = MatMul(s, r)",
    "first_row": "f = Gather(x, i0) y = Add(r, f)",
    "batch_norm": "y, m, v = BatchNormalization<training_mode=1>(r, gain, gain, mean, var)",
    "batch_size": "n = Size(ids) f = Cast<to=1>(n) y = Div(r, f)",
    "dynamic_quantisation": "q, s, z = DynamicQuantizeLinear(r) y = DequantizeLinear(q, s, z)",
    "longest_history": TRIM + "y = ReduceMean<axes=[1], keepdims=0>(cut)",
    "slight_mean": (
        "m = ReduceMean<axes=[0]>(r) a = Mul(m, slight) b = Mul(a, slight) y = Add(r, b)"
    ),
    "saturated": (
        "m = ReduceMax(x) a = Abs(m) b = Add(a, steep) c = Add(r, b) d = Sub(c, x) y = Sigmoid(d)"
    ),
    "any_large_id": (
        "m = ReduceMax(length) big = Greater(m, rare) n = Neg(r) y = Where(big, n, r)"
    ),
    "all_padding": "m = ReduceMax(history) none = Equal(m, i0) y = Where(none, x, r)",
    "large_batch": "n = Size(ids) big = Greater(n, many) y = Where(big, x, r)",
}
INDEPENDENT = {
    "within_rows": "m = ReduceMean<axes=[1]>(r) s = Sub(r, m) y = Softmax(s)",
    "exponential": "e = Exp(x) p = MatMul(e, square) y = Add(p, r)",
    "batch_second": "t = Transpose<perm=[1,0,2]>(h) y = ReduceSum<keepdims=0>(t, a0)",
    "masked_trim": (
        TRIM + "p = Slice(positions, a0, most) l = Unsqueeze(length, a1) on = Less(p, l) "
        "f = Cast<to=1>(on) m = Unsqueeze(f, a2) k = Mul(cut, m) y = ReduceSum<keepdims=0>(k, a1)"
    ),
    "unique": "u, first, back = Unique(ids) rows = Gather(item, u) y = Gather(rows, back)",
}


def request(rows, seed=0):
    rng = np.random.default_rng(seed)
    return {
        "ids": rng.integers(0, 50, rows),
        "history": rng.integers(0, 50, (rows, 5)),
        "length": rng.integers(1, 4, rows),
        "x": weights(rows, 4),
    }


@pytest.mark.parametrize("case", COUPLED)
def test_rows_that_affect_each_other_are_never_joined(convert, case):
    model = convert(ROWS + COUPLED[case], INPUTS, **CONSTANTS)
    assert not model.batched
    assert "Unbatched: requests are never joined, since" in model.printed
    model.check(1e-5, **request(9))


@pytest.mark.parametrize("case", INDEPENDENT)
def test_independent_rows_are_joined(convert, case):
    model = convert(ROWS + INDEPENDENT[case], INPUTS, **CONSTANTS)
    assert model.batched, model.printed
    for rows in (1, 70):
        model.check(1e-5, **request(rows))


def test_an_example_of_one_row_does_not_hide_the_others(convert):
    assert not convert(ROWS + COUPLED["softmax"], INPUTS, example=request(1)).batched


def test_rounding_of_a_logit_near_zero_does_not_unbatch(convert):
    table, head = weights(50, 300), weights(300, 1, seed=1)
    model = convert(
        "r = Gather(table, ids) p = MatMul(r, head) y = Sub(p, bias)",
        outputs="float[N,1] y",
        example={"ids": [7]},
        table=table,
        head=head,
        bias=table[7] @ head,
    )
    assert model.batched, model.printed


@pytest.mark.parametrize(
    "nodes",
    [
        "u, first, back = Unique(ids) rows = Gather(item, u) a = Gather(rows, back)",
        "on = GreaterOrEqual(ids, i0) at = NonZero(on) places = Transpose(at) "
        "kept = GatherND(ids, places) rows = Gather(item, kept) a = ScatterND(x, places, rows)",
    ],
    ids=["unique", "filtered"],
)
def test_an_index_whose_length_depends_on_the_ids_has_its_own_lookup(convert, nodes):
    given = request(9) | {"ids": np.arange(9)}
    model = convert(f"{nodes} b = Gather(item, length) y = Add(a, b)", INPUTS, example=given)
    assert model.batched
    for ids in ([3, 3, -1], [-1, -1, -1]):
        model.check(**request(3) | {"ids": ids})


def test_an_example_with_sequences_of_one_id_does_not_fix_their_length(convert):
    model = convert(
        "flat = Reshape(history, last) h = Gather(item, flat) n = Shape(history) "
        "s = Concat<axis=0>(n, last) k = Reshape(h, s) t = ReduceSum<keepdims=0>(k, a1) "
        "r = Gather(item, ids) y = Add(t, r)",
        "int64[N] ids, int64[N,L] history",
        example={"ids": [1, 2, 3], "history": [[4], [5], [6]]},
    )
    model.check(ids=[1, 2], history=[[1, 2, 3], [4, 5, 6]])


@pytest.mark.parametrize("pool", ["ReduceSum<keepdims=0>(h, a1)", "ReduceSum<keepdims=0>(m, a1)"])
def test_a_sequence_may_have_any_length(convert, pool):
    model = convert(f"h = Gather(item, history) m = Relu(h) y = {pool}", "int64[N,L] history")
    assert model.batched
    for length in (0, 1, 33):
        model.check(1e-5, history=np.arange(2 * length).reshape(2, length) % 50 - 1)


def test_a_graph_that_loses_the_axis_of_a_single_row_is_still_joined(convert):
    model = convert("r = Gather(item, ids) y = Squeeze(r)")
    assert model.batched
    assert model.infer(ids=[3]).shape == (1, 4)


def test_a_graph_that_gives_some_rows_no_number_is_still_joined(convert):
    assert convert("r = Gather(item, ids) y = Log(r)").batched


@pytest.mark.parametrize(("cell", "gates"), [("GRU", 3), ("LSTM", 4)])
def test_an_empty_sequence_fails_alone_in_a_recurrent_layer(convert, cell, gates):
    nodes = f"""
        rows = Gather(item, history)
        steps = Transpose<perm = [1, 0, 2]>(rows)
        all, state = {cell}<hidden_size = 4>(steps, w, w)
        y = Squeeze(state, a0)
    """
    converted = convert(nodes, "int64[N,L] history", w=weights(1, 4 * gates, 4))
    with pytest.raises(InputError, match="cannot take an empty sequence"):
        converted.infer(history=np.zeros((2, 0), int))
    converted.check(history=[[1, 2]])


def test_a_fixed_batch_is_served_at_its_size(convert):
    model = convert("y = Gather(item, ids)", "int64[1] ids", "float[1,4] y")
    assert "fixed size 1. If that is the batch, export the model again" in model.printed
    model.check(ids=[3])


def test_equal_labels_do_not_make_flat_ids_a_batch(convert):
    model = convert(
        "r = Gather(item, ids) s = CumSum<exclusive=1>(r, i0) y = Gather(s, offsets)",
        "int64[N] ids, int64[N] offsets",
    )
    assert not model.batched
    model.check(ids=[1, 2, 3, 4, 5, 6], offsets=[0, 3])


def test_unbatched_may_be_asked_for(convert):
    model = convert("y = Gather(item, ids)", flags=["--unbatched"])
    assert "never joined, since --unbatched was given" in model.printed
    model.check(ids=np.zeros(0, np.int64))
