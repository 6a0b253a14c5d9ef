"""A version folder's tables, memory-mapped: opening costs nothing and processes share pages."""

import contextlib
import mmap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from embedding_backend.arrays import Array, Int32s, Int64s
from embedding_backend.intrinsics import prefetch
from embedding_backend.jit import kernel
from embedding_backend.store import index
from embedding_backend.store.manifest import Manifest, read_manifest, require_size, table_file

UNKNOWN = 0  # the location of an id that has no row; any other location is a row's address

# Where a table lies, as kernels see it. `buckets` is 0 for a direct table.
EXTENT = np.dtype(
    [(name, "i8") for name in ("rows_at", "rows", "row_bytes", "index_at", "buckets")]
)

_SCAN_ROWS = 1 << 20
_BLOCK = 128  # ids whose buckets are in flight at once


@dataclass(frozen=True)
class MappedTable:
    rows: Array  # uint8 [rows, row_bytes]
    index: Array | None  # index.BUCKET [buckets]
    counts: Array | None  # uint32 [rows]
    scores: Array | None  # uint32 [rows]

    def scan(self) -> Iterator[tuple[Int64s, Int64s]]:
        """Every id with its row number, in chunks of bounded size."""
        if self.index is None:
            for start in range(0, len(self.rows), _SCAN_ROWS):
                numbers = np.arange(start, min(start + _SCAN_ROWS, len(self.rows)))
                yield numbers, numbers
        else:
            step = _SCAN_ROWS // index.PLACES
            for start in range(0, len(self.index), step):
                yield index.entries(self.index[start : start + step])


class Store:
    """Every row of one model version. Read-only: the files are mapped without write access."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest: Manifest = read_manifest(folder)
        self.schema = self.manifest.schema
        self.tables = [self._map_table(number) for number in range(len(self.schema.tables))]
        self.extents = np.zeros(len(self.tables), EXTENT)
        for number, table in enumerate(self.tables):
            where = (0, 0) if table.index is None else (table.index.ctypes.data, len(table.index))
            self.extents[number] = (table.rows.ctypes.data, *table.rows.shape, *where)

    def locate(self, tables: Int32s, ids: Int64s) -> Int64s:
        """The location of each (table number, id)."""
        locations = np.empty(len(ids), np.int64)
        _locate(self.extents, tables, ids, locations)
        return locations

    def _map_table(self, number: int) -> MappedTable:
        table = self.schema.tables[number]

        def mapped(kind: str, dtype: np.dtype[np.generic], count: int) -> Array:
            return _map(self.folder / table_file(number, kind), dtype, count)

        def per_row(kind: str) -> Array | None:
            present = table_file(number, kind) in self.manifest.files
            return mapped(kind, np.dtype(np.uint32), table.rows) if present else None

        rows = mapped("rows", np.dtype(np.uint8), table.rows * table.row_bytes)
        buckets = index.bucket_count(table.rows)
        return MappedTable(
            rows.reshape(table.rows, table.row_bytes),
            mapped("index", index.BUCKET, buckets) if table.hashed else None,
            per_row("counts"),
            per_row("scores"),
        )


def _map(path: Path, dtype: np.dtype[np.generic], count: int) -> Array:
    require_size(path, count * dtype.itemsize)
    if count == 0:
        return np.empty(0, dtype)
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    # Random rows miss the TLB on small pages. Not every kernel can map a file with huge ones.
    with contextlib.suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, dtype)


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
                known = np.uint64(key) < np.uint64(table.rows)
                locations[i] = table.rows_at + key * table.row_bytes if known else UNKNOWN
        if hashed:
            for i in range(np.uint64(start), np.uint64(stop)):
                table = extents[np.uint32(tables[i])]
                if table.buckets:
                    row = index.find(table.index_at, table.buckets, locations[i], ids[i])
                    known = np.uint64(row) < np.uint64(table.rows)
                    locations[i] = table.rows_at + row * table.row_bytes if known else UNKNOWN
