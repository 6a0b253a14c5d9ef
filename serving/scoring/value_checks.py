"""Making a graph fail on a bad index or integer divisor, whichever provider runs it.

On a CPU, ONNX Runtime refuses an index that is out of range, and an integer divisor of zero. Its
CUDA kernels cannot: they read zeros, skip the element, read outside the tensor, or make up a
quotient. But every provider checks a Reshape's sizes on the host. So each such node waits for a
Reshape of one value to [1 + the number of bad values].
"""

import itertools
from collections.abc import Collection
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, inliner, numpy_helper

from serving.scoring.onnx_cpu import DIVISOR_CHECK, INDEX_CHECK
from serving.scoring.onnx_edits import attribute, in_order, is_op, nested_graphs

_ALONG_AN_AXIS = ("Gather", "GatherElements", "Scatter", "ScatterElements")
_ALONG_LEADING_AXES = ("GatherND", "ScatterND")
_DIVISIONS = ("Div", "Mod")
_INTEGERS = {kind for name, kind in TensorProto.DataType.items() if "INT" in name}
# For the operators whose inputs' values decide an output's size, the first of those inputs.
_SIZED_BY = dict.fromkeys(
    ("NonZero", "Unique", "Range", "ConstantOfShape", "If", "Loop"), 0
) | dict.fromkeys(
    ("Compress", "Slice", "Reshape", "Expand", "Tile", "TopK", "Pad", "Split", "OneHot"), 1
)


def with_value_checks(
    model: onnx.ModelProto, *, fixed_sizes: bool, trusted: Collection[str] = ()
) -> onnx.ModelProto | None:
    """Return the model with a check before each value that could be bad, or None if none could.

    With `fixed_sizes`, the inputs differ in size only by their rows. The values of the
    `trusted` inputs are good indices. Other values that no request changes are checked at load.
    """
    model = _as_it_runs(model)
    varying = _varying(model.graph, fixed_sizes, trusted)
    if fixed_sizes and _is_sized_by(model.graph, varying):
        fixed_sizes = False
        varying = _varying(model.graph, fixed_sizes, trusted)

    def has_varying_divisor(node: onnx.NodeProto) -> bool:
        return is_op(node, *_DIVISIONS) and node.input[1] in varying

    graphs = list(nested_graphs(model.graph))
    divides = any(has_varying_divisor(node) for graph in graphs for node in graph.node)
    inferred = _inferred(model) if divides or not fixed_sizes else model.graph
    sizes = {} if fixed_sizes else _known_sizes(inferred)
    types = [_integer_types(graph) for graph in nested_graphs(inferred)]

    def has_unsafe_index(node: onnx.NodeProto) -> bool:
        if not is_op(node, *_ALONG_AN_AXIS, *_ALONG_LEADING_AXES):
            return False
        if node.input[1] in varying or fixed_sizes:
            return node.input[1] in varying
        known = sizes.get(node.input[0])
        return not (known and node.op_type in _ALONG_AN_AXIS and known[attribute(node, "axis", 0)])

    numbers = itertools.count()
    # An edit copies the graphs within, so those come first.
    for graph, integer_types in reversed(list(zip(graphs, types, strict=True))):
        edited = onnx.GraphProto()
        for node in graph.node:
            if has_unsafe_index(node):
                _Check(edited, f"{node.name}/{INDEX_CHECK}_{next(numbers)}").add_for_indices(node)
            elif has_varying_divisor(node) and (
                typed := integer_types.keys() & {*node.input, *node.output}  # All have one type.
            ):
                check = _Check(edited, f"{node.name}/{DIVISOR_CHECK}_{next(numbers)}")
                check.add_for_divisor(node, integer_types[typed.pop()])
            edited.node.append(node)
        del graph.node[:]
        graph.node.extend(edited.node)
    return model if next(numbers) else None


