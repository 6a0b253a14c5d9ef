"""Running a cut before anything is written, and running the source graph to compare it with."""

import contextlib
import mmap
import re
from collections.abc import Sequence

import numpy as np
import onnx

from embedding_backend.base.arrays import Array, Floats, Int64s
from embedding_backend.base.errors import FormatError, InputError
from serving.convert.named import rewrites
from serving.convert.named.constants import Constant, Constants
from serving.convert.named.cut import Cut
from serving.convert.named.graph import EditedGraph, declared, is_op
from serving.convert.named.sites import GraphTable
from serving.protocol.named import Tensors
from serving.repository.named_info import NamedLookup
from serving.scoring.named_graphs import Graph
from serving.scoring.onnx_cpu import CPU_PROVIDER, open_session
from serving.scoring.onnx_edits import nested_graphs

LARGE_BYTES = 16 << 20  # The source graph is given only the needed rows of a larger table.

_MAP_NORESERVE = 0x4000  # Python names it only from 3.13 on.
_MISSING_OPERATOR = re.compile(
    r"No Op registered for (\S+)|(\S+?)\(-?\d+\) is not a registered|implementation for (\w+)"
)


class TrialRun:
    """A cut whose lookups read the source's own tables, in NumPy.

    An id that the source graph would refuse reads a made-up row, and is noted in `stray_tables`.
    """

    def __init__(self, cut: Cut, tables: Sequence[GraphTable]) -> None:
        self._index, self._dense = _open(cut.index), _open(cut.dense)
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
        parts, start = [], 0
        for columns in lookup.columns:
            ids = index[:, start : start + columns.count * columns.bag]
            rows = self._rows(columns.table, ids.reshape(len(ids), columns.count, columns.bag))
            pooled = rows.mean(axis=2) if columns.pooling == "mean" else rows.sum(axis=2)
            parts.append(pooled.reshape(len(ids), columns.count * rows.shape[-1]))
            start += ids.shape[1]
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

    A large constant that only Gathers read is given as an input, in which only the rows that have
    been taken from it are filled in. So run a `TrialRun` on the same inputs first.
    """

    def __init__(self, graph: EditedGraph, constants: Constants) -> None:
        inner = [n for node in graph.nodes for body in nested_graphs(node) for n in body.node]
        gathered = {
            node.input[0]
            for node in (*graph.nodes, *inner)
            if is_op(node, "Gather") and node.input[0] in constants
        }
        large = {name: constants[name] for name in gathered if constants[name].nbytes > LARGE_BYTES}
        for node in (*graph.nodes, *inner):
            is_row_lookup = rewrites.reads_rows(node, constants)
            if not is_op(node, "Shape", "Identity"):
                for name in node.input[is_row_lookup:]:
                    large.pop(name, None)
        self._large = large
        self._sparse = {name: _untouched_zeros(values) for name, values in large.items()}
        given = [declared(name, array) for name, array in self._sparse.items()]
        self._graph = _open(graph.part(graph.outputs, graph.inputs + given))

    def __call__(self, inputs: Tensors) -> Tensors:
        for name, values in self._large.items():
            if values.taken:
                rows = np.unique(np.concatenate(values.taken))
                self._sparse[name][rows] = values.take(rows)
                values.taken.clear()
        return self._graph.run(inputs | self._sparse)


def _untouched_zeros(values: Constant) -> Array:
    """Return zeros of a constant's shape, which take memory only where they are written."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    memory = mmap.mmap(-1, values.nbytes, flags)
    with contextlib.suppress(OSError):  # Not every kernel has huge pages.
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, values.dtype).reshape(values.shape)


def _open(model: onnx.ModelProto) -> Graph:
    try:
        return Graph(open_session(model.SerializeToString(), 1, [CPU_PROVIDER]))
    except FormatError as error:
        raise InputError(_load_failure(str(error.__cause__))) from error


def _load_failure(message: str) -> str:
    if found := _MISSING_OPERATOR.search(message):
        operator = next(filter(None, found.groups()))
        return (
            f"ONNX Runtime has no operator {operator} for this graph's opset and types. Export the "
            "model without it, as by doing that step before the request; Keras's Hashing and "
            "Discretization layers, for instance, have no ONNX form"
        )
    return f"ONNX Runtime cannot load the graph: {message}"
