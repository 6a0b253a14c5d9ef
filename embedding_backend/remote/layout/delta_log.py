"""The log of a version's deltas in the store.

A delta's bytes have keys of their own. Its commit marker, a field of one hash, is written after
them, and then announced on a stream, which is what servers watch. Entries carry their numbers, so
a reader sees a gap that trimming left, and turns to the markers, which are never trimmed.

The hash has a sentinel, as a partition has: an emptied store is not one that has no deltas. And
the last number is copied to other nodes, so that a log which has lost its end is known to be short.

A store that restarts from a snapshot loses those copies too. An instance that has applied a lost
delta then reports it in the name of a connection, since a server may not write to the store.
"""

import json
import re
from dataclasses import asdict, dataclass

from embedding_backend.base.errors import StoreError
from embedding_backend.remote.client.cluster import Cluster, Refusal
from embedding_backend.remote.client.keys import SENTINEL, StoredVersion, hash_slot_of
from embedding_backend.remote.layout.blobs import Blobs
from embedding_backend.store.delta_file import ChangeCounts, Mark, Summary
from embedding_backend.store.manifest import FileEntry

STREAM_ENTRIES = 1000


@dataclass(frozen=True)
class Marker:
    """The commit marker of one delta: its summary, and the file that has its bytes."""

    summary: Summary
    file: FileEntry


class DeltaLog:
    """A version's hash of commit markers, and the stream that announces them.

    The two keys share a hash slot, and so are lost or kept together.
    """

    def __init__(self, cluster: Cluster, version: StoredVersion) -> None:
        self.cluster = cluster
        self.version = version
        self.blobs = Blobs(cluster, version)
        self.last_number_keys = version.spread_keys("last")
        self.commits = version.key(f"{{{version.id}}}commits")
        self.stream = version.key(f"{{{version.id}}}deltas")
        self._report_prefix = f"ctrserve-lost:{version.id}:"
        self._reported: int | None = None
        self._reporter: Cluster | None = None  # the client whose name is the report

    def name(self, number: int) -> str:
        return f"delta {number} of {self.version} in the store {self.cluster.url}"

    def markers(self) -> tuple[dict[int, Marker], bool]:
        """Return every marker by its number, and whether the hash has its sentinel."""
        fields = self.cluster.fields(self.commits)
        intact = fields.pop(SENTINEL, None) is not None
        return self._parse(list(fields.values())), intact

    def last_number(self) -> int:
        """Return the highest copy or report of the last number: so many deltas were committed.

        Call this before reading the markers.
        """
        copies = self.cluster.call_each([("GET", key) for key in self.last_number_keys])
        numbers = [int(copy) for copy in copies if copy and copy.isdigit()]
        return max([self.reported_lost(), *numbers])

    def lost_delta(self) -> int | None:
        """Return the last delta that is known to have been committed, if the log lacks it."""
        last = self.last_number()
        return last if last and not self.cluster.call("HEXISTS", self.commits, last) else None

    def report_lost(self, number: int | None) -> None:
        """Tell other clients that the log has lost a delta; None withdraws the report.

        Call this at every poll, since a restart of the store ends the connection that tells them.
        """
        if self._reporter and number != self._reported:
            self._reporter.close()
            self._reporter = None
        self._reported = number
        if number is not None:
            url, name = self.cluster.url, f"{self._report_prefix}{number}"
            self._reporter = self._reporter or Cluster(url, self.cluster.seconds, name)
            self._reporter.call("HLEN", self.commits)  # This connects it to the log's node.

    def reported_lost(self) -> int:
        """Return the highest delta that an instance reports as lost, or 0."""
        node = int(self.cluster.slot_nodes[hash_slot_of(self.commits)])
        try:
            (clients,) = self.cluster.ask(node, ("CLIENT", "LIST"))
        except Refusal:  # A user may be denied that.
            return 0
        # Another database of the same server may hold the same version, with other deltas.
        report = rf" name={self._report_prefix}(\d+) .*db={self.cluster.url.database} "
        numbers = re.findall(report.encode(), clients)
        return max(map(int, numbers), default=0)

    def announced(self, first: int) -> dict[int, Marker]:
        """Return the markers that are on the stream, from number `first` on."""
        entries = self.cluster.call("XRANGE", self.stream, first, "+")
        return self._parse([fields[-1] for _, fields in entries])

    def commit(self, marker: Marker) -> bool:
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

    def _parse(self, texts: list[bytes]) -> dict[int, Marker]:
        markers = {}
        try:
            for content in map(json.loads, texts):
                mark = Mark(int(content["number"]), bytes.fromhex(content["checksum"]))
                sizes = {
                    table: ChangeCounts(rows, deletions)
                    for table, rows, deletions in content["sizes"]
                }
                summary = Summary(mark, bytes.fromhex(content["previous"]), sizes)
                markers[mark.number] = Marker(summary, FileEntry(**content["file"]))
        except (ValueError, TypeError, KeyError) as error:
            cause = f"a commit marker of {self.version} is damaged: {error!r}"
            raise StoreError(self.cluster.describe(cause)) from error
        return markers
