"""Finding a graph's tables, and the *sites* at which it looks them up.

A table is a value that is computed from constants alone, and whose rows a Gather reads by an index
that depends on an input's values. Its size does not matter.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper

from embedding_backend.base.arrays import Array, Floats, Int64s
from embedding_backend.store.codecs import RowType
from embedding_backend.store.schema import MAX_WIDTH, Table
from embedding_backend.store.writer import Chunk, chunk_rows
from serving.convert.named import rewrites
from serving.convert.named.constants import Constant, Constants
from serving.convert.named.dependence import varying_values
from serving.convert.named.graph import EditedGraph
from serving.scoring.onnx_edits import attribute, is_op, reads

_KEY_CHUNK = 1 << 22
_NAME_ENDINGS = re.compile(r"([._/]weight)?(_quantized)?(:\d+)?$")
_LONGEST_NAME = 100
_MASK_SAMPLE = 4096  # values
# These move the values of their first input, and change none.
_MOVES = (
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile"),
    *("Slice", "Split", "Gather", "GatherND", "Compress", "Unique", "Concat"),
)


@dataclass(frozen=True)
class KeyMap:
    """A constant that gives each key its row. Keys with no row of their own get `default_row`."""

    rows: Constant
    default_row: int


@dataclass(frozen=True)
class GraphTable:
    """One of a graph's tables. With a `key_map`, its ids are that map's keys."""

    name: str
    values: Constant
    stored_in: tuple[str, ...]  # the graph's constants that hold it, the largest first
    key_map: KeyMap | None = None
    dtype: RowType = "fp32"  # the narrowest that loses nothing
    zero_point: tuple[float, ...] = (0.0,)  # what stands for 0, if the graph takes rows as bytes

    @property
    def id_count(self) -> int:
        """How many ids the graph accepts, not counting the negative ones."""
        return (self.key_map.rows if self.key_map else self.values).shape[0]

    @property
    def tail(self) -> tuple[int, ...]:
        """The shape of a row."""
        return self.values.shape[1:]

    @property
    def width(self) -> int:
        return math.prod(self.tail)

    def describe(self) -> Table:
        default = self.zero_point
        if self.key_map:
            row = self._floats(self.values.take(np.array([self.key_map.default_row])))
            default = tuple(row[0].tolist())
        rows, hashed = self.values.shape[0], self.key_map is not None
        return Table(self.name, self.width, hashed, rows, self.dtype, default=default)

    def rows(self, ids: Int64s) -> Floats:
        """Return the rows of ids from 0 to `id_count`, as float32 [n, width]."""
        if self.key_map:
            ids = self.key_map.rows.take(ids).astype(np.int64) % self.values.shape[0]
        return self._floats(self.values.take(ids))

    def chunks(self) -> Iterator[Chunk]:
        step = chunk_rows(self.width)
        if self.key_map is None:
            for start in range(0, self.id_count, step):
                yield Chunk(self._floats(self.values.take(slice(start, start + step))))
            return
        # Keys are found by row, so that the table is read in order. This takes 8 bytes a row.
        keys = np.full(self.values.shape[0], -1, np.int64)
        for start, rows in _map_chunks(self.key_map.rows):
            keys[rows] = np.arange(start, start + len(rows))
        keys[self.key_map.default_row] = -1
        for start in range(0, len(keys), step):
            own = keys[start : start + step]
            values = self._floats(self.values.take(slice(start, start + step)))
            yield Chunk(values[own >= 0], own[own >= 0])

    def _floats(self, values: Array) -> Floats:
        return values.reshape(len(values), self.width).astype(np.float32, copy=False)


@dataclass(frozen=True)
class Site:
    """A Gather of a table's rows."""

    table: GraphTable
    index: str
    output: str


def find_sites(graph: EditedGraph, constants: Constants) -> list[Site]:
    """Rewrite a graph so that its lookups are plain to see, and return them in order."""
    graph.prune()
    rewrites.guard_recurrences(graph)
    rewrites.fold_shapes(graph, constants)
    rewrites.as_row_gathers(graph, constants)
    rewrites.hoist_from_subgraphs(graph, constants)
    graph.merge_repeats()
    rewrites.decode_before_gathers(graph, constants)
    varying = varying_values(graph)
    gathers = [
        node
        for node in graph.nodes
        if rewrites.reads_rows(node, constants)
        and node.input[1] in varying
        and _may_be_table(constants[node.input[0]])
    ]
    makers = graph.makers()
    tables: dict[tuple[str, str], GraphTable | None] = {}
    sites = []
    for gather in _in_one_stage(graph, gathers, constants):
        data, index = constants.origin(gather.input[0]), gather.input[1]
        table = None
        if (mapping := _key_lookup(makers, index, constants)) is not None:
            key = (data, constants.origin(mapping.input[0]))
            if key not in tables:
                key_map = _key_map(constants[key[1]], constants[data].shape[0])
                tables[key] = _table(graph, constants, gather, tables, key_map) if key_map else None
            if table := tables[key]:
                index = mapping.input[1]
        if table is None:
            table = tables.get((data, "")) or _table(graph, constants, gather, tables, None)
            tables[data, ""] = table
        sites.append(Site(table, index, gather.output[0]))
    return sites


def tables_of(sites: Sequence[Site]) -> list[GraphTable]:
    return list({site.table.name: site.table for site in sites}.values())


