"""A version whose rows are in Valkey. Of the folder it needs only the manifest."""

import logging
import time
import weakref
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np

from embedding_backend.base.arrays import Array, Int32s, Int64s
from embedding_backend.cache.host_kernels import distinct_misses, resolve
from embedding_backend.native.memory import aligned_empty
from embedding_backend.remote.client import resp
from embedding_backend.remote.client.breakers import Links
from embedding_backend.remote.client.cluster import Cluster
from embedding_backend.remote.client.fetch import Directory, Fetcher
from embedding_backend.remote.client.keys import version_of
from embedding_backend.remote.client.url import StoreUrl
from embedding_backend.remote.download import download
from embedding_backend.remote.layout import catalog
from embedding_backend.remote.layout.blobs import Blobs
from embedding_backend.remote.layout.deltas import RemoteHistory
from embedding_backend.remote.layout.partitions import routes
from embedding_backend.remote.layout.sidecars import HEAT
from embedding_backend.store import index
from embedding_backend.store.base import UNKNOWN, BaseStore, FetchTotals, WholeTable
from embedding_backend.store.history import History
from embedding_backend.store.losses import LostRows
from embedding_backend.store.manifest import PRIORITIES, read_manifest, table_file

log = logging.getLogger(__name__)

BACKGROUND_SECONDS = 2  # for one command that no batch waits for
_QUIET_SECONDS = 60  # between two warnings of lost rows
_SAMPLE_IDS = 512


