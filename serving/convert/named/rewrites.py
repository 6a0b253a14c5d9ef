"""Rewrites that bring each lookup into one form: a top-level Gather whose data is the table.

Each keeps the graph's results. They rest on one fact: a Gather along the first axis commutes with
whatever treats all rows alike, and with whatever only selects among its indices.
"""

import copy
from collections.abc import Iterable

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from embedding_backend.base.arrays import Array
from serving.convert.named.constants import Constants
from serving.convert.named.dependence import varying_values
from serving.convert.named.graph import EditedGraph, ValueType
from serving.scoring.onnx_cpu import EMPTY_CHECK
from serving.scoring.onnx_edits import attribute, is_op, nested_graphs

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)
_RECURRENCES = ("GRU", "LSTM", "DynamicQuantizeLSTM")
_SCALING_STEPS = {"Add": "shift", "Sub": "shift", "Mul": "scale", "Div": "scale"}


def reads_rows(node: NodeProto, constants: Constants) -> bool:
    """Tell whether a node is a Gather of a constant's rows, by an index that is not constant."""
    if not is_op(node, "Gather") or node.input[0] not in constants or node.input[1] in constants:
        return False
    return attribute(node, "axis", 0) in (0, -len(constants[node.input[0]].shape))


def fold_shapes(graph: EditedGraph, constants: Constants) -> None:
    """Replace the shape of each constant by its value, so that asking for it keeps no table."""
    for node in graph.nodes:
        if is_op(node, "Shape") and node.input[0] in constants:
            part = slice(attribute(node, "start"), attribute(node, "end"))
            shape = graph.new_constant(constants[node.input[0]].shape[part])
            node.CopyFrom(helper.make_node("Identity", [shape], node.output))
    constants.update()


def guard_recurrences(graph: EditedGraph) -> None:
    """Make each GRU and LSTM fail on an empty input, on which ONNX Runtime would abort."""

    def guarded(nodes: Iterable[NodeProto]) -> list[NodeProto]:
        result: list[NodeProto] = []
        for node in nodes:
            if node.op_type in _RECURRENCES:
                # The sizes stay as they are, but the last cannot be worked out if another is 0.
                shape = graph.new_constant([0, 0, -1])
                node.input[0] = graph.new_node(result, "Reshape", node.input[0], shape)
                result[-1].name = f"{EMPTY_CHECK}_{node.input[0]}"
            result.append(node)
        return result

    for node in graph.nodes:
        for body in reversed(list(nested_graphs(node))):  # Inner ones first, as nodes are copied.
            nodes = copy.deepcopy(guarded(body.node))
            del body.node[:]
            body.node.extend(nodes)
    graph.nodes = guarded(graph.nodes)


def hoist_from_subgraphs(graph: EditedGraph, constants: Constants) -> None:
    """Move lookups out of loops and branches, where their index is a selection of outer ids.

    An EmbeddingBag's loop then slices the rows of all its ids, rather than the ids themselves.
    """
    nodes: list[NodeProto] = []
    for node in graph.nodes:
        bodies = list(nested_graphs(node))
        for gather in [n for body in bodies for n in body.node if reads_rows(n, constants)]:
            if rows := _Hoist(graph, constants, bodies, gather.input[0], nodes).rows_of(
                gather.input[1]
            ):
                gather.CopyFrom(helper.make_node("Identity", [rows], gather.output))
        nodes.append(node)
    graph.nodes = nodes


class _Hoist:
    """The move of one table's Gather out of `bodies`. New top-level nodes go into `outer`."""

    def __init__(
        self,
        graph: EditedGraph,
        constants: Constants,
        bodies: list[onnx.GraphProto],
        table: str,
        outer: list[NodeProto],
    ) -> None:
        self._graph, self._constants, self._table, self._outer = graph, constants, table, outer
        self._makers = {name: (b, n) for b in bodies for n in b.node for name in n.output}
        self._weights = {tensor.name: tensor for body in bodies for tensor in body.initializer}
        self._inner = {*self._makers, *self._weights, *(v.name for b in bodies for v in b.input)}

    def rows_of(self, index: str) -> str | None:
        """Add the nodes that give the table's rows for an index, or return None if none can."""
        if index not in self._inner:
            return self._graph.new_node(self._outer, "Gather", self._table, index)
        if index not in self._makers:
            return None
        body, node = self._makers[index]
        if is_op(node, "Cast") and node.input[0] not in self._inner:
            cast = self._graph.new_node(
                self._outer, "Cast", node.input[0], to=attribute(node, "to")
            )
            return self.rows_of(cast)
        if not self._only_selects(node) or not (rows := self.rows_of(node.input[0])):
            return None
        moved = helper.make_node(
            node.op_type, [rows, *node.input[1:]], [self._graph.new_name("rows")]
        )
        moved.attribute.extend(node.attribute)
        body.node.insert(list(body.node).index(node) + 1, moved)
        return str(moved.output[0])

    def _only_selects(self, node: NodeProto) -> bool:
        """Tell whether a node would do the same to a tensor with more axes at its end."""
        if is_op(node, "Gather"):
            return bool(attribute(node, "axis", 0) >= 0)
        if not is_op(node, "Slice"):
            return is_op(node, "Identity")
        axes = node.input[3] if len(node.input) > 3 else ""
        values = self._fixed(axes) if axes else attribute(node, "axes", [0])
        return values is not None and bool(np.min(values) >= 0)

    def _fixed(self, name: str) -> Array | None:
        if name in self._weights:
            return numpy_helper.to_array(self._weights[name])
        if name in self._makers:
            _, node = self._makers[name]
            if not is_op(node, "Constant"):
                return None
            value = helper.get_attribute_value(node.attribute[0])
            return (
                numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.array(value)
            )
        return self._constants[name].whole() if name in self._constants else None


