"""The watcher, which keeps what Triton serves in step with the user's repository.

Triton loads a new version beside the old and switches only once it is warm, so a failed load
changes nothing. A version that failed is not tried again until its files or its config change,
unless the remote store was the cause.
"""

import collections
import logging
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from embedding_backend.base.errors import Error, FormatError, InputError, NotPushed, StoreError
from serving.protocol.status import LoadFailure
from serving.repository.layout import BACKEND_FILE, CONFIG, check_complete, models
from serving.supervisor.control import Control, Interrupted
from serving.supervisor.load_errors import LoadError
from serving.supervisor.triton_repository import TritonRepository
from serving.supervisor.version_choice import VersionChoice, VersionFolder, choose

if TYPE_CHECKING:
    from serving.supervisor.store_check import StoreCheck

log = logging.getLogger(__name__)

_INTERRUPTIONS = 2  # A version whose load ends Triton this often is probably the cause.
# After a load fails for want of the store, the pause before another try doubles up to the longest.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 5, 60

_Versions = tuple[VersionFolder, ...]


@dataclass(frozen=True)
class _Failed:
    """A version that is passed over for as long as its files stay as they are."""

    change_times: list[int]
    reason: str
    store_fault: bool = False


class Watcher:
    """The choice of versions for every model, and the memory of those that failed.

    Only one thread may call it at a time. Any may read `served`, which is replaced, never changed.
    """

    def __init__(
        self,
        repository: Path,
        triton_repository: TritonRepository,
        store: "StoreCheck | None" = None,
    ) -> None:
        self.served: dict[str, VersionChoice] = {}
        self._repository, self._triton_repository = repository, triton_repository
        self._store = store
        self._failed: dict[Path, _Failed] = {}
        self._interrupted: collections.Counter[VersionFolder] = collections.Counter()
        self._retry_at, self._store_pause = 0.0, _FIRST_PAUSE_SECONDS
        self._missing: set[str] = set()
        self._warned: dict[str, set[str]] = {}

    def prepare(self, *, first: bool) -> None:
        """Fill Triton's repository, for a Triton that is about to start.

        A restart brings back what was served, where it still can. Anything newer comes afterwards.
        """
        found = self._first_models() if first else models(self._repository)
        choices = {}
        for model in found:
            choice = self.served.get(model.name)
            if first or (choice and not self._is_sound(choice)):
                choice = self._choose(model, loaded=())
            if choice:
                choices[model.name] = choice
        self._triton_repository.clear()
        for choice in choices.values():
            self._triton_repository.write(choice)
        self.served = choices

    def reject(self, error: LoadError) -> None:
        """Note what stopped Triton from starting, and raise it if no other version could help."""
        choice = self.served.get(error.failure.model)
        if choice is None or choice.config is None:
            raise error
        if not self._note_failure(choice, error.failure, loaded=()):
            raise error

    def forget_failures(self, *, only_store_faults: bool = False) -> None:
        """Let versions have another try, since a load that failed may not be their fault."""
        for folder, failed in list(self._failed.items()):
            if failed.store_fault or not only_store_faults:
                del self._failed[folder]

    def poll(self, control: Control) -> None:
        """Make one pass over the repository. What goes wrong is logged once, and not raised."""
        try:
            found = {model.name: model for model in models(self._repository)}
        except OSError as error:
            self._warn_once("", [f"the repository cannot be read, so nothing changes: {error}"])
            return
        self._warn_once("", [])
        if time.monotonic() > self._retry_at:
            self.forget_failures(only_store_faults=True)
        # A model must be missing twice, so that replacing its folder by two renames keeps it.
        missing = self.served.keys() - found.keys()
        retired, self._missing = missing & self._missing, missing
        for name in sorted(found.keys() | retired):
            try:
                if name in retired:
                    self._retire(name, control)
                else:
                    self._update(found[name], control)
            except Interrupted:
                return
            except (Error, OSError, UnicodeError) as error:
                self._warn_once(name, [f"{error}; {self._state(name)}"])

    def _first_models(self) -> list[Path]:
        repository = self._repository
        if not repository.is_dir():
            raise InputError(f"{repository}: there is no such folder")
        if (repository / CONFIG).exists():
            raise InputError(f"{repository} is a model; serve its repository, {repository.parent}")
        if (repository / BACKEND_FILE).exists():
            outer = repository.resolve().parents[1]
            raise InputError(f"{repository} is a version; serve its repository, {outer}")
        if not (found := models(repository)):
            raise InputError(f"{repository} holds no model; `ctrserve convert` adds one")
        return found

    def _update(self, model: Path, control: Control) -> None:
        old = self.served.get(model.name)
        loaded = old.versions if old else ()
        choice = self._choose(model, loaded)
        # While a model of ours is being deleted, it may look like another backend's.
        if choice.versions in (loaded, ()) or (old and old.config and not choice.config):
            return
        self._triton_repository.write(choice, loaded)
        try:
            control.load(model.name)
            self.served = dict(sorted({**self.served, model.name: choice}.items()))
            self._store_pause = _FIRST_PAUSE_SECONDS
            log.info("%s", self._state(model.name))
        except LoadError as error:
            self._note_failure(choice, error.failure, loaded)
        except Interrupted:
            newest = choice.versions[0]
            self._interrupted[newest] += 1
            if self._interrupted[newest] >= _INTERRUPTIONS:
                cause = "Triton ended while loading it; is there memory for two versions?"
                self._note_failure(choice, LoadFailure(model.name, newest.number, cause), loaded)
            raise
        finally:
            now = self.served.get(model.name)
            self._triton_repository.prune(model.name, now.versions if now else ())

    def _retire(self, name: str, control: Control) -> None:
        self.served = {other: choice for other, choice in self.served.items() if other != name}
        control.unload(name)
        self._triton_repository.prune(name, ())
        log.info("model %s is retired", name)

    def _choose(self, model: Path, loaded: _Versions) -> VersionChoice:
        def check(version: VersionFolder, ours: bool) -> None:
            try:
                if version not in loaded:
                    self._check(version, ours)
            except NotPushed as error:
                if model.name in self.served and version in self.served[model.name].versions:
                    raise StoreError(error) from error  # It was there, so it has been lost.
                raise

        choice, reasons = choose(model, check)
        self._warn_once(model.name, [f"{reason}; passing over that version" for reason in reasons])
        return choice

    def _check(self, version: VersionFolder, ours: bool) -> None:
        """Raise the reason, if a version is not worth a load."""
        failed, change_times = self._failed.get(version.folder), _change_times(version.folder)
        if failed and failed.change_times == change_times:
            raise StoreError(failed.reason) if failed.store_fault else Error(failed.reason)
        if not ours:
            return
        if self._store and version.manifest:
            self._store.check(version.folder)
        try:
            check_complete(version.folder, tables=self._store is None)
        except FormatError as error:  # This is remembered, since checking a graph means reading it.
            self._failed[version.folder] = _Failed(change_times, str(error))
            raise

    def _is_sound(self, choice: VersionChoice) -> bool:
        try:
            for version in choice.versions:
                self._check(version, choice.config is not None)
        except (Error, OSError):
            return False
        return True

    def _note_failure(self, choice: VersionChoice, failure: LoadFailure, loaded: _Versions) -> bool:
        """Remember the version that failed. If none is named, remember all, and return False."""
        new = [version for version in choice.versions if version not in loaded] or choice.versions
        named = [v for v in new if v.number == failure.version and choice.config is not None]
        self._retry_at = time.monotonic() + self._store_pause
        self._store_pause = min(2 * self._store_pause, _LONGEST_PAUSE_SECONDS)
        for version in named or new:
            times = _change_times(version.folder)
            self._failed[version.folder] = _Failed(times, str(failure), failure.store_fault)
        return bool(named)

    def _state(self, name: str) -> str:
        if name not in self.served:
            return f"model {name} is not served"
        numbers = ", ".join(str(version.number) for version in self.served[name].versions)
        return f"model {name} serves version {numbers}"

    def _warn_once(self, subject: str, warnings: list[str]) -> None:
        """Log the warnings about a subject that it did not have at the last call."""
        for warning in warnings:
            if warning not in self._warned.get(subject, ()):
                log.warning("warning: %s", warning)
        self._warned[subject] = set(warnings)


def _change_times(folder: Path) -> list[int]:
    """When a version's config and each of its files last changed."""
    files = (path for path in sorted(folder.rglob("*")) if "__pycache__" not in path.parts)
    return [path.stat().st_ctime_ns for path in (folder.parent / CONFIG, *files) if path.is_file()]
