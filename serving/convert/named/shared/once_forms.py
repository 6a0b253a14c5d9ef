"""Finding what a graph can compute on one row of its shared inputs.

A value is *repeated* if, for B rows, it is B copies of a smaller value: its *once form*. Shared
inputs are. So is a node's output, if the node reads only repeated values, and gives one copy of its
output when it is run on one copy of each. That is tried and not deduced, so any operator will do.
It is tried on made-up values too, since the traces' may all be equal, as a mask's often are.

What comes from shapes alone, such as the number of rows, has a once form without being repeated.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from onnx import NodeProto, ValueInfoProto, helper

from embedding_backend.base.arrays import Array
from embedding_backend.base.errors import InputError
from serving.convert.named.dependence import size_inputs, sized_by_values, varying_values
from serving.convert.named.graph import value_type
from serving.convert.named.sessions import open_graph
from serving.convert.named.shared.repeats import Repeat, agree, fitting_repeats, varied_like
from serving.convert.named.shared.traces import SharingGraph, Traces
from serving.protocol.named import Tensors
from serving.scoring.named_graphs import Graph
from serving.scoring.onnx_edits import is_op, nested_graphs, reads

# A node, after those that make what it reads and the traces cannot hold, such as a sequence.
_Step = list[NodeProto]
_Values = dict[str, list[Array]]  # for each run of the traces


class OnceForms:
    """The once forms of a graph's values. `by_row` are own inputs that the rows surely lead."""

    def __init__(self, sharing: SharingGraph, traces: Traces, by_row: Sequence[str]) -> None:
        self.names = {name: name for name in sharing.shared}  # of each value's once form
        self.values = {name: [run[name][:1] for run in traces.runs] for name in sharing.shared}
        self.repeats = dict.fromkeys(sharing.shared, Repeat(0))  # of the values that are repeated
        self.varying = varying_values(sharing.graph)

        self._graph = graph = sharing.graph
        self._batched = sharing.batched
        self._traces, self._constants = traces, sharing.constants()
        self._sites = {site.output: site for site in sharing.sites}
        self._rng = np.random.default_rng(0)
        flat = {value.name for value in graph.inputs}.difference(by_row, sharing.shared)
        sequences = (value.name for value in graph.inputs if value_type(value).tail is None)
        self._freely_shaped = graph.reached_from(flat | sized_by_values(graph))
        self._shaped_by_lengths = graph.reached_from(sequences)
        self._constant_nodes = [node for node in graph.nodes if node.output[0] in self._constants]
        self.nodes = list(self._constant_nodes)  # and then those that compute the once forms
        self._at_hand = {n for n in graph.makers() if n in self._constants or traces.shapes(n)}
        for node in graph.nodes:
            if all(map(traces.shapes, _outputs(node))):
                self._visit(node)

    def per_row_values(self) -> set[str]:
        """Return the values that depend on the inputs' values, and are computed for every row."""
        return {name for name in self.varying - self.repeats.keys() if self._traces.shapes(name)}

    def _visit(self, node: NodeProto) -> None:
        """Add what a node does for one row, if that can stand for what it does for them all."""
        step = [*self._graph.needed_for(reads(node), self._at_hand), node]
        made = [name for each in step for name in _outputs(each)]
        read = dict.fromkeys(name for each in step for name in reads(each))
        inputs = [name for name in read if name not in self._constants and name not in made]
        is_varying = _outputs(node)[0] in self.varying
        if not all(name in self.names for name in inputs):
            if not is_varying:
                self._add_sizes(node)
            return
        if is_varying and not self._batched and any(map(_branches, step)):
            return  # A branch that no trial takes may read the other rows.
        for last in (node, *self._with_batch_of_one(node)):
            for_one_row = [*step[:-1], last]
            values, repeats = self._try(step, for_one_row, inputs)
            if repeats or (values and not is_varying):
                names = self.names | {name: self._graph.new_name("once") for name in made}
                self.nodes += [renamed(each, names, names) for each in for_one_row]
                self.names |= {name: names[name] for name in values}
                self.values |= values
                self.repeats |= repeats
                return

    def _add_sizes(self, node: NodeProto) -> None:
        """Give one row's sizes of a value with no once form, if only the rows decide them."""
        name, rows = _outputs(node)[0], np.array(self._traces.rows)[:, None]
        values = [run[name] for run in self._traces.runs]
        if name in self._freely_shaped or len(set(self._traces.rows)) < 2:
            return
        if len(set(self._traces.shapes(name))) > 1 or values[0].dtype.kind != "i":
            return
        seen = np.array([value.reshape(-1) for value in values])
        if is_op(node, "Shape") and name not in self._shaped_by_lengths:
            is_fixed = (seen == seen[0]).all(axis=0)
            sizes = np.where(is_fixed, seen[0], seen[0] // rows[0])
            expected = np.where(is_fixed, sizes, sizes * rows)
        else:  # A size that never changed may yet change with a length, so it must be the rows.
            sizes, expected = np.ones(1), rows
        if np.array_equal(expected, seen):
            once = sizes.astype(values[0].dtype).reshape(values[0].shape)
            self.names[name], self.values[name] = self._graph.new_array(once), [once] * len(rows)

    def _with_batch_of_one(self, node: NodeProto) -> Iterator[NodeProto]:
        """Yield what a node may be for one row, if its shape is a constant with a fixed batch."""
        rows, *others = set(self._traces.rows)
        if others or not is_op(node, "Reshape", "Expand") or node.input[-1] not in self._constants:
            return
        shape = self._constants[node.input[-1]].whole()
        for axis in np.flatnonzero((shape > 0) & (shape % rows == 0)):
            smaller = np.where(np.arange(len(shape)) == axis, shape // rows, shape)
            yield renamed(node, {node.input[-1]: self._graph.new_array(smaller)}, {})

    def _try(
        self, step: _Step, for_one_row: _Step, inputs: list[str]
    ) -> tuple[_Values, dict[str, Repeat]]:
        """Return a step's outputs for one row, unless it fails, and how they repeat, if all do."""
        runs, rows = self._traces.runs, self._traces.rows
        if site := self._sites.get(step[-1].output[0]):  # Its table may be too large to load.
            if (repeat := self.repeats.get(site.index)) is None:
                return {}, {}
            copies = map(repeat.first_copy, (run[site.output] for run in runs), rows)
            return {site.output: list(copies)}, {site.output: repeat}
        given = [{name: self.values[name][k] for name in inputs} for k in range(len(runs))]
        try:
            once = self._open(for_one_row, inputs)
            values = _by_name(list(map(once.run, given)))
        except InputError:
            return {}, {}
        fitting = {n: fitting_repeats(values[n], [run[n] for run in runs], rows) for n in values}
        if not all(fitting.values()) or self._counts_rows(step, inputs):
            return values, {}
        few, many = self._with_varied_values(step, given)
        try:
            full = once if for_one_row == step else self._open(step, inputs)
            small, large = _by_name(list(map(once.run, few))), _by_name(list(map(full.run, many)))
        except InputError:
            return values, {}
        fitting = {n: fitting[n] & fitting_repeats(small[n], large[n], rows) for n in values}
        return values, {n: min(fitting[n]) for n in values} if all(fitting.values()) else {}

    def _counts_rows(self, step: _Step, inputs: list[str]) -> bool:
        """Tell whether the number of rows decides a value in a step, and not only a size.

        A loop may go over the rows, as an EmbeddingBag's does.
        """
        if any(is_op(node, "Loop") for node in step):
            return False
        operands = set(inputs).difference(self.repeats, *map(size_inputs, step))
        return not all(
            agree(run[name], once)
            for name in operands
            for run, once in zip(self._traces.runs, self.values[name], strict=True)
        )

    def _open(self, step: _Step, inputs: list[str]) -> Graph:
        """Open a graph of one step, which takes inputs of any shape."""
        elements = {n: helper.np_dtype_to_tensor_dtype(self.values[n][0].dtype) for n in inputs}
        declared = [helper.make_tensor_value_info(n, kind, None) for n, kind in elements.items()]
        outputs = [ValueInfoProto(name=name) for name in _outputs(step[-1])]
        alone = replace(self._graph, nodes=self._constant_nodes + step)
        return open_graph(alone.part(outputs, declared))

    def _with_varied_values(
        self, step: _Step, given: list[Tensors]
    ) -> tuple[list[Tensors], list[Tensors]]:
        """Return a step's inputs in each run, for one row and for all, with made-up values.

        Only repeated inputs get those, and not integers that may be indices, after a first input.
        """
        firsts = {name for node in step for name in node.input[:1]}
        few, many = [], []
        for once, run, rows in zip(given, self._traces.runs, self._traces.rows, strict=True):
            varied = {
                name: varied_like(array, self._rng)
                for name, array in once.items()
                if name in self.repeats and (name in firsts or array.dtype.kind in "fb")
            }
            few.append(once | varied)
            many.append(run | {n: self.repeats[n].apply(a, rows) for n, a in varied.items()})
        return few, many


def renamed(node: NodeProto, inputs: Mapping[str, str], outputs: Mapping[str, str]) -> NodeProto:
    """Copy a node, with other names for some values that it or its subgraphs read, or it gives."""
    result = copy.deepcopy(node)
    if outputs:  # The node stays too, and two cannot have one name.
        result.ClearField("name")
    bodies = list(nested_graphs(result))
    for reader in (result, *(inner for body in bodies for inner in body.node)):
        reader.input[:] = [inputs.get(name, name) for name in reader.input]
    result.output[:] = [outputs.get(name, name) for name in result.output]
    return result


def _branches(node: NodeProto) -> bool:
    inner = (each for body in nested_graphs(node) for each in body.node)
    return any(is_op(each, "If") for each in (node, *inner))


def _outputs(node: NodeProto) -> list[str]:
    return [name for name in node.output if name]


def _by_name(runs: list[Tensors]) -> _Values:
    return {name: [run[name] for run in runs] for name in runs[0]}
