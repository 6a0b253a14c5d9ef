"""`shared = true` on a whole graph's inputs."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from embedding_backend import InputError
from serving import Engine, convert_module
from serving.convert.named.shared import pipeline
from tests.support.exports import check_conversion
from tests.support.graphs import source_outputs, weights
from tests.support.shared_calls import infer_unrepeated, sharing

INPUTS = "int64[N] ids, int64[N,L] history"
POOLED = """
    rows = Gather(item, history)
    user = ReduceSum<keepdims = 0>(rows, a1)
    own = Gather(item, ids)
"""
PRODUCT = POOLED + "y = Mul(user, own)"
ATTENTION = """
    h = Gather(item, history)
    target = Gather(item, ids)
    query = Unsqueeze(target, a1)
    shape = Shape(h)
    q = Expand(query, shape)
    difference = Sub(q, h)
    product = Mul(q, h)
    pairs = Concat<axis = -1>(%s)
    hidden = MatMul(pairs, first)
    active = Tanh(hidden)
    scores = MatMul(active, second)
    weighted = Mul(h, scores)
    y = ReduceSum<keepdims = 0>(weighted, a1)
"""


def spec(*names):
    return "".join(f"[inputs.{name}]\nshared = true\n" for name in names)


def call_of(rows, length=3):
    rng = np.random.default_rng([rows, length])
    return {"ids": rng.integers(-50, 50, rows), "history": rng.integers(-50, 50, (1, length))}


def check(converted, call):
    """Compare a shared call with ONNX Runtime on the whole graph, with the shared row repeated."""
    repeated = converted.engine.named.signature.repeated(call)
    (expected,) = source_outputs(converted.model, repeated).values()
    for outputs in (infer_unrepeated(converted.engine, call), converted.engine.infer(repeated)):
        assert outputs["y"].shape == expected.shape
        np.testing.assert_allclose(outputs["y"], expected, atol=1e-5, rtol=1e-5)


def operators(repo, stage):
    graph = onnx.load(repo / "m" / "1" / f"{stage}_dense.onnx").graph
    return [node.op_type for node in graph.node]


def weight_shapes(repo, stage):
    graph = onnx.load(repo / "m" / "1" / f"{stage}_dense.onnx").graph
    return [list(each.dims) for each in graph.initializer if len(each.dims) == 2]


def test_a_tower_of_shared_inputs_runs_once(convert, repo):
    nodes = POOLED + "hidden = MatMul(user, tower) active = Tanh(hidden) y = Mul(active, own)"
    converted = convert(nodes, INPUTS, spec=spec("history"), tower=weights(4, 4))
    assert "may be given as one row: history" in converted.printed
    check(converted, call_of(9))
    assert {"MatMul", "Tanh"} <= set(operators(repo, "once")) - set(operators(repo, "rows"))


@pytest.mark.parametrize(
    "layer",
    [
        "y = Gemm<transB = 1, alpha = 0.5, beta = 2.0>(x, wide, bias)",
        "row = Unsqueeze(bias, a0) y = Gemm(x, tall, row)",
        "z = MatMul(x, tall) y = Add(bias, z)",
        "z = Cast<to = 1>(x) y = MatMul(z, tall)",
        "z = BatchNormalization(x, scale, shift, shift, scale) y = MatMul(z, tall)",
    ],
)
def test_a_first_layer_over_shared_and_own_columns_is_split(convert, repo, layer):
    constants = {"wide": weights(3, 12), "tall": weights(12, 3), "bias": weights(3)}
    constants |= {"scale": np.abs(weights(12)) + 1, "shift": weights(12, seed=1)}
    nodes = POOLED + "square = Mul(user, user) x = Concat<axis = 1>(user, own, square)" + layer
    converted = convert(nodes, INPUTS, "float[N,3] y", spec=spec("history"), **constants)
    check(converted, call_of(9))
    assert (weight_shapes(repo, "once"), weight_shapes(repo, "rows")) == ([[8, 3]], [[4, 3]])


def test_ids_that_are_joined_before_one_lookup_are_looked_up_apart(convert, repo):
    nodes = """
        fields = Concat<axis = 1>(user, ad)
        index = Add(fields, offsets)
        rows = Gather(item, index)
        x = Flatten(rows)
        y = MatMul(x, layer)
    """
    constants = {"offsets": np.arange(5) * 10, "layer": weights(20, 4)}
    example = {"user": np.ones((4, 3), int), "ad": np.arange(8).reshape(4, 2)}
    inputs = "int64[N,3] user, int64[N,2] ad"
    converted = convert(nodes, inputs, spec=spec("user"), example=example, **constants)
    call = {"user": np.array([[7, 8, 9]]), "ad": np.arange(10).reshape(5, 2)}
    check(converted, call)
    assert converted.engine.named.id_counts(call).sum() == 3 + 10
    assert weight_shapes(repo, "rows") == [[8, 4]]


@pytest.mark.parametrize(
    "parts", ["q, h, difference, product", "product, q", "h, product", "difference, product, q"]
)
def test_target_attention_copies_no_history(convert, repo, parts):
    constants = {"first": weights(4 * len(parts.split()), 5) / 4, "second": weights(5, 1)}
    converted = convert(ATTENTION % parts, INPUTS, spec=spec("history"), **constants)
    for rows, length in [(2, 1), (4, 4), (9, 50), (700, 50)]:
        check(converted, call_of(rows, length))
    assert "ReduceSum" not in operators(repo, "rows")
    if "h" in parts.split(", ") or "difference" not in parts:
        assert not {"Expand", "Tile", "Sub"} & set(operators(repo, "rows"))


def test_an_empty_history_gives_what_the_graph_does(convert):
    constants = {"first": weights(8, 5), "second": weights(5, 1)}
    converted = convert(ATTENTION % "h, product", INPUTS, spec=spec("history"), **constants)
    check(converted, call_of(3, 0))


@pytest.mark.parametrize(
    "step",
    [
        "u = Softmax<axis = 0>(user)",
        "u = CumSum(user, i0)",
        "t = ReduceSum(user, a0) u = Add(t, user)",
        "s = Shape(user) n = Gather(s, i0) f = Cast<to = 1>(n) u = Div(user, f)",
        "s = Shape(ids) n = Gather(s, i0) r = Range(i0, n, i1) f = Cast<to = 1>(r) "
        "c = Unsqueeze(f, a1) u = Add(user, c)",
        "t = Transpose(user) g = MatMul(t, user) u = MatMul(user, g)",
    ],
)
def test_a_step_that_sees_the_other_rows_sees_them_all(convert, step):
    converted = convert(f"{POOLED} {step} y = Add(u, own)", INPUTS, spec=spec("history"))
    assert not converted.batched
    for rows in (2, 5, 12, 31):
        check(converted, call_of(rows))


@pytest.mark.parametrize(
    "step",
    [
        "m = Less(history, i0) f = Cast<to = 1>(m) c = CumSum(f, i0) u = ReduceSum(c, a1)",
        "s = Shape(user) n = Gather(s, i0) r = Range(i0, n, i1) early = Less(r, many) "
        "f = Cast<to = 1>(early) c = Unsqueeze(f, a1) u = Mul(user, c)",
        "s = Shape(history) n = Gather(s, i1) rare = Equal(n, odd) "
        "u = If(rare) <then_branch = a () => (float[N,4] x) { x = CumSum(user, i0) }, "
        "else_branch = b () => (float[N,4] z) { z = Identity(user) }>",
    ],
)
def test_a_step_that_sees_the_other_rows_only_for_rare_values_sees_them_all(convert, step):
    nodes, options = f"{POOLED} {step} y = Add(u, own)", {"flags": ["--unbatched"], "many": 40}
    check(convert(nodes, INPUTS, spec=spec("history"), odd=23, **options), call_of(50, 23))


def test_a_mask_that_hides_nothing_is_not_taken_for_one_along_the_rows(convert):
    """The batch is as long as the history, so one row's mask fits the shape of the whole batch."""
    nodes = """
        rows = Gather(item, history)
        own = Gather(item, ids)
        is_id = GreaterOrEqual(history, i0)
        mask = Cast<to = 1>(is_id)
        column = Reshape(mask, shape)
        masked = Mul(rows, column)
        user = ReduceSum<keepdims = 0>(masked, a1)
        y = Mul(user, own)
    """
    types = ("int64[6] ids, int64[6,6] history", "float[6,4] y")
    converted = convert(nodes, *types, spec=spec("history"), shape=np.int64([6, -1, 1]))
    check(converted, {"ids": np.arange(6), "history": np.array([[3, 4, 5, -1, -1, -1]])})


