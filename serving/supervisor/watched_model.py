"""One model, kept in step with its folder, and loaded again after a fault of its backends.

Triton loads a new version beside the old and switches only once it is warm, so a failed load
changes nothing. Such a swap waits until the new tables have passed their check. A cold start, of
the server or after a fault, does not wait for that with large tables, unless they have failed
one before; the version is unloaded if they fail it.
"""

import collections
import contextlib
import logging
import threading
import time
from dataclasses import replace
from pathlib import Path

from embedding_backend.base.errors import Error, NotPushed, StoreError
from serving.protocol.heartbeat import Backend
from serving.protocol.status import LoadFailure
from serving.supervisor.control import Control, Interrupted
from serving.supervisor.load_errors import LoadError
from serving.supervisor.triton_repository import TritonRepository
from serving.supervisor.version_checks import VersionChecks
from serving.supervisor.version_choice import VersionChoice, VersionFolder, choose, version_list

log = logging.getLogger(__name__)

HEALTHY_SECONDS = 60  # Serving for this long ends a run of faults.
# The first fault of a run is mended at once. After that, the pause doubles up to the longest.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 300
_INTERRUPTIONS = 2  # A new version whose load ends Triton this often is probably the cause.

_Versions = tuple[VersionFolder, ...]


class WatchedModel:
    """What Triton serves of one model. `swap_lock` is shared, so that swaps go one at a time.

    Only one thread may call it at a time, but any may call `report` and read its public state.
    """

    def __init__(
        self,
        folder: Path,
        triton_repository: TritonRepository,
        checks: VersionChecks,
        swap_lock: threading.Lock,
    ) -> None:
        self.name, self.checks = folder.name, checks
        self.is_lacking = False  # whether it was there when the server started, and never served
        self.passes_over = False  # whether a version that should be served cannot be
        self.fault_count = 0
        self._folder, self._triton_repository = folder, triton_repository
        self._swap_lock = swap_lock
        self._loaded: VersionChoice | None = None  # what Triton has, or is about to start with
        self._last_served: VersionChoice | None = None
        self._faults: list[Backend] = []  # reported, and not yet dealt with
        self._served_since = self._reload_at = self._pause = 0.0
        self._interrupted: collections.Counter[VersionFolder] = collections.Counter()
        self._reasons: list[str] = []  # why the model or a better version is not served
        self._warned: set[str] = set()

    @property
    def versions(self) -> list[int]:
        """The numbers of the versions that can answer requests."""
        broken = {backend.version for backend in self._faults[:]}
        return [v.number for v in self._loaded_versions if v.number not in broken]

    def prepare(self, *, first: bool) -> None:
        """Choose the versions for a Triton that is about to start, or raise why there are none.

        A restart brings back only what was served. Anything newer comes afterwards.
        """
        self._loaded, self._faults = None, []
        self.is_lacking |= first
        if self._last_served is None and not first:
            return
        try:
            choice = self._choose_for_cold_start()
            if choice.versions:
                self._triton_repository.write(choice)
                self._loaded = choice
        except (Error, OSError) as error:
            self._note_error(error)
            raise

    def reject(self, failure: LoadFailure) -> None:
        """Note what stopped Triton from starting."""
        if self._loaded:
            self._note_failure(self._loaded, self._loaded.versions, failure)

    def started(self) -> None:
        """Note that Triton has started with what `prepare` chose."""
        if self._loaded:
            self._note_served(self._loaded)
        self._log_reasons()

    def report(self, backend: Backend) -> None:
        """Take note of a backend that had a fault and is now dead, for the next poll."""
        self._faults.append(backend)

    def poll(self, control: Control) -> None:
        """Deal with faults, and load what should be served. What goes wrong is logged once."""
        self.checks.allow_retries("due")
        try:
            self._unload_if_faulty(control)
            is_down = self._loaded is None and self._last_served is not None
            if is_down and time.monotonic() >= self._reload_at:
                self._reload(control)
            else:
                self._swap(control)
        except Interrupted:
            return
        except (Error, OSError, UnicodeError) as error:
            self._note_error(error)
        self._log_reasons()

    def retire(self, control: Control) -> None:
        loaded, self._loaded = self._loaded, None
        if loaded:
            control.unload(self.name)
        self._triton_repository.prune(self.name, ())
        log.info("model %s is retired", self.name)

    @property
    def _loaded_versions(self) -> _Versions:
        loaded = self._loaded
        return loaded.versions if loaded else ()

    def _unload_if_faulty(self, control: Control) -> None:
        """Unload the model if a backend of its has a fault, or its tables fail their check."""
        numbers = [version.number for version in self._loaded_versions]
        faults = self._faults[:]
        causes = [str(backend) for backend in faults if backend.version in numbers]
        causes += self._damaged_tables()
        if causes:
            control.unload(self.name)
            log.warning("warning: %s; unloading model %s", "; ".join(causes), self.name)
            self._loaded = None
            self.fault_count += 1
            control.end_backends(self.name)
            self._faults.clear()
            self._schedule_reload()
        elif faults:  # They are of a version that has been replaced since.
            control.end_backends(self.name, keep=numbers)
            del self._faults[: len(faults)]

    def _damaged_tables(self) -> list[str]:
        """Collect the verdicts on the tables that were loaded before their check had ended."""
        causes = []
        for version in filter(self.checks.is_pending, self._loaded_versions):
            try:
                with contextlib.suppress(OSError):  # Deleting a served version's files is harmless.
                    self.checks.check(version, ours=True)
            except Error as error:
                causes.append(str(error))
        return causes

    def _schedule_reload(self) -> None:
        now = time.monotonic()
        if now - self._served_since >= HEALTHY_SECONDS:
            self._pause = 0
        self._reload_at = now + self._pause
        self._pause = min(max(2 * self._pause, _FIRST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)

    def _reload(self, control: Control) -> None:
        """Load a model that is down, without waiting for another model's swap."""
        choice = self._choose_for_cold_start()
        if choice.versions and self._load(choice, control):
            log.info("serving again: %s", self._state())

    def _swap(self, control: Control) -> None:
        """Load the versions that should be served, once their tables have passed their check.

        The pause after a fault holds back only the versions that were served then.
        """
        old = self._last_served
        choice = self._choose()
        if choice.versions == (old.versions if old else ()):
            self.passes_over = bool(self._reasons)
            if old and old.pinned != choice.pinned:  # The next swap's line tells by this.
                self._last_served = replace(old, pinned=choice.pinned)
            return
        # While a model of ours is being deleted, it may look like another backend's.
        if not choice.versions or (old and old.config and not choice.config):
            return
        if any(map(self.checks.is_pending, self._new_versions(choice))):
            return
        if self._swap_lock.acquire(blocking=False):
            try:
                if self._load(choice, control):
                    log.info("%s%s", self._state(), _replacing(old, choice))
            finally:
                self._swap_lock.release()

    def _load(self, choice: VersionChoice, control: Control) -> bool:
        """Have Triton load a choice in place of what it has, and return whether it did."""
        # A replaced version keeps its links until now, as its backends poll for deltas to the end.
        self._triton_repository.prune(self.name, self._loaded_versions)
        self._triton_repository.write(choice, self._loaded_versions)
        try:
            control.load(self.name)
            self._note_served(choice)
            return True
        except LoadError as error:
            self._note_failure(choice, self._new_versions(choice), error.failure)
            return False
        except Interrupted:
            if self._loaded or self._last_served is None:
                self._note_interruption(choice.versions[0])
            raise

    def _new_versions(self, choice: VersionChoice) -> _Versions:
        return tuple(v for v in choice.versions if v not in self._loaded_versions)

    def _choose_for_cold_start(self) -> VersionChoice:
        """Choose what was served last if it is still sound, or else the best versions that are."""
        if last := self._last_served:
            with contextlib.suppress(Error, OSError):
                for version in last.versions:
                    self._check(version, last.config is not None)
                return last
        return self._choose()

    def _choose(self) -> VersionChoice:
        choice, reasons = choose(self._folder, self._check)
        self._reasons = [f"{reason}; passing over that version" for reason in reasons]
        self.passes_over |= bool(reasons)
        return choice

    def _check(self, version: VersionFolder, ours: bool) -> None:
        try:
            if version not in self._loaded_versions:
                self.checks.check(version, ours)
        except NotPushed as error:
            if self._last_served and version in self._last_served.versions:
                raise StoreError(error) from error  # It was there, so it has been lost.
            raise

    def _note_served(self, choice: VersionChoice) -> None:
        self._loaded = self._last_served = choice
        self._served_since, self.is_lacking = time.monotonic(), False
        for version in choice.versions:
            self.checks.note_success(version)

    def _note_failure(self, choice: VersionChoice, tried: _Versions, failure: LoadFailure) -> None:
        """Remember the version that failed, or all that were tried if the failure names none."""
        if choice.config is None:  # Another backend's model is loaded whole or not at all.
            failed = choice.versions
        else:
            named = tuple(version for version in tried if version.number == failure.version)
            failed = named or tried or choice.versions
        for version in failed:
            self.checks.note_failure(version, failure)

    def _note_interruption(self, version: VersionFolder) -> None:
        self._interrupted[version] += 1
        if self._interrupted[version] >= _INTERRUPTIONS:
            cause = "Triton ended while loading it; is there memory for two versions?"
            failure = LoadFailure(self.name, version.number, cause, lasting=True)
            self.checks.note_failure(version, failure)

    def _note_error(self, error: Exception) -> None:
        self._reasons, self.passes_over = [f"{error}; {self._state()}"], True

    def _state(self) -> str:
        if not self.versions:
            return f"model {self.name} is not served"
        return f"model {self.name} serves {version_list(self.versions)}"

    def _log_reasons(self) -> None:
        """Log the reasons that were not there at the last call."""
        for reason in self._reasons:
            if reason not in self._warned:
                log.warning("warning: %s", reason)
        self._warned = set(self._reasons)


def _replacing(old: VersionChoice | None, new: VersionChoice) -> str:
    """Say which versions a swap replaced, and what a pin had to do with it."""
    gone = (
        [version.number for version in old.versions if version not in new.versions] if old else []
    )
    text = f" in place of {version_list(gone)}" if gone else ""
    if new.pinned:
        return f"{text}, since it is pinned"
    return f"{text}, since the pin was released" if old and old.pinned else text
