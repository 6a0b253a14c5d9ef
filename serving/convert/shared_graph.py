"""dense_shared.onnx: the dense part for shared calls, with per-request work done once.

Inputs: `embeddings` [B, own widths], `shared` [R, shared widths] if any feature is shared, `dense`
[R, D] if it is shared and [B, D] otherwise, and `owners` [B], each row's request.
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
    """The bottom MLP, the products among shared vectors, and their part of the next layer."""
    graph, width = Builder(), weights.width
    bottom = graph.mlp(graph.transform(DENSE, info.transform), weights.bottom)
    # Vector 0 is the bottom MLP's output.
    is_shared = np.array([info.shared_dense, *_shared_mask(schema, info)])
    common = graph.concat(
        [bottom] * info.shared_dense + [SHARED_EMBEDDINGS] * bool(info.shared_features)
    )
    own = graph.concat([bottom] * (not info.shared_dense) + [EMBEDDINGS])
    spread = graph.op("Gather", common, REQUEST_OF_ROW, axis=0)

    def split_linear(layer: Linear, once: str, each: str, columns: Array, rest: Array) -> str:
        partial = graph.linear(once, Linear(layer.weight[:, columns], layer.bias))
        addend = graph.op("Gather", partial, REQUEST_OF_ROW, axis=0)
        return graph.op("Gemm", each, np.ascontiguousarray(layer.weight[:, rest]), addend, transB=1)

    if weights.has_products:
        first, second = np.triu_indices(len(is_shared), weights.first_diagonal)
        both = is_shared[first] & is_shared[second]
        count = int(is_shared.sum())
        place = np.argsort(np.argsort(~is_shared, kind="stable"))  # with the shared ones first
        low, high = np.sort([place[first], place[second]], axis=0)
        once, each = [bottom] * info.shared_dense, [bottom] * (not info.shared_dense)
        if both.any():
            once.append(
                graph.products(common, common, width, count, count, (low * count + high)[both])
            )
        picks = ((high - count) * len(place) + low)[~both]
        everything = graph.concat([spread, own])
        each.append(graph.products(own, everything, width, len(place) - count, len(place), picks))
        mask = np.concatenate([np.full(width, info.shared_dense), both])
        if not once:  # one shared vector, which has no product of its own
            x = graph.linear(graph.concat(each), weights.top[0])
        else:
            x = split_linear(weights.top[0], graph.concat(once), graph.concat(each), mask, ~mask)
    else:
        mask = is_shared.repeat(width)
        if not weights.cross:
            x = split_linear(weights.top[0], common, own, mask, ~mask)
        else:
            joined = _interleaved(graph, spread, own, mask)
            down = weights.cross[0].down
            low_rank = split_linear(Linear(down, down[:, 0] * 0), common, own, mask, ~mask)
            x = graph.linear(graph.cross(joined, weights.cross, low_rank), weights.top[0])
    graph.finish_top(x, weights.top)
    return graph.model(_inputs(schema, info))


def shared_any(model: onnx.ModelProto, schema: Schema, info: ModelInfo) -> onnx.ModelProto:
    """For any graph: the row-wise operators that depend only on a shared `dense` run once."""
    result = onnx.ModelProto()
    result.CopyFrom(model)
    graph, added = result.graph, Builder("ctrserve_shared")
    widths = [schema.tables[number].width for number in schema.feature_tables]
    renamed = {}
    if info.shared_features:
        spread = added.op("Gather", SHARED_EMBEDDINGS, REQUEST_OF_ROW, axis=0)
        mask = np.repeat(_shared_mask(schema, info), widths)
        renamed[EMBEDDINGS] = _interleaved(added, spread, EMBEDDINGS, mask)
    # Constants of rank 3 or more could move the rows off the first axis.
    constants = {"", *(tensor.name for tensor in graph.initializer if len(tensor.dims) <= 2)}
    once = {DENSE} if info.shared_dense else set()
    nested = len(list(nested_graphs(graph))) > 1
    for node in graph.node:
        inputs = set(node.input)
        if node.op_type == "Constant" and len(node.attribute[0].t.dims) <= 2:
            constants.update(node.output)
        elif not nested and inputs & once and inputs <= once | constants and _by_rows(node, once):
            once.update(node.output)
        else:
            for name in sorted((once if nested else inputs & once) - renamed.keys()):
                renamed[name] = added.op("Gather", name, REQUEST_OF_ROW, axis=0)
            for reader in (node, *(n for inner in nested_graphs(node) for n in inner.node)):
                reader.input[:] = [renamed.get(name, name) for name in reader.input]
        added.nodes.append(node)
    graph.CopyFrom(
        helper.make_graph(
            *(added.nodes, "dense", _inputs(schema, info), graph.output),
            [*graph.initializer, *added.constants],
            sparse_initializer=graph.sparse_initializer,
        )
    )
    return result


def _by_rows(node: onnx.NodeProto, once: set[str]) -> bool:
    if node.op_type in ("Gemm", "MatMul", "QGemm"):
        transposed = any(a.name == "transA" and a.i for a in node.attribute)
        return not transposed and not once & set(node.input[1:])
    return node.op_type in _ROW_WISE


def _shared_mask(schema: Schema, info: ModelInfo) -> list[bool]:
    return [feature.name in info.shared_features for feature in schema.features]


def _interleaved(graph: Builder, spread: str, own: str, mask: Array) -> str:
    """Columns back in the model's order; `mask` marks those that come from `spread`."""
    used, parts = [0, 0], []
    for shared, run in groupby(mask.tolist()):
        start = used[shared]
        used[shared] += len(list(run))
        span = (np.array([start]), np.array([used[shared]]), np.array([1]))
        parts.append(graph.op("Slice", spread if shared else own, *span))
    return graph.concat(parts)


def _inputs(schema: Schema, info: ModelInfo) -> Sequence[onnx.ValueInfoProto]:
    widths = np.array([schema.tables[number].width for number in schema.feature_tables])
    shared = int(widths[_shared_mask(schema, info)].sum())
    listed = [
        matrix(DENSE, info.dense_features, "requests" if info.shared_dense else "batch"),
        matrix(SHARED_EMBEDDINGS, shared, "requests"),
        matrix(EMBEDDINGS, schema.width - shared),
    ]
    filled = [value for value in listed if value.type.tensor_type.shape.dim[1].dim_value]
    return [*filled, helper.make_tensor_value_info(REQUEST_OF_ROW, TensorProto.INT64, ["batch"])]