def test_a_length_of_one_is_broadcast_against_another_inputs(convert):
    nodes = (ATTENTION % "q, product").replace("Shape(h)", "Shape(tagged)")
    nodes = "tagged = Gather(item, tags)" + nodes.replace("Mul(h, scores)", "Identity(active)")
    constants = {"first": weights(8, 4), "second": weights(4, 1)}
    converted = convert(nodes, INPUTS + ", int64[N,K] tags", spec=spec("history"), **constants)
    check(converted, call_of(3, 1) | {"tags": np.ones((3, 5), int)})


def test_an_unbatched_graph_may_broadcast_an_own_input_of_one_row(convert):
    nodes = POOLED + "both = Add(user, context) total = ReduceSum(both, a0) y = Add(total, own)"
    converted = convert(nodes, INPUTS + ", float[M,4] context", spec=spec("history"))
    call = call_of(3) | {"context": weights(1, 4)}
    expected = source_outputs(converted.model, converted.engine.named.signature.repeated(call))
    np.testing.assert_allclose(converted.infer(**call), expected["y"], atol=1e-5)


def test_a_difference_of_timestamps_is_not_folded_into_them(convert):
    nodes = """
        own = Gather(item, ids)
        age = Sub(now, made)
        x = Concat<axis = 1>(now, made, age, own)
        y = MatMul(x, layer)
    """
    layer = weights(7, 4)
    layer[:2] *= 1e-6
    inputs = "int64[N] ids, float[N,1] now, float[N,1] made"
    converted = convert(nodes, inputs, spec=spec("now"), layer=layer)
    made = np.float32([[999_999], [999_998], [999_997]])
    check(converted, {"ids": np.arange(3), "now": np.float32([[1e6]]), "made": made})


