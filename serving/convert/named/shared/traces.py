"""A graph with shared inputs, and every value that it computes for some requests."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from onnx import NodeProto, TensorProto, ValueInfoProto

from serving.convert.named.constants import Constants
from serving.convert.named.cut import plain_cut
from serving.convert.named.graph import EditedGraph
from serving.convert.named.sites import Site, tables_of
from serving.convert.named.trial import TrialRun
from serving.protocol.named import Tensors
from serving.scoring.onnx_edits import is_op, reads


@dataclass(frozen=True)
class SharingGraph:
    """A graph, its lookups, and the names of its shared inputs. The other inputs are *own*."""

    graph: EditedGraph
    sites: Sequence[Site]
    shared: Collection[str]
    batched: bool  # whether each row's outputs are known to depend on that row alone
    # Values that are computed for every row, though some read only shared ones. They count as own.
    per_row: Collection[str] = ()

    def with_nodes(self, nodes: list[NodeProto], sites: Iterable[Site]) -> "SharingGraph":
        """Return this with other nodes and sites, less those that no output needs."""
        graph = replace(self.graph, nodes=nodes)
        graph.prune()
        computed = graph.makers()
        return replace(self, graph=graph, sites=[site for site in sites if site.output in computed])

    def constants(self) -> Constants:
        return Constants(self.graph, lambda: None)

    def own_values(self) -> set[str]:
        """Return the values that depend on an own input's values, and not only on its shape."""
        own = {value.name for value in self.graph.inputs if value.name not in self.shared}
        own.update(self.per_row)
        for node in self.graph.nodes:
            if not is_op(node, "Shape", "Size") and own.intersection(reads(node)):
                own.update(node.output)
        return own


class Traces:
    """What a graph computes for some requests, in each of which the shared inputs repeat a row."""

    def __init__(self, sharing: SharingGraph, requests: Sequence[Tensors]) -> None:
        graph, constants = sharing.graph, sharing.constants()
        # ONNX Runtime cannot hand over the later types, such as bfloat16.
        hidden = {name for name, kind in graph.types().items() if kind.element > TensorProto.UINT64}
        names = [name for name in graph.makers() if name not in constants and name not in hidden]
        everything = replace(graph, outputs=[ValueInfoProto(name=name) for name in names])
        run = TrialRun(plain_cut(everything, sharing.sites), tables_of(sharing.sites))
        self.runs = [request | run(request) for request in requests]
        self.rows = [len(request[next(iter(sharing.shared))]) for request in requests]

    def shapes(self, name: str) -> list[tuple[int, ...]]:
        """Return a value's shape in each run, or nothing for a constant or what is no array."""
        values = [run.get(name) for run in self.runs]
        return [value.shape for value in values if isinstance(value, np.ndarray)]

    def rank(self, name: str) -> int | None:
        """Return a value's number of axes, if that was always the same."""
        ranks = set(map(len, self.shapes(name)))
        return ranks.pop() if len(ranks) == 1 else None

    def size(self, name: str, axis: int) -> int | None:
        """Return the size of one of a value's axes, if that was always the same."""
        sizes = {shape[axis] if shape else None for shape in self.shapes(name)}
        return sizes.pop() if len(sizes) == 1 else None
