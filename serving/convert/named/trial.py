"""Running a cut before anything is written, and running the source graph to compare it with."""

import mmap
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto
from onnxruntime import OrtValue

from embedding_backend.base.arrays import Array, Floats, Int64s
from embedding_backend.native.mapped_file import MADV_NOHUGEPAGE, advise
from serving.convert.named.constants import Constant, Constants
from serving.convert.named.cut import Cut
from serving.convert.named.graph import EditedGraph, declared
from serving.convert.named.sessions import open_graph
from serving.convert.named.sites import GraphTable
from serving.protocol.named import Tensors
from serving.repository.named_info import Columns, NamedLookup
from serving.scoring.onnx_edits import attribute, is_op, nested_graphs

LARGE_BYTES = 16 << 20  # The source graph is given only the needed rows of a larger table.

_MAP_NORESERVE = 0x4000  # Python names it only from 3.13 on.


def lookup_parts(lookup: NamedLookup, index: Int64s) -> Iterator[tuple[Columns, Int64s]]:
    """Yield each of a lookup's `columns`, with its part of the index."""
    if lookup.form != "columns":
        yield lookup.columns[0], index
        return
    stops = np.cumsum([columns.count * columns.bag for columns in lookup.columns])
    for columns, ids in zip(lookup.columns, np.split(index, stops[:-1], axis=1), strict=True):
        yield columns, ids.reshape(len(ids), columns.count, columns.bag)


class TrialRun:
    """A cut whose lookups read the source's own tables, in NumPy.

    An id that the source graph would refuse reads a made-up row, and is noted in `stray_tables`.
    """

    def __init__(self, cut: Cut, tables: Sequence[GraphTable]) -> None:
        self._index, self._dense = open_graph(cut.index), open_graph(cut.dense)
        self._lookups = cut.lookups
        self._tables = {table.name: table for table in tables}
        self.stray_tables: set[str] = set()  # in the last run

    def indices(self, inputs: Tensors) -> list[Int64s]:
        found = self._index.run(inputs)
        return [found[lookup.index] for lookup in self._lookups]

    def __call__(self, inputs: Tensors) -> Tensors:
        self.stray_tables = set()
        pairs = zip(self._lookups, self.indices(inputs), strict=True)
        return self._dense.run(inputs | {item.vectors: self._look_up(item, i) for item, i in pairs})

    def _look_up(self, lookup: NamedLookup, index: Int64s) -> Floats:
        if lookup.form != "columns":
            rows = self._rows(lookup.columns[0].table, index)
            pooled = rows if lookup.form == "rows" else rows.sum(axis=-2)
            return pooled.reshape(pooled.shape[:-1] + lookup.tail)
        parts = []
        for columns, ids in lookup_parts(lookup, index):
            rows = self._rows(columns.table, ids)
            pooled = rows.mean(axis=2) if columns.pooling == "mean" else rows.sum(axis=2)
            parts.append(pooled.reshape(len(ids), columns.count * rows.shape[-1]))
        return np.concatenate(parts, axis=1)

    def _rows(self, name: str, index: Int64s) -> Floats:
        table = self._tables[name]
        ids, places = np.unique(index, return_inverse=True)
        known = (ids >= -table.id_count) & (ids < table.id_count)
        rows = (
            np.sin(np.outer(ids % 9973 + 1, np.arange(1, table.width + 1))).astype(np.float32) / 8
        )
        if known.any():
            rows[known] = table.rows(ids[known] % table.id_count)
        if not known.all():
            self.stray_tables.add(name)
        return rows[places].reshape(*index.shape, table.width)


class SourceRun:
    """The source graph, as it was read, in ONNX Runtime.

    A large table is given as an input, in which only the rows that have been taken from it are
    filled in. So run a `TrialRun` on the same inputs first. The constants that are `kept` in the
    cut graphs stay whole.
    """

    def __init__(self, graph: EditedGraph, constants: Constants, kept: Collection[str]) -> None:
        self._tables = {
            name: constants[name]
            for name in _only_gathered(graph, constants)
            if constants[name].nbytes > LARGE_BYTES and _largest_part(graph, name) not in kept
        }
        # A table that is read in another way is an input too, since a graph holds at most 2 GB.
        self._given = {
            name: array
            for name, array in graph.constants.items()
            if array.nbytes > LARGE_BYTES and name not in kept
        }
        self._given |= {name: _untouched_zeros(values) for name, values in self._tables.items()}
        given = [declared(name, array) for name, array in self._given.items()]
        self._graph = open_graph(graph.part(graph.outputs, graph.inputs + given))

    def __call__(self, inputs: Tensors) -> Tensors:
        for name, values in self._tables.items():
            if values.taken:
                rows = np.unique(np.concatenate(values.taken))
                self._given[name][rows] = values.take(rows)
        return self._graph.run(inputs | {n: _as_input(array) for n, array in self._given.items()})


def _only_gathered(graph: EditedGraph, constants: Constants) -> set[str]:
    """Return the constants whose rows are gathered, and whose values are read in no other way."""
    inner = [n for node in graph.nodes for body in nested_graphs(node) for n in body.node]
    gathered, read = set[str](), set[str]()
    for node in (*graph.nodes, *inner):
        if is_op(node, "Gather", "GatherND") and node.input[0] in constants:
            along_rows = attribute(node, "axis", 0) in (0, -len(constants[node.input[0]].shape))
            (gathered if along_rows else read).add(node.input[0])
        elif not is_op(node, "Shape", "Identity"):
            read.update(node.input)
    return gathered - read


def _largest_part(graph: EditedGraph, name: str) -> str:
    parts = graph.constants_for([name])
    return max(parts, key=lambda part: parts[part].size, default="")


def _as_input(array: Array) -> Any:
    if array.dtype.name == "bfloat16":  # ONNX Runtime does not know NumPy's type for it.
        return OrtValue.ortvalue_from_numpy_with_onnx_type(array.view("u2"), TensorProto.BFLOAT16)
    return array


def _untouched_zeros(values: Constant) -> Array:
    """Return zeros of a constant's shape, which take memory only where they are written."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    zeros = np.frombuffer(mmap.mmap(-1, values.nbytes, flags), values.dtype)
    advise(zeros, MADV_NOHUGEPAGE)
    return zeros.reshape(values.shape)
