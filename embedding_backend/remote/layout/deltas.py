"""Following a version's deltas in the store, and sending a folder's deltas to it."""

import contextlib
import io
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from embedding_backend.base.errors import FormatError, InputError, StoreError
from embedding_backend.remote.client.cluster import Cluster
from embedding_backend.remote.client.keys import SENTINEL, version_of
from embedding_backend.remote.layout.delta_log import DeltaLog, Marker
from embedding_backend.remote.layout.replication import wait_for_replicas
from embedding_backend.store.delta_file import Changes, Mark, Summary, read_changes, read_summary
from embedding_backend.store.history import History
from embedding_backend.store.schema import Schema
from embedding_backend.store.updates import delta_range

logger = logging.getLogger(__name__)

RECOUNT_SECONDS = 2  # a publisher may have died between a marker and its announcement
ASK_SECONDS = 60  # between looks for other instances' reports, which list every client of a node


class RemoteHistory(History):
    """The store's deltas, and after them any later ones in the version's own folder."""

    def __init__(self, cluster: Cluster, version: Path, schema: Schema) -> None:
        super().__init__(version, schema)
        self._log = DeltaLog(cluster, version_of(version))
        self._markers: dict[int, Marker] = {}
        self._must_reread = True  # whether `_markers` must be read again from the hash
        self._recount_at = 0.0  # when to compare their number with the hash's again
        self._committed = self._log.last_number()  # the last delta that the store should have
        self._ask_at = time.monotonic() + ASK_SECONDS
        self._warned = False  # of the present loss
        self.poll(0)

    def name(self, number: int) -> str:
        local = number not in self._markers and self.path(number).exists()
        return super().name(number) if local else self._log.name(number)

    def poll(self, number: int) -> object:
        """Bring the markers up to date, and return a fingerprint of them and of the folder.

        It raises a StoreError if a reader at delta `number` needs one that the store has lost.
        """
        log = self._log
        in_folder = super().poll(number)
        intact = self._read_markers()
        last = max(self._markers, default=0) if intact else 0
        if time.monotonic() >= self._ask_at:
            self._ask_at = time.monotonic() + ASK_SECONDS
            self._committed = max(self._committed, log.reported_lost())
        self._committed = max(self._committed, last)
        log.report_lost(self._committed if last < self._committed <= number else None)
        if not intact:
            raise StoreError(log.cluster.describe(log.version.lost("the deltas' log")))
        if last < self._committed:
            loss = log.cluster.describe(log.version.lost(f"delta {self._committed}"))
            if self._committed > max([number, *self._numbers()]):
                raise StoreError(loss)
            if not self._warned:
                logger.warning("warning: %s", loss)
        self._warned = last < self._committed
        return len(self._markers), self._markers.get(last), in_folder

    def summaries(self, after: Mark | None = None) -> Iterator[Summary]:
        """Yield what `History.summaries` does, and then raise if the folder has other deltas."""
        yield from super().summaries(after)
        if shared := super()._numbers() & self._markers.keys():
            number = max(shared)
            try:
                in_folder = super().summary(number)
            except (FormatError, OSError):  # The store's copy serves in place of a damaged one.
                return
            if in_folder != self._markers[number].summary:
                raise FormatError(_forked(self._log, self, number))

    def summary(self, number: int) -> Summary:
        marker = self._markers.get(number)
        return super().summary(number) if marker is None else marker.summary

    def changes(self, summary: Summary) -> dict[int, Changes]:
        number = summary.mark.number
        if number not in self._markers:
            return super().changes(summary)
        with contextlib.suppress(FormatError, OSError):  # the same bytes, if they are at hand
            if super().summary(number) == summary:
                return super().changes(summary)
        data = self._log.blobs.get(self._markers[number].file, f"delta {number}")
        name, schema = self.name(number), self._schema
        stored = read_summary(io.BytesIO(data.data), name, number, self.start.checksum, schema)
        if stored != summary:
            raise FormatError(f"{name} is not the one that its marker describes")
        return read_changes(data, name, summary, schema)

    def _numbers(self) -> set[int]:
        return super()._numbers() | self._markers.keys()

    def _read_markers(self) -> bool:
        """Bring the markers up to date, or return False if the store has lost their hash.

        The stream is read from the last entry known, which shows if that was lost or replaced.
        Only then, or after a gap or a count that differs, are all the markers read again.
        """
        log = self._log
        last = max(self._markers, default=0)
        announced = log.announced(last)
        markers = self._markers | announced
        has_gap = len(markers) != max([0, *markers])
        if has_gap or announced.get(last) != self._markers.get(last):
            self._must_reread = True
        if not self._must_reread and time.monotonic() >= self._recount_at:
            fields = log.cluster.call("HLEN", log.commits)
            self._must_reread = fields != len(markers) + 1  # One field is the sentinel.
            self._recount_at = time.monotonic() + RECOUNT_SECONDS
        if self._must_reread:  # It stays set if this fails.
            markers, intact = log.markers()
            if not intact:
                return False
            self._must_reread = False
            self._recount_at = time.monotonic() + RECOUNT_SECONDS
        self._markers = markers
        return True


