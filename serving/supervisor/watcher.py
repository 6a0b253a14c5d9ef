"""Keeps what Triton serves in step with the user's repository.

Triton loads a new version beside the old and switches only once it is warm, so a failed load
changes nothing. A version that failed is not tried again until its files or its config change,
unless the store was the cause.
"""

import collections
import logging
import time
from pathlib import Path
from typing import TYPE_CHECKING

from embedding_backend.base.errors import Error, FormatError, InputError, NotPushed, StoreError
from serving.repository.layout import BACKEND_FILE, CONFIG, models
from serving.supervisor.control import Control, Interrupted
from serving.supervisor.process import LoadError
from serving.supervisor.triton_repository import TritonRepository
from serving.supervisor.version_choice import VersionChoice, VersionFolder, check_complete, choose

if TYPE_CHECKING:
    from serving.supervisor.store_check import StoreCheck

log = logging.getLogger(__name__)

_INTERRUPTIONS = 2  # a version whose load ends Triton this often is probably the cause
_STORE_PAUSES = (5, 60)  # the first and the longest, after a load fails for want of the store


class Watcher:
    """Not for two threads at once. `served` is replaced, never changed, so any may read it."""

    def __init__(
        self,
        repository: Path,
        triton_repository: TritonRepository,
        store: "StoreCheck | None" = None,
    ) -> None:
        self.served: dict[str, VersionChoice] = {}
        self._repository, self._triton_repository, self._store = (
            repository,
            triton_repository,
            store,
        )
        self._failed: dict[Path, tuple[list[int], str]] = {}  # its files' times, and the reason
        self._interrupted: collections.Counter[VersionFolder] = collections.Counter()
        self._retry_at, self._store_pause = 0.0, _STORE_PAUSES[0]
        self._missing: set[str] = set()
        self._warned: dict[str, set[str]] = {}

    def prepare(self, *, first: bool) -> None:
        """Fill the mirror for a Triton that is about to start.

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

    def reject(self, failure: LoadError) -> None:
        """Note what stopped Triton from starting. Raises it if no other version could help."""
        choice = self.served.get(failure.model)
        if (
            choice is None
            or choice.config is None
            or not self._note_failure(choice, failure, loaded=())
        ):
            raise failure

    def forget_failures(self, *, only_the_store: bool = False) -> None:
        """Let versions have another try, since a load that failed may not be their fault."""
        for folder, (_, reason) in list(self._failed.items()):
            if not only_the_store or self._blames_the_store(reason):
                del self._failed[folder]

    def follow(self, control: Control) -> None:
        """Make one pass over the repository. What goes wrong is logged once, and not raised."""
        try:
            found = {model.name: model for model in models(self._repository)}
        except OSError as error:
            self._warn_once("", [f"the repository cannot be read, so nothing changes: {error}"])
            return
        self._warn_once("", [])
        if time.monotonic() > self._retry_at:
            self.forget_failures(only_the_store=True)
        # Twice, so that replacing a folder by two renames does not retire its model.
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
            self._store_pause = _STORE_PAUSES[0]
            log.info("%s", self._state(model.name))
        except LoadError as failure:
            self._note_failure(choice, failure, loaded)
        except Interrupted:
            self._interrupted[choice.versions[0]] += 1
            if self._interrupted[choice.versions[0]] >= _INTERRUPTIONS:
                cause = "Triton ended while loading it; is there memory for two versions?"
                self._note_failure(
                    choice, LoadError(model.name, choice.versions[0].number, cause), loaded
                )
            raise
        finally:
            now = self.served.get(model.name)
            self._triton_repository.prune(model.name, now.versions if now else ())

    def _retire(self, name: str, control: Control) -> None:
        self.served = {other: choice for other, choice in self.served.items() if other != name}
        control.unload(name)
        self._triton_repository.prune(name, ())
        log.info("model %s is retired", name)

    def _choose(self, model: Path, loaded: tuple[VersionFolder, ...]) -> VersionChoice:
        def check(version: VersionFolder, ours: bool) -> None:
            try:
                if version not in loaded:
                    self._check(version, ours)
            except NotPushed as error:
                if model.name in self.served and version in self.served[model.name].versions:
                    raise StoreError(error) from error  # it was there, so it has been lost
                raise

        choice, reasons = choose(model, check)
        self._warn_once(model.name, [f"{reason}; passing over that version" for reason in reasons])
        return choice

    def _check(self, version: VersionFolder, ours: bool) -> None:
        times, reason = self._failed.get(version.folder, (None, ""))
        if times == (times_before := _change_times(version.folder)):
            raise StoreError(reason) if self._blames_the_store(reason) else Error(reason)
        if not ours:
            return
        if self._store and version.manifest:
            self._store.check(version.folder)
        try:
            check_complete(version.folder, tables=self._store is None)
        except FormatError as error:  # remembered, since checking a graph means reading it
            self._failed[version.folder] = (times_before, str(error))
            raise

    def _is_sound(self, choice: VersionChoice) -> bool:
        try:
            for version in choice.versions:
                self._check(version, choice.config is not None)
        except (Error, OSError):
            return False
        return True

    def _note_failure(
        self, choice: VersionChoice, failure: LoadError, loaded: tuple[VersionFolder, ...]
    ) -> bool:
        """False if the failure names none of the plan's new versions, so that all are blamed."""
        new = [version for version in choice.versions if version not in loaded] or choice.versions
        named = [v for v in new if v.number == failure.version and choice.config is not None]
        self._retry_at = time.monotonic() + self._store_pause
        self._store_pause = min(2 * self._store_pause, _STORE_PAUSES[1])
        for version in named or new:
            self._failed[version.folder] = (_change_times(version.folder), str(failure))
        return bool(named)

    def _blames_the_store(self, reason: str) -> bool:
        """A backend's failure reaches the launcher only as text."""
        return self._store is not None and f"the store {self._store.url}" in reason

    def _state(self, name: str) -> str:
        if name not in self.served:
            return f"model {name} is not served"
        numbers = ", ".join(str(version.number) for version in self.served[name].versions)
        return f"model {name} serves version {numbers}"

    def _warn_once(self, subject: str, warnings: list[str]) -> None:
        for warning in warnings:
            if warning not in self._warned.get(subject, ()):
                log.warning("warning: %s", warning)
        self._warned[subject] = set(warnings)


def _change_times(folder: Path) -> list[int]:
    files = (path for path in sorted(folder.rglob("*")) if "__pycache__" not in path.parts)
    return [path.stat().st_ctime_ns for path in (folder.parent / CONFIG, *files) if path.is_file()]
