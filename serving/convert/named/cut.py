"""Cutting a graph at its sites, into the index graph, the lookups and the dense graph.

What both graphs need, such as a slice of an input, is computed in each.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import onnx
from onnx import NodeProto, TensorProto, ValueInfoProto, helper

from embedding_backend.base.arrays import Array
from embedding_backend.base.errors import InputError
from embedding_backend.formats.source import short_list
from serving.convert.named.constants import Constants
from serving.convert.named.fold import Folded, Part, View, fold, reduced_axes
from serving.convert.named.graph import EditedGraph, Shape, ValueType
from serving.convert.named.sites import Site
from serving.repository.named_info import Columns, Form, NamedLookup
from serving.scoring.onnx_edits import attribute, is_op

# Narrower lookups are made as one, since each tensor has a cost. A wider one would be copied.
MERGED_WIDTH = 128

_LARGEST_GRAPH = 2_000_000_000  # bytes, which is just under protobuf's limit
_FIRST_OPSET_WITH_SPLIT_INPUT = 13


@dataclass(frozen=True)
class Cut:
    index: onnx.ModelProto
    dense: onnx.ModelProto
    lookups: tuple[NamedLookup, ...]
    constants: dict[str, Array]  # of the source, that either graph still holds


def plain_cut(graph: EditedGraph, sites: Sequence[Site]) -> Cut:
    """Cut a graph with one unpooled lookup for each site, in the sites' order."""
    cutter = _Cutter(graph, sites, graph.types(), Folded(graph.nodes, {}))
    for site in sites:
        cutter.add_rows(site)
    return cutter.finish()


def folded_cut(
    graph: EditedGraph, sites: Sequence[Site], constants: Constants, *alike: Collection[int]
) -> Cut:
    """Cut a graph with few lookups. The sites in each of `alike` have indices of one length."""
    types = graph.types()
    folded = fold(graph, sites, constants, types)
    cutter = _Cutter(graph, sites, types, folded)
    groups = list(dict.fromkeys(view.parts for view in folded.views.values()))
    narrow = [parts for parts in groups if cutter.width(parts) < MERGED_WIDTH]
    merged = [[g for g in narrow if all(part.site in numbers for part in g)] for numbers in alike]
    alone = [[g] for g in groups if not any(g in together for together in merged)]
    for together in filter(None, merged + alone):
        cutter.add_columns(together)
    readers = replace(graph, nodes=folded.nodes).readers()
    outputs = {value.name for value in graph.outputs}
    left = {node.output[0] for node in folded.nodes}
    for site in (site for site in sites if site.output in left):
        (first, *others) = readers.get(site.output, [None])
        if (
            first
            and not others
            and site.output not in outputs
            and cutter.sums(site, first, constants)
        ):
            cutter.add_sums(site, first)
        else:
            cutter.add_rows(site)
    return cutter.finish()