@pytest.mark.parametrize(
    "step",
    [
        "short = Cast<to = 16>(rows) h = Cast<to = 1>(short)",
        "list = SplitToSequence<axis = 1>(rows) h = ConcatFromSequence<axis = 1>(list)",
        "s = Shape(tags) b = Slice(s, a0, a1) shape = Concat<axis = 0>(b, last, width) "
        "h = Reshape(rows, shape)",
    ],
    ids=["bfloat16", "a sequence", "the rows of an input with a length"],
)
def test_a_shared_value_stays_one_row_through(convert, repo, step):
    nodes = f"""
        rows = Gather(item, history)
        {step}
        active = Tanh(h)
        user = ReduceSum<keepdims = 0>(active, a1)
        own = Gather(item, ids)
        y = Mul(user, own)
    """
    inputs = INPUTS + ", int64[N,K] tags"
    converted = convert(nodes, inputs, spec=spec("history"), width=np.int64([4]))
    check(converted, call_of(5) | {"tags": np.ones((5, 2), int)})
    assert "Tanh" not in operators(repo, "rows")


def test_rows_that_are_merged_with_an_earlier_axis_are_repeated_in_that_order(convert, repo):
    nodes = """
        is_id = GreaterOrEqual(history, i0)
        by_step = Transpose(is_id)
        flat = Reshape(by_step, column)
        mask = Cast<to = 1>(flat)
        active = Tanh(mask)
        own = Gather(item, ids)
        length = Shape<start = 1>(history)
        copies = Concat<axis = 0>(length, a1)
        tiled = Tile(own, copies)
        product = Mul(active, tiled)
        shape = Concat<axis = 0>(length, last, width)
        steps = Reshape(product, shape)
        y = ReduceSum<keepdims = 0>(steps, a0)
    """
    constants = {"column": np.int64([-1, 1]), "width": np.int64([4])}
    converted = convert(nodes, INPUTS, spec=spec("history"), **constants)
    for rows, length in [(2, 1), (4, 4), (9, 20)]:
        check(converted, call_of(rows, length))
    assert "Tanh" not in operators(repo, "rows")


