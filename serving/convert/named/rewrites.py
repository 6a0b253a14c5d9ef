"""Rewrites that bring each lookup into one form: a top-level Gather whose data is the table.

Each keeps the graph's results. They rest on one fact: a Gather along the first axis commutes with
whatever treats all rows alike, and with whatever only selects among its indices.
"""

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from embedding_backend.base.arrays import Array
from serving.convert.named.constants import Constants
from serving.convert.named.graph import EditedGraph, attribute, is_op
from serving.scoring.onnx_edits import nested_graphs

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)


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


def decode_before_gathers(graph: EditedGraph, constants: Constants) -> None:
    """Move the step that turns a table's stored values into floats from after its Gather to before.

    The table then holds what the model sees, so a delta's rows and the default vector do too.
    """
    makers, readers = graph.makers(), graph.readers()
    nodes: list[NodeProto] = []
    for node in graph.nodes:
        gather = makers.get(node.input[0]) if node.input else None
        while gather is not None and is_op(gather, "Identity"):
            gather = makers.get(gather.input[0])
        if (
            gather is not None
            and reads_rows(gather, constants)
            and constants[gather.input[0]].dtype.kind != "f"
            and _decodes(node, constants)
            and all(
                _decodes(r, constants) or is_op(r, "Identity") for r in readers[gather.output[0]]
            )
        ):
            decode = NodeProto()
            decode.CopyFrom(node)
            decode.input[0], decode.output[0] = gather.input[0], graph.new_name("table")
            nodes += [
                decode,
                helper.make_node("Gather", [*decode.output, gather.input[1]], node.output),
            ]
        else:
            nodes.append(node)
    graph.nodes = nodes
    graph.merge_repeats()
    graph.prune()
    constants.update()


def _decodes(node: NodeProto, constants: Constants) -> bool:
    if is_op(node, "Cast"):
        return attribute(node, "to") in _FLOATS
    return node.op_type == "DequantizeLinear" and all(
        name in constants and np.prod(constants[name].shape) == 1 for name in node.input[1:] if name
    )
