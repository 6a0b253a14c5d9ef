"""What the tiers above need of a store, wherever its rows are."""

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

Whole = tuple[Array, Array | None]  # a table's rows, and its index if it is hashed


class RowSource(Protocol):
    """A tier on the host."""

    def locate(self, tables: Int32s, ids: Int64s) -> Int64s:
        """The location of each (table number, id), good until the next call of either method."""

    def commit(self) -> None:
        """The last locations are no longer needed: learn from that batch."""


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
        self.extents["buckets"] = [t.hashed * bucket_count(t.rows) for t in self.schema.tables]

    @property
    def slow(self) -> bool:
        """Whether a row costs more than a read of memory."""
        return self.on_disk or self.fetch_totals is not None

    def has(self, table: int, kind: str) -> bool:
        """Whether a table was converted with `counts`, or with `priorities`."""
        return table_file(table, kind) in self.manifest.files

    @abstractmethod
    def locate(self, tables: Int32s, ids: Int64s) -> Int64s: ...

    def commit(self) -> None:  # noqa: B027
        """A store has nothing to learn."""

    @abstractmethod
    def priorities(self, tables: Int32s, ids: Int64s) -> Int64s:
        """Each id's custom score, or 0 if it is unknown."""

    @abstractmethod
    def heat(self, table: int, kind: str) -> Iterator[tuple[Int64s, Array]]:
        """Ids with their `counts` or `priorities`, in chunks. The coldest may be left out."""

    @abstractmethod
    def some_ids(self, table: int, rng: np.random.Generator) -> Int64s:
        """A few hundred ids that have a row, or as many as there are."""

    @abstractmethod
    def filter(self, table: int) -> Int64s:
        """The words of a hashed table's Bloom filter."""

    @abstractmethod
    def whole(self, table: int) -> Whole:
        """Arrays that are writable were made for this process, and start on a cache line."""

    @abstractmethod
    def history(self) -> History: ...

    def copied(self, tables: Iterable[int], copy: Callable[[Array], int]) -> Array:
        """Extents in which some tables have moved to wherever `copy` puts each of their arrays."""
        extents = self.extents.copy()
        for number in tables:
            if not extents["rows"][number]:
                extents["buckets"][number] = 0  # as a direct table, it has no index to copy
                continue
            rows, index = self.whole(number)
            extents["rows_at"][number] = copy(rows)
            if index is not None:
                extents["index_at"][number] = copy(index)
        return extents
