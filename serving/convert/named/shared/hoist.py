"""Making the graph that takes each shared input as one row.

A value is *repeated* if, for B rows, it is B copies of a smaller value along one axis. Shared
inputs are. So is a node's output, if the node reads only repeated values, and gives one copy of its
output when it is run on one copy of each. That is tried and not deduced, so any operator will do.

Each value has a full form, under its own name, and may have a *once* form, which is what one row
gives. The new graph has the nodes of both, and those that no output needs are dropped.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from onnx import NodeProto, ValueInfoProto, helper

from embedding_backend.base.arrays import Array
from embedding_backend.base.errors import InputError
from serving.convert.named.dependence import size_inputs, sized_by_values, varying_values
from serving.convert.named.graph import attribute, is_op, reads, value_type
from serving.convert.named.sessions import open_graph
from serving.convert.named.shared.traces import SharingGraph, Traces
from serving.scoring.onnx_edits import nested_graphs

_BROADCASTING = (
    *("Add", "Sub", "Mul", "Div", "Mod", "Pow", "Min", "Max", "Sum", "Where", "And", "Or", "Xor"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "MatMul"),
)
_ROUNDING = {2: 2e-3, 4: 1e-5, 8: 1e-5}  # between batch sizes, by the bytes of a float


def hoist(sharing: SharingGraph, traces: Traces, by_row: Sequence[str]) -> SharingGraph:
    """Return the graph for shared calls. `by_row` are own inputs that the rows surely lead."""
    return _Hoister(sharing, traces, by_row).run()


class _Hoister:
    """One pass over a graph's nodes."""

    def __init__(self, sharing: SharingGraph, traces: Traces, by_row: Sequence[str]) -> None:
        self._sharing, self._graph, self._traces = sharing, sharing.graph, traces
        self._constants, self._varying = sharing.constants(), varying_values(sharing.graph)
        self._sites = {site.output: site for site in sharing.sites}
        self._unevenly_shaped = _unevenly_shaped(sharing, by_row)
        self._nodes: list[NodeProto] = []
        self._once: dict[str, str] = {}  # the name of each value's once form
        self._once_values: dict[str, list[Array]] = {}  # for each run of the traces
        self._axes: dict[str, int] = {}  # along which each repeated value is repeated
        self._full = {name: self._graph.new_name("repeated") for name in sharing.shared}
        shape = self._new("Shape", by_row[0])
        self._rows = self._new("Gather", shape, self._graph.new_constant([0]))

    def run(self) -> SharingGraph:
        for name in self._sharing.shared:
            self._once[name], self._axes[name] = name, 0
            self._once_values[name] = [run[name][:1] for run in self._traces.runs]
            self._repeat(name)
        sites = []
        for node in self._graph.nodes:
            output = node.output[0]
            is_once = output not in self._constants and self._add_once_form(node)
            is_hoisted = is_once and output in self._varying
            if is_hoisted:
                for name in filter(None, node.output):
                    self._repeat(name)
            else:
                self._add_full_form(node)
            if site := self._sites.get(output):
                names = self._once if is_hoisted else self._full
                index = names.get(site.index, site.index)
                sites.append(replace(site, index=index, output=names.get(output, output)))
        inputs = [_one_row(v) if v.name in self._full else v for v in self._graph.inputs]
        one_row = replace(self._sharing, graph=replace(self._graph, inputs=inputs))
        return one_row.with_nodes(self._nodes, sites)

    def _add_once_form(self, node: NodeProto) -> bool:
        """Add what a node does for one row, if that can stand for what it does for them all."""
        outputs = list(filter(None, node.output))
        inputs = [name for name in dict.fromkeys(reads(node)) if name not in self._constants]
        if is_op(node, "Shape") and inputs[0] not in self._once:
            return self._add_once_shape(node)
        if not all(name in self._once for name in inputs):
            return False
        if not (values := self._run_once(node, inputs)):
            return False
        axes = {name: self._repeated_axis(name, values[name]) for name in outputs}
        found = {name: axis for name, axis in axes.items() if axis is not None}
        if outputs[0] in self._varying and not (
            len(found) == len(outputs) and self._keeps_rows_apart(node, inputs, found, values)
        ):
            return False
        self._axes |= found
        self._once_values |= values
        self._once |= {name: self._graph.new_name("once") for name in outputs}
        self._nodes.append(_renamed(node, self._once, self._once))
        return True

    def _add_once_shape(self, node: NodeProto) -> bool:
        """Give one row's shape of a value with no once form, if only the rows decide that shape."""
        name, rows = node.output[0], np.array(self._traces.rows)[:, None]
        if node.input[0] in self._unevenly_shaped or len(set(self._traces.rows)) < 2:
            return False
        if self._traces.rank(node.input[0]) is None:
            return False
        seen = np.array([run[name] for run in self._traces.runs])
        is_fixed = (seen == seen[0]).all(axis=0)
        shape = np.where(is_fixed, seen[0], seen[0] // rows[0])
        if not np.array_equal(np.where(is_fixed, shape, shape * rows), seen):
            return False
        self._once[name] = self._graph.new_array(shape)
        self._once_values[name] = [shape] * len(rows)
        return True

    def _run_once(self, node: NodeProto, inputs: list[str]) -> dict[str, list[Array]]:
        """Run a node on the once forms of its inputs. The result is empty if it fails on those."""
        outputs, runs = list(filter(None, node.output)), self._traces.runs
        if site := self._sites.get(outputs[0]):  # Its table may be too large to load.
            if site.index not in self._axes:
                return {}
            axis, copies = self._axes[site.index], zip(runs, self._traces.rows, strict=True)
            return {site.output: [np.split(run[site.output], n, axis)[0] for run, n in copies]}
        if not all(self._traces.shapes(name) for name in outputs):
            return {}
        given = {name: self._once_values[name] for name in inputs}
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a[0].dtype), None)
            for name, a in given.items()
        ]
        model = self._graph.part([ValueInfoProto(name=name) for name in outputs], declared)
        try:
            graph = open_graph(model)
            results = [graph.run({n: a[k] for n, a in given.items()}) for k in range(len(runs))]
        except InputError:
            return {}
        return {name: [result[name] for result in results] for name in outputs}

    def _repeated_axis(self, name: str, once: list[Array]) -> int | None:
        """Return the axis along which a value was copies of its once form in every run."""
        axes = set()
        for run, rows, small in zip(self._traces.runs, self._traces.rows, once, strict=True):
            full = run[name]
            if full.ndim != small.ndim or not small.size:
                return None
            copies = np.where(np.equal(full.shape, small.shape), 1, rows)
            if np.count_nonzero(copies > 1) != 1 or not _agree(
                np.tile(small, copies.tolist()), full
            ):
                return None
            axes.add(int(copies.argmax()))
        return axes.pop() if len(axes) == 1 else None

    def _keeps_rows_apart(
        self, node: NodeProto, inputs: list[str], axes: dict[str, int], once: dict[str, list[Array]]
    ) -> bool:
        """Rule out the ways in which a node's outputs could repeat only for the traces' values.

        Those may all be equal, as a mask's are if nothing is masked.
        """
        repeated = [name for name in inputs if name in self._axes]
        for name in inputs:  # The number of rows may decide a size, but no value.
            if name not in repeated and name not in size_inputs(node) and self._grows(name):
                return False
        along = attribute(node, "axis")
        if along is not None and node.input[0] in self._axes and not is_op(node, "Flatten"):
            rank = self._once_values[node.input[0]][0].ndim
            if along % rank == self._axes[node.input[0]]:
                return False
        # Where the rows are merged with another axis, they must be outermost, and have been so.
        sizes = [a.shape[axis] for name, axis in axes.items() for a in once[name]]
        are_outermost = not any(axes.values()) and not any(self._axes[name] for name in repeated)
        return are_outermost or set(sizes) == {1}

    def _grows(self, name: str) -> bool:
        """Tell whether a value that comes from shapes alone changes with the number of rows."""
        pairs = zip(self._traces.runs, self._once_values[name], strict=True)
        return not all(_agree(run[name], once) for run, once in pairs)

    def _repeat(self, name: str) -> None:
        """Add the full form of a repeated value."""
        axis, values = self._axes[name], self._once_values[name]
        op = "Expand" if all(once.shape[axis] == 1 for once in values) else "Tile"
        inputs = [self._once[name], self._copies(name, slice(None))]
        self._nodes.append(helper.make_node(op, inputs, [self._full.get(name, name)]))

    def _copies(self, name: str, axes: slice) -> str:
        """Add the number of copies of a repeated value along each of some axes."""
        is_rows = (np.arange(self._once_values[name][0].ndim) == self._axes[name])[axes]
        at_rows, elsewhere = (self._graph.new_constant(a.tolist()) for a in (is_rows, ~is_rows))
        return self._new("Add", self._new("Mul", self._rows, at_rows), elsewhere)

    def _add_full_form(self, node: NodeProto) -> None:
        """Add a node as it is, but without a repeated input's copies if it does not need them."""
        if is_op(node, "Shape") and (name := node.input[0]) in self._axes:
            shape = self._new("Shape", self._once[name])
            self._nodes[-1].attribute.extend(node.attribute)
            copies = self._copies(name, slice(attribute(node, "start"), attribute(node, "end")))
            self._nodes.append(helper.make_node("Mul", [shape, copies], node.output))
            return
        small = {name: self._once[name] for name in node.input if self._broadcasts(node, name)}
        self._nodes.append(_renamed(node, self._full | small, {}))

    def _broadcasts(self, node: NodeProto, name: str) -> bool:
        """Tell whether a node would itself repeat a value's once form, to match another input."""
        if not is_op(node, *_BROADCASTING) or name not in self._axes or name not in self._varying:
            return False
        values = self._once_values[name]
        axis = self._axes[name] - values[0].ndim
        if any(once.shape[axis] != 1 for once in values) or (is_op(node, "MatMul") and axis >= -2):
            return False
        others = (n for n in node.input if n not in self._axes or n not in self._varying)
        return any(
            [shape[axis] for shape in self._traces.shapes(other) if len(shape) >= -axis]
            == self._traces.rows
            for other in others
        )

    def _new(self, op: str, *inputs: str) -> str:
        return self._graph.new_node(self._nodes, op, *inputs)


