"""A version's deltas in the store.

A delta's bytes have keys of their own. Its commit marker, a field of one hash, is written after
them, and then announced on a stream, which is what servers watch. Entries carry their numbers, so
a reader sees a gap that trimming left, and turns to the markers, which are never trimmed.

The hash has a sentinel, as a partition has: an emptied store is not one that has no deltas. And
the last number is copied to other nodes, so that a log which has lost its end is known to be short.
"""

import contextlib
import io
import json
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from embedding_backend.base.errors import FormatError, InputError, StoreError
from embedding_backend.remote.client.cluster import Cluster, Refusal
from embedding_backend.remote.client.keys import SENTINEL, version_of
from embedding_backend.remote.layout.blobs import Blobs
from embedding_backend.remote.layout.replication import wait_for_replicas
from embedding_backend.store.delta_file import (
    ChangeCounts,
    Changes,
    Mark,
    Summary,
    read_changes,
    read_summary,
)
from embedding_backend.store.history import History
from embedding_backend.store.manifest import FileEntry
from embedding_backend.store.schema import Schema

STREAM_ENTRIES = 1000
RECOUNT_SECONDS = 2  # a publisher may have died between a marker and its announcement


@dataclass(frozen=True)
class _Marker:
    """The commit marker of one delta: its summary, and the file that has its bytes."""

    summary: Summary
    file: FileEntry


class _DeltaLog:
    """A version's hash of commit markers, and the stream that announces them.

    The two keys share a hash slot, and so are lost or kept together.
    """

    def __init__(self, cluster: Cluster, folder: Path) -> None:
        self.cluster = cluster
        self.version = version = version_of(folder)
        self.blobs = Blobs(cluster, version)
        self.last_number_keys = version.spread_keys("last")
        self.commits = version.key(f"{{{version.id}}}commits")
        self.stream = version.key(f"{{{version.id}}}deltas")

    def name(self, number: int) -> str:
        return f"delta {number} of {self.version} in the store {self.cluster.url}"

    def markers(self) -> tuple[dict[int, _Marker], bool]:
        """Return every marker by its number, and whether the hash has its sentinel."""
        fields = self.cluster.fields(self.commits)
        intact = fields.pop(SENTINEL, None) is not None
        return self._parse(list(fields.values())), intact

    def last_number(self) -> int:
        """Return the highest copy of the last number: at least so many deltas were committed.

        Call this before reading the markers.
        """
        copies = self.cluster.call_each([("GET", key) for key in self.last_number_keys])
        return max(int(copy) if copy and copy.isdigit() else 0 for copy in copies)

    def announced(self, first: int) -> dict[int, _Marker]:
        """Return the markers that are on the stream, from number `first` on."""
        entries = self.cluster.call("XRANGE", self.stream, first, "+")
        return self._parse([fields[-1] for _, fields in entries])

    def commit(self, marker: _Marker) -> bool:
        """Write a delta's marker and announce it. Returns False if another delta has its number."""
        call = self.cluster.call
        summary = marker.summary
        number = summary.mark.number
        content = {
            "number": number,
            "checksum": summary.mark.checksum.hex(),
            "previous": summary.previous.hex(),
            "sizes": [[table, size.rows, size.deletions] for table, size in summary.sizes.items()],
            "file": asdict(marker.file),
        }
        text = json.dumps(content).encode()
        call("HSETNX", self.commits, number, text)
        if call("HGET", self.commits, number) != text:
            return False
        try:
            call("XADD", self.stream, "MAXLEN", "~", STREAM_ENTRIES, f"{number}-0", "commit", text)
        except Refusal as refusal:
            if "equal or smaller" not in refusal.reply:  # which means that it was announced
                raise
        return True

    def _parse(self, texts: list[bytes]) -> dict[int, _Marker]:
        markers = {}
        try:
            for content in map(json.loads, texts):
                mark = Mark(int(content["number"]), bytes.fromhex(content["checksum"]))
                sizes = {
                    table: ChangeCounts(rows, deletions)
                    for table, rows, deletions in content["sizes"]
                }
                summary = Summary(mark, bytes.fromhex(content["previous"]), sizes)
                markers[mark.number] = _Marker(summary, FileEntry(**content["file"]))
        except (ValueError, TypeError, KeyError) as error:
            cause = f"a commit marker of {self.version} is damaged: {error!r}"
            raise StoreError(self.cluster.describe(cause)) from error
        return markers