def test_attention_over_a_history_that_cannot_stay_one_row_is_not_rewritten(convert, repo):
    """Its weights for each item would be made for every row, which is far slower."""
    nodes = "all = Gather(item, history) h = Softmax<axis = 0>(all)" + (
        ATTENTION % "q, product"
    ).replace("h = Gather(item, history)", "")
    constants = {"first": weights(8, 5), "second": weights(5, 1)}
    check(convert(nodes, INPUTS, spec=spec("history"), **constants), call_of(3))
    assert [8, 5] in weight_shapes(repo, "rows")


def test_a_fixed_batch_in_a_constant_shape_does_not_repeat_a_shared_value(convert, repo):
    nodes = POOLED + "same = Reshape(user, shape) active = Tanh(same) y = Mul(active, own)"
    types = ("int64[4] ids, int64[4,3] history", "float[4,4] y")
    check(convert(nodes, *types, spec=spec("history"), shape=np.int64([4, 4])), call_of(4))
    assert "Tanh" not in operators(repo, "rows")


def test_an_output_of_shared_inputs_alone_has_every_row(convert):
    nodes = "a = Gather(item, ids) y = Identity(history)"
    converted = convert(nodes, INPUTS, "int64[N,L] y, float[N,4] a", spec=spec("history"))
    call = call_of(3)
    assert infer_unrepeated(converted.engine, call)["y"].tolist() == call["history"].tolist() * 3


def test_a_fixed_batch_takes_one_row_or_all(convert):
    inputs, outputs = "int64[6] ids, int64[6,3] history", "float[6,4] y"
    converted = convert(PRODUCT, inputs, outputs, spec=spec("history"))
    check(converted, call_of(6))
    with pytest.raises(InputError, match="history: it has 2 rows, but ids has 6; give it one"):
        converted.infer(ids=np.arange(6), history=np.ones((2, 3), int))


def test_an_example_may_be_a_shared_call(convert):
    check(convert(PRODUCT, INPUTS, spec=spec("history"), example=call_of(5)), call_of(2))


def test_a_shared_input_may_take_strings(convert):
    text = spec("history") + 'hash = "hex"\nbuckets = 50\n'
    converted, ids = convert(PRODUCT, INPUTS, spec=text), np.arange(3)
    outputs = infer_unrepeated(converted.engine, {"ids": ids, "history": [["a", "1f"]]})
    expected = source_outputs(converted.model, {"ids": ids, "history": np.array([[10, 31]] * 3)})
    np.testing.assert_allclose(outputs["y"], expected["y"], atol=1e-6)


def test_a_graph_whose_stages_do_not_match_it_repeats_shared_inputs_and_says_so(
    convert, monkeypatch
):
    monkeypatch.setattr(pipeline, "largest_difference", lambda *_: 0.5)
    converted, call = convert(PRODUCT, INPUTS, spec=spec("history")), call_of(4)
    assert "repeated on arrival" in converted.printed
    expected = source_outputs(converted.model, converted.engine.named.signature.repeated(call))
    np.testing.assert_allclose(converted.infer(**call), expected["y"], atol=1e-6)


