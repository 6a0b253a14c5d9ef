"""Moving the Concats that join shared and own values past the steps that treat each part alone.

Joined ids are then looked up part by part, and a linear layer reads the Concat itself.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from onnx import NodeProto, helper

from serving.convert.named.shared.traces import SharingGraph, Traces
from serving.scoring.onnx_edits import attribute, is_op

_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Mod")
_RESHAPES = ("Reshape", "Flatten", "Squeeze")


@dataclass(frozen=True)
class _Joined:
    """A value that is some shared parts and some own ones, along an axis that is not the first."""

    axis: int
    parts: list[str]
    sizes: list[int | None]  # along that axis, where they never changed


def delay_concats(sharing: SharingGraph, traces: Traces) -> SharingGraph:
    return _Delayer(sharing, traces).run()


class _Delayer:
    """One pass over a graph's nodes."""

    def __init__(self, sharing: SharingGraph, traces: Traces) -> None:
        self._sharing, self._graph, self._traces = sharing, sharing.graph, traces
        self._constants, self._own = sharing.constants(), sharing.own_values()
        self._sites = {site.output: site for site in sharing.sites}
        for_ids = self._graph.needed_for(site.index for site in sharing.sites)
        self._ids = {name for node in for_ids for name in node.output}
        self._joined: dict[str, _Joined] = {}
        self._nodes: list[NodeProto] = []

    def run(self) -> SharingGraph:
        for node in self._graph.nodes:
            output = node.output[0]
            joined = self._grouped(node) if is_op(node, "Concat") else self._moved_past(node)
            if joined is None:
                self._nodes.append(node)
                continue
            self._joined[output] = joined
            self._sites.pop(output, None)
            self._nodes.append(helper.make_node("Concat", joined.parts, [output], axis=joined.axis))
        return self._sharing.with_nodes(self._nodes, self._sites.values())

    def _grouped(self, node: NodeProto) -> _Joined | None:
        """Join each run of a Concat's shared inputs, and of its own ones, into one part."""
        rank = self._traces.rank(node.output[0])
        if not rank or not (axis := attribute(node, "axis", 1) % rank):
            return None
        inputs: list[tuple[str, int | None]] = []
        for name in node.input:
            if (inner := self._joined.get(name)) and inner.axis == axis:
                inputs += zip(inner.parts, inner.sizes, strict=True)
            else:
                inputs.append((name, self._traces.size(name, axis)))
        runs = [list(run) for _, run in itertools.groupby(inputs, lambda i: i[0] in self._own)]
        if len(runs) == 1:
            return None
        joined = _Joined(axis, [], [])
        for run in runs:
            names, sizes = zip(*run, strict=True)
            part = self._graph.new_node(self._nodes, "Concat", *names, axis=axis)
            joined.parts.append(self._like(names[0], part))
            joined.sizes.append(None if None in sizes else sum(sizes))
        return joined

    def _moved_past(self, node: NodeProto) -> _Joined | None:
        """Apply a node to each part of the one value that it reads, if that does the same."""
        varying = [name for name in node.input if name and name not in self._constants]
        if not varying or not (joined := self._joined.get(varying[0])):
            return None
        if is_op(node, "Identity"):
            return joined
        if is_op(node, *_RESHAPES):
            return self._flattened(node, joined) if varying[0] == node.input[0] else None
        if site := self._sites.get(node.output[0]):
            rows = self._each(node, varying[0], joined, {})
            for index, output in zip(joined.parts, rows.parts, strict=True):
                self._sites[output] = replace(site, index=index, output=output)
            return rows
        if len(varying) > 1 or (sliced := self._sliced_constants(node, varying[0], joined)) is None:
            return None
        return self._each(node, varying[0], joined, sliced)

    def _flattened(self, node: NodeProto, joined: _Joined) -> _Joined | None:
        """Flatten each part, if a node makes a matrix in which the parts lie side by side."""
        before, after = (self._traces.shapes(name) for name in (node.input[0], node.output[0]))
        if any(math.prod(shape[1 : joined.axis]) != 1 for shape in before) or after != [
            (shape[0], math.prod(shape[1:])) for shape in before
        ]:
            return None
        steps = {math.prod(shape[joined.axis + 1 :]) for shape in before}
        if len(steps) > 1 or None in joined.sizes:
            return None
        (step,), graph = steps, self._graph
        parts = [self._like(p, graph.new_node(self._nodes, "Flatten", p)) for p in joined.parts]
        return _Joined(1, parts, [size and size * step for size in joined.sizes])

    def _sliced_constants(
        self, node: NodeProto, name: str, joined: _Joined
    ) -> dict[str, list[str]] | None:
        """Give each part its slice of a node's constants, if the node treats each column alone."""
        rank = self._traces.rank(name)
        is_on_ids = is_op(node, *_ARITHMETIC) and node.output[0] in self._ids
        if is_op(node, "BatchNormalization") and len(node.output) == 1 and joined.axis == 1:
            axis = -1
        elif rank and (is_op(node, "Cast") or is_on_ids):
            axis = joined.axis - rank
        else:
            return None
        if self._traces.shapes(node.output[0]) != self._traces.shapes(name):
            return None
        sliced = {}
        for constant in filter(self._constants.__contains__, node.input):
            values = self._constants[constant].whole()
            if values.ndim < -axis or values.shape[axis] == 1:
                continue
            if None in joined.sizes:
                return None
            stops = np.cumsum([size or 0 for size in joined.sizes])[:-1]
            sliced[constant] = list(map(self._graph.new_array, np.split(values, stops, axis)))
        return sliced

    def _each(
        self, node: NodeProto, name: str, joined: _Joined, sliced: dict[str, list[str]]
    ) -> _Joined:
        by_part: dict[str, Sequence[str]] = {name: joined.parts, **sliced}
        parts = []
        for number, part in enumerate(joined.parts):
            inputs = [by_part[n][number] if n in by_part else n for n in node.input]
            parts.append(self._like(part, self._graph.new_node(self._nodes, node.op_type, *inputs)))
            self._nodes[-1].attribute.extend(node.attribute)
        return replace(joined, parts=parts)

    def _like(self, source: str, name: str) -> str:
        """Note that a new value is own if its source is, and return its name."""
        if source in self._own:
            self._own.add(name)
        return name