class _Check:
    """The nodes that check one node's second input, which it then reads from the last of them."""

    def __init__(self, graph: onnx.GraphProto, name: str) -> None:
        self._graph, self._name = graph, name

    def add_for_indices(self, node: onnx.NodeProto) -> None:
        op, constant = self._op, self._constant
        indices, shape = op("Cast", node.input[1], to=TensorProto.INT64), op("Shape", node.input[0])
        if node.op_type in _ALONG_AN_AXIS:
            size = op("Gather", shape, constant(attribute(node, "axis", 0)))
        else:
            first = constant([attribute(node, "batch_dims", 0)])
            axes = op("Gather", op("Shape", indices), constant([-1]))
            size = op("Slice", shape, first, op("Add", first, axes))
        too_low = op("Less", indices, op("Neg", size))
        bad = op("Or", too_low, op("Not", op("Less", indices, size)))
        node.input[1] = self._unless(bad, indices)

    def add_for_divisor(self, node: onnx.NodeProto, element_type: int) -> None:
        divisor = self._op("Cast", node.input[1], to=TensorProto.INT64)
        bad = self._op("Equal", divisor, self._constant(0))
        node.input[1] = self._op("Cast", self._unless(bad, divisor), to=element_type)

    def _unless(self, bad: str, values: str) -> str:
        """Return a copy of int64 values, which fails to be made if any element of `bad` is true."""
        op, constant = self._op, self._constant
        count = op("ReduceSum", op("Cast", bad, to=TensorProto.FLOAT), keepdims=0)
        one_if_good = op("Add", op("Cast", count, to=TensorProto.INT64), constant([1]))
        zero = op("Gather", op("Reshape", constant([0]), one_if_good), constant(0))
        return op("Add", values, zero)

    def _op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        own = f"{self._name}_{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(kind, inputs, [own], own, **attributes))
        return own

    def _constant(self, value: object) -> str:
        return self._op("Constant", value=numpy_helper.from_array(np.array(value, np.int64)))


def _as_it_runs(model: onnx.ModelProto) -> onnx.ModelProto:
    """Inline a model's functions and sort its nodes, as ONNX Runtime will."""
    # The runtime reads a function with the model's opsets. The inliner would skip one with others.
    versions = {opset.domain: opset.version for opset in model.opset_import}
    for opset in (opset for function in model.functions for opset in function.opset_import):
        opset.version = versions.get(opset.domain, opset.version)
    model = inliner.inline_local_functions(model) if model.functions else model
    for graph in reversed(list(nested_graphs(model.graph))):
        nodes = in_order(list(graph.node))
        del graph.node[:]
        graph.node.extend(nodes)
    return model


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


def _inferred(model: onnx.ModelProto) -> onnx.GraphProto:
    """Return a copy of the graph, with the types and shapes that follow from the inputs' own."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    del copy.graph.value_info[:]  # An exporter may have written its example's sizes there.
    del copy.graph.output[:]
    # Inference is stricter than the runtime: a domain must be imported, and by the same name.
    nodes = [node for graph in nested_graphs(copy.graph) for node in graph.node]
    for node in nodes:
        if node.domain == "ai.onnx":
            node.domain = ""
    missing = {node.domain for node in nodes} - {"", *(opset.domain for opset in copy.opset_import)}
    copy.opset_import.extend(helper.make_opsetid(domain, 1) for domain in missing)
    return onnx.shape_inference.infer_shapes(copy, data_prop=True).graph


def _known_sizes(graph: onnx.GraphProto) -> dict[str, list[int]]:
    """Return the shapes of a graph's values, with 0 for a size that is open."""
    return {tensor.name: list(tensor.dims) for tensor in graph.initializer} | {
        value.name: [max(0, size.dim_value) for size in value.type.tensor_type.shape.dim]
        for value in (*graph.input, *graph.value_info)
    }


def _integer_types(graph: onnx.GraphProto) -> dict[str, int]:
    """Return the element types of those of a graph's values that are known to be integers."""
    values = (*graph.input, *graph.value_info, *graph.output)
    types = {value.name: value.type.tensor_type.elem_type for value in values}
    return {name: kind for name, kind in types.items() if kind in _INTEGERS}
