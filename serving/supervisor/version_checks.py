"""Whether a version is worth a load, and the memory of those that failed.

A version whose files or config are at fault is passed over until they change. After any other
failure, such as a lack of memory or an outage of the store, it gets another try after a pause.
"""

import collections
import math
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from embedding_backend.base.errors import Error, FormatError, StoreError
from serving.protocol.status import LoadFailure
from serving.repository.layout import CONFIG, check_complete
from serving.supervisor.table_checks import TableChecks
from serving.supervisor.version_choice import VersionFolder

if TYPE_CHECKING:
    from serving.supervisor.store_check import StoreCheck

# The pause before another try doubles with each failure, from the first to the longest.
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 2, 300
LONGEST_STORE_PAUSE_SECONDS = 60

Retries = Literal["due", "store faults", "all"]


@dataclass(frozen=True)
class _Failed:
    """Why a version is passed over, until its files change or a retry is allowed."""

    change_times: list[int]
    reason: str
    store_fault: bool = False
    retry_at: float = math.inf


class VersionChecks:
    """The checks of one model's versions. Only one thread may call it at a time."""

    def __init__(self, store: "StoreCheck | None") -> None:
        self._store = store
        self._tables = TableChecks(tables=store is None)
        self._failed: dict[Path, _Failed] = {}
        self._failed_loads: collections.Counter[Path] = collections.Counter()  # in a row

    def check(self, version: VersionFolder, ours: bool) -> None:
        """Raise the reason, if a version is not worth a load.

        The check of large tables goes on afterwards, for as long as `is_pending` says.
        """
        failed, change_times = self._failed.get(version.folder), _change_times(version.folder)
        if failed and failed.change_times == change_times:
            raise StoreError(failed.reason) if failed.store_fault else Error(failed.reason)
        if not ours:
            return
        if self._store and version.manifest:
            self._store.check(version.folder)
        try:
            if not self.is_pending(version):
                check_complete(version.folder, tables=self._store is None)
            self._tables.has_passed(version)
        except FormatError as error:  # This is remembered, since checking a file means reading it.
            self._failed[version.folder] = _Failed(change_times, str(error))
            raise

    def is_pending(self, version: VersionFolder) -> bool:
        """Whether `check` has yet to give its verdict on the version's tables."""
        return self._tables.is_running(version)

    def note_failure(self, version: VersionFolder, failure: LoadFailure) -> None:
        retry_at = math.inf
        if not failure.lasting:
            longest = LONGEST_STORE_PAUSE_SECONDS if failure.store_fault else LONGEST_PAUSE_SECONDS
            pause = min(FIRST_PAUSE_SECONDS << self._failed_loads[version.folder], longest)
            retry_at = time.monotonic() + pause
            self._failed_loads[version.folder] += 1
        times = _change_times(version.folder)
        self._failed[version.folder] = _Failed(times, str(failure), failure.store_fault, retry_at)

    def note_success(self, version: VersionFolder) -> None:
        self._failed.pop(version.folder, None)
        del self._failed_loads[version.folder]

    def allow_retries(self, which: Retries) -> None:
        """Forget some of the failures that need not be the versions' own fault."""
        now = time.monotonic()
        for folder, failed in list(self._failed.items()):
            allowed = {
                "due": failed.retry_at <= now,
                "store faults": failed.store_fault,
                "all": failed.retry_at < math.inf,
            }
            if allowed[which]:
                del self._failed[folder]


def _change_times(folder: Path) -> list[int]:
    """When a version's config and each of its files last changed."""
    files = (path for path in sorted(folder.rglob("*")) if "__pycache__" not in path.parts)
    return [path.stat().st_ctime_ns for path in (folder.parent / CONFIG, *files) if path.is_file()]
