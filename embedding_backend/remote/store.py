"""The store whose rows are in Valkey. Of a version's folder it needs only the manifest."""

import logging
import time
import weakref
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from embedding_backend.base.arrays import Array, Int32s, Int64s
from embedding_backend.cache.host_kernels import MISSED, WHOLE, distinct_misses, resolve
from embedding_backend.native.jit import helper, kernel
from embedding_backend.native.memory import aligned_empty
from embedding_backend.remote.client import resp
from embedding_backend.remote.client.breakers import PrimaryConnections
from embedding_backend.remote.client.cluster import Cluster
from embedding_backend.remote.client.fetch import Fetcher, PartitionMap
from embedding_backend.remote.client.keys import version_of
from embedding_backend.remote.client.url import StoreUrl
from embedding_backend.remote.download import download
from embedding_backend.remote.layout import catalog
from embedding_backend.remote.layout.blobs import Blobs
from embedding_backend.remote.layout.deltas import RemoteHistory
from embedding_backend.remote.layout.partitions import partition_routes, partitions_of
from embedding_backend.remote.layout.sidecars import HEAT, find_priorities
from embedding_backend.store import index
from embedding_backend.store.base import UNKNOWN, BaseStore, FetchTotals, WholeTable
from embedding_backend.store.filter import may_hold
from embedding_backend.store.history import History
from embedding_backend.store.losses import LostRows
from embedding_backend.store.manifest import PRIORITIES, read_manifest, table_file
from embedding_backend.store.reader import locate_one

log = logging.getLogger(__name__)

BACKGROUND_SECONDS = 2  # for one command that no batch waits for
_QUIET_SECONDS = 60  # between two warnings of lost rows
_SAMPLE_IDS = 512


