"""The builder of dense.onnx, which makes it node by node from the weights, with a dynamic batch.

Inputs `dense` [B, D] (raw values) and `embeddings` [B, sum of widths]; output `score` [B, 1].
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from embedding_backend.base.arrays import Array
from serving.convert.weights import Cross, DenseWeights, Linear
from serving.protocol.packed import DENSE, EMBEDDINGS, SCORE
from serving.scoring.onnx_edits import nested_graphs

OPSET, IR_VERSION = 17, 8


class Builder:
    """A graph under construction. A method that adds nodes returns the name of their output."""

    def __init__(self, prefix: str = "ctrserve") -> None:
        self._prefix = prefix
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []

    def op(self, kind: str, *inputs: str | Array, output: str = "", **attributes: Any) -> str:
        """Add a node. An input is an earlier output's name, or an array to store in the graph."""
        name = f"{self._prefix}_{kind.lower()}_{len(self.nodes)}"
        output = output or name
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        self.nodes.append(helper.make_node(kind, names, [output], name=name, **attributes))
        return output

    def linear(self, x: str, layer: Linear) -> str:
        return self.op("Gemm", x, layer.weight, layer.bias, transB=1)

    def concat(self, parts: Sequence[str]) -> str:
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=1)

    def mlp(self, x: str, layers: Sequence[Linear]) -> str:
        """Add linear layers, each followed by a ReLU."""
        for layer in layers:
            x = self.op("Relu", self.linear(x, layer))
        return x

    def transform(self, x: str, kind: str) -> str:
        """Add the transform of raw dense values: none, ln(max(x, 0) + 1), or ln(x + 3).

        Both logarithms read NaN as 0.
        """
        if kind == "none":
            return x
        if kind == "log1p":  # NaN is not greater than 0 either
            x = self.op("Where", self.op("Greater", x, _scalar(0)), x, _scalar(0))
            return self.op("Log", self.op("Add", x, _scalar(1)))
        x = self.op("Where", self.op("IsNaN", x), _scalar(0), x)
        return self.op("Log", self.op("Add", x, _scalar(3)))

    def products(
        self, left: str, right: str, width: int, lefts: int, rights: int, picks: Array
    ) -> str:
        """Add chosen dot products between each row's `lefts` vectors and its `rights` vectors.

        The product of left vector i and right vector j is `i * rights + j` in `picks`.
        """
        stacked = self.op("Reshape", left, np.array([-1, lefts, width]))
        other = (
            self.op("Reshape", right, np.array([-1, rights, width])) if right != left else stacked
        )
        table = self.op("MatMul", stacked, self.op("Transpose", other, perm=[0, 2, 1]))
        flat = self.op("Reshape", table, np.array([-1, lefts * rights]))
        # Gather would do, but it calls memcpy for each value and takes ten times as long.
        shape = self.op("Concat", self.op("Shape", flat, end=1), np.array([len(picks)]), axis=0)
        indices = self.op("Expand", picks[None].astype(np.int32), shape)
        return self.op("GatherElements", flat, indices, axis=1)

    def cross(self, joined: str, layers: Sequence[Cross], first_down: str | None = None) -> str:
        """Add cross layers. `first_down` is the first one's down-projection, if it is at hand."""
        x = joined
        for layer in layers:
            down = first_down or self.op("Gemm", x, layer.down, transB=1)
            x = self.op("Add", self.op("Mul", joined, self.linear(down, layer.up)), x)
            first_down = None
        return x

    def finish_top(self, first_output: str, top: Sequence[Linear]) -> None:
        """Add the rest of the top MLP, from its first layer's output before any ReLU to `score`."""
        x = first_output
        for layer in top[1:]:
            x = self.linear(self.op("Relu", x), layer)
        self.probability(x)

    def model(self, inputs: Sequence[onnx.ValueInfoProto]) -> onnx.ModelProto:
        """Return the finished model, whose one output is `score`."""
        return helper.make_model(
            helper.make_graph(self.nodes, "dense", inputs, [matrix(SCORE, 1)], self.constants),
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=IR_VERSION,
            producer_name="ctrserve",
        )

    def probability(self, logit: str) -> str:
        """Add the sigmoid that turns a logit into `score`."""
        # ONNX Runtime's Sigmoid is an approximation whose relative error is large near 0,
        # which is where click probabilities lie.
        odds_against = self.op("Exp", self.op("Neg", logit))
        return self.op("Reciprocal", self.op("Add", odds_against, _scalar(1)), output=SCORE)

    def _constant(self, value: Array) -> str:
        name = f"{self._prefix}_constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.array(value, order="C"), name))
        return name


def build_graph(weights: DenseWeights, features: int, transform: str) -> onnx.ModelProto:
    """Build the dense part of a DLRM that has `features` sparse features."""
    graph = Builder()
    width = weights.width
    vectors = features + 1  # with the bottom MLP's output
    bottom = graph.mlp(graph.transform(DENSE, transform), weights.bottom)
    x = graph.cross(graph.concat([bottom, EMBEDDINGS]), weights.cross)
    if weights.has_products:
        row, column = np.triu_indices(vectors, weights.first_diagonal)
        products = graph.products(x, x, width, vectors, vectors, row * vectors + column)
        x = graph.concat([bottom, products])
    graph.finish_top(graph.linear(x, weights.top[0]), weights.top)
    return graph.model(
        [matrix(DENSE, weights.dense_features), matrix(EMBEDDINGS, features * width)]
    )


def standard_opset(model: onnx.ModelProto) -> int:
    """Return the version of ONNX's own operators that a model uses."""
    return next((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), 1)


def _scalar(value: float) -> Array:
    return np.array(value, np.float32)


def matrix(name: str, columns: int, rows: str = "batch") -> onnx.ValueInfoProto:
    """Declare a float32 input or output with a fixed width. `rows` names its first axis."""
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, [rows, columns])


def rename(outer: onnx.GraphProto, old: str, new: str) -> None:
    """Rename a value throughout a graph and the graphs nested in it."""
    for graph in nested_graphs(outer):
        for node in graph.node:
            for names in (node.input, node.output):
                names[:] = [new if name == old else name for name in names]
        values: list[onnx.ValueInfoProto | TensorProto]
        values = [*graph.input, *graph.output, *graph.value_info, *graph.initializer]
        for value in values:
            if value.name == old:
                value.name = new