class RemoteStore(BaseStore):
    """One `locate` at a time. Filters are loaded, smallest first, as far as `filter_bytes` goes."""

    def __init__(self, folder: Path, url: StoreUrl, timeout_ms: int, filter_bytes: int) -> None:
        super().__init__(folder, read_manifest(folder, tables=False))
        self._cluster = Cluster(url, BACKGROUND_SECONDS, catalog.client_name(version_of(folder)))
        self._record = record = catalog.complete_record(self._cluster, folder)
        self._blobs = Blobs(self._cluster, record.version)
        local = [number for number, count in enumerate(record.placement.buckets) if not count]
        self._replicated = {number: self._load_replicated(number) for number in local}
        self.extents = self.relocated_extents(local, lambda array: array.ctypes.data)
        self._filters = self._load_filters(filter_bytes)
        self._samples: dict[int, Int64s] = {}
        self._directory = self._directory_for(record)
        self._fetched = np.empty(0, np.uint8)  # what the last locations point into
        self._emptied, self._quiet_until = False, 0.0
        self._links = links = Links(self._cluster)
        self._fetcher = Fetcher(self._cluster, links, timeout_ms / 1000)
        self._fetcher.compile(self._directory)
        resp.buckets_of(self._directory.routes, np.empty(0, np.int32), np.empty(0, np.int64))
        self.fetch_totals: FetchTotals = FetchTotals(lambda: len(links.open_breakers))
        own = weakref.WeakMethod(self._follow_record)  # or the links' thread would keep it alive
        links.start(lambda: (own() or (lambda: None))())
        weakref.finalize(self, links.close).atexit = False
        log.info(
            "rows: in %s, on %d node(s); %d of %d tables are replicated here",
            *(url, len(self._cluster.primaries), len(local), len(self.schema.tables)),
        )

    def locate(self, tables: Int32s, ids: Int64s) -> Int64s:
        """Raises `LostRows` for rows that the store cannot give now."""
        directory = self._directory
        locations, held = np.empty(len(ids), np.int64), np.empty(len(ids), np.int32)
        count = resp.answer_locally(directory.routes, self.extents, tables, ids, locations, held)
        wanted_tables, wanted_ids, _ = distinct_misses(tables, ids, held, count, locations)
        found = self._fetch(directory, wanted_tables, wanted_ids) if count else wanted_ids
        resolve(held, found, locations)
        return locations

    def priorities(self, tables: Int32s, ids: Int64s) -> Int64s:
        """Ids outside the highest `extras.HOT_ROWS` of their table score 0."""
        return resp.find_priorities(*self._scored, tables, ids)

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

    def _fetch(self, directory: Directory, tables: Int32s, ids: Int64s) -> Int64s:
        started, sizes = time.perf_counter(), self.extents["row_bytes"][tables]
        ends = sizes.cumsum()
        if not ends[-1] <= len(self._fetched) <= 8 * ends[-1] + (16 << 20):
            self._fetched = aligned_empty(2 * int(ends[-1]), np.uint8)
        targets = self._fetched.ctypes.data + ends - sizes
        buckets = resp.buckets_of(directory.routes, tables, ids)
        outcomes = self._fetcher.fetch(directory, buckets, ids, sizes, targets)
        self.fetch_totals.rows += len(ids)
        self.fetch_totals.fetches += 1
        self.fetch_totals.seconds += time.perf_counter() - started
        if len(without := (outcomes != resp.FOUND).nonzero()[0]):
            targets[without] = UNKNOWN
            # A direct table has a row for every id that is asked for.
            may_lack = directory.routes["hashed"][tables[without]] != 0
            if len(lost := without[~may_lack | (outcomes[without] != resp.ABSENT)]):
                self._emptied |= bool((outcomes[lost] != resp.UNANSWERED).any())
                self._links.report_trouble()
                gone = self._record.version.lost("rows")
                cause = self._fetcher.fault or self._cluster.describe(gone)
                if time.monotonic() >= self._quiet_until:
                    log.warning("warning: %d row(s) could not be fetched from %s", len(lost), cause)
                    self._quiet_until = time.monotonic() + _QUIET_SECONDS
                LostRows(cause, tables[lost], ids[lost]).report()
        located: Int64s = targets
        return located

    def _follow_record(self) -> None:
        """A version that was lost may have been pushed again under another plan."""
        if not self._emptied:
            return
        self._emptied = False
        record = catalog.read_record(self._cluster, self._record.version)
        if record is None or not record.complete or record.placement == self._record.placement:
            return
        counts = record.placement.buckets
        self._record = record
        if all(count or number in self._replicated for number, count in enumerate(counts)):
            self._directory = self._directory_for(record)
            log.info("%s was pushed again, and its new plan is in use", record.version)
        else:
            log.warning("warning: %s was pushed with another --replicate; restart", record.version)

    def _directory_for(self, record: catalog.Record) -> Directory:
        placement = record.placement
        found = routes(self.schema, placement.buckets)
        found["buckets"][list(self._replicated)] = 0
        for number, words in self._filters.items():
            found["filter_at"][number] = words.ctypes.data
            found["filter_words"][number] = len(words)
        prefix = np.frombuffer(placement.prefix(record.version), np.uint8)
        return Directory(found, prefix, placement.slots)

    def _file(self, table: int, kind: str) -> Array:
        name = table_file(table, kind)
        return self._blobs.get(self._record.files[name], name)

    def _load_replicated(self, number: int) -> WholeTable:
        table = self.schema.tables[number]
        rows = self._file(number, "rows").reshape(table.rows, table.row_bytes)
        buckets = self._file(number, "index").view(index.BUCKET) if table.hashed else None
        return WholeTable(rows, buckets)

    def _load_filters(self, budget: int) -> dict[int, Int64s]:
        tables, filters = self.schema.tables, {}
        remote = (n for n, t in enumerate(tables) if t.hashed and n not in self._replicated)
        for number in sorted(remote, key=lambda n: tables[n].rows):
            size = self._record.files[table_file(number, "filter")].bytes
            if (budget := budget - size) >= 0:
                filters[number] = self._file(number, "filter").view(np.int64)
            else:
                log.warning(
                    "warning: the filter of table %r (%s bytes) does not fit in memory, so its "
                    "unknown ids go to the store",
                    *(tables[number].name, f"{size:,}"),
                )
        return filters

    @cached_property
    def _scored(self) -> tuple[Int64s, Int64s, Array]:
        none = (np.empty(0, np.int64), np.empty(0, np.uint32))
        tables = range(len(self.schema.tables))
        ids, priorities = zip(*(next(self.heat(n, PRIORITIES), none) for n in tables), strict=True)
        return np.cumsum([0, *map(len, ids)]), np.concatenate(ids), np.concatenate(priorities)
