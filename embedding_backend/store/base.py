"""The interface of a store, which holds all of a version's rows, locally or remotely."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from embedding_backend.base.arrays import Array, Int32s, Int64s
from embedding_backend.store.history import History
from embedding_backend.store.index import bucket_count
from embedding_backend.store.manifest import Manifest, table_file

UNKNOWN = 0  # the location of an id that has no row; any other location is a row's address

# Where a table lies, as kernels see it. `buckets` is 0 for a direct table.
EXTENT = np.dtype(
    [(name, "i8") for name in ("rows_at", "rows", "row_bytes", "index_at", "buckets")]
)


@dataclass(frozen=True)
class WholeTable:
    """All of one table, in this process's memory."""

    rows: Array  # uint8 [rows, row_bytes]
    index: Array | None  # index.BUCKET [buckets], if the table is hashed


class RowSource(Protocol):
    """A tier on the host that can say where rows are: a store, or a cache in front of one."""

    def locate(self, tables: Int32s, ids: Int64s) -> Int64s:
        """Return the location of each (table number, id).

        The locations are valid until the next call of either method.
        """

    def commit(self) -> None:
        """Let the tier learn from the last batch, whose locations are no longer needed."""


@dataclass(slots=True)
class FetchTotals:
    """A remote store's running totals."""

    open_breakers: Callable[[], int]
    rows: int = 0
    fetches: int = 0
    seconds: float = 0.0


class BaseStore(ABC):
    """Every row of one model version, as it was converted. It is a `RowSource`."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self.manifest, self.schema = folder, manifest, manifest.schema
        self.on_disk = False
        self.fetch_totals: FetchTotals | None = None
        # A table that is not in this process's memory has no addresses here.
        self.extents: Array = np.zeros(len(self.schema.tables), EXTENT)
        self.extents["rows"] = [table.rows for table in self.schema.tables]
        self.extents["row_bytes"] = [table.row_bytes for table in self.schema.tables]
        self.extents["buckets"] = [
            bucket_count(table.rows) if table.hashed else 0 for table in self.schema.tables
        ]

    @property
    def slow(self) -> bool:
        """Whether a row costs more than a read of memory."""
        return self.on_disk or self.fetch_totals is not None

    def has(self, table: int, kind: str) -> bool:
        """Say whether a table was converted with a file of this kind, COUNTS or PRIORITIES."""
        return table_file(table, kind) in self.manifest.files

    @abstractmethod
    def locate(self, tables: Int32s, ids: Int64s) -> Int64s:
        """Return the location of each (table number, id), as `RowSource.locate` does."""

    def commit(self) -> None:  # noqa: B027
        """Do nothing, since a store has nothing to learn from a batch."""

    @abstractmethod
    def priorities(self, tables: Int32s, ids: Int64s) -> Int64s:
        """Return each id's priority for custom eviction, or 0 if the id is unknown."""

    def priorities_by_row(self, table: int) -> Array | None:
        """Return a table's priorities as uint32 [rows], in the order of the rows in `whole`.

        Returns None if the table has none, or if the store keeps only the highest, as a remote one
        does.
        """
        return None

    @abstractmethod
    def heat(self, table: int, kind: str) -> Iterator[tuple[Int64s, Array]]:
        """Yield a table's ids with their COUNTS or PRIORITIES, in chunks.

        The coldest ids may be left out.
        """

    @abstractmethod
    def sample_ids(self, table: int, rng: np.random.Generator) -> Int64s:
        """Return a few hundred ids that have a row, or as many as there are."""

    @abstractmethod
    def filter(self, table: int) -> Int64s:
        """Return the words of a hashed table's Bloom filter."""

    @abstractmethod
    def whole(self, table: int) -> WholeTable:
        """Return all of a table's rows, and its index.

        An array that is writable was made for this process, and starts on a cache line.
        """

    @abstractmethod
    def history(self) -> History:
        """Open the version's deltas."""

    def relocated_extents(
        self,
        tables: Iterable[int],
        copy: Callable[[Array], int],
        copy_index: Callable[[Array], int] | None = None,
    ) -> Array:
        """Return the extents, with those of `tables` pointing wherever `copy` puts their arrays.

        `copy` takes a table's rows or its index, and returns an address. `copy_index` takes its
        place for the indexes, if it is given.
        """
        extents = self.extents.copy()
        for number in tables:
            if not extents["rows"][number]:
                extents["buckets"][number] = 0  # as a direct table, it has no index to copy
                continue
            table = self.whole(number)
            extents["rows_at"][number] = copy(table.rows)
            if table.index is not None:
                extents["index_at"][number] = (copy_index or copy)(table.index)
        return extents
