"""The local store: a version folder's tables, memory-mapped.

Opening them costs nothing, and processes share their pages.
"""

import mmap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from embedding_backend.base.arrays import Array, Int32s, Int64s
from embedding_backend.native.intrinsics import peek, prefetch, read_ahead
from embedding_backend.native.jit import helper, kernel
from embedding_backend.native.mapped_file import MADV_HUGEPAGE, MADV_NOHUGEPAGE, advise, map_file
from embedding_backend.store import index
from embedding_backend.store.base import UNKNOWN, BaseStore, WholeTable
from embedding_backend.store.filter import build_filter
from embedding_backend.store.history import History
from embedding_backend.store.manifest import (
    COUNTS,
    PRIORITIES,
    read_manifest,
    require_size,
    table_file,
)

_PAGE = mmap.PAGESIZE
_SCAN_ROWS = 1 << 20
_SAMPLE_SPAN = 512  # sample ids lie together in the files, so a cold disk is barely read
_BLOCK = 128  # ids whose buckets are in flight at once


@dataclass(frozen=True)
class MappedTable:
    """One table's files, as read-only arrays. A file that the table lacks is None."""

    rows: Array  # uint8 [rows, row_bytes]
    index: Array | None  # index.BUCKET [buckets]
    counts: Array | None  # uint32 [rows]
    priorities: Array | None  # uint32 [rows]

    def scan(self) -> Iterator[tuple[Int64s, Int64s]]:
        """Yield every id with its row number, in chunks of bounded size."""
        if self.index is None:
            for start in range(0, len(self.rows), _SCAN_ROWS):
                numbers = np.arange(start, min(start + _SCAN_ROWS, len(self.rows)))
                yield numbers, numbers
        else:
            step = _SCAN_ROWS // index.PLACES
            for start in range(0, len(self.index), step):
                yield index.entries(self.index[start : start + step])


class LocalStore(BaseStore):
    """The store whose rows are in a version's folder. Files are mapped without write access."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, read_manifest(folder))
        self._mappings: list[Array] = []
        self.tables = [self._map_table(number) for number in range(len(self.schema.tables))]
        self.extents = self.relocated_extents(
            range(len(self.tables)), lambda array: array.ctypes.data
        )
        self._priorities_at = np.array(
            [0 if t.priorities is None else t.priorities.ctypes.data for t in self.tables]
        )

    def expect_disk_reads(self) -> None:
        """Prepare for tables that are larger than memory.

        Only the pages that are needed are then read, and a whole batch's are asked for at once.
        """
        self.on_disk = True
        for mapping in self._mappings:
            advise(mapping, MADV_NOHUGEPAGE)
            advise(mapping, mmap.MADV_RANDOM)

    def locate(self, tables: Int32s, ids: Int64s) -> Int64s:
        locations = np.empty(len(ids), np.int64)
        if self.on_disk:
            _read_ahead_buckets(self.extents, tables, ids)
        _locate(self.extents, tables, ids, locations)
        if self.on_disk:
            _read_ahead_rows(self.extents, tables, locations)
        return locations

    def priorities(self, tables: Int32s, ids: Int64s) -> Int64s:
        priorities = np.empty(len(ids), np.int64)
        _locate(self.extents, tables, ids, priorities)
        _to_priorities(self.extents, self._priorities_at, tables, priorities)
        return priorities

    def priorities_by_row(self, table: int) -> Array | None:
        return self.tables[table].priorities

    def heat(self, table: int, kind: str) -> Iterator[tuple[Int64s, Array]]:
        mapped = self.tables[table]
        heat = mapped.priorities if kind == PRIORITIES else mapped.counts
        if heat is not None:
            for ids, rows in mapped.scan():
                yield ids, heat[rows]

    def sample_ids(self, table: int, rng: np.random.Generator) -> Int64s:
        mapped = self.tables[table]
        size = len(mapped.rows if mapped.index is None else mapped.index)
        start = int(rng.integers(max(1, size - _SAMPLE_SPAN + 1)))
        if mapped.index is None:
            return np.arange(start, min(start + _SAMPLE_SPAN, size))
        return index.entries(mapped.index[start : start + _SAMPLE_SPAN])[0]

    def filter(self, table: int) -> Int64s:
        mapped = self.tables[table]
        assert mapped.index is not None
        return build_filter(mapped.index, len(mapped.rows))

    def whole(self, table: int) -> WholeTable:
        return WholeTable(self.tables[table].rows, self.tables[table].index)

    def history(self) -> History:
        return History(self.folder, self.schema)

    def _map_table(self, number: int) -> MappedTable:
        table = self.schema.tables[number]

        def mapped(kind: str, dtype: np.dtype[np.generic], count: int) -> Array:
            return self._map(self.folder / table_file(number, kind), dtype, count)

        def per_row(kind: str) -> Array | None:
            return mapped(kind, np.dtype(np.uint32), table.rows) if self.has(number, kind) else None

        rows = mapped("rows", np.dtype(np.uint8), table.rows * table.row_bytes)
        buckets = index.bucket_count(table.rows)
        return MappedTable(
            rows.reshape(table.rows, table.row_bytes),
            mapped("index", index.BUCKET, buckets) if table.hashed else None,
            per_row(COUNTS),
            per_row(PRIORITIES),
        )

    def _map(self, path: Path, dtype: np.dtype[np.generic], count: int) -> Array:
        require_size(path, count * dtype.itemsize)
        if count == 0:
            return np.empty(0, dtype)
        mapping = map_file(path)
        advise(mapping, MADV_HUGEPAGE)  # Random rows miss the TLB on small pages.
        self._mappings.append(mapping)
        return mapping.view(dtype)


@helper
def _row_location(table: Any, row: int) -> int:
    """Return a row's address, or UNKNOWN if the row number is outside the table."""
    known = np.uint64(row) < np.uint64(table.rows)
    return int(table.rows_at + row * table.row_bytes) if known else UNKNOWN


