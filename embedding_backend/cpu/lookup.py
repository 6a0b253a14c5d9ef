"""The lookup on a CPU: locate every id, pool, and then let the caches learn from the batch."""

import threading
from collections.abc import Callable, Sequence

import numpy as np

from embedding_backend.bags import Bags, Compute
from embedding_backend.base.arrays import Floats, Int32s, Int64s
from embedding_backend.cache import counters
from embedding_backend.cache.counters import HITS, MISSES, UNKNOWNS
from embedding_backend.cache.host import HostCache
from embedding_backend.cache.warm import HotSet
from embedding_backend.cpu.pool import pool
from embedding_backend.native.jit import kernel
from embedding_backend.store.base import UNKNOWN, RowSource
from embedding_backend.store.overlay import UNCHANGED, Overlay, complete


class CpuLookup:
    """The `Lookup` of the CPU.

    Its counters describe the first tier. If `source` is not a cache, every known id is a miss.
    """

    gpu = None

    def __init__(self, source: RowSource, tables: int) -> None:
        self.source = source
        self._cache = source if isinstance(source, HostCache) else None
        self.cache_bytes = self._cache.geometry.bytes if self._cache else 0
        self._totals = (
            self._cache.totals if self._cache else np.zeros((tables, counters.COUNT), np.int64)
        )
        self._overlay: Overlay | None = None

    def pool(self, bags: Bags, *, dry_run: bool = False) -> Floats:
        locations, probed = self._locate(bags.tables, bags.ids)
        pooled = pool(bags, locations)
        if not dry_run:
            self._learn(bags.tables, locations, probed)
        return pooled

    def pool_many(self, batch: Sequence[Bags], *, dry_run: bool = False) -> list[Floats]:
        if len(batch) == 1:
            return [self.pool(batch[0], dry_run=dry_run)]
        # All the ids are located at once, so that a remote store is asked only once.
        tables = np.concatenate([bags.tables for bags in batch])
        locations, probed = self._locate(tables, np.concatenate([bags.ids for bags in batch]))
        pooled, start = [], 0
        for bags in batch:
            pooled.append(pool(bags, locations[start : start + len(bags.ids)]))
            start += len(bags.ids)
        if not dry_run:
            self._learn(tables, locations, probed)
        return pooled

    def feed(
        self, batch: Sequence[Bags], compute: Compute, *, dry_run: bool = False
    ) -> Callable[[], Floats]:
        # Each batch has vectors of its own, so other threads may look up while it is computed.
        vectors = [self.pool(bags, dry_run=dry_run) for bags in batch]
        return lambda: compute(vectors)

    def prepare_overlay(self, overlay: Overlay, _lock: threading.Lock) -> Callable[[], None]:
        # An empty batch, so that the first real one does not wait for numba.
        _count_overlaid(np.empty(0, np.int32), np.empty(0, np.int64), self._totals)

        def swap() -> None:
            self._overlay = overlay if overlay.patches else None

        return swap

    def counters(self) -> Int64s:
        return self._totals.copy()

    def hot_set(self) -> HotSet | None:
        return self._cache.hot_set() if self._cache else None

    def _locate(self, tables: Int32s, ids: Int64s) -> tuple[Int64s, Int64s | None]:
        """Return each id's location, and what the overlay said of it if there is one."""
        if self._overlay is None:
            return self.source.locate(tables, ids), None
        probed = self._overlay.probe(tables, ids)
        return complete(probed, tables, ids, self.source.locate), probed

    def _learn(self, tables: Int32s, locations: Int64s, probed: Int64s | None) -> None:
        """Let the caches admit the batch's rows, and count its ids."""
        self.source.commit()
        if self._cache is None:
            _count_uncached(tables, locations, self._totals)
        elif probed is not None:
            _count_overlaid(tables, probed, self._totals)


@kernel
def _count_uncached(tables: Int32s, locations: Int64s, totals: Int64s) -> None:
    """Count each id as a miss or as unknown, for a lookup that has no cache."""
    for i in range(len(tables)):
        totals[np.uint32(tables[i]), UNKNOWNS if locations[i] == UNKNOWN else MISSES] += 1


@kernel
def _count_overlaid(tables: Int32s, probed: Int64s, totals: Int64s) -> None:
    """Count the ids that the overlay answered, which the cache never saw."""
    for i in range(len(tables)):
        if probed[i] != UNCHANGED:
            totals[np.uint32(tables[i]), UNKNOWNS if probed[i] == UNKNOWN else HITS] += 1