class _Cutter:
    """The lookups so far, and the nodes that lead to them and from them."""

    def __init__(
        self, graph: EditedGraph, sites: Sequence[Site], types: dict[str, ValueType], folded: Folded
    ) -> None:
        self._graph, self._sites, self._types, self._folded = graph, sites, types, folded
        self._before: list[NodeProto] = []
        self._after: list[NodeProto] = []
        self._lookups: list[NamedLookup] = []
        self._vectors: list[ValueInfoProto] = []

    def width(self, parts: Sequence[Part]) -> int:
        return sum(part.columns.count * self._sites[part.site].table.width for part in parts)

    def sums(self, site: Site, node: NodeProto, constants: Constants) -> bool:
        """Tell whether a node sums a site's rows along the last axis of its index."""
        shape, tail = self._type(site.index).shape, site.table.tail
        if not is_op(node, "ReduceSum") or not shape:
            return False
        return reduced_axes(node, constants) in ([len(shape) - 1], [-len(tail) - 1])

    def add_rows(self, site: Site) -> None:
        shape = self._type(site.index).shape
        lookup = self._add(
            "rows", self._ids(site), [Columns(site.table.name)], shape, site.table.tail
        )
        self._deliver(lookup, site, site.output)

    def add_sums(self, site: Site, node: NodeProto) -> None:
        shape = (self._type(site.index).shape or ())[:-1]
        tail = (1,) * attribute(node, "keepdims", 1) + site.table.tail
        lookup = self._add("sums", self._ids(site), [Columns(site.table.name)], shape, tail)
        self._deliver(lookup, site, node.output[0])

    def add_columns(self, groups: Sequence[tuple[Part, ...]]) -> None:
        """Add one lookup for the views of several groups of parts."""
        graph, parts = self._graph, [part for group in groups for part in group]
        ids = [self._matrix(part) for part in parts]
        index = graph.new_node(self._before, "Concat", *ids, axis=1) if len(ids) > 1 else ids[0]
        widths = list(map(self.width, groups))
        pieces = [self._add("columns", index, [p.columns for p in parts], (None, sum(widths)), ())]
        if len(groups) > 1:
            whole, pieces = pieces[0], [graph.new_name("piece") for _ in groups]
            if graph.opset >= _FIRST_OPSET_WITH_SPLIT_INPUT:
                split = helper.make_node(
                    "Split", [whole, graph.new_constant(widths)], pieces, axis=1
                )
            else:
                split = helper.make_node("Split", [whole], pieces, axis=1, split=widths)
            self._after.append(split)
        for name, view in self._folded.views.items():
            if view.parts in groups:
                self._deliver_view(pieces[groups.index(view.parts)], view, name)

    def finish(self) -> Cut:
        graph = self._graph
        indices = [
            helper.make_tensor_value_info(lookup.index, TensorProto.INT64, None)
            for lookup in self._lookups
        ]
        delivered = {name for node in self._after for name in node.output}
        rest = [node for node in self._folded.nodes if node.output[0] not in delivered]
        index = replace(graph, nodes=graph.nodes + self._before)
        dense = replace(graph, nodes=self._after + rest)
        kept = index.constants_for(value.name for value in indices)
        kept |= dense.constants_for(value.name for value in graph.outputs)
        if sum(array.nbytes for array in kept.values()) > _LARGEST_GRAPH:
            largest = sorted(kept, key=lambda name: -kept[name].nbytes)
            raise InputError(
                f"over 2 GB of constants would stay in the graph, most in {short_list(largest)}. "
                "Only a constant that is read by Gathers along its first axis, and by nothing "
                "else, can leave it"
            )
        return Cut(
            index.part(indices, graph.inputs),
            dense.part(graph.outputs, graph.inputs + self._vectors),
            tuple(self._lookups),
            kept,
        )

    def _type(self, name: str) -> ValueType:
        return self._types.get(name, ValueType())

    def _ids(self, site: Site) -> str:
        if self._type(site.index).element == TensorProto.INT64:
            return site.index
        return self._graph.new_node(self._before, "Cast", site.index, to=TensorProto.INT64)

    def _matrix(self, part: Part) -> str:
        """Return a part's ids as int64 [N, K]."""
        site, graph = self._sites[part.site], self._graph
        if len(self._type(site.index).shape or ()) == 2:
            return self._ids(site)
        shape = graph.new_constant([-1, part.columns.count * part.columns.bag])
        return graph.new_node(self._before, "Reshape", self._ids(site), shape)

    def _add(
        self,
        form: Form,
        ids: str,
        columns: list[Columns],
        shape: Shape | None,
        tail: tuple[int, ...],
    ) -> str:
        """Add a lookup, and return the dense graph's input that it gives."""
        index = self._graph.new_node(self._before, "Identity", ids)
        vectors = self._graph.new_name("vectors")
        self._lookups.append(NamedLookup(index, vectors, form, tuple(columns), tail))
        whole = None if shape is None else shape + tail
        self._vectors.append(helper.make_tensor_value_info(vectors, TensorProto.FLOAT, whole))
        return vectors

    def _deliver_view(self, matrix: str, view: View, name: str) -> None:
        if len(view.tail) != 1:
            shape = self._graph.new_constant([-1, *view.tail])
            matrix = self._graph.new_node(self._after, "Reshape", matrix, shape)
        self._deliver(matrix, self._sites[view.parts[0].site], name)

    def _deliver(self, vectors: str, site: Site, name: str) -> None:
        """Give float32 vectors the type of a site's table, and the name that the graph reads."""
        element = helper.np_dtype_to_tensor_dtype(site.table.values.dtype)
        if element == TensorProto.FLOAT:
            self._after.append(helper.make_node("Identity", [vectors], [name]))
        else:
            self._after.append(helper.make_node("Cast", [vectors], [name], to=element))