def _unevenly_shaped(sharing: SharingGraph, by_row: Sequence[str]) -> set[str]:
    """Return the values whose shapes may depend on more than the number of rows."""
    uneven = sized_by_values(sharing.graph)
    for value in sharing.graph.inputs:
        if value_type(value).tail is None or value.name not in (*by_row, *sharing.shared):
            uneven.add(value.name)
    return sharing.graph.reached_from(uneven)


def _agree(first: Array, second: Array) -> bool:
    if first.shape != second.shape or first.dtype.kind != "f":
        return np.array_equal(first, second)
    tolerance = _ROUNDING[first.dtype.itemsize]
    scale = np.abs(first[np.isfinite(first)]).max(initial=0)
    return np.allclose(first, second, 0, tolerance * scale, equal_nan=True)


def _renamed(node: NodeProto, inputs: dict[str, str], outputs: dict[str, str]) -> NodeProto:
    """Copy a node, with other names for some values that it or its subgraphs read, or it gives."""
    result = copy.deepcopy(node)
    if outputs:  # The node stays too, and two cannot have one name.
        result.ClearField("name")
    bodies = list(nested_graphs(result))
    for reader in (result, *(inner for body in bodies for inner in body.node)):
        reader.input[:] = [inputs.get(name, name) for name in reader.input]
    result.output[:] = [outputs.get(name, name) for name in result.output]
    return result


def _one_row(value: ValueInfoProto) -> ValueInfoProto:
    result = copy.deepcopy(value)
    for size in result.type.tensor_type.shape.dim[:1]:
        size.dim_value = 1
    return result
