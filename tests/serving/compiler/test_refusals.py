"""A graph that a program could get wrong is not compiled, and the reason names its node."""

import functools

import numpy as np
import pytest
from onnx import TensorProto, helper, parser

from serving.compiler.lowering import lower
from serving.compiler.program import Program, ShapeMismatch
from serving.compiler.values import Unsupported
from serving.convert.graph import Builder
from tests.support.compiled import TARGETS, assert_same_outputs, compiled, model_of, reference

INPUTS = {"x": np.arange(12, dtype=np.float32).reshape(3, 4), "ids": np.arange(3)}
ONE, WEIGHT = np.ones((), np.float32), np.ones((4, 4), np.float32)


def sizes(*values):
    return np.array(values, np.int64)


def rows(op):
    return op("Gather", op("Shape", "x"), sizes(0))


REFUSED = {
    "ReduceSum .* works along the batch's axis": lambda op: op("ReduceSum", "x", sizes(-2)),
    "ReduceMean .* names no axes": lambda op: op("ReduceMean", "x"),
    "Softmax .* works along": lambda op: op("Softmax", "x", axis=0),
    "Concat .* works along": lambda op: op("Concat", "x", "x", axis=0),
    "Slice .* works along": lambda op: op("Slice", "x", sizes(0), sizes(1000)),
    "Slice .* runs backwards": lambda op: op("Slice", "x", *map(sizes, (-1, -9, 1, -1))),
    "Gather .* works along": lambda op: op("Gather", "x", sizes(0)),
    "Gather .* input 1 that is not constant": lambda op: op("Gather", WEIGHT, "ids"),
    "Gather .* fails on one row": lambda op: op("Gather", "x", sizes(4), axis=1),
    "Tile .* works along": lambda op: op("Tile", "x", sizes(2, 1)),
    "Neg .* does not start with the rows": lambda op: op("Neg", op("Transpose", "x")),
    "Unsqueeze .* works along": lambda op: op("Unsqueeze", "x", sizes(0)),
    "Squeeze .* names no axes": lambda op: op("Squeeze", "x"),
    "output .* does not start with the rows": lambda op: op("Transpose", "x"),
    "Reshape .* mixes rows": lambda op: op("Reshape", "x", sizes(4, -1)),
    "Flatten .* mixes rows": lambda op: op("Flatten", op("Transpose", "x"), axis=0),
    "Reshape .* fixed number of rows": lambda op: op("Reshape", "x", sizes(3, 4)),
    "Einsum .* works along": lambda op: op("Einsum", "x", "x", equation="bi,bj->ij"),
    "Einsum .* is no product": lambda op: op("Einsum", "x", WEIGHT, equation="bi,ii->b"),
    "ReduceSum .* sums integers": lambda op: op(
        "ReduceSum", op("Unsqueeze", "ids", sizes(1)), sizes(1)
    ),
    "Clip .* type int64": lambda op: op("Clip", "ids", np.array(0), np.array(999)),
    "Max .* type int64": lambda op: op("Max", "ids", np.array(0)),
    "Cast .* follows a Cast": lambda op: op(
        "Cast", op("Add", op("Cast", "x", to=TensorProto.INT64), sizes(0)), to=TensorProto.INT32
    ),
    "Ceil .* last bits": lambda op: op("Ceil", op("Pow", "x", np.array(3, np.float32))),
    "DequantizeLinear .* not among": lambda op: op(
        "MatMul", "x", op("DequantizeLinear", WEIGHT.astype(np.int8), ONE)
    ),
    "Neg .* values to over": lambda op: functools.reduce(
        lambda x, _: op("Neg", x), range(20), op("Tile", "x", sizes(1, 2**18))
    ),
    "Add .* 4,000,000 values": lambda op: op(
        "Add", op("Unsqueeze", "x", sizes(2)), np.ones(10**6, np.float32)
    ),
    "Reshape .* fails on one row": lambda op: op("Reshape", "x", sizes(-1, 8)),
    "Expand .* broadcasts along": lambda op: op("Expand", "x", sizes(2, 1, 1)),
    "Add .* broadcasts along": lambda op: op("Add", "ids", op("Unsqueeze", "ids", sizes(1))),
    "Mul .* broadcasts along": lambda op: op("Mul", "x", np.ones((3, 4), np.float32)),
    "MatMul .* works along": lambda op: op("MatMul", "x", "x"),
    "Gemm .* works along": lambda op: op("Gemm", "x", WEIGHT, transA=1),
    "Gemm .* alpha": lambda op: op("Gemm", "x", WEIGHT, alpha=2.0),
    "MatMul .* not finite": lambda op: op("MatMul", "x", WEIGHT * np.inf),
    "Add .* number of rows": lambda op: op("Add", "ids", rows(op)),
    "Cast .* number of rows": lambda op: op("Cast", rows(op), to=TensorProto.FLOAT),
    "Equal .* number of rows": lambda op: op("Equal", rows(op), sizes(1)),
    "Less .* number of rows": lambda op: op("Less", rows(op), sizes(100)),
    "Mod .* not positive": lambda op: op("Mod", "ids", sizes(0)),
    "Div .* not constant": lambda op: op("Div", "ids", "ids"),
    "Floor .* last bits": lambda op: op("Floor", op("Add", op("Log", "x"), ONE)),
    "Cast .* last bits": lambda op: op("Cast", op("MatMul", "x", WEIGHT), to=TensorProto.INT64),
    "Cast .* float16": lambda op: op("Cast", "x", to=TensorProto.FLOAT16),
    "Dropout .* training": lambda op: op(
        "Dropout", "x", ONE / 2 * np.ones((), "f"), np.array(True)
    ),
    "RandomNormal .* not among": lambda op: op("Add", "x", op("RandomNormal", shape=[4])),
    "Erf .* not among": lambda op: op("Erf", "x"),
    "output .* not start with": lambda op: op("Shape", "x"),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_the_reason_is_given(reason):
    graph = Builder()
    with pytest.raises(Unsupported, match=f"^its {reason}"):
        compiled(model_of(graph, INPUTS, [REFUSED[reason](graph.op)]))


@pytest.mark.parametrize(
    ("shape", "reason"),
    [([3, 4], "fixed number of rows"), (["rows", "length"], "not fixed"), (None, "no declared")],
)
def test_an_input_must_have_open_rows_and_no_other_open_size(shape, reason):
    graph = Builder()
    model = model_of(graph, INPUTS, [graph.op("Neg", "x")])
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", TensorProto.FLOAT, shape))
    with pytest.raises(Unsupported, match=f"its input x has .*{reason}"):
        compiled(model)


def test_a_squeeze_of_every_axis_is_compiled_only_for_several_rows():
    graph = Builder()
    model = model_of(graph, INPUTS, [graph.op("Squeeze", graph.op("Unsqueeze", "x", sizes(1, 3)))])
    program = Program(lower(model, next(iter(TARGETS.values())), fewest_rows=2))
    assert_same_outputs(program.run(INPUTS), reference(model, INPUTS))
    with pytest.raises(ShapeMismatch):
        program.run({"x": INPUTS["x"][:1]})


def test_an_old_opset_keeps_its_own_meanings():
    graph, inputs = Builder(), {"x": np.float32([[[1, 2], [3, np.inf]], [[0, 5], [-np.inf, 1]]])}
    clipped = graph.op("Clip", "x", max=4.0)
    outputs = [
        clipped,
        graph.op("Softmax", clipped),
        graph.op("Slice", "x", starts=[1], ends=[2], axes=[2]),
    ]
    model = model_of(graph, inputs, outputs, opset=9)
    assert_same_outputs(compiled(model).run(inputs), reference(model, inputs))


def test_a_branch_may_not_hide_an_outer_value():
    model = parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        g (float[rows, 4] x) => (float[rows, 4] y) <float w = {1}, bool yes = {1}> {
            chosen = If(yes) <
                then_branch = a () => (float[rows, 4] p) <float w = {10}> { p = Mul(x, w) },
                else_branch = b () => (float[rows, 4] q) { q = Neg(x) }
            >
            y = Add(chosen, w)
        }
    """)
    with pytest.raises(Unsupported, match="its If has a branch that reuses a value's name"):
        compiled(model)