@helper
def locate_one(table: Any, key: int) -> int:
    """Return one id's location, given its table's EXTENT."""
    if table.buckets:
        bucket = index.home(table.index_at, table.buckets, key)
        return _row_location(table, index.find(table.index_at, table.buckets, bucket, key))
    return _row_location(table, key)


@kernel
def _locate(extents: Array, tables: Int32s, ids: Int64s, locations: Int64s) -> None:
    # Two sweeps per block: the first starts fetching the buckets that the second reads.
    for start in range(0, len(ids), _BLOCK):
        stop = min(start + _BLOCK, len(ids))
        hashed = False
        for i in range(np.uint64(start), np.uint64(stop)):
            table, key = extents[np.uint32(tables[i])], ids[i]
            if table.buckets:
                hashed = True
                locations[i] = index.home(table.index_at, table.buckets, key)
                prefetch(locations[i])
            else:
                locations[i] = _row_location(table, key)
        if hashed:
            for i in range(np.uint64(start), np.uint64(stop)):
                table = extents[np.uint32(tables[i])]
                if table.buckets:
                    row = index.find(table.index_at, table.buckets, locations[i], ids[i])
                    locations[i] = _row_location(table, row)


@kernel
def _read_ahead_buckets(extents: Array, tables: Int32s, ids: Int64s) -> None:
    """Start reading from the disk the home bucket of each id of a hashed table."""
    for i in range(len(ids)):
        table = extents[tables[i]]
        if table.buckets:
            _read_ahead(index.home(table.index_at, table.buckets, ids[i]), index.BUCKET_BYTES)


@kernel
def _read_ahead_rows(extents: Array, tables: Int32s, locations: Int64s) -> None:
    """Start reading from the disk each row that exists."""
    for i in range(len(locations)):
        if locations[i] != UNKNOWN:
            _read_ahead(locations[i], extents[tables[i]].row_bytes)


@helper
def _read_ahead(start: int, size: int) -> None:
    """Start a read and do not wait for it, so that the disk has a whole batch in its queue."""
    read_ahead(start & -_PAGE, size + (start & (_PAGE - 1)))


@kernel
def _to_priorities(
    extents: Array, priorities_at: Int64s, tables: Int32s, locations: Int64s
) -> None:
    """Replace each row's location by its priority. UNKNOWN stays, and so becomes priority 0."""
    for i in range(len(locations)):
        if locations[i] != UNKNOWN:
            table = extents[tables[i]]
            row = (locations[i] - table.rows_at) // table.row_bytes
            locations[i] = peek(priorities_at[tables[i]] + 4 * row, np.uint32)
