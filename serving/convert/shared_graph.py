"""The builders of dense_shared.onnx, the dense part that does a shared call's common work once.

Inputs: `embeddings` [B, own widths], `shared` [R, shared widths] if any feature is shared, `dense`
[R, D] if it is shared and [B, D] otherwise, and `owners` [B], each row's request.

*Shared* values have a row for each of the R requests, and *own* values one for each of the B rows.
To *broadcast* a shared value is to repeat it for each row of its request. Nodes are named by the
order in which they are added, so changing that order changes the file's bytes.
"""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
import onnx
from onnx import TensorProto, helper

from embedding_backend.base.arrays import Array
from embedding_backend.store.schema import Schema
from serving.convert.graph import Builder, matrix
from serving.convert.weights import DenseWeights, Linear
from serving.protocol.packed import DENSE, EMBEDDINGS
from serving.repository.layout import ModelInfo
from serving.scoring.dense import REQUEST_OF_ROW, SHARED_EMBEDDINGS
from serving.scoring.onnx_edits import nested_graphs

# Operators that treat each row of a matrix alone when their other inputs are constants.
_ROW_WISE = frozenset(
    "Abs Add BatchNormalization Cast Clip DequantizeLinear Div Erf Exp Gelu Gemm Greater Identity "  # noqa: SIM905
    "IsNaN LeakyRelu Log MatMul Max Min Mul Neg PRelu QGemm QuantizeLinear Relu Sigmoid Sqrt Sub "
    "Tanh Where".split()
)


def shared_dlrm(weights: DenseWeights, schema: Schema, info: ModelInfo) -> onnx.ModelProto:
    """Build the shared graph of a DLRM from its weights.

    These run once a request: the bottom MLP if `dense` is shared, the products among shared
    vectors, and the shared values' part of the next layer.
    """
    graph = Builder()
    bottom = graph.mlp(graph.transform(DENSE, info.transform), weights.bottom)
    # Vector 0 is the bottom MLP's output.
    is_shared = np.array([info.shared_dense, *_shared_mask(schema, info)])
    shared_parts, own_parts = _place_bottom(bottom, info)
    if info.shared_features:
        shared_parts.append(SHARED_EMBEDDINGS)
    own_parts.append(EMBEDDINGS)
    shared = graph.concat(shared_parts)
    own = graph.concat(own_parts)
    broadcast = _broadcast(graph, shared)

    if weights.has_products:
        width, vectors = weights.width, len(is_shared)
        first, second = np.triu_indices(vectors, weights.first_diagonal)
        both = is_shared[first] & is_shared[second]  # for each product
        count = int(is_shared.sum())
        # Each vector's position once the shared ones are put first, and so each product's two.
        position = np.argsort(np.argsort(~is_shared, kind="stable"))
        low, high = np.sort([position[first], position[second]], axis=0)
        shared_parts, own_parts = _place_bottom(bottom, info)
        if both.any():
            picks = (low * count + high)[both]
            shared_parts.append(graph.products(shared, shared, width, count, count, picks))
        # Any other product is of an own vector, `high`, with a vector of either kind.
        picks = ((high - count) * vectors + low)[~both]
        everything = graph.concat([broadcast, own])
        own_parts.append(graph.products(own, everything, width, vectors - count, vectors, picks))
        if shared_parts:
            mask = np.concatenate([np.full(width, info.shared_dense), both])
            x = _split_linear(
                graph, weights.top[0], graph.concat(shared_parts), graph.concat(own_parts), mask
            )
        else:  # There is one shared vector, and it has no product with itself.
            x = graph.linear(graph.concat(own_parts), weights.top[0])
    elif weights.cross:
        mask = is_shared.repeat(weights.width)
        joined = _interleaved(graph, broadcast, own, mask)
        down = weights.cross[0].down
        no_bias = down[:, 0] * 0
        low_rank = _split_linear(graph, Linear(down, no_bias), shared, own, mask)
        x = graph.linear(graph.cross(joined, weights.cross, low_rank), weights.top[0])
    else:
        x = _split_linear(graph, weights.top[0], shared, own, is_shared.repeat(weights.width))
    graph.finish_top(x, weights.top)
    return graph.model(_inputs(schema, info))


