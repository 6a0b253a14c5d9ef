"""The watcher, which keeps the models that Triton serves in step with the user's repository.

Each model is polled on a thread of its own, so that a slow load or check delays no other model.
"""

import logging
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from embedding_backend.base.errors import Error, InputError
from serving.protocol.heartbeat import Backend
from serving.repository.layout import BACKEND_FILE, CONFIG, models
from serving.supervisor.control import Control, Interrupted
from serving.supervisor.load_errors import LoadError
from serving.supervisor.triton_repository import TritonRepository
from serving.supervisor.version_checks import Retries, VersionChecks
from serving.supervisor.watched_model import WatchedModel

if TYPE_CHECKING:
    from serving.supervisor.store_check import StoreCheck

log = logging.getLogger(__name__)


class Watcher:
    """The models of a repository.

    Only one thread may call it at a time, but any may call `report` and read `models`.
    """

    def __init__(
        self,
        repository: Path,
        triton_repository: TritonRepository,
        store: "StoreCheck | None" = None,
    ) -> None:
        self._repository, self._triton_repository = repository, triton_repository
        self._store = store
        self._models: dict[str, WatchedModel] = {}  # replaced, and never changed
        self._threads: dict[str, threading.Thread] = {}
        self._swap_lock = threading.Lock()
        self._missing: set[str] = set()
        self._warned = ""

    @property
    def models(self) -> list[WatchedModel]:
        return list(self._models.values())

    def prepare(self, *, first: bool) -> list[Error | OSError]:
        """Fill the repository of a Triton that is about to start. Says why models were left out."""
        for thread in self._threads.values():
            thread.join()
        found = self._first_models() if first else models(self._repository)
        self._follow({folder.name for folder in found})
        self._triton_repository.clear()
        errors: list[Error | OSError] = []
        for model in self.models:
            try:
                model.prepare(first=first)
            except (Error, OSError) as error:
                errors.append(error)
        return errors

    def reject(self, error: LoadError) -> None:
        """Note what stopped Triton from starting, or raise it if no model is to blame."""
        model = self._models.get(error.failure.model)
        if model is None or not model.versions:
            raise error
        model.reject(error.failure)

    def started(self) -> None:
        """Note that Triton has started with what `prepare` chose."""
        for model in self.models:
            model.started()

    def allow_retries(self, which: Retries) -> None:
        """Let versions have another try at the next start, without their pause."""
        for model in self.models:
            model.checks.allow_retries(which)

    def report(self, backend: Backend) -> None:
        """Tell a backend's model that it had a fault, and is now dead."""
        if model := self._models.get(backend.model):
            model.report(backend)

    def poll(self, control: Control) -> None:
        """Start a poll of each model whose last poll has ended."""
        self._threads = {name: t for name, t in self._threads.items() if t.is_alive()}
        found = self._list_models()
        # A model must be missing twice, so that replacing its folder by two renames keeps it.
        missing = self._models.keys() - found
        retired, self._missing = (missing & self._missing) - self._threads.keys(), missing
        for name in retired:
            self._start(name, self._models[name].retire, control)
        self._follow((found | missing) - retired)
        for name in found - self._threads.keys():
            self._start(name, self._models[name].poll, control)

    def _list_models(self) -> set[str]:
        try:
            found = {folder.name for folder in models(self._repository)}
        except OSError as error:
            if str(error) != self._warned:
                log.warning("warning: the repository cannot be read, so nothing changes: %s", error)
            self._warned = str(error)
            return set(self._models)
        self._warned = ""
        return found

    def _follow(self, names: set[str]) -> None:
        """Make these the watched models."""
        self._models = {name: self._models.get(name) or self._watch(name) for name in sorted(names)}

    def _watch(self, name: str) -> WatchedModel:
        checks = VersionChecks(self._store)
        return WatchedModel(
            self._repository / name, self._triton_repository, checks, self._swap_lock
        )

    def _start(self, name: str, job: Callable[[Control], None], control: Control) -> None:
        def run() -> None:
            try:
                job(control)
            except Interrupted:  # The restart will choose again.
                return
            except Exception:  # Serving goes on.
                log.exception("model %s was not followed", name)

        self._threads[name] = threading.Thread(target=run, name=f"model {name}", daemon=True)
        self._threads[name].start()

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
