"""Making a graph fail on an index that is out of range, whichever provider runs it.

On a CPU, ONNX Runtime refuses such an index. Its CUDA kernels cannot: they read zeros, skip the
element, or read outside the tensor. But every provider checks a Reshape's sizes on the host. So
each indexing node waits for a Reshape of one value to [1 + the number of bad indices].
"""

import itertools
from collections.abc import Collection
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, inliner, numpy_helper

from serving.scoring.onnx_cpu import INDEX_CHECK
from serving.scoring.onnx_edits import attribute, is_op, nested_graphs

_ALONG_AN_AXIS = ("Gather", "GatherElements", "Scatter", "ScatterElements")
_ALONG_LEADING_AXES = ("GatherND", "ScatterND")
# For the operators whose inputs' values decide an output's size, the first of those inputs.
_SIZED_BY = dict.fromkeys(
    ("NonZero", "Unique", "Range", "ConstantOfShape", "If", "Loop"), 0
) | dict.fromkeys(
    ("Compress", "Slice", "Reshape", "Expand", "Tile", "TopK", "Pad", "Split", "OneHot"), 1
)


def with_index_checks(
    model: onnx.ModelProto, *, fixed_sizes: bool, trusted: Collection[str] = ()
) -> onnx.ModelProto | None:
    """Return the model with a check before each index that could be bad, or None if none could.

    With `fixed_sizes`, the inputs differ in size only by their rows. The values of the
    `trusted` inputs are good indices. Other indices that no request changes are checked at load.
    """
    model = inliner.inline_local_functions(model) if model.functions else model
    varying = _varying(model.graph, fixed_sizes, trusted)
    if fixed_sizes and _is_sized_by(model.graph, varying):
        return with_index_checks(model, fixed_sizes=False, trusted=trusted)
    sizes = {} if fixed_sizes else _known_sizes(model)

    def could_be_bad(node: onnx.NodeProto) -> bool:
        if not is_op(node, *_ALONG_AN_AXIS, *_ALONG_LEADING_AXES):
            return False
        if node.input[1] in varying or fixed_sizes:
            return node.input[1] in varying
        known = sizes.get(node.input[0])
        return not (known and node.op_type in _ALONG_AN_AXIS and known[attribute(node, "axis", 0)])

    numbers = itertools.count()
    for graph in reversed(list(nested_graphs(model.graph))):  # An edit copies the graphs within.
        edited = onnx.GraphProto()
        for node in graph.node:
            if could_be_bad(node):
                _add_check(edited, node, f"{node.name}/{INDEX_CHECK}_{next(numbers)}")
            edited.node.append(node)
        del graph.node[:]
        graph.node.extend(edited.node)
    return model if next(numbers) else None


def _add_check(graph: onnx.GraphProto, node: onnx.NodeProto, name: str) -> None:
    """Add the nodes that check a node's indices, and make it read them from the last of those."""

    def op(kind: str, *inputs: str, **attributes: Any) -> str:
        own = f"{name}_{len(graph.node)}"
        graph.node.append(helper.make_node(kind, inputs, [own], own, **attributes))
        return own

    def constant(value: object) -> str:
        return op("Constant", value=numpy_helper.from_array(np.array(value, np.int64)))

    indices, shape = op("Cast", node.input[1], to=TensorProto.INT64), op("Shape", node.input[0])
    if node.op_type in _ALONG_AN_AXIS:
        size = op("Gather", shape, constant(attribute(node, "axis", 0)))
    else:
        first = constant([attribute(node, "batch_dims", 0)])
        axes = op("Gather", op("Shape", indices), constant([-1]))
        size = op("Slice", shape, first, op("Add", first, axes))
    too_low = op("Less", indices, op("Neg", size))
    bad = op("Or", too_low, op("Not", op("Less", indices, size)))
    count = op("ReduceSum", op("Cast", bad, to=TensorProto.FLOAT), keepdims=0)
    one_if_good = op("Add", op("Cast", count, to=TensorProto.INT64), constant([1]))
    zero = op("Gather", op("Reshape", constant([0]), one_if_good), constant(0))
    node.input[1] = op("Add", indices, zero)


def _varying(outer: onnx.GraphProto, fixed_sizes: bool, trusted: Collection[str]) -> set[str]:
    """Name the values that a request can change."""
    varying: set[str] = set()
    for graph in nested_graphs(outer):
        constants = {tensor.name for tensor in graph.initializer}
        varying |= {value.name for value in graph.input} - constants - set(trusted)
        for node in graph.node:
            if fixed_sizes and node.op_type in ("Shape", "Size"):
                continue
            if varying.intersection(node.input) or any(nested_graphs(node)):
                varying.update(node.output)
    return varying


def _is_sized_by(outer: onnx.GraphProto, values: set[str]) -> bool:
    """Say whether the size of some tensor follows from the elements of these values."""
    return any(
        values.intersection(node.input[_SIZED_BY[node.op_type] :])
        for graph in nested_graphs(outer)
        for node in graph.node
        if node.op_type in _SIZED_BY
    )


def _known_sizes(model: onnx.ModelProto) -> dict[str, list[int]]:
    """Return the shapes that follow from the inputs' own, with 0 for a size that is open."""
    unlabelled = onnx.ModelProto()
    unlabelled.CopyFrom(model)
    del unlabelled.graph.value_info[:]  # An exporter may have written its example's sizes there.
    del unlabelled.graph.output[:]
    graph = onnx.shape_inference.infer_shapes(unlabelled, data_prop=True).graph
    return {tensor.name: list(tensor.dims) for tensor in graph.initializer} | {
        value.name: [max(0, size.dim_value) for size in value.type.tensor_type.shape.dim]
        for value in (*graph.input, *graph.value_info)
    }
