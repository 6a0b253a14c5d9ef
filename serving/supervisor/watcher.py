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
from serving.supervisor.triton_repository import Mirror
from serving.supervisor.version_choice import Plan, Version, check_complete, choose

if TYPE_CHECKING:
    from serving.supervisor.store_check import Pushed

log = logging.getLogger(__name__)

_INTERRUPTIONS = 2  # a version whose load ends Triton this often is probably the cause
_STORE_PAUSES = (5, 60)  # the first and the longest, after a load fails for want of the store


class Follower:
    """Not for two threads at once. `served` is replaced, never changed, so any may read it."""

    def __init__(self, repository: Path, mirror: Mirror, store: "Pushed | None" = None) -> None:
        self.served: dict[str, Plan] = {}
        self._repository, self._mirror, self._store = repository, mirror, store
        self._failed: dict[Path, tuple[list[int], str]] = {}  # its files' times, and the reason
        self._interrupted: collections.Counter[Version] = collections.Counter()
        self._retry_at, self._store_pause = 0.0, _STORE_PAUSES[0]
        self._missing: set[str] = set()
        self._said: dict[str, set[str]] = {}

    def prepare(self, *, first: bool) -> None:
        """Fill the mirror for a Triton that is about to start.

        A restart brings back what was served, where it still can. Anything newer comes afterwards.
        """
        found = self._first_models() if first else models(self._repository)
        plans = {}
        for model in found:
            plan = self.served.get(model.name)
            if first or (plan and not self._is_sound(plan)):
                plan = self._choose(model, loaded=())
            if plan:
                plans[model.name] = plan
        self._mirror.clear()
        for plan in plans.values():
            self._mirror.write(plan)
        self.served = plans

    def reject(self, failure: LoadError) -> None:
        """Note what stopped Triton from starting. Raises it if no other version could help."""
        plan = self.served.get(failure.model)
        if plan is None or plan.config is None or not self._blame(plan, failure, loaded=()):
            raise failure

    def forgive(self, *, only_the_store: bool = False) -> None:
        """Let versions have another try, since a load that failed may not be their fault."""
        for folder, (_, reason) in list(self._failed.items()):
            if not only_the_store or self._blames_the_store(reason):
                del self._failed[folder]

    def follow(self, control: Control) -> None:
        """Make one pass over the repository. What goes wrong is logged once, and not raised."""
        try:
            found = {model.name: model for model in models(self._repository)}
        except OSError as error:
            self._say("", [f"the repository cannot be read, so nothing changes: {error}"])
            return
        self._say("", [])
        if time.monotonic() > self._retry_at:
            self.forgive(only_the_store=True)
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
                self._say(name, [f"{error}; {self._state(name)}"])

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
        plan = self._choose(model, loaded)
        # While a model of ours is being deleted, it may look like another backend's.
        if plan.versions in (loaded, ()) or (old and old.config and not plan.config):
            return
        self._mirror.write(plan, loaded)
        try:
            control.load(model.name)
            self.served = dict(sorted({**self.served, model.name: plan}.items()))
            self._store_pause = _STORE_PAUSES[0]
            log.info("%s", self._state(model.name))
        except LoadError as failure:
            self._blame(plan, failure, loaded)
        except Interrupted:
            self._interrupted[plan.versions[0]] += 1
            if self._interrupted[plan.versions[0]] >= _INTERRUPTIONS:
                cause = "Triton ended while loading it; is there memory for two versions?"
                self._blame(plan, LoadError(model.name, plan.versions[0].number, cause), loaded)
            raise
        finally:
            now = self.served.get(model.name)
            self._mirror.prune(model.name, now.versions if now else ())

    def _retire(self, name: str, control: Control) -> None:
        self.served = {other: plan for other, plan in self.served.items() if other != name}
        control.unload(name)
        self._mirror.prune(name, ())
        log.info("model %s is retired", name)

    def _choose(self, model: Path, loaded: tuple[Version, ...]) -> Plan:
        def vet(version: Version, ours: bool) -> None:
            try:
                if version not in loaded:
                    self._vet(version, ours)
            except NotPushed as error:
                if model.name in self.served and version in self.served[model.name].versions:
                    raise StoreError(error) from error  # it was there, so it has been lost
                raise

        plan, reasons = choose(model, vet)
        self._say(model.name, [f"{reason}; passing over that version" for reason in reasons])
        return plan

    def _vet(self, version: Version, ours: bool) -> None:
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

    def _is_sound(self, plan: Plan) -> bool:
        try:
            for version in plan.versions:
                self._vet(version, plan.config is not None)
        except (Error, OSError):
            return False
        return True

    def _blame(self, plan: Plan, failure: LoadError, loaded: tuple[Version, ...]) -> bool:
        """False if the failure names none of the plan's new versions, so that all are blamed."""
        new = [version for version in plan.versions if version not in loaded] or plan.versions
        named = [v for v in new if v.number == failure.version and plan.config is not None]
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

    def _say(self, subject: str, warnings: list[str]) -> None:
        for warning in warnings:
            if warning not in self._said.get(subject, ()):
                log.warning("warning: %s", warning)
        self._said[subject] = set(warnings)


def _change_times(folder: Path) -> list[int]:
    files = (path for path in sorted(folder.rglob("*")) if "__pycache__" not in path.parts)
    return [path.stat().st_ctime_ns for path in (folder.parent / CONFIG, *files) if path.is_file()]
