"""Files in the store, in pieces that are named by the file's checksum and spread over all nodes."""

import hashlib
from collections.abc import Iterator

import numpy as np

from embedding_backend.base.arrays import Array
from embedding_backend.base.errors import StoreError
from embedding_backend.native.memory import aligned_empty
from embedding_backend.remote.client.cluster import Cluster
from embedding_backend.remote.client.keys import StoredVersion
from embedding_backend.store.manifest import FileEntry

PIECE_BYTES = 1 << 20


class Blobs:
    """The files of one version in the store, each known by its size and checksum."""

    def __init__(self, cluster: Cluster, version: StoredVersion) -> None:
        self._cluster, self._version = cluster, version

    def put(self, array: Array) -> FileEntry:
        """Write whatever of an array's bytes is not there already, and read it back."""
        data = array.reshape(-1).view(np.uint8)
        entry = FileEntry(len(data), hashlib.sha256(data.data).hexdigest())
        for key, span in self._pieces(entry):
            piece = data[span].tobytes()
            if self._cluster.call("GET", key) != piece:
                self._cluster.call("SET", key, piece)
                if self._cluster.call("GET", key) != piece:
                    raise StoreError(self._cluster.describe("it did not keep what was written"))
        return entry

    def get(self, entry: FileEntry, what: str) -> Array:
        """Return a file's bytes as uint8, checked against its checksum. `what` is for the error."""
        data = aligned_empty(entry.bytes, np.uint8)
        intact = True
        for key, span in self._pieces(entry):
            piece = self._cluster.call("GET", key) or b""
            intact = len(piece) == len(data[span])
            if not intact:
                break
            data[span] = np.frombuffer(piece, np.uint8)
        if not intact or hashlib.sha256(data.data).hexdigest() != entry.sha256:
            cause = f"{what} of {self._version} is missing or damaged; `ctrserve push` mends that"
            raise StoreError(self._cluster.describe(cause))
        return data

    def present(self, entries: list[FileEntry]) -> list[bool]:
        """Say whether each file has all of its pieces. Their contents are not read."""
        keys = [[key for key, _ in self._pieces(entry)] for entry in entries]
        sizes = iter(
            self._cluster.call_each([("STRLEN", key) for file_keys in keys for key in file_keys])
        )
        totals = [sum(next(sizes) for _ in file_keys) for file_keys in keys]
        return [total == entry.bytes for total, entry in zip(totals, entries, strict=True)]

    def _pieces(self, entry: FileEntry) -> Iterator[tuple[bytes, slice]]:
        """Yield the key of each of a file's pieces, and the bytes of the file that it holds."""
        for number, start in enumerate(range(0, entry.bytes, PIECE_BYTES)):
            key = self._version.key(f"file:{entry.sha256[:32]}:{number}")
            yield key, slice(start, start + PIECE_BYTES)
