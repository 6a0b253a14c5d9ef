"""A set-associative cache in host memory, in front of a slower source of rows."""

from dataclasses import dataclass

import numpy as np

from embedding_backend.base.arrays import Array, Int32s, Int64s
from embedding_backend.cache import counters
from embedding_backend.cache import host_kernels as kernels
from embedding_backend.cache.geometry import WAYS, Geometry
from embedding_backend.cache.policy import ADAPTIVE, CLOCK_MASK, CUSTOM, Policy
from embedding_backend.cache.slots import Slots, cached_rows
from embedding_backend.cache.warm import HotSet, hot_set, slot_rows, warm_slots
from embedding_backend.native.memory import aligned_copy, aligned_empty
from embedding_backend.store.base import BaseStore, RowSource


@dataclass(frozen=True, slots=True)
class _Batch:
    """What `locate` found, kept for `commit`."""

    tables: Int32s
    locations: Int64s
    id_slots: Int32s  # the slot that each id hit, or WHOLE or MISSED
    # The distinct misses, with each one's location in the source and occurrences in the batch.
    missed_tables: Int32s
    missed_ids: Int64s
    found: Int64s
    repeats: Int64s


class HostCache:
    """A cache of rows in host memory.

    It is a `RowSource` itself, so it serves both as the CPU's cache and as the tier below a GPU's.

    With `hold_rows` off it makes every decision but copies no row, to measure a size that would
    not fit; its locations must then not be read.
    """

    def __init__(
        self,
        store: BaseStore,
        source: RowSource,
        geometry: Geometry,
        policy: Policy,
        saved: HotSet | None = None,
        *,
        hold_rows: bool = True,
    ) -> None:
        self._store, self._source, self._policy = store, source, policy
        self.geometry = geometry
        self.slots: Slots = warm_slots(store, geometry, policy, saved)
        self.totals = np.zeros((len(store.schema.tables), counters.COUNT), np.int64)
        self.totals[:, counters.CACHED_ROWS] = cached_rows(geometry, self.slots.slot_tables)
        self._extents = store.extents.copy()
        self.memory: list[Array] = []
        if hold_rows:
            self._routes = geometry.routes(self._load_rows())
        else:
            self._routes = geometry.routes([0] * len(geometry.groups))
            self._routes["slots_at"] = 1  # so that a hit's location is never UNKNOWN
            self._routes["row_bytes"] = 0
        self._events = 0
        self._batch: _Batch | None = None
        self._compile()

    def locate(self, tables: Int32s, ids: Int64s) -> Int64s:
        """Return each id's location, asking the source for the distinct misses. No slot changes."""
        locations, id_slots = np.empty(len(ids), np.int64), np.empty(len(ids), np.int32)
        keys, slot_tables = self.slots.keys, self.slots.slot_tables
        count = kernels.probe(
            self._routes, self._extents, keys, slot_tables, tables, ids, locations, id_slots
        )
        missed_tables, missed_ids, repeats = kernels.distinct_misses(
            tables, ids, id_slots, count, locations
        )
        found = self._source.locate(missed_tables, missed_ids)
        kernels.resolve(id_slots, found, locations)
        self._batch = _Batch(tables, locations, id_slots, missed_tables, missed_ids, found, repeats)
        return locations

    def commit(self) -> None:
        """Count the last batch, credit its hits, and offer its misses a slot."""
        batch = self._batch
        assert batch is not None
        self._batch = None
        strategy = self._policy.strategy
        now = self._now()
        if strategy == CUSTOM:
            repeats_or_priorities = self._store.priorities(batch.missed_tables, batch.missed_ids)
        else:
            repeats_or_priorities = batch.repeats
        kernels.touch(
            self.slots, strategy, now, batch.tables, batch.locations, batch.id_slots, self.totals
        )
        returning_ids = kernels.admit(
            self.slots,
            self._routes,
            strategy,
            now,
            batch.missed_tables,
            batch.missed_ids,
            batch.found,
            repeats_or_priorities,
            self.totals,
        )
        self._events += returning_ids if strategy == ADAPTIVE else 1
        self._source.commit()  # only now: it may evict the rows that were just copied from it

    def hot_set(self) -> HotSet:
        return hot_set(self.slots, self._policy, self._now())

    def _compile(self) -> None:
        """Run upkeep on an empty batch, so that the first real one does not wait for numba."""
        self.locate(np.empty(0, np.int32), np.empty(0, np.int64))
        self.commit()
        self._events = 0

    def _now(self) -> int:
        ticks, events = self._policy.clock_rate(self.geometry.sets * WAYS)
        return (self._events * ticks // events) & CLOCK_MASK

    def _load_rows(self) -> list[int]:
        """Copy in whole tables and the warm start's rows. Returns each group's first address."""

        def keep(array: Array) -> int:
            self.memory.append(array)
            return int(array.ctypes.data)

        def keep_private(array: Array) -> int:
            return keep(array if array.flags.writeable else aligned_copy(array))

        self._extents = self._store.relocated_extents(self.geometry.whole, keep_private)
        starts = []
        for group in self.geometry.groups:
            rows = aligned_empty(group.slots * group.row_bytes, np.uint8)
            for offset, piece in slot_rows(self._store, self.slots, group):
                rows[offset : offset + len(piece)] = piece
            starts.append(keep(rows))
        return starts