@pytest.mark.parametrize(
    ("inputs", "shared", "message"),
    [
        (INPUTS, ["histroy"], "no such input; did you mean history"),
        (INPUTS, ["ids", "history"], "every input is shared"),
        ("int64[N] ids, int64[1,L] history", ["history"], "never has more than one row"),
    ],
)
def test_what_cannot_be_shared_is_refused(convert, repo, inputs, shared, message):
    with pytest.raises(InputError, match=message):
        convert(PRODUCT, inputs, spec=spec(*shared))
    assert not (repo / "m").exists()


def test_a_next_version_shares_the_same_inputs(convert):
    convert(PRODUCT, INPUTS, spec=spec("history"))
    with pytest.raises(InputError, match="shares history, but this version's spec shares no input"):
        convert(PRODUCT, INPUTS)
    check(convert(PRODUCT, INPUTS, spec=spec("history")), call_of(2))


class Bags(nn.Module):
    def __init__(self):
        super().__init__()
        self.tags, self.users = nn.EmbeddingBag(50, 4, mode="sum"), nn.Embedding(50, 4)

    def forward(self, tags, offsets, user):
        return (self.tags(tags, offsets) * self.users(user)).sum(1)


def test_a_module_with_flat_ids_shares_its_other_inputs_only(repo):
    module, tags, offsets = Bags(), torch.arange(7), torch.tensor([0, 2, 2, 6])
    example = {"tags": tags, "offsets": offsets, "user": torch.tensor([1, 2, 3, 4])}
    with pytest.raises(InputError, match="tags cannot be shared"):
        convert_module(module, example, repo, "m", spec=sharing("tags"))
    convert_module(module, example, repo, "m", spec=sharing("user"))
    call = {"tags": tags.numpy(), "offsets": np.array([0, 3, 4]), "user": np.array([9])}
    expected = module(tags, torch.tensor([0, 3, 4]), torch.tensor([9, 9, 9])).detach()
    outputs = infer_unrepeated(Engine.load(repo / "m"), call)
    np.testing.assert_allclose(outputs["output"], expected, atol=1e-5)


class Joined(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.top = nn.Embedding(50, 4), nn.Linear(8, 1)

    def forward(self, ids, history):
        return self.top(torch.cat([self.table(history).mean(1), self.table(ids)], 1))


class Encoded(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.bag = nn.Embedding(50, 8), nn.EmbeddingBag(50, 8)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, activation=torch.tanh, batch_first=True)

    def forward(self, ids, history):
        encoded = self.encoder(self.table(history), src_key_padding_mask=history == 0)
        return (torch.tanh(encoded.mean(1) + self.bag(history)) * self.table(ids),)


def test_torchs_self_attention_and_bag_over_a_history_run_once(tmp_path):
    rng = np.random.default_rng(0)

    def request(rows, length):
        history = rng.integers(1, 50, (rows, length))
        history[:, 4:] = 0
        return {"ids": rng.integers(0, 50, rows), "history": history}

    check_conversion(Encoded(), request, ["y"], tmp_path, "torchscript", shared=["history"])
    assert not {"Tanh", "Softmax", "Loop"} & set(operators(tmp_path / "repo", "rows"))


def test_a_modules_example_may_be_a_shared_call(repo):
    module = Joined()
    example = {"ids": torch.arange(5), "history": torch.tensor([[1, 2, 3]])}
    convert_module(module, example, repo, "m", spec=sharing("history"))
    outputs = infer_unrepeated(Engine.load(repo / "m"), {"ids": [7, 8], "history": [[4, 5]]})
    expected = module(torch.tensor([7, 8]), torch.tensor([[4, 5]] * 2)).detach()
    np.testing.assert_allclose(outputs["output"], expected, atol=1e-5)