def id_types(graph: EditedGraph, site: Site) -> set[np.dtype[Any]]:
    """Return the types of number that a site's ids have, since they were given or computed."""
    makers, types = graph.makers(), graph.types()
    names = [site.index]
    for name in names:
        if (node := makers.get(name)) is not None and is_op(node, "Cast", *_MOVES):
            names += node.input if node.op_type == "Concat" else node.input[:1]
    elements = {types[name].element for name in names if name in types} - {TensorProto.UNDEFINED}
    dtypes = {np.dtype(helper.tensor_dtype_to_np_dtype(element)) for element in elements}
    return {dtype for dtype in dtypes if dtype.kind in "iuf"}


def _may_be_table(values: Constant) -> bool:
    """Tell rows of weights from a map of integers, which stays in the index graph."""
    is_quantised = values.dtype in (np.int8, np.uint8) and len(values.shape) > 1
    is_float = values.dtype.kind == "f" or values.dtype.name == "bfloat16"
    return (is_float or is_quantised) and 0 < math.prod(values.shape[1:]) <= MAX_WIDTH


def _in_one_stage(
    graph: EditedGraph, gathers: list[NodeProto], constants: Constants
) -> list[NodeProto]:
    """Choose among Gathers so that none needs another's rows for its index. Larger tables win."""
    outputs = {gather.output[0] for gather in gathers}
    after: dict[str, frozenset[str]] = {}  # the Gathers that each value depends on
    for node in graph.nodes:
        own = frozenset().union(*(after.get(name, ()) for name in reads(node)))
        after.update({name: own | ({name} & outputs) for name in node.output})
    chosen: set[str] = set()
    for gather in sorted(gathers, key=lambda node: -constants[node.input[0]].nbytes):
        name = gather.output[0]
        if not any(other in after[name] or name in after[other] for other in chosen):
            chosen.add(name)
    return [gather for gather in gathers if gather.output[0] in chosen]


def _key_lookup(makers: dict[str, NodeProto], index: str, constants: Constants) -> NodeProto | None:
    """Return the Gather that makes an index, if it reads a constant list of integers."""
    node = makers.get(index)
    while node is not None and (is_op(node, "Identity") or _is_cast_to_int64(node)):
        node = makers.get(node.input[0])
    if node is None or not rewrites.reads_rows(node, constants):
        return None
    rows = constants[node.input[0]]
    return node if len(rows.shape) == 1 and rows.dtype.kind in "iu" else None


def _is_cast_to_int64(node: NodeProto) -> bool:
    return is_op(node, "Cast") and attribute(node, "to") == TensorProto.INT64


def _key_map(rows: Constant, row_count: int) -> KeyMap | None:
    """Recognise a map that is longer than its table, and in which only one row has several keys."""
    if rows.shape[0] <= row_count:
        return None
    seen, shared = np.zeros(row_count, bool), set()
    for _, chunk in _map_chunks(rows):
        if chunk.min() < -row_count or chunk.max() >= row_count:
            return None
        distinct, counts = np.unique(chunk.astype(np.int64) % row_count, return_counts=True)
        shared.update(distinct[(counts > 1) | seen[distinct]][:2].tolist())
        if len(shared) > 1:
            return None
        seen[distinct] = True
    return KeyMap(rows, shared.pop())


def _map_chunks(rows: Constant) -> Iterator[tuple[int, Array]]:
    for start in range(0, rows.shape[0], _KEY_CHUNK):
        yield start, rows.take(slice(start, start + _KEY_CHUNK))


def _table(
    graph: EditedGraph,
    constants: Constants,
    gather: NodeProto,
    others: dict[tuple[str, str], GraphTable | None],
    key_map: KeyMap | None,
) -> GraphTable:
    """Make a table, with a name that is safe as a file's and as a metric's label."""
    data = constants.origin(gather.input[0])
    values, stored_in = constants[data], _weights(graph, data, constants[data].shape[0])
    base = _NAME_ENDINGS.sub("", stored_in[0] if stored_in else data, count=1)
    base = re.sub(r"[^A-Za-z0-9_.-]+", "_", base)[-_LONGEST_NAME:].strip("_.-") or "table"
    taken = {table.name for table in others.values() if table}
    names = (base if number == 1 else f"{base}_{number}" for number in range(1, len(taken) + 2))
    return GraphTable(
        next(name for name in names if name not in taken),
        values,
        stored_in,
        key_map,
        "fp16" if constants.fits_fp16(data) else "fp32",
        _zero_point(graph, constants, gather) if values.dtype.kind in "iu" else (0.0,),
    )


def _weights(graph: EditedGraph, table: str, rows: int) -> tuple[str, ...]:
    """Return the stored constants that hold a table's values, the largest first."""
    parts = graph.constants_for([table])
    masks = {name for name, a in parts.items() if np.isin(a.flat[:_MASK_SAMPLE], (0, 1)).all()}
    by_size = sorted(parts, key=lambda name: (-parts[name].size, name in masks))
    others = [n for n in by_size[1:] if parts[n].ndim > 1 or parts[n].size >= rows > 1]
    return (*by_size[:1], *(name for name in others if name not in masks))


def _zero_point(graph: EditedGraph, constants: Constants, gather: NodeProto) -> tuple[float, ...]:
    """Follow a Gather's bytes to a quantised operator, which takes values, scale and zero point."""
    readers, table = graph.readers(), constants[gather.input[0]]
    names = [gather.output[0]]
    for name in names:
        for node in readers.get(name, ()):
            if is_op(node, *_MOVES):
                names += node.output
            elif name in node.input[:-2]:
                point = node.input[list(node.input).index(name) + 2]
                if point in constants and constants[point].dtype == table.dtype:
                    values = constants[point].whole().reshape(-1)
                    if len(values) in (1, math.prod(table.shape[1:])):
                        return tuple(map(float, values))
    return (0.0,)
