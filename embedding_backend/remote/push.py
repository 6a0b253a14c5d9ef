"""Writing a version into the store. Any part that is there already is checked and kept."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np

from embedding_backend.base.arrays import Int64s
from embedding_backend.base.errors import FormatError, InputError, StoreError
from embedding_backend.cache.host_kernels import copy_rows
from embedding_backend.remote.client.cluster import Cluster, Command
from embedding_backend.remote.client.keys import MOST_ARGUMENTS, SENTINEL
from embedding_backend.remote.layout import catalog
from embedding_backend.remote.layout.blobs import Blobs
from embedding_backend.remote.layout.compaction import dropped_updates
from embedding_backend.remote.layout.deltas import push_deltas
from embedding_backend.remote.layout.partitions import partition_ids, partition_routes
from embedding_backend.remote.layout.placement import sentinel_value
from embedding_backend.remote.layout.replication import wait_for_replicas
from embedding_backend.remote.layout.sidecars import sidecars
from embedding_backend.store.manifest import check_files
from embedding_backend.store.reader import LocalStore
from embedding_backend.store.updates import named_runs

log = logging.getLogger(__name__)

MOST_THREADS = 8
_CHECKED_AT_ONCE = 4096  # partitions
_PAIR_WORDS = (MOST_ARGUMENTS - 2) // 2 * 2  # fields and values in one HSET, after it and its key

OnProgress = Callable[[str, int, int], None]  # a step, how much of it is done, and its total


@dataclass(frozen=True)
class PushResult:
    """What a push did."""

    written: int  # rows, of sharded tables
    kept: int  # such rows that were there already
    deltas: int  # the number of the store's last delta


def push(
    store: LocalStore,
    cluster: Cluster,
    record: catalog.Record,
    *,
    quick: bool = False,
    force: bool = False,
    report: OnProgress = lambda *_: None,
) -> PushResult:
    """Carry out a record's plan, or that of an earlier push, and then mark the version complete.

    Every row is read back, unless `quick` is set and its partition belongs to a complete version.
    Without `force`, a compacted version is refused if servers would lose a delta by changing to it.
    """
    refusing = not (force or record.complete)  # Servers may have a complete version already.
    if refusing and (dropped := _dropped(store, cluster, record)):
        raise _refusal(dropped)
    trusting = quick and record.complete
    blobs = Blobs(cluster, record.version)
    partitions = _PartitionWriter(store, cluster, record, report)
    wanted = partitions.absent() if trusting else None
    has_files = trusting and all(blobs.present(list(record.files.values())))
    if wanted is None or len(wanted) or not has_files:
        # Damage would otherwise be pushed, and even replace rows that are sound.
        check_files(store.folder, partial(report, "Checking the files"))
    claimed = catalog.claim(cluster, record)
    if claimed.placement != record.placement:
        return push(store, cluster, claimed, force=force, report=report)
    partitions.push(np.arange(len(record.placement.hash_slots)) if wanted is None else wanted)
    files = record.files
    if not has_files:
        files = {
            name: blobs.put(array)
            for name, array in sidecars(store, record.placement.partition_counts)
        }
    deltas = push_deltas(cluster, store.folder, store.schema, verify=not trusting)
    if len(partitions.absent()) or not all(blobs.present(list(files.values()))):
        cause = "it lost keys during the push, by eviction or a failover; run the push again"
        raise StoreError(cluster.describe(cause))
    if not refusing:
        _warn_of_dropped(store, cluster, record)
    elif dropped := _dropped(store, cluster, record):  # A delta may have come during the push.
        raise _refusal(dropped)
    catalog.write_record(cluster, replace(record, complete=True, files=files))
    wait_for_replicas(cluster, record.version)
    return PushResult(partitions.written, partitions.rows - partitions.written, deltas)


def _dropped(store: LocalStore, cluster: Cluster, record: catalog.Record) -> str | None:
    """Say which of the store's deltas a compacted version lacks, if any."""
    updates = dropped_updates(cluster, store.folder, store.schema)
    names = " and ".join(name for name, _ in named_runs(updates))
    return f"{record.version} lacks {names}, published to {cluster.url}" if names else None


def _warn_of_dropped(store: LocalStore, cluster: Cluster, record: catalog.Record) -> None:
    """Warn of the deltas that a version lacks. Damage in older versions must not stop a repair."""
    try:
        dropped = _dropped(store, cluster, record)
    except (FormatError, StoreError) as error:
        dropped = f"{record.version} may lack deltas of the versions before it: {error}"
    if dropped:
        log.warning("warning: %s", dropped)


def _refusal(dropped: str) -> InputError:
    return InputError(
        f"{dropped}, so servers would go back to older rows. Compact the copy that has every "
        "delta, or run those updates again on this version; --force gives them up"
    )


