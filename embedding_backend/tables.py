"""A model version's tables: ids in, pooled vectors out."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from embedding_backend.bags import Bags, FeatureLayout
from embedding_backend.base.arrays import Array, Floats, Int64s
from embedding_backend.base.devices import choose_device
from embedding_backend.base.errors import InputError
from embedding_backend.base.inputs import as_ids
from embedding_backend.cache import counters
from embedding_backend.cache.warm import HotSet, save_hot_set
from embedding_backend.cpu.pool import pool
from embedding_backend.options import TableOptions
from embedding_backend.store.base import BaseStore
from embedding_backend.store.delta_poller import DeltaPoller
from embedding_backend.store.losses import tolerated
from embedding_backend.store.overlay import Overlay
from embedding_backend.store.sample import sample_overlay
from embedding_backend.store.schema import Feature, Schema
from embedding_backend.tiers import cpu_lookup, open_tiers

_STATS = (counters.HITS, counters.MISSES, counters.UNKNOWNS, counters.CACHED_ROWS)


class Lookup(Protocol):
    """What a device provides. One call at a time."""

    cache_bytes: int

    def pool(self, layout: FeatureLayout, bags: Bags, *, record: bool = True) -> Floats:
        """float32 [rows, width]. Unless `record` is set, no cache or counter changes."""

    def counters(self) -> Int64s:
        """int64 [tables, counters.COUNT]."""

    def hot_set(self) -> HotSet | None:
        """The ids in the first tier's slots, if there is a cache."""

    def stage(self, overlay: Overlay, lock: threading.Lock) -> Callable[[], None]:
        """Get an overlay ready while batches run under `lock`; call the result under it to swap."""


class Tables:
    """Made by `open_tables`. Safe to share between threads, which take turns.

    `names`, `rows`, `pool`, `stats`, `save_hot_set`, `refresh`, `delta` and `delta_fault` are
    public; the rest serves the engine.
    """

    def __init__(self, store: BaseStore, lookup: Lookup, device: str) -> None:
        self.store, self.lookup, self.device = store, lookup, device
        self.layout = FeatureLayout(store.schema)
        self.lock = threading.Lock()
        self.delta = 0  # the last live update applied; changes only under `lock`
        self.overlay = Overlay(store.schema)  # likewise
        self.defaulted = np.zeros(len(store.schema.tables), np.int64)  # occurrences, per table
        self._counting = threading.Lock()  # taken before `lock`
        self._single: dict[str, FeatureLayout] = {}
        self._poller, self._refreshing = DeltaPoller(store), threading.Lock()
        self.refresh()

    @property
    def names(self) -> list[str]:
        return [table.name for table in self.store.schema.tables]

    @property
    def delta_fault(self) -> str | None:
        """Why the last `refresh` stopped short, if it did."""
        return self._poller.fault

    def refresh(self) -> int:
        """Apply the deltas published since the last call, while lookups go on; returns `delta`.

        A damaged or missing delta is logged and named in `delta_fault`; the last good state stays.
        """
        with self._refreshing:
            self._poller.poll(self._apply)
            return self.delta

    def expect_deltas(self) -> None:
        """Load or compile now the CPU kernels that the first delta would wait for."""
        tables, ids = np.zeros(1, np.int32), np.zeros(1, np.int64)
        sample_overlay(self.store.schema, tables, ids).locate(tables, ids, self.store.locate)
        with self._refreshing:
            self._apply(self.overlay, self.delta)

    def rows(self, table: str, ids: ArrayLike) -> Floats:
        """float32 [n, width] for ids [n], through the cache."""
        if table not in self._single:
            schema = self.store.schema
            if table not in self.names:
                raise InputError(f"there is no table {table!r}; the tables are {schema.listing}")
            self._single[table] = FeatureLayout(Schema(schema.tables, (Feature(table, table),)))
        checked = as_ids(ids)
        if checked.ndim != 1:
            raise InputError(f"ids: expected shape [n], got {list(checked.shape)}")
        return self._pool(self._single[table], checked.reshape(-1, 1), None)

    def pool(self, ids: ArrayLike, lengths: ArrayLike | None = None) -> Floats:
        """float32 [B, sum of widths] for ids [B, L] and, optionally, bag sizes [B, F]."""
        return self._pool(self.layout, ids, lengths)

    def stats(self) -> dict[str, dict[str, int]]:
        """Per table: `hits`, `misses` and `unknown` count occurrences; `cached_rows` is a level."""
        values = self.counters().tolist()
        return {
            name: {counters.NAMES[column]: row[column] for column in _STATS}
            for name, row in zip(self.names, values, strict=True)
        }

    def counters(self) -> Int64s:
        """The lookup's, in which a lost row that read the default vector is a miss, not unknown."""
        with self._counting, self.lock:
            totals = self.lookup.counters()
            totals[:, counters.UNKNOWNS] -= self.defaulted
            totals[:, counters.MISSES] += self.defaulted
        return totals

    @contextlib.contextmanager
    def defaulting(self, bags: Bags) -> Iterator[Array]:
        """Look `bags` up once within the block. It then leaves bool [ids]: whose rows were lost."""
        lost = np.zeros(len(bags.ids), bool)
        with self._counting, tolerated() as losses:
            yield lost
            for loss in losses:
                lost |= loss.among(bags.tables, bags.ids)
            self.defaulted += np.bincount(bags.tables[lost], minlength=len(self.defaulted))

    def save_hot_set(self, path: str | os.PathLike[str]) -> None:
        """Write the cached ids, for a later `open_tables(..., hot_set=path)`; none, if no cache."""
        with self.lock:
            hot = self.lookup.hot_set()
        if hot is not None and len(hot.ids):
            save_hot_set(Path(path), self.store, hot)

    def reference(self, layout: FeatureLayout, bags: Bags) -> Floats:
        """The vectors that a lookup must give, from the CPU and past every cache."""
        overlay = self.overlay  # held, since the locations point into it
        return pool(layout, bags, overlay.locate(bags.tables, bags.ids, self.store.locate))

    def _apply(self, overlay: Overlay, delta: int) -> None:
        swap = self.lookup.stage(overlay, self.lock)
        with self.lock:
            swap()
            self.overlay, self.delta = overlay, delta

    def _pool(self, layout: FeatureLayout, ids: ArrayLike, lengths: ArrayLike | None) -> Floats:
        bags = layout.bags(ids, lengths)
        with self.lock:
            return self.lookup.pool(layout, bags)


def open_tables(
    folder: str | os.PathLike[str],
    device: str = "cpu",
    cache: str | int | None = None,
    **options: Any,
) -> Tables:
    """Open the tables in a version folder, REPO/NAME/<number>. `TableOptions` lists the options."""
    return open_with_options(Path(folder), device, TableOptions(cache, **options))


def open_with_options(folder: Path, device: str, options: TableOptions) -> Tables:
    """Open the tables in a version folder, with options that have been checked."""
    device = choose_device(device)
    tiers = open_tiers(folder, options)
    if device == "cpu":
        return Tables(tiers.store, cpu_lookup(tiers), device)

    from embedding_backend.gpu.device import Gpu
    from embedding_backend.gpu.setup import gpu_lookup

    return Tables(tiers.store, gpu_lookup(tiers, Gpu(device)), device)
