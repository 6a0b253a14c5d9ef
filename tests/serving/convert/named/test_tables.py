"""Tables are found wherever exporters and optimisers hide them."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import numpy_helper

from embedding_backend import InputError
from serving.convert.named import trial
from serving.repository.conversion_notes import read_notes
from serving.repository.layout import DENSE_GRAPH
from serving.repository.named_info import INDEX_GRAPH
from tests.support.graphs import TABLE, make_graph, source_outputs, weights

IDS = np.array([0, 49, 7, -1, -50, 7, 41])
BYTES = np.random.default_rng(0).integers(0, 256, (50, 4), np.uint8)
LARGE = weights(70_000, 4)  # over the size from which a constant is printed
CONSTANTS = {
    "bytes": BYTES,
    "signed": BYTES.view(np.int8),
    "step": np.float32(0.01),
    "zero": np.uint8(120),
    "middle": np.float32(120),
    "row_steps": weights(50) / 99,
    "row_zeros": BYTES[:, 0],
    "column_steps": weights(4) / 99,
    "column_zeros": BYTES[0],
    "steps": weights(50, 1) / 99,
    "half": TABLE.astype(np.float16),
    "brain": TABLE.astype(ml_dtypes.bfloat16),
    "wide": TABLE.astype(np.float64) / 3,
    "turned": TABLE.T.copy(),
    "top": TABLE[:20],
    "bottom": TABLE[20:],
    "left": TABLE[:, :1],
    "right": TABLE[:, 1:],
    "flat": TABLE.reshape(-1),
    "cube": TABLE.reshape(50, 2, 2),
    "keep": np.float32(np.arange(50) > 0)[:, None],
    "square": weights(4, 4),
    "by_four": np.int64([-1, 4]),
    "yes": np.array(True),
}
HIDDEN = {
    "identity": "a = Identity(item) b = Identity(a) y = Gather(b, ids)",
    "cast_before": "t = Cast<to=1>(half) y = Gather(t, ids)",
    "cast_after": "r = Gather(half, ids) y = Cast<to=1>(r)",
    "bfloat16_before": "t = Cast<to=1>(brain) y = Gather(t, ids)",
    "bfloat16_after": "r = Gather(brain, ids) y = Cast<to=1>(r)",
    "float64": "r = Gather(wide, ids) y = Cast<to=1>(r)",
    "transposed": "t = Transpose(turned) y = Gather(t, ids)",
    "reshaped": "t = Reshape(flat, by_four) y = Gather(t, ids)",
    "stacked": "t = Concat<axis=0>(top, bottom) y = Gather(t, ids)",
    "joined": "t = Concat<axis=-1>(left, right) y = Gather(t, ids)",
    "masked": "t = Mul(keep, item) y = Gather(t, ids)",
    "projected": "t = MatMul(item, square) y = Gather(t, ids)",
    "negative_axis": "y = Gather<axis=-2>(item, ids)",
    "columns": "r = Gather<axis=1>(turned, ids) y = Transpose(r)",
    "one_axis": "r = Gather(row_steps, ids) s = Unsqueeze(r, a1) y = Concat<axis=1>(s, s, s, s)",
    "three_axes": "r = Gather(cube, ids) y = Flatten(r)",
    "gather_nd": "i = Unsqueeze(ids, last) y = GatherND(item, i)",
    "dequantised_before": "t = DequantizeLinear(bytes, step, zero) y = Gather(t, ids)",
    "dequantised_after": "r = Gather(bytes, ids) y = DequantizeLinear(r, step, zero)",
    "signed": "r = Gather(signed, ids) y = DequantizeLinear(r, step)",
    "dequantised_last": "r = Gather(bytes, ids) f = Flatten(r) y = DequantizeLinear(f, step, zero)",
    "dequantised_by_hand": (
        "r = Gather(bytes, ids) f = Cast<to=1>(r) c = Sub(f, middle) y = Mul(step, c)"
    ),
    "row_scales": "t = DequantizeLinear<axis=0>(bytes, row_steps, row_zeros) y = Gather(t, ids)",
    "column_scales_before": (
        "t = DequantizeLinear(bytes, column_steps, column_zeros) y = Gather(t, ids)"
    ),
    "column_scales_after": (
        "r = Gather(bytes, ids) y = DequantizeLinear(r, column_steps, column_zeros)"
    ),
    "gathered_scales": (
        "r = Gather(signed, ids) f = Cast<to=1>(r) s = Gather(steps, ids) y = Mul(f, s)"
    ),
    "function": "y = own.Embed(item, ids)",
    "branches": """y = If<
        then_branch = a () => (float[N,4] out) { i = Identity(ids) out = Gather(item, i) },
        else_branch = b () => (float[N,4] out) { i = Identity(ids) out = Gather(item, i) }
    >(yes)""",
    "loop": """n = Size(ids) y = Loop<body = b (int64 at, bool go) => (bool on, float[4] row) {
        on = Identity(go) id = Gather(ids, at) row = Gather(item, id) }>(n, yes)""",
}
EMBED = '<domain: "own", opset_import: ["" : 17]> Embed (t, i) => (r) { r = Gather(t, i) }'


def largest_constant(repo):
    """The number of values in the largest constant of either stored graph."""
    graphs = (onnx.load(repo / "m/1" / name).graph for name in (INDEX_GRAPH, DENSE_GRAPH))
    return max((np.prod(t.dims) for graph in graphs for t in graph.initializer), default=0)


@pytest.mark.parametrize("case", HIDDEN)
def test_a_hidden_table_leaves_the_graph(convert, repo, monkeypatch, case):
    monkeypatch.setattr(trial, "LARGE_BYTES", 100)  # The source is then run as a huge one is.
    model = convert(HIDDEN[case], after=EMBED, **CONSTANTS)
    assert model.batched
    assert largest_constant(repo) < 50
    model.check(ids=IDS)
    assert model.unknown == 0
    assert_array_equal(model.infer(ids=[50, -51, 2**31 - 1]), np.zeros((3, 4)))
    assert model.unknown == 3 * len(model.tables)


@pytest.mark.parametrize(
    ("case", "dtype"), [("cast_before", "fp16"), ("cast_after", "fp16"), ("float64", "fp32")]
)
def test_rows_are_stored_no_wider_than_the_graph_has_them(convert, case, dtype):
    (table,) = convert(HIDDEN[case], **CONSTANTS).tables.values()
    assert table.dtype == dtype


@pytest.mark.parametrize("keep", [CONSTANTS["keep"], CONSTANTS["keep"].repeat(4, 1)])
def test_constant_nodes_are_tables_and_a_mask_is_applied(convert, repo, keep):
    graph = make_graph(
        "t = Mul(keep, item) u = Mul(user, keep) "
        "a = Gather(t, ids) b = Gather(u, ids) y = Add(a, b)"
    )
    del graph.graph.initializer[:]
    for name, array in {"item": TABLE, "user": -TABLE / 2, "keep": keep}.items():
        value = numpy_helper.from_array(array)
        graph.graph.node.insert(0, onnx.helper.make_node("Constant", [], [name], value=value))
    model = convert(graph)
    assert_array_equal(model.engine.tables.rows("item", [0, 1]), [np.zeros(4), TABLE[1]])
    assert list(model.tables) == ["item", "user"]
    assert "Tied" not in model.printed
    assert largest_constant(repo) < 50


def with_own_tables(first, second):
    """An If whose branches each hold a table, under the same name."""
    body = "() => (float[N,4] out) { %s out = Gather(own, i) }"
    graph = make_graph(
        f"y = If<then_branch = a {body % first}, else_branch = b {body % second}>(flag)",
        "int64[N] ids, bool flag",
    )
    for sign, branch in zip((1, -1), graph.graph.node[0].attribute, strict=True):
        branch.g.initializer.append(numpy_helper.from_array(sign * LARGE, "own"))
    return graph


def test_tables_within_branches_are_found(convert):
    model = convert(with_own_tables("i = Identity(ids)", "i = Identity(ids)"))
    assert len(model.tables) == 2
    for flag in (True, False):
        model.check(ids=IDS, flag=flag)


def test_a_table_that_cannot_leave_its_branch_is_printed(convert):
    model = convert(with_own_tables("i = Identity(ids)", "i = Neg(ids)"))
    assert "stay in the graph, outside the cache: own" in model.printed
    assert "float32 [70000, 4], 1.1 MB" in model.printed
    for flag in (True, False):
        model.check(ids=IDS, flag=flag)


FUSED = "e, m = com.microsoft.EmbedLayerNormalization(words, , large, places, , scale, scale)"
FUSED_CONSTANTS = {"large": LARGE, "places": weights(3, 4), "scale": weights(4)}


def test_a_table_in_a_fused_operator_is_printed(convert):
    model = convert(
        f"{FUSED} r = Gather(item, words) y = Add(e, r)",
        *("int32[N,3] words", "float[N,3,4] y"),
        **FUSED_CONSTANTS,
    )
    assert "outside the cache: large: float32 [70000, 4]" in model.printed
    model.check(words=np.int32([[1, 2, 49]]))


def test_a_graph_whose_only_table_is_fused_is_refused_with_its_name(convert):
    with pytest.raises(InputError, match=r"no table.* large .*EmbedLayerNormalization"):
        convert(f"{FUSED} y = Neg(e)", "int32[N,3] words", "float[N,3,4] y", **FUSED_CONSTANTS)


def test_a_large_vocabulary_is_printed(convert):
    graph = make_graph("i = ai.onnx.ml.LabelEncoder(ids) y = Gather(item, i)")
    keys = np.arange(150_000)
    for name, values in {"keys_int64s": keys << 30, "values_int64s": keys % 50}.items():
        graph.graph.node[0].attribute.append(onnx.helper.make_attribute(name, values.tolist()))
    assert "keys_int64s of the LabelEncoder for i: int64 [150000]" in convert(graph).printed


@pytest.mark.parametrize(
    "nodes",
    [
        "c = Gather(category_of, ids) y = Gather(top, c)",
        "n = Size(ids) at = Range(i0, n, i1) p = Gather(wide, at) q = Cast<to=1>(p) "
        "r = Gather(item, ids) y = Add(q, r)",
        "p = Gather(item, i3) r = Gather(item, ids) y = Add(p, r)",
    ],
    ids=["map", "positions", "fixed_row"],
)
def test_a_large_gathered_constant_that_stays_is_checked_whole(convert, monkeypatch, nodes):
    monkeypatch.setattr(trial, "LARGE_BYTES", 100)
    convert(nodes, category_of=np.arange(50) % 20, **CONSTANTS).check(ids=IDS)


@pytest.mark.parametrize(
    ("dtype", "unseen", "step"),
    [(np.int64, 0, "Identity"), (np.int32, 0, "Cast<to=7>"), (np.int64, -1, "Identity")],
)
def test_a_key_map_and_its_table_are_a_hashed_table(convert, repo, dtype, unseen, step):
    keys = np.arange(49) * 20 + 3
    rows = np.full(1000, unseen, dtype)
    rows[keys] = np.arange(49) + 1 + unseen
    model = convert(f"r = Gather(rows, ids) i = {step}(r) y = Gather(item, i)", rows=rows)
    assert "item: 49 rows 4 wide, hashed" in model.printed
    assert largest_constant(repo) < 50
    model.check(ids=[*keys, -997])
    assert model.unknown == 0
    model.check(ids=[4, -1])
    assert_array_equal(model.infer(ids=[1000, 2**62]), TABLE[[unseen, unseen]])
    assert model.unknown == 4


@pytest.mark.parametrize(
    "nodes",
    [
        "r = Gather(item, ids) t = Transpose(item) y = MatMul(r, t)",
        "all = Concat<axis=0>(item, top) r = Gather(all, ids) t = Transpose(top) y = MatMul(r, t)",
    ],
    ids=["whole", "part"],
)
def test_a_tied_table_is_printed_and_noted(convert, repo, nodes):
    model = convert(nodes, outputs="float[N,M] y", top=weights(3, 4))
    assert "whose weights also stay in the graph: item" in model.printed
    assert read_notes(repo / "m/1").tied_tables == ("item",)
    model.check(ids=IDS)


def test_the_export_of_max_norm_is_refused(convert):
    with pytest.raises(InputError, match="writes into a copy of its table item"):
        convert(
            "r = Gather(item, ids) s = Tanh(r) i = Unsqueeze(ids, a1) t = ScatterND(item, i, s) "
            "y = Gather(t, ids)"
        )


def test_a_float16_graph_gets_float16_rows(convert):
    model = convert(
        "r = Gather(half, ids) p = MatMul(r, square) y = Cast<to=1>(p)",
        half=CONSTANTS["half"],
        square=weights(4, 4).astype(np.float16),
    )
    assert model.batched
    assert model.tables["half"].dtype == "fp16"
    model.check(2e-3, ids=IDS)


def test_a_table_that_gives_another_its_index_stays(convert):
    model = convert(
        "s = Gather(sizes, ids) i = Cast<to=7>(s) y = Gather(item, i)", sizes=np.float32([3, 9, 1])
    )
    assert list(model.tables) == ["item"]
    assert_allclose(model.infer(ids=[1, 2]), source_outputs(model.model, {"ids": [1, 2]})["y"])