def check_follows(cluster: Cluster, folder: Path, schema: Schema, *, behind: bool) -> None:
    """Refuse a folder whose deltas differ from the store's.

    A folder that has only the first of the store's deltas is refused too, unless `behind` is set.
    """
    log, history = DeltaLog(cluster, version_of(folder)), History(folder, schema)
    found = _compare(log, history)
    if len(found.summaries) < found.committed and not behind:
        raise _behind(log, history, found.committed)


def push_deltas(
    cluster: Cluster, folder: Path, schema: Schema, *, verify: bool, published: int | None = None
) -> int:
    """Commit the folder's deltas that the store lacks; returns the store's last one's number.

    Pieces that are missing are written again. With `verify`, so are those that differ. A
    warning names the deltas that the store lacked, up to the one that was just `published`.
    """
    log, history = DeltaLog(cluster, version_of(folder)), History(folder, schema)
    found = _compare(log, history)
    markers = found.markers
    there = log.blobs.present([marker.file for marker in markers.values()])
    whole = {number for number, present in zip(markers, there, strict=True) if present}
    if not whole.issuperset(range(len(found.summaries) + 1, found.committed + 1)):
        raise _behind(log, history, found.committed)
    last = max(len(found.summaries), found.committed)
    to_commit = []
    for summary in found.summaries:
        number = summary.mark.number
        if verify or number not in whole:
            data = np.fromfile(history.path(number), np.uint8)
            read_changes(data, history.name(number), summary, schema)
            marker = Marker(summary, log.blobs.put(data))
        else:
            marker = markers[number]
        if number not in markers or number == last:  # The last may never have been announced.
            to_commit.append(marker)
    in_step = wait_for_replicas(cluster, log.version)
    for marker in to_commit:
        if not log.commit(marker):
            raise InputError(_forked(log, history, marker.summary.mark.number))
    cluster.call("HSET", log.commits, SENTINEL, "")
    cluster.call_each([("SET", key, last) for key in log.last_number_keys])
    if in_step:
        wait_for_replicas(cluster, log.version)
    expected = range(1, published or last + 1) if found.pushed_before else ()
    if overdue := [number for number in expected if number not in markers]:
        cause = (
            f"it lacked {delta_range(overdue[0], overdue[-1])} of {log.version} until now, through "
            "a loss or an update without --store, so some servers may have served older rows"
        )
        logger.warning("warning: %s", cluster.describe(cause))
    return last


@dataclass(frozen=True)
class _Comparison:
    """The store's deltas beside a folder's."""

    markers: dict[int, Marker]  # the store's
    summaries: list[Summary]  # the folder's
    committed: int  # how many were ever committed to the store
    pushed_before: bool


def _compare(log: DeltaLog, history: History) -> _Comparison:
    """Read the store's deltas and the folder's, and refuse them if one number differs."""
    # In this order, since a publisher writes in the reverse.
    last_number = log.last_number()
    markers, intact = log.markers()
    summaries = list(history.summaries())
    for number, summary in enumerate(summaries, 1):
        if number in markers and markers[number].summary != summary:
            raise InputError(_forked(log, history, number))
    return _Comparison(markers, summaries, max([last_number, *markers]), intact or last_number > 0)


def _behind(log: DeltaLog, history: History, committed: int) -> InputError:
    message = (
        f"{log.name(committed)} was published from another copy of this version, and "
        f"{history.folder} does not reach it. Use that copy, or bring its deltas here"
    )
    if log.reported_lost() == committed:
        message += ". The store has lost it; to give it up, stop the servers that have applied it"
    return InputError(message)


def _forked(log: DeltaLog, history: History, number: int) -> str:
    return (
        f"{log.name(number)} is not {history.path(number)}: it was published from another copy of "
        "this version. Use that copy, and repeat there the updates that only this one has"
    )