class RemoteStore(BaseStore):
    """A pushed version's rows, fetched from Valkey as they are needed.

    Only one `locate` may run at a time. Replicated tables are loaded at the start, and so are as
    many filters, smallest first, as fit in `filter_bytes`.
    """

    def __init__(self, folder: Path, url: StoreUrl, timeout_ms: int, filter_bytes: int) -> None:
        super().__init__(folder, read_manifest(folder, tables=False))
        self._cluster = Cluster(url, BACKGROUND_SECONDS, catalog.client_name(version_of(folder)))
        self._record = record = catalog.complete_record(self._cluster, folder)
        self._blobs = Blobs(self._cluster, record.version)
        local = [
            number for number, count in enumerate(record.placement.partition_counts) if not count
        ]
        self._replicated = {number: self._load_replicated(number) for number in local}
        self.extents = self.relocated_extents(local, lambda array: array.ctypes.data)
        self._filters = self._load_filters(filter_bytes)
        self._samples: dict[int, Int64s] = {}
        self._partition_map = self._map_for(record)
        self._fetched = np.empty(0, np.uint8)  # what the last locations point into
        self._emptied = False  # whether a fetch has found rows gone since the record was read
        self._quiet_until = 0.0
        self._connections = connections = PrimaryConnections(self._cluster)
        self._fetcher = Fetcher(self._cluster, connections, timeout_ms / 1000)
        self._fetcher.compile(self._partition_map)
        # Compile this kernel too, before the first batch.
        partitions_of(self._partition_map.routes, np.empty(0, np.int32), np.empty(0, np.int64))
        self.fetch_totals: FetchTotals = FetchTotals(lambda: len(connections.open_breakers))
        # The reference is weak, or the connections' thread would keep this store alive.
        weak_store = weakref.ref(self)

        def after_trouble() -> None:
            if (store := weak_store()) is not None:
                store._follow_record()

        connections.start(after_trouble)
        weakref.finalize(self, connections.close).atexit = False
        log.info(
            "rows: in %s, on %d node(s); %d of %d tables are replicated here",
            url,
            len(self._cluster.primaries),
            len(local),
            len(self.schema.tables),
        )

    def locate(self, tables: Int32s, ids: Int64s) -> Int64s:
        """Return each id's location, with one fetch for the distinct ids that need the store.

        Raises `LostRows` for rows that the store cannot give now.
        """
        partition_map = self._partition_map
        locations, id_slots = np.empty(len(ids), np.int64), np.empty(len(ids), np.int32)
        count = _locate_locally(
            partition_map.routes, self.extents, tables, ids, locations, id_slots
        )
        wanted_tables, wanted_ids, _ = distinct_misses(tables, ids, id_slots, count, locations)
        found = self._fetch(partition_map, wanted_tables, wanted_ids) if count else wanted_ids
        resolve(id_slots, found, locations)
        return locations

    def priorities(self, tables: Int32s, ids: Int64s) -> Int64s:
        """Return each id's priority. It is 0 outside its table's highest `sidecars.HOT_ROWS`."""
        return find_priorities(*self._priority_lists, tables, ids)

    def heat(self, table: int, kind: str) -> Iterator[tuple[Int64s, Array]]:
        if self.has(table, kind):
            rows: Array = self._file(table, kind).view(HEAT)
            yield rows["id"].copy(), rows["heat"].copy()

    def sample_ids(self, table: int, rng: np.random.Generator) -> Int64s:
        if not self.schema.tables[table].hashed:
            return np.arange(min(self.schema.tables[table].rows, _SAMPLE_IDS))
        if table not in self._samples:
            self._samples[table] = self._file(table, "sample").view(np.int64)
        return self._samples[table]

    def filter(self, table: int) -> Int64s:
        held = self._filters.get(table)
        return self._file(table, "filter").view(np.int64) if held is None else held

    def whole(self, table: int) -> WholeTable:
        if table in self._replicated:
            return self._replicated[table]
        return download(self._cluster, self._record, self.schema, table)

    def history(self) -> History:
        return RemoteHistory(self._cluster, self.folder, self.schema)

    def _fetch(self, partition_map: PartitionMap, tables: Int32s, ids: Int64s) -> Int64s:
        """Fetch the rows of distinct ids, and return their locations.

        An id that has no row is UNKNOWN. So is one whose row is lost, where that is tolerated.
        """
        started = time.perf_counter()
        sizes = self.extents["row_bytes"][tables]
        ends = sizes.cumsum()
        # The buffer is replaced when it is too small, or far too large.
        if not ends[-1] <= len(self._fetched) <= 8 * ends[-1] + (16 << 20):
            self._fetched = aligned_empty(2 * int(ends[-1]), np.uint8)
        targets = self._fetched.ctypes.data + ends - sizes
        partitions = partitions_of(partition_map.routes, tables, ids)
        outcomes = self._fetcher.fetch(partition_map, partitions, ids, sizes, targets)
        self.fetch_totals.rows += len(ids)
        self.fetch_totals.fetches += 1
        self.fetch_totals.seconds += time.perf_counter() - started
        not_found = (outcomes != resp.FOUND).nonzero()[0]
        if len(not_found):
            targets[not_found] = UNKNOWN
            # A direct table has a row for every id that is asked for.
            may_lack = partition_map.routes["hashed"][tables[not_found]] != 0
            lost = not_found[~may_lack | (outcomes[not_found] != resp.ABSENT)]
            if len(lost):
                self._report_lost(tables[lost], ids[lost], outcomes[lost])
        located: Int64s = targets
        return located

    def _report_lost(self, tables: Int32s, ids: Int64s, outcomes: Array) -> None:
        """Warn that rows are lost, and raise `LostRows` unless that is tolerated."""
        self._emptied |= bool((outcomes != resp.UNANSWERED).any())
        self._connections.report_trouble()
        cause = self._fetcher.fault or self._cluster.describe(self._record.version.lost("rows"))
        if time.monotonic() >= self._quiet_until:
            log.warning("warning: %d row(s) could not be fetched from %s", len(ids), cause)
            self._quiet_until = time.monotonic() + _QUIET_SECONDS
        LostRows(cause, tables, ids).report()

    def _follow_record(self) -> None:
        """Take up the new plan of a version that was lost, and then pushed again under another."""
        if not self._emptied:
            return
        self._emptied = False
        record = catalog.read_record(self._cluster, self._record.version)
        if record is None or not record.complete or record.placement == self._record.placement:
            return
        counts = record.placement.partition_counts
        self._record = record
        if all(count or number in self._replicated for number, count in enumerate(counts)):
            self._partition_map = self._map_for(record)
            log.info("%s was pushed again, and its new plan is in use", record.version)
        else:
            log.warning("warning: %s was pushed with another --replicate; restart", record.version)

    def _map_for(self, record: catalog.Record) -> PartitionMap:
        placement = record.placement
        routes = partition_routes(self.schema, placement.partition_counts)
        routes["partitions"][list(self._replicated)] = 0
        for number, words in self._filters.items():
            routes["filter_at"][number] = words.ctypes.data
            routes["filter_words"][number] = len(words)
        prefix = np.frombuffer(placement.prefix(record.version), np.uint8)
        return PartitionMap(routes, prefix, placement.hash_slots)

    def _file(self, table: int, kind: str) -> Array:
        """Download one of a table's sidecars, as uint8."""
        name = table_file(table, kind)
        return self._blobs.get(self._record.files[name], name)

    def _load_replicated(self, number: int) -> WholeTable:
        table = self.schema.tables[number]
        rows = self._file(number, "rows").reshape(table.rows, table.row_bytes)
        buckets = self._file(number, "index").view(index.BUCKET) if table.hashed else None
        return WholeTable(rows, buckets)

    def _load_filters(self, budget: int) -> dict[int, Int64s]:
        tables = self.schema.tables
        filters = {}
        remote = (n for n, t in enumerate(tables) if t.hashed and n not in self._replicated)
        for number in sorted(remote, key=lambda n: tables[n].rows):
            size = self._record.files[table_file(number, "filter")].bytes
            budget -= size
            if budget >= 0:
                filters[number] = self._file(number, "filter").view(np.int64)
            else:
                log.warning(
                    "warning: the filter of table %r (%s bytes) does not fit in memory, so its "
                    "unknown ids go to the store",
                    tables[number].name,
                    f"{size:,}",
                )
        return filters

    @cached_property
    def _priority_lists(self) -> tuple[Int64s, Int64s, Array]:
        """Every table's listed priorities, as the first arguments of `find_priorities`."""
        none = (np.empty(0, np.int64), np.empty(0, np.uint32))
        tables = range(len(self.schema.tables))
        ids, priorities = zip(*(next(self.heat(n, PRIORITIES), none) for n in tables), strict=True)
        return np.cumsum([0, *map(len, ids)]), np.concatenate(ids), np.concatenate(priorities)


@kernel
def _locate_locally(
    routes: Array, extents: Array, tables: Int32s, ids: Int64s, locations: Int64s, id_slots: Int32s
) -> int:
    """Locate the ids that need no fetch, and mark the rest MISSED. Returns how many those are.

    An id needs no fetch if its table is replicated here, or if it is surely unknown.
    """
    missed = 0
    for i in range(len(ids)):
        route, extent = routes[tables[i]], extents[tables[i]]
        locations[i], id_slots[i] = UNKNOWN, WHOLE
        if not route.partitions:
            locations[i] = locate_one(extent, ids[i])
        elif _may_exist(route, extent, ids[i]):
            id_slots[i] = MISSED
            missed += 1
    return missed


@helper
def _may_exist(route: Any, extent: Any, key: int) -> bool:
    """Say whether an id may have a row: it is in a direct table's range, or passes the filter."""
    if not route.hashed:
        return bool(np.uint64(key) < np.uint64(extent.rows))
    return not route.filter_words or may_hold(route.filter_at, route.filter_words, key)
