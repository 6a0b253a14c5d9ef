"""A model version's tables: ids in, pooled vectors out."""

import os
import threading
from pathlib import Path
from typing import Protocol

from numpy.typing import ArrayLike

from embedding_backend import counters
from embedding_backend.arrays import Floats, Int64s
from embedding_backend.bags import Bags, Layout
from embedding_backend.cpu.lookup import CpuLookup
from embedding_backend.devices import choose_device
from embedding_backend.errors import InputError
from embedding_backend.inputs import as_ids
from embedding_backend.store.reader import Store
from embedding_backend.store.schema import Feature, Schema

_STATS = (counters.HITS, counters.MISSES, counters.UNKNOWNS, counters.CACHED_ROWS)


class Lookup(Protocol):
    """What a device provides. One call at a time."""

    cache_bytes: int

    def pool(self, layout: Layout, bags: Bags, *, record: bool = True) -> Floats:
        """float32 [rows, width]. Unless `record` is set, no cache or counter changes."""

    def counters(self) -> Int64s:
        """int64 [tables, counters.COUNT]."""


class Tables:
    """Made by `open_tables`. Safe to share between threads, which take turns.

    `names`, `rows`, `pool` and `stats` are public; the other members serve the engine.
    """

    def __init__(self, store: Store, lookup: Lookup, device: str) -> None:
        self.store, self.lookup, self.device = store, lookup, device
        self.layout = Layout(store.schema)
        self.lock = threading.Lock()
        self._single: dict[str, Layout] = {}

    @property
    def names(self) -> list[str]:
        return [table.name for table in self.store.schema.tables]

    def rows(self, table: str, ids: ArrayLike) -> Floats:
        """float32 [n, width] for ids [n], through the cache."""
        if table not in self._single:
            schema = self.store.schema
            if table not in self.names:
                raise InputError(f"there is no table {table!r}; the tables are {schema.listing}")
            self._single[table] = Layout(Schema(schema.tables, (Feature(table, table),)))
        checked = as_ids(ids)
        if checked.ndim != 1:
            raise InputError(f"ids: expected shape [n], got {list(checked.shape)}")
        return self._pool(self._single[table], checked.reshape(-1, 1), None)

    def pool(self, ids: ArrayLike, lengths: ArrayLike | None = None) -> Floats:
        """float32 [B, sum of widths] for ids [B, L] and, optionally, bag sizes [B, F]."""
        return self._pool(self.layout, ids, lengths)

    def stats(self) -> dict[str, dict[str, int]]:
        """Per table: `hits`, `misses` and `unknown` count occurrences; `cached_rows` is a level."""
        with self.lock:
            values = self.lookup.counters().tolist()
        return {
            name: {counters.NAMES[column]: row[column] for column in _STATS}
            for name, row in zip(self.names, values, strict=True)
        }

    def _pool(self, layout: Layout, ids: ArrayLike, lengths: ArrayLike | None) -> Floats:
        bags = layout.bags(ids, lengths)
        with self.lock:
            return self.lookup.pool(layout, bags)


def open_tables(
    folder: str | os.PathLike[str], device: str = "cpu", cache: str | int | None = None
) -> Tables:
    """Open the tables in a version folder, REPO/NAME/<number>."""
    device = choose_device(device)
    store = Store(Path(folder))
    return Tables(store, CpuLookup(store), device)