class _PartitionWriter:
    """Writes a version's partitions to the store, verifies them, and counts their rows."""

    def __init__(
        self, store: LocalStore, cluster: Cluster, record: catalog.Record, report: OnProgress
    ) -> None:
        self._store = store
        self._cluster = cluster
        self._report = report
        self._placement = record.placement
        self._prefix = record.placement.prefix(record.version)
        counts = record.placement.partition_counts
        self._routes = partition_routes(store.schema, counts)
        self._ends = np.cumsum(counts)  # of each table's partitions
        self.rows = sum(t.rows for t, n in zip(store.schema.tables, counts, strict=True) if n)
        self.written = 0
        self._seen = 0
        self._counting = threading.Lock()  # guards those two
        self._stopping = threading.Event()

    def absent(self) -> Int64s:
        """Return the numbers of the partitions whose sentinel the store lacks."""
        found = []
        total = len(self._placement.hash_slots)
        for start in range(0, total, _CHECKED_AT_ONCE):
            numbers = range(start, min(start + _CHECKED_AT_ONCE, total))
            keys = [self._placement.key(self._prefix, number) for number in numbers]
            values = self._cluster.call_each([("HGET", key, SENTINEL) for key in keys])
            found += [n for n, v in zip(numbers, values, strict=True) if v != sentinel_value(n)]
        return np.array(found, np.int64)

    def push(self, numbers: Int64s) -> None:
        """Write these partitions, except those that are there and right.

        Each thread keeps to some of the nodes, so that all of them are at work.
        """
        threads = self._cluster.slot_nodes[self._placement.hash_slots[numbers]] % MOST_THREADS
        with ThreadPoolExecutor(MOST_THREADS) as pool:
            jobs = [pool.submit(self._push_each, numbers[threads == n]) for n in np.unique(threads)]
            try:
                wait(jobs, return_when=FIRST_EXCEPTION)
            finally:
                self._stopping.set()
        for job in jobs:
            job.result()
        if len(numbers) == len(self._placement.hash_slots) and self._seen != self.rows:
            raise FormatError(
                f"{self._store.folder} is damaged: its indexes give {self._seen:,} of "
                f"{self.rows:,} rows"
            )

    def _push_each(self, numbers: Int64s) -> None:
        for number in numbers.tolist():
            if self._stopping.is_set():
                return
            key = self._placement.key(self._prefix, number)
            fields = self._read(number)
            stored = self._cluster.fields(key)
            kept = stored == fields
            if not kept:
                if stored:
                    log.warning(
                        "warning: partition %s was damaged, and is written again", key.decode()
                    )
                    self._cluster.call("UNLINK", key)
                self._write(key, fields)
                if self._cluster.fields(key) != fields:
                    raise StoreError(self._cluster.describe("it did not keep what was written"))
            with self._counting:
                rows = len(fields) - 1  # One field is the sentinel.
                self._seen += rows
                if not kept:
                    self.written += rows
                self._report("Pushing rows", self._seen, self.rows)

    def _write(self, key: bytes, fields: dict[bytes, bytes]) -> None:
        """Write a partition all at once: with a sentinel, a missing row would read as unknown."""
        words = list(chain.from_iterable(fields.items()))
        commands: list[Command] = [
            ("HSET", key, *words[start : start + _PAIR_WORDS])
            for start in range(0, len(words), _PAIR_WORDS)
        ]
        if len(commands) == 1:
            self._cluster.call(*commands[0])
        elif not self._cluster.call_atomically(commands):
            # One long command is as safe, and only some managed services refuse it.
            try:
                self._cluster.call("HSET", key, *words)
            except StoreError as error:
                raise StoreError(
                    f"{error}. It also refuses MULTI: if it limits a command's arguments, give its "
                    "user +@transaction"
                ) from error

    def _read(self, partition: int) -> dict[bytes, bytes]:
        """Return a partition's fields and their values from the local files, the sentinel too."""
        number = int(self._ends.searchsorted(partition, "right"))
        table = self._store.schema.tables[number]
        index = self._store.tables[number].index
        within_table = partition - int(self._routes["first"][number])
        ids = partition_ids(self._routes, number, table.rows, index, within_table)
        rows = np.empty(len(ids), f"V{table.row_bytes}")
        sources = self._store.locate(np.full(len(ids), number, np.int32), ids)
        targets = rows.ctypes.data + table.row_bytes * np.arange(len(ids))
        copy_rows(sources, targets, np.full(len(ids), table.row_bytes))
        fields = dict(zip(ids.view("V8").tolist(), rows.tolist(), strict=True))
        fields[SENTINEL] = sentinel_value(partition)
        return fields