def as_row_gathers(graph: EditedGraph, constants: Constants) -> None:
    """Turn a GatherND of whole rows, and a Gather of a matrix's columns, into Gathers of rows."""
    types, varying = graph.types(), varying_values(graph)
    nodes: list[NodeProto] = []
    for node in graph.nodes:
        nodes.append(node)
        if not is_op(node, "Gather", "GatherND") or node.input[0] not in constants:
            continue
        data, index = node.input
        if index not in varying or (shape := types.get(index, ValueType()).shape) is None:
            continue
        if node.op_type == "GatherND":
            if shape[-1:] == (1,) and not attribute(node, "batch_dims"):
                nodes.pop()
                index = graph.new_node(nodes, "Gather", index, graph.new_constant(0), axis=-1)
                nodes.append(helper.make_node("Gather", [data, index], node.output))
        elif len(constants[data].shape) == 2 and not reads_rows(node, constants):
            nodes.pop()
            rows = graph.new_node(nodes, "Gather", graph.new_node(nodes, "Transpose", data), index)
            order = [len(shape), *range(len(shape))]
            nodes.append(helper.make_node("Transpose", [rows], node.output, perm=order))
    graph.nodes = nodes
    constants.update()


def decode_before_gathers(graph: EditedGraph, constants: Constants) -> None:
    """Move the steps that turn stored values into floats from after a table's Gather to before it.

    The table then holds what the model sees, so a delta's rows and the default vector do too.
    """
    makers, readers = graph.makers(), graph.readers()
    steps_left: dict[str, set[str]] = {}  # for each table that is partly decoded

    def step_of(node: NodeProto, gather: NodeProto) -> str | None:
        """Name the step of decoding that a node does to a Gather's rows, if it does one."""
        if not is_op(gather, "Gather"):
            return None
        if (table := gather.input[0]) in steps_left:
            return _scaling_step(node, constants, steps_left[table])
        is_encoded = reads_rows(gather, constants) and constants[table].dtype.kind != "f"
        return _first_step(node, constants) if is_encoded else None

    def is_only_decoded(gather: NodeProto) -> bool:
        return all(is_op(r, "Identity") or step_of(r, gather) for r in readers[gather.output[0]])

    nodes: list[NodeProto] = []
    for node in graph.nodes:
        operands = [
            place for place, name in enumerate(node.input) if name and name not in constants
        ]
        gather = makers.get(node.input[operands[0]]) if len(operands) == 1 else None
        while gather is not None and is_op(gather, "Identity"):
            gather = makers.get(gather.input[0])
        if gather is None or not (step := step_of(node, gather)) or not is_only_decoded(gather):
            nodes.append(node)
            continue
        stored, table = gather.input[0], graph.new_name("table")
        decode = copy.deepcopy(node)
        decode.input[operands[0]], decode.output[0] = stored, table
        makers[node.output[0]] = helper.make_node("Gather", [table, gather.input[1]], node.output)
        nodes += [decode, makers[node.output[0]]]
        if stored in steps_left:
            steps_left[table] = steps_left[stored] - {step}
        else:
            by_hand = step == "Cast" and constants[stored].dtype.itemsize == 1
            steps_left[table] = set(_SCALING_STEPS.values()) if by_hand else set()
    graph.nodes = nodes
    graph.merge_repeats()
    graph.prune()
    constants.update()


def _first_step(node: NodeProto, constants: Constants) -> str | None:
    """Return a node's operator, if it turns all values into floats alike."""
    is_cast = is_op(node, "Cast") and attribute(node, "to") in _FLOATS
    is_dequantiser = node.op_type == "DequantizeLinear" and all(
        _is_one_number(name, constants) for name in node.input[1:] if name
    )
    return node.op_type if is_cast or is_dequantiser else None


def _scaling_step(node: NodeProto, constants: Constants, allowed: set[str]) -> str | None:
    """Say whether a node is the shift or the scale of a dequantisation that is written out."""
    if not is_op(node, *_SCALING_STEPS) or (step := _SCALING_STEPS[node.op_type]) not in allowed:
        return None
    return step if any(_is_one_number(name, constants) for name in node.input) else None


def _is_one_number(name: str, constants: Constants) -> bool:
    return name in constants and constants[name].shape in ((), (1,))
