"""Folding into the lookups what a graph does next with their rows. This is for speed alone.

A value is a *view* if it is some sites' rows side by side, as [N, W] in any shape. Reshaping a
view, pooling one site's rows and joining views all give views. The lookup can write a view whole,
so the nodes that made it are left out. Only shapes that inference proves to be fixed are relied on.
"""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from onnx import NodeProto, helper

from serving.convert.named.constants import Constants
from serving.convert.named.graph import EditedGraph, ValueType
from serving.convert.named.sites import Site
from serving.repository.named_info import Columns
from serving.scoring.onnx_edits import attribute, is_op, reads

MOST_IDS = 1024  # in a row of one site's index, if the site is to be a view
MOST_LONE_IDS = 16  # the same, if nothing is folded into it

_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_POOLS = ("ReduceSum", "ReduceMean")


@dataclass(frozen=True)
class Part:
    """One site's rows within a view."""

    site: int  # its place among the sites
    columns: Columns


@dataclass(frozen=True)
class View:
    parts: tuple[Part, ...]
    tail: tuple[int, ...]  # its shape after the first axis


@dataclass(frozen=True)
class Folded:
    """The nodes that are left, and the views that they or the graph's outputs read."""

    nodes: list[NodeProto]
    views: dict[str, View]


def fold(
    graph: EditedGraph, sites: Sequence[Site], constants: Constants, types: dict[str, ValueType]
) -> Folded:
    """Fold as much as can be, such that each site's ids are still looked up only once."""
    apart: set[int] = set()  # sites that are neither pooled nor joined
    plain: set[int] = set()  # sites that are no views at all
    while True:
        folded = _Folder(graph, constants, types, apart).run(sites, plain)
        uses = {view.parts for view in folded.views.values()}
        used = sorted(part.site for parts in uses for part in parts)
        repeated = {a for a, b in itertools.pairwise(used) if a == b}
        lone = {p[0].site for p in uses if len(p) == 1 and p[0].columns.count > MOST_LONE_IDS}
        if repeated:
            apart |= repeated
        elif lone:
            plain |= lone
        else:
            return folded


def reduced_axes(node: NodeProto, constants: Constants) -> list[int] | None:
    """Return the axes of a reduction, if they are given and fixed."""
    if len(node.input) < 2 or not node.input[1]:
        axes: list[int] | None = attribute(node, "axes")
        return axes
    return (
        constants[node.input[1]].whole().reshape(-1).tolist()
        if node.input[1] in constants
        else None
    )


class _Folder:
    """One pass over a graph's nodes."""

    def __init__(
        self,
        graph: EditedGraph,
        constants: Constants,
        types: dict[str, ValueType],
        apart: Collection[int],
    ) -> None:
        self._graph, self._constants, self._types, self._apart = graph, constants, types, apart
        self._views: dict[str, View] = {}
        self._nodes: list[NodeProto] = []
        self._sites: Sequence[Site] = ()

    def run(self, sites: Sequence[Site], plain: Collection[int]) -> Folded:
        self._sites = sites
        for number, site in enumerate(sites):
            tail = self._types.get(site.index, ValueType()).tail
            if tail is not None and math.prod(tail) <= MOST_IDS and number not in plain:
                part = Part(number, Columns(site.table.name, math.prod(tail)))
                self._views[site.output] = View((part,), tail + site.table.tail)
        for node in self._graph.nodes:
            if node.output[0] not in self._views:
                self._visit(node)
        outputs = [value.name for value in self._graph.outputs]
        nodes = replace(self._graph, nodes=self._nodes).needed_for(outputs)
        used = {*outputs, *(name for node in nodes for name in reads(node))}
        return Folded(nodes, {name: view for name, view in self._views.items() if name in used})

    def _visit(self, node: NodeProto) -> None:
        view = self._views.get(node.input[0]) if node.input else None
        if is_op(node, "Concat"):
            self._join(node)
        elif view and is_op(node, "Shape") and not node.attribute:
            self._shape(view, node.output[0])
        elif view and (result := self._reshaped(view, node) or self._pooled(view, node)):
            self._views[node.output[0]] = result
        else:
            self._nodes.append(node)

    def _reshaped(self, view: View, node: NodeProto) -> View | None:
        if is_op(node, "Identity"):
            return view
        tail = self._types.get(node.output[0], ValueType()).tail
        if is_op(node, *_RESHAPES) and tail is not None and math.prod(tail) == math.prod(view.tail):
            return View(view.parts, tail)
        return None

    def _pooled(self, view: View, node: NodeProto) -> View | None:
        axes = reduced_axes(node, self._constants) if is_op(node, *_POOLS) else None
        if axes is None or len(axes) != 1 or (axis := axes[0] % (len(view.tail) + 1) - 1) < 0:
            return None
        size = view.tail[axis]
        tail = view.tail[:axis] + (1,) * attribute(node, "keepdims", 1) + view.tail[axis + 1 :]
        if size == 1:
            return View(view.parts, tail)
        part = view.parts[0]
        if len(view.parts) > 1 or part.columns.bag > 1 or part.site in self._apart:
            return None
        if math.prod(view.tail[axis + 1 :]) != self._sites[part.site].table.width:
            return None
        columns = Columns(
            part.columns.table,
            part.columns.count // size,
            size,
            "mean" if node.op_type == "ReduceMean" else "sum",
        )
        return View((Part(part.site, columns),), tail)

    def _join(self, node: NodeProto) -> None:
        """Replace each run of views among a Concat's inputs by one view."""
        axis = attribute(node, "axis")
        inputs: list[str] = []

        def can_join(name: str) -> bool:
            view = self._views.get(name)
            if view is None or any(part.site in self._apart for part in view.parts):
                return False
            place = axis % (len(view.tail) + 1) - 1
            return place >= 0 and math.prod(view.tail[:place]) == 1

        for joins, names in itertools.groupby(node.input, can_join):
            if not joins:
                inputs += names
                continue
            views = [self._views[name] for name in names]
            tail = list(views[0].tail)
            place = axis % (len(tail) + 1) - 1
            tail[place] = sum(view.tail[place] for view in views)
            inputs.append(
                node.output[0] if len(views) == len(node.input) else self._graph.new_name("rows")
            )
            self._views[inputs[-1]] = View(
                tuple(p for view in views for p in view.parts), tuple(tail)
            )
        if node.output[0] not in self._views:
            self._nodes.append(helper.make_node("Concat", inputs, node.output, axis=axis))

    def _shape(self, view: View, output: str) -> None:
        """Give a view's shape without its rows. Only the size of its first axis can vary."""
        graph, nodes = self._graph, self._nodes
        site = self._sites[view.parts[0].site]
        shape = graph.new_node(nodes, "Shape", site.index)
        first = graph.new_node(nodes, "Gather", shape, graph.new_constant([0]))
        nodes.append(
            helper.make_node("Concat", [first, graph.new_constant(view.tail)], [output], axis=0)
        )