def shared_any(model: onnx.ModelProto, schema: Schema, info: ModelInfo) -> onnx.ModelProto:
    """Build the shared graph from any dense graph.

    The row-wise operators that depend only on a shared `dense` run once a request.
    """
    result = onnx.ModelProto()
    result.CopyFrom(model)
    graph = result.graph
    added = Builder("ctrserve_shared")
    widths = [schema.tables[number].width for number in schema.feature_tables]
    renamed = {}
    if info.shared_features:
        broadcast = _broadcast(added, SHARED_EMBEDDINGS)
        mask = np.repeat(_shared_mask(schema, info), widths)
        renamed[EMBEDDINGS] = _interleaved(added, broadcast, EMBEDDINGS, mask)
    # Constants of rank 3 or more could move the rows off the first axis.
    constants = {"", *(tensor.name for tensor in graph.initializer if len(tensor.dims) <= 2)}
    once = {DENSE} if info.shared_dense else set()  # the values that have a row per request
    nested = len(list(nested_graphs(graph))) > 1
    for node in graph.node:
        inputs = set(node.input)
        if node.op_type == "Constant" and len(node.attribute[0].t.dims) <= 2:
            constants.update(node.output)
        elif not nested and inputs & once and inputs <= once | constants and _by_rows(node, once):
            once.update(node.output)
        else:
            # A nested graph may read a value that is not among its node's inputs.
            needed = once if nested else inputs & once
            for name in sorted(needed - renamed.keys()):
                renamed[name] = _broadcast(added, name)
            for reader in (node, *(n for inner in nested_graphs(node) for n in inner.node)):
                reader.input[:] = [renamed.get(name, name) for name in reader.input]
        added.nodes.append(node)
    graph.CopyFrom(
        helper.make_graph(
            added.nodes,
            "dense",
            _inputs(schema, info),
            graph.output,
            [*graph.initializer, *added.constants],
            sparse_initializer=graph.sparse_initializer,
        )
    )
    return result


def _place_bottom(bottom: str, info: ModelInfo) -> tuple[list[str], list[str]]:
    """Start a list of shared values and one of own values, with the bottom MLP's output in one."""
    if info.shared_dense:
        return [bottom], []
    return [], [bottom]


def _broadcast(graph: Builder, shared: str) -> str:
    return graph.op("Gather", shared, REQUEST_OF_ROW, axis=0)


def _split_linear(graph: Builder, layer: Linear, shared: str, own: str, mask: Array) -> str:
    """Add a linear layer in two halves. `mask` marks its input columns that `shared` holds."""
    shared_half = graph.linear(shared, Linear(layer.weight[:, mask], layer.bias))
    addend = _broadcast(graph, shared_half)
    return graph.op("Gemm", own, np.ascontiguousarray(layer.weight[:, ~mask]), addend, transB=1)


def _by_rows(node: onnx.NodeProto, once: set[str]) -> bool:
    """Tell whether a node treats each row of the values in `once` alone."""
    if node.op_type in ("Gemm", "MatMul", "QGemm"):
        transposed = any(a.name == "transA" and a.i for a in node.attribute)
        return not transposed and not once & set(node.input[1:])
    return node.op_type in _ROW_WISE


def _shared_mask(schema: Schema, info: ModelInfo) -> list[bool]:
    return [feature.name in info.shared_features for feature in schema.features]


def _interleaved(graph: Builder, broadcast: str, own: str, mask: Array) -> str:
    """Put columns back in the model's order. `mask` marks those that come from `broadcast`."""
    used = {broadcast: 0, own: 0}  # columns of each
    parts = []
    for is_shared, run in groupby(mask.tolist()):
        source = broadcast if is_shared else own
        start = used[source]
        used[source] += len(list(run))
        starts, ends, axes = np.array([start]), np.array([used[source]]), np.array([1])
        parts.append(graph.op("Slice", source, starts, ends, axes))
    return graph.concat(parts)


def _inputs(schema: Schema, info: ModelInfo) -> Sequence[onnx.ValueInfoProto]:
    """Declare the graph's inputs, without those that would have no column."""
    widths = np.array([schema.tables[number].width for number in schema.feature_tables])
    shared = int(widths[_shared_mask(schema, info)].sum())
    listed = [
        matrix(DENSE, info.dense_features, "requests" if info.shared_dense else "batch"),
        matrix(SHARED_EMBEDDINGS, shared, "requests"),
        matrix(EMBEDDINGS, schema.width - shared),
    ]
    filled = [value for value in listed if value.type.tensor_type.shape.dim[1].dim_value]
    return [*filled, helper.make_tensor_value_info(REQUEST_OF_ROW, TensorProto.INT64, ["batch"])]
