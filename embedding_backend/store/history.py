"""A version's deltas, `deltas/1.delta` onwards: reading them in order, and adding one."""

import contextlib
import fcntl
import hashlib
import os
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from embedding_backend.base.errors import FormatError
from embedding_backend.base.files import sync
from embedding_backend.store.delta_file import (
    Changes,
    Mark,
    Summary,
    read_changes,
    read_summary,
    write_delta,
)
from embedding_backend.store.delta_folder import (
    DELTAS,
    delta_name,
    delta_numbers,
    find_deltas,
    inherit,
    is_dangling,
)
from embedding_backend.store.manifest import MANIFEST
from embedding_backend.store.schema import Schema

__all__ = ["DELTAS", "History"]


class History:
    """One version's deltas. `start` is the mark before the first of them.

    `folder` is where `poll` or `summaries` last found them, since links may move them.
    """

    def __init__(self, version: Path, schema: Schema) -> None:
        self._version = version.absolute()
        self.folder = find_deltas(self._version)
        self.start = Mark(0, hashlib.sha256((version / MANIFEST).read_bytes()).digest())
        self._schema = schema

    def path(self, number: int) -> Path:
        return self.folder / delta_name(number)

    def name(self, number: int) -> str:
        """Return what messages call a delta."""
        return str(self.path(number))

    def summaries(self, after: Mark | None = None) -> Iterator[Summary]:
        """Yield the summary of each delta that follows `after`, or of all of them.

        It raises a FormatError on reaching one that is missing, damaged or out of sequence.
        """
        self.folder = find_deltas(self._version)
        mark = after or self.start
        numbers = self._numbers()
        last = max(mark.number, max(numbers, default=0))
        for number in range(mark.number + 1, last + 1):
            summary = self.summary(number)
            if summary.previous != mark.checksum:
                raise FormatError(
                    f"{self.name(number)} does not follow delta {mark.number}, but another "
                    "that had the same number"
                )
            yield summary
            mark = summary.mark
        for number in set(range(1, last + 1)) - numbers:
            self.summary(number)  # a listing may skip a file that appeared while it was made
        if is_dangling(self.folder):
            raise FormatError(
                f"{self.folder} is a link to {self.folder.readlink()}, which is missing"
            )

    def summary(self, number: int) -> Summary:
        """Read one delta's summary, without checking its checksum."""
        try:
            with self.path(number).open("rb") as file:
                return read_summary(file, file.name, number, self.start.checksum, self._schema)
        except FileNotFoundError:
            raise FormatError(f"{self.name(number)} is missing") from None

    def changes(self, summary: Summary) -> dict[int, Changes]:
        """Read and check one delta in full, and return its changes by table number.

        The file is read and not mapped, so what was checked is what is served, whatever happens to
        the file.
        """
        path = self.path(summary.mark.number)
        return read_changes(np.fromfile(path, np.uint8), str(path), summary, self._schema)

    def poll(self, number: int) -> object:
        """Return a fingerprint that changes when there is news for a reader at delta `number`.

        It is cheap, and reads no delta.
        """
        self.folder = find_deltas(self._version)
        paths = (self.folder, self.path(number), self.path(number + 1))
        return self.folder.is_symlink(), *map(_file_state, paths)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other publishers waiting, and remove what killed ones left.

        Where folders cannot be locked, `append` still never overwrites a delta.
        """
        descriptor = os.open(self._version, os.O_RDONLY)
        try:
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                if self.folder == self._version / DELTAS:  # An original has a lock of its own.
                    for left_by_a_killed_run in self.folder.glob(".*.partial"):
                        left_by_a_killed_run.unlink()
            yield
        finally:
            os.close(descriptor)

    def append(self, after: Mark, tables: Mapping[int, Changes]) -> Mark:
        """Publish the delta that follows `after`; FileExistsError if there is one already."""
        own = self._version / DELTAS
        if self.folder != own:
            inherit(self._version, self.folder, after.number)
            sync(own)
            self.folder = own
        self.folder.mkdir(exist_ok=True)
        sync(self._version)
        temporary = self.folder / f".{secrets.token_hex(6)}.partial"
        try:
            mark = write_delta(temporary, self.start.checksum, after, tables)
            sync(temporary)
            os.link(temporary, self.path(mark.number))  # unlike a rename, it never replaces a file
        finally:
            temporary.unlink(missing_ok=True)
        sync(self.folder)
        return mark

    def _numbers(self) -> set[int]:
        return delta_numbers(self.folder)


def _file_state(path: Path) -> tuple[int, ...] | None:
    """Return what changes when a file or folder does, or None if it is absent."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns
