"""Comparing a version's tables and vocabularies with their checksums, which can take minutes."""

import os
import threading
from pathlib import Path

from embedding_backend.base.errors import Error, FormatError
from embedding_backend.store.manifest import TABLES, check_files
from serving.repository.encodings import VOCABULARIES
from serving.supervisor.version_choice import VersionFolder

PROMPT_BYTES = 512 << 20  # Tables up to this size are checked at once, which takes about a second.
_NICENESS = 10  # of a thread that checks larger ones, beside the serving


class NoVerdict(Error):
    """A version's tables are in doubt, and must not be served until another check has ended."""


class TableChecks:
    """The checks of one model's versions. Only one thread may call it at a time.

    Without `tables`, as where a store has the rows, only the vocabularies are checked.
    """

    def __init__(self, *, tables: bool = True) -> None:
        self._under = (TABLES, VOCABULARIES) if tables else (VOCABULARIES,)
        self._passed: dict[Path, int] = {}  # the fingerprint that each folder had then
        self._doubted: set[Path] = set()  # the folders whose last check did not pass
        self._running: dict[VersionFolder, _Check] = {}

    def is_running(self, version: VersionFolder) -> bool:
        """Whether a check has started, and its result has not been collected."""
        return version in self._running

    def has_passed(self, version: VersionFolder) -> bool:
        """Start a check if one is needed, and return False while it runs.

        Raises if it failed, or if it still runs and the one before it failed.
        """
        if version not in self._running:
            if self._passed.get(version.folder) == _fingerprint(version, self._under):
                return True
            self._running[version] = _Check(version, self._under)
        if self._running[version].is_alive():
            if version.folder in self._doubted:
                raise NoVerdict(f"{version.folder} is being checked again")
            return False
        check = self._running.pop(version)
        self._doubted.add(version.folder)
        if check.fingerprint != _fingerprint(version, self._under):
            raise NoVerdict(f"{version.folder} is still being written")
        if check.error:
            raise check.error
        self._doubted.remove(version.folder)
        self._passed[version.folder] = check.fingerprint
        return True


class _Check(threading.Thread):
    """One reading of a version's tables. Making it starts it, and for small tables waits for it."""

    def __init__(self, version: VersionFolder, under: tuple[str, ...]) -> None:
        super().__init__(name="table check", daemon=True)
        self.fingerprint = _fingerprint(version, under)
        self.error: FormatError | OSError | None = None
        self._folder, self._under = version.folder, under
        if sum(file.st_size for file in _files(version, under)) <= PROMPT_BYTES:
            self._compare()
        else:
            self.start()

    def run(self) -> None:
        os.nice(_NICENESS)  # On Linux, this applies to the calling thread alone.
        self._compare()

    def _compare(self) -> None:
        try:
            check_files(self._folder, under=self._under)
        except (FormatError, OSError) as error:
            self.error = error


def _files(version: VersionFolder, under: tuple[str, ...]) -> list[os.stat_result]:
    return [path.stat() for name in under for path in sorted((version.folder / name).glob("*"))]


def _fingerprint(version: VersionFolder, under: tuple[str, ...]) -> int:
    """A number that changes when the manifest does, or a checked file is written or replaced."""
    files = ((file.st_ino, file.st_size, file.st_mtime_ns) for file in _files(version, under))
    return hash((version.manifest, *files))
