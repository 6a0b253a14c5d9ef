"""dense.onnx, built node by node from the weights, with a dynamic batch.

Inputs `dense` [B, D] (raw values) and `embeddings` [B, sum of widths]; output `score` [B, 1].
"""

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from embedding_backend.arrays import Array
from serving.convert.weights import DenseWeights, Linear

OPSET, IR_VERSION = 17, 8


class Builder:
    """Collects nodes. An input is an earlier node's name, or an array to store in the graph."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []

    def op(self, kind: str, *inputs: str | Array, output: str = "", **attributes: Any) -> str:
        output = output or f"ctrserve_{kind.lower()}_{len(self.nodes)}"
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        self.nodes.append(helper.make_node(kind, names, [output], name=output, **attributes))
        return output

    def linear(self, x: str, layer: Linear) -> str:
        return self.op("Gemm", x, layer.weight, layer.bias, transB=1)

    def transform(self, x: str, kind: str) -> str:
        if kind == "none":
            return x
        x = self.op("Where", self.op("IsNaN", x), _scalar(0), x)
        if kind == "log1p":
            return self.op("Log", self.op("Add", self.op("Relu", x), _scalar(1)))
        return self.op("Log", self.op("Add", x, _scalar(3)))

    def probability(self, logit: str) -> str:
        # ONNX Runtime's Sigmoid is an approximation whose relative error is large near 0,
        # which is where click probabilities lie.
        odds_against = self.op("Exp", self.op("Neg", logit))
        return self.op("Reciprocal", self.op("Add", odds_against, _scalar(1)), output="score")

    def _constant(self, value: Array) -> str:
        name = f"ctrserve_constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(value, name))
        return name


def build_graph(weights: DenseWeights, features: int, transform: str) -> onnx.ModelProto:
    graph = Builder()
    bottom = graph.transform("dense", transform)
    for layer in weights.bottom:
        bottom = graph.op("Relu", graph.linear(bottom, layer))
    x = joined = graph.op("Concat", bottom, "embeddings", axis=1)
    for cross in weights.cross:
        mixed = graph.linear(graph.op("Gemm", x, cross.down, transB=1), cross.up)
        x = graph.op("Add", graph.op("Mul", joined, mixed), x)
    if weights.has_products:
        x = graph.op("Concat", bottom, _pairs(graph, joined, features + 1, weights), axis=1)
    for layer in weights.top[:-1]:
        x = graph.op("Relu", graph.linear(x, layer))
    graph.probability(graph.linear(x, weights.top[-1]))

    inputs = [
        matrix("dense", weights.dense_features),
        matrix("embeddings", features * weights.width),
    ]
    return helper.make_model(
        helper.make_graph(graph.nodes, "dense", inputs, [matrix("score", 1)], graph.constants),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="ctrserve",
    )


def _pairs(graph: Builder, joined: str, vectors: int, weights: DenseWeights) -> str:
    stacked = graph.op("Reshape", joined, np.array([-1, vectors, weights.width]))
    products = graph.op("MatMul", stacked, graph.op("Transpose", stacked, perm=[0, 2, 1]))
    flat = graph.op("Reshape", products, np.array([-1, vectors * vectors]))
    row, column = np.triu_indices(vectors, weights.first_diagonal)
    return graph.op("Gather", flat, row * vectors + column, axis=1)


def _scalar(value: float) -> Array:
    return np.array(value, np.float32)


def matrix(name: str, columns: int) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", columns])
