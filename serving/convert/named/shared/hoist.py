"""Making the graph that takes each shared input as one row.

Each value has a *full form*, under its own name, and may have a once form. The new graph has the
nodes of both, and those that no output needs are dropped.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from onnx import NodeProto, ValueInfoProto, helper

from serving.convert.named.shared.once_forms import OnceForms, renamed
from serving.convert.named.shared.traces import SharingGraph, Traces
from serving.scoring.onnx_edits import attribute, is_op

_BROADCASTING = (
    *("Add", "Sub", "Mul", "Div", "Mod", "Pow", "Min", "Max", "Sum", "Where", "And", "Or", "Xor"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "MatMul"),
)


def hoist(sharing: SharingGraph, traces: Traces, by_row: Sequence[str]) -> SharingGraph:
    """Return the graph for shared calls. `by_row` are own inputs that the rows surely lead."""
    return _Hoister(sharing, traces, by_row).run()


class _Hoister:
    """One pass over a graph's nodes."""

    def __init__(self, sharing: SharingGraph, traces: Traces, by_row: Sequence[str]) -> None:
        self._sharing, self._graph, self._traces = sharing, sharing.graph, traces
        self._once = OnceForms(sharing, traces, by_row)
        self._hoisted = self._once.varying.intersection(self._once.repeats)
        self._nodes = list(self._once.nodes)
        self._full = {name: self._graph.new_name("repeated") for name in sharing.shared}
        shape = self._new("Shape", by_row[0])
        self._rows = self._new("Gather", shape, self._graph.new_constant([0]))

    def run(self) -> SharingGraph:
        for name in self._sharing.shared:
            self._repeat(name)
        constants = self._sharing.constants()
        for node in self._graph.nodes:
            if self._hoisted.intersection(node.output):
                for name in filter(None, node.output):
                    self._repeat(name)
            elif node.output[0] not in constants:
                self._add_full_form(node)
        sites = []
        for site in self._sharing.sites:
            names = self._once.names if site.output in self._hoisted else self._full
            index, output = (names.get(name, name) for name in (site.index, site.output))
            sites.append(replace(site, index=index, output=output))
        inputs = [_one_row(v) if v.name in self._full else v for v in self._graph.inputs]
        one_row = replace(self._sharing, graph=replace(self._graph, inputs=inputs))
        return one_row.with_nodes(self._nodes, sites)

    def _repeat(self, name: str) -> None:
        """Add the full form of a repeated value."""
        once, repeat = self._once.names[name], self._once.repeats[name]
        output = [self._full.get(name, name)]
        if not repeat.interleaved:
            op = "Expand" if self._has_one_entry(name) else "Tile"
            self._nodes.append(
                helper.make_node(op, [once, self._copies(name, slice(None))], output)
            )
            return
        constant = self._graph.new_constant
        size = self._new("Gather", self._new("Shape", once), constant(repeat.axis))
        total = self._new("Mul", size, self._new("Gather", self._rows, constant(0)))
        index = self._new("Div", self._new("Range", constant(0), total, constant(1)), self._rows)
        self._nodes.append(helper.make_node("Gather", [once, index], output, axis=repeat.axis))

    def _has_one_entry(self, name: str) -> bool:
        """Tell whether a once form has the size 1 along the axis on which it is repeated."""
        axis = self._once.repeats[name].axis
        return all(value.shape[axis] == 1 for value in self._once.values[name])

    def _copies(self, name: str, axes: slice) -> str:
        """Add the number of copies of a repeated value along each of some axes."""
        rank = self._once.values[name][0].ndim
        is_rows = (np.arange(rank) == self._once.repeats[name].axis)[axes]
        at_rows, elsewhere = (self._graph.new_constant(a.tolist()) for a in (is_rows, ~is_rows))
        return self._new("Add", self._new("Mul", self._rows, at_rows), elsewhere)

    def _add_full_form(self, node: NodeProto) -> None:
        """Add a node as it is, but without a repeated input's copies if it does not need them."""
        names = self._once.names
        if is_op(node, "Shape") and (name := node.input[0]) in self._once.repeats:
            shape = self._new("Shape", names[name])
            self._nodes[-1].attribute.extend(node.attribute)
            copies = self._copies(name, slice(attribute(node, "start"), attribute(node, "end")))
            self._nodes.append(helper.make_node("Mul", [shape, copies], node.output))
            return
        small = {name: names[name] for name in node.input if self._broadcasts(node, name)}
        self._nodes.append(renamed(node, self._full | small, {}))

    def _broadcasts(self, node: NodeProto, name: str) -> bool:
        """Tell whether a node would itself repeat a value's once form, to match another input."""
        if not is_op(node, *_BROADCASTING) or name not in self._hoisted:
            return False
        axis = self._once.repeats[name].axis - self._once.values[name][0].ndim
        if not self._has_one_entry(name) or (is_op(node, "MatMul") and axis >= -2):
            return False
        return any(
            [shape[axis] for shape in self._traces.shapes(other) if len(shape) >= -axis]
            == self._traces.rows
            for other in set(node.input) - self._hoisted
        )

    def _new(self, op: str, *inputs: str, **attributes: int) -> str:
        return self._graph.new_node(self._nodes, op, *inputs, **attributes)


def _one_row(value: ValueInfoProto) -> ValueInfoProto:
    result = copy.deepcopy(value)
    for size in result.type.tensor_type.shape.dim[:1]:
        size.dim_value = 1
    return result
