"""Estimates of a partition's load: the distinct, uncached rows that a batch asks of it."""

from collections.abc import Sequence

import numpy as np

from embedding_backend.bags import Bags
from embedding_backend.base.arrays import Array, Int32s, Int64s
from embedding_backend.cache.geometry import Geometry
from embedding_backend.cache.host import HostCache
from embedding_backend.cache.policy import Policy
from embedding_backend.cache.warm import warm_slots
from embedding_backend.remote.layout.partitions import partition_routes, partitions_of
from embedding_backend.store.base import UNKNOWN
from embedding_backend.store.manifest import COUNTS
from embedding_backend.store.reader import LocalStore


class _LoadCounter:
    """A `RowSource` that counts what a remote store would be asked for."""

    def __init__(self, store: LocalStore, partition_counts: Sequence[int]) -> None:
        self._store, self._partition_counts = store, partition_counts
        self._routes = partition_routes(store.schema, partition_counts)
        self.loads = np.zeros(sum(partition_counts))

    def locate(self, tables: Int32s, ids: Int64s) -> Int64s:
        locations = self._store.locate(tables, ids)
        asked = (locations != UNKNOWN) & (self._routes["partitions"][tables] > 0)
        self.add(tables[asked], ids[asked], 1.0)
        return locations

    def commit(self) -> None:
        """There is nothing to learn."""

    def add(self, tables: Int32s, ids: Int64s, loads: Array | float) -> None:
        np.add.at(self.loads, partitions_of(self._routes, tables, ids), loads)

    def by_table(self) -> list[Array]:
        """Return each table's part of `loads`, as views."""
        return np.split(self.loads, np.cumsum(self._partition_counts)[:-1])


def replayed_loads(
    store: LocalStore, partition_counts: Sequence[int], cache: Geometry, batches: Sequence[Bags]
) -> list[Array]:
    """Measure each table's loads, by partition, by replaying batches through a cache.

    If the cache has slots, the first third of the batches only warms it.
    """
    counter = _LoadCounter(store, partition_counts)
    front = HostCache(store, counter, cache, Policy(), hold_rows=False)
    warming = len(batches) // 3 if cache.groups else 0
    for number, bags in enumerate(batches):
        if number == warming:
            counter.loads[:] = 0
        front.locate(bags.tables, bags.ids)
        front.commit()
    counter.loads /= len(batches) - warming
    return counter.by_table()


def expected_loads(
    store: LocalStore, partition_counts: Sequence[int], cache: Geometry, batch: int
) -> list[Array]:
    """Predict each table's loads, by partition, from the training counts.

    A table without counts is taken to have equally hot rows, and its features' default bag sizes.

    An id that a batch holds x times on average is in it at all with the chance 1 - exp(-x).
    """
    schema = store.schema
    counter = _LoadCounter(store, partition_counts)
    bags = [feature.bag for feature in schema.features]
    lookups = batch * np.bincount(schema.feature_tables, bags, len(schema.tables))
    seen = np.array([0 if t.counts is None else t.counts.sum(dtype=float) for t in store.tables])
    per_count = max(batch, lookups[seen > 0].sum()) / max(1, seen.sum())
    slots = warm_slots(store, cache, Policy(), None)
    uncached_shares = _uncached_shares(cache)
    for number, loads in enumerate(counter.by_table()):
        rows = schema.tables[number].rows
        if not len(loads) or number in cache.whole:
            continue
        if not seen[number]:
            distinct = -np.expm1(-lookups[number] / rows) * rows
            loads += distinct * uncached_shares[number] / len(loads)
            continue
        cached = np.sort(slots.keys[slots.slot_tables == number])
        for ids, heat in store.heat(number, COUNTS):
            chances = np.where(_among(ids, cached), 0.0, -np.expm1(-per_count * heat))
            counter.add(np.full(len(ids), number, np.int32), ids, chances)
    return counter.by_table()


def _uncached_shares(cache: Geometry) -> Array:
    """Return the share of each table that is not cached, if a group's rows are equally hot."""
    tables = cache.schema.tables
    shares = np.ones(len(tables))
    for group in cache.groups:
        rows = sum(tables[number].rows for number in group.tables)
        shares[list(group.tables)] = max(0, 1 - group.slots / max(1, rows))
    return shares


def _among(ids: Int64s, ordered: Int64s) -> Array:
    """Return bool [n], which says which ids are in the sorted array `ordered`."""
    found: Array = ordered.searchsorted(ids, "right") > ordered.searchsorted(ids, "left")
    return found