class RemoteHistory(History):
    """The store's deltas, and after them any later ones in the version's own folder."""

    def __init__(self, cluster: Cluster, version: Path, schema: Schema) -> None:
        super().__init__(version, schema)
        self._log = _DeltaLog(cluster, version)
        self._markers: dict[int, _Marker] = {}
        self._must_reread = True  # whether `_markers` must be read again from the hash
        self._recount_at = 0.0  # when to compare their number with the hash's again
        last_number = self._log.last_number()
        self.poll(0)
        if max(self._numbers(), default=0) < last_number:
            raise StoreError(cluster.describe(self._log.version.lost(f"delta {last_number}")))

    def name(self, number: int) -> str:
        local = number not in self._markers and self.path(number).exists()
        return super().name(number) if local else self._log.name(number)

    def poll(self, number: int) -> object:
        """Bring the markers up to date, and return a fingerprint of them and of the folder.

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
                raise StoreError(log.cluster.describe(log.version.lost("the deltas' log")))
            self._must_reread = False
            self._recount_at = time.monotonic() + RECOUNT_SECONDS
        self._markers = markers
        return len(markers), markers.get(max(markers, default=0)), super().poll(number)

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


def check_follows(cluster: Cluster, folder: Path, schema: Schema, *, behind: bool) -> None:
    """Refuse a folder whose deltas differ from the store's.

    A folder that has only the first of the store's deltas is refused too, unless `behind` is set.
    """
    log, history = _DeltaLog(cluster, folder), History(folder, schema)
    found = _compare(log, history)
    if len(found.summaries) < found.committed and not behind:
        raise _behind(log, history, found.committed)


def push_deltas(cluster: Cluster, folder: Path, schema: Schema, *, verify: bool) -> int:
    """Commit the folder's deltas that the store lacks; returns the store's last one's number.

    Pieces that are missing are written again. With `verify`, so are those that differ.
    """
    log, history = _DeltaLog(cluster, folder), History(folder, schema)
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
            marker = _Marker(summary, log.blobs.put(data))
        else:
            marker = markers[number]
        if number not in markers or number == last:  # The last may never have been announced.
            to_commit.append(marker)
    in_step = wait_for_replicas(cluster, log.version)
    for marker in to_commit:
        if not log.commit(marker):
            raise _forked(log, history, marker.summary.mark.number)
    cluster.call("HSET", log.commits, SENTINEL, "")
    cluster.call_each([("SET", key, last) for key in log.last_number_keys])
    if in_step:
        wait_for_replicas(cluster, log.version)
    return last


@dataclass(frozen=True)
class _Comparison:
    """The store's deltas beside a folder's."""

    markers: dict[int, _Marker]  # the store's
    summaries: list[Summary]  # the folder's
    committed: int  # how many were ever committed to the store


def _compare(log: _DeltaLog, history: History) -> _Comparison:
    """Read the store's deltas and the folder's, and refuse them if one number differs."""
    # In this order, since a publisher writes in the reverse.
    last_number = log.last_number()
    markers, _ = log.markers()
    summaries = list(history.summaries())
    for number, summary in enumerate(summaries, 1):
        if number in markers and markers[number].summary != summary:
            raise _forked(log, history, number)
    return _Comparison(markers, summaries, max([last_number, *markers]))


def _behind(log: _DeltaLog, history: History, committed: int) -> InputError:
    return InputError(
        f"{log.name(committed)} was published from another copy of this version, and "
        f"{history.folder} does not reach it. Use that copy, or bring its deltas here"
    )


def _forked(log: _DeltaLog, history: History, number: int) -> InputError:
    return InputError(
        f"{log.name(number)} is not {history.path(number)}: it was published from another copy of "
        "this version. Use that copy, and repeat there the updates that only this one has"
    )
