"""How many rows a batch asks of each bucket: distinct ones, and only those that no cache holds."""

from collections.abc import Sequence

import numpy as np

from embedding_backend.bags import Bags
from embedding_backend.base.arrays import Array, Int32s, Int64s
from embedding_backend.cache.geometry import Geometry
from embedding_backend.cache.host import HostCache
from embedding_backend.cache.policy import Policy
from embedding_backend.cache.warm import warm_slots
from embedding_backend.remote.client.resp import buckets_of
from embedding_backend.remote.layout.partitions import routes
from embedding_backend.store.base import UNKNOWN
from embedding_backend.store.manifest import COUNTS
from embedding_backend.store.reader import LocalStore


class _Tally:
    """A `RowSource` that counts what a remote store would be asked for."""

    def __init__(self, store: LocalStore, counts: Sequence[int]) -> None:
        self._store, self._counts = store, counts
        self._routes = routes(store.schema, counts)
        self.loads = np.zeros(sum(counts))

    def locate(self, tables: Int32s, ids: Int64s) -> Int64s:
        locations = self._store.locate(tables, ids)
        asked = (locations != UNKNOWN) & (self._routes["buckets"][tables] > 0)
        self.add(tables[asked], ids[asked], 1.0)
        return locations

    def commit(self) -> None:
        """There is nothing to learn."""

    def add(self, tables: Int32s, ids: Int64s, loads: Array | float) -> None:
        np.add.at(self.loads, buckets_of(self._routes, tables, ids), loads)

    def by_table(self) -> list[Array]:
        return np.split(self.loads, np.cumsum(self._counts)[:-1])


def replayed_loads(
    store: LocalStore, counts: Sequence[int], cache: Geometry, batches: Sequence[Bags]
) -> list[Array]:
    """By table and bucket. If there is a cache, the first third of the batches only warms it."""
    tally = _Tally(store, counts)
    front = HostCache(store, tally, cache, Policy(), hold_rows=False)
    warming = len(batches) // 3 if cache.groups else 0
    for number, bags in enumerate(batches):
        if number == warming:
            tally.loads[:] = 0
        front.locate(bags.tables, bags.ids)
        front.commit()
    tally.loads /= len(batches) - warming
    return tally.by_table()


def expected_loads(
    store: LocalStore, counts: Sequence[int], cache: Geometry, batch: int
) -> list[Array]:
    """From the training counts. A table without any has equally hot rows, and its features' bags.

    An id that a batch holds x times on average is in it at all with the chance 1 - exp(-x).
    """
    schema, tally = store.schema, _Tally(store, counts)
    bags = [feature.bag for feature in schema.features]
    lookups = batch * np.bincount(schema.feature_tables, bags, len(schema.tables))
    seen = np.array([0 if t.counts is None else t.counts.sum(dtype=float) for t in store.tables])
    per_count = max(batch, lookups[seen > 0].sum()) / max(1, seen.sum())
    slots = warm_slots(store, cache, Policy(), None)
    spare = _uncached_shares(cache)
    for number, loads in enumerate(tally.by_table()):
        rows = schema.tables[number].rows
        if not len(loads) or number in cache.whole:
            continue
        if not seen[number]:
            loads += -np.expm1(-lookups[number] / rows) * rows * spare[number] / len(loads)
            continue
        cached = np.sort(slots.keys[slots.slot_tables == number])
        for ids, heat in store.heat(number, COUNTS):
            chances = -np.expm1(-per_count * heat) * ~_among(ids, cached)
            tally.add(np.full(len(ids), number, np.int32), ids, chances)
    return tally.by_table()


def _uncached_shares(cache: Geometry) -> Array:
    """By table, if all the rows of a group are equally likely to be cached."""
    tables = cache.schema.tables
    shares = np.ones(len(tables))
    for group in cache.groups:
        rows = sum(tables[number].rows for number in group.tables)
        shares[list(group.tables)] = max(0, 1 - group.slots / max(1, rows))
    return shares


def _among(ids: Int64s, ordered: Int64s) -> Array:
    found: Array = ordered.searchsorted(ids, "right") > ordered.searchsorted(ids, "left")
    return found
