"""Runs Triton, keeps it in step with the repository, and starts it again when it fails."""

import contextlib
import json
import logging
import math
import secrets
import threading
import time
from pathlib import Path
from types import TracebackType
from typing import Self

from embedding_backend.base.devices import choose_device
from embedding_backend.base.errors import Error, StoreError
from embedding_backend.base.files import atomic_write
from embedding_backend.remote.client.url import STORE
from serving.protocol import access, environment, heartbeat
from serving.protocol.settings import Settings
from serving.supervisor import cleanup, ports
from serving.supervisor.binary import find_triton
from serving.supervisor.control import Control
from serving.supervisor.ports import free_ports
from serving.supervisor.process import LoadError, Process
from serving.supervisor.triton_repository import TritonRepository
from serving.supervisor.watcher import Watcher

__all__ = ["Server", "free_ports"]

log = logging.getLogger(__name__)

START_SECONDS = 1800  # warming a large cache from a slow disk takes minutes
DRAIN_SECONDS = 30  # for requests in flight, on SIGTERM
INTERRUPT_SECONDS = 3  # on Ctrl-C: an idle keep-alive client would use up the whole drain
FOLLOW_SECONDS = 0.5
MOST_FAILURES = 5  # in a row
HEALTHY_SECONDS = 60  # of serving end a row of failures

_CHECK_SECONDS = 0.3  # longer than a heartbeat, so that two checks have one between them
_STORE_PAUSE_SECONDS = 1
_RESTART_PAUSE_SECONDS = 0.25  # times the failures before this one


class Server:
    """A supervised Triton. Entering returns once every model is warm; leaving stops it."""

    def __init__(self, repository: Path, settings: Settings) -> None:
        self.settings = settings
        self._repository = repository
        self._admin_key = settings.admin_key or secrets.token_hex(16)
        self._process: Process | None = None
        self._failure: BaseException | None = None
        self._closing = threading.Event()
        self._following = threading.Lock()  # held by whoever uses the follower
        self._supervisor = threading.Thread(target=self._supervise, name="supervisor", daemon=True)
        self._grace = 0
        self._cleanup = contextlib.ExitStack()

    @property
    def models(self) -> dict[str, list[int]]:
        """The versions being served, by model."""
        choices = self._watcher.served.items()
        return {name: [version.number for version in choice.versions] for name, choice in choices}

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            self._configure(stack.enter_context(cleanup.scratch_folder()))
            stack.callback(self._close)
            self._start(first=True)
            self._supervisor.start()
            threading.Thread(target=self._follow, name="follower", daemon=True).start()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self._grace = INTERRUPT_SECONDS
        # Triton would wait out the whole drain for an instance that will never answer.
        if kind is SystemExit and not heartbeat.faults(self._status, self._stall_seconds):
            self._grace += DRAIN_SECONDS
        self._cleanup.close()

    def wait(self) -> None:
        """Block while the server runs. It ends by itself only by failing again and again."""
        while not self._closing.wait(_CHECK_SECONDS):  # a signal may land on another thread
            pass
        if self._failure:
            raise self._failure

    def _configure(self, scratch: Path) -> None:
        settings, self._scratch = self.settings, scratch
        self._start_seconds = environment.seconds(environment.START_SECONDS) or START_SECONDS
        self._stall_seconds = (
            environment.seconds(environment.STALL_SECONDS) or heartbeat.STALL_SECONDS
        )
        gpu = choose_device(settings.device) != "cpu"
        triton_repository = TritonRepository(scratch / "models", settings, gpu=gpu)
        self._store_wait = environment.seconds(environment.STORE_WAIT_SECONDS) or 0
        store = None
        if settings.store is not None:
            from serving.supervisor.store_check import StoreCheck

            store = StoreCheck(settings.store)
        self._watcher = Watcher(self._repository, triton_repository, store)
        triton = find_triton(scratch / "backends")
        self._command = [
            *triton.command,
            *ports.address_flags(settings),
            *access.triton_flags(settings, self._admin_key),
            f"--model-repository={triton_repository.folder}",
            "--model-control-mode=explicit",
            "--load-model=*",
            "--strict-readiness=false",  # or one failed load would leave it unready for good
            f"--exit-timeout-secs={DRAIN_SECONDS}",
            f"--backend-config=python,shm-region-prefix-name={cleanup.region_prefix(scratch)}",
            "--disable-auto-complete-config",  # which would start each backend twice
            "--log-info=false",
        ]
        if age := environment.seconds(environment.GRPC_CONNECTION_SECONDS):
            # Clients then reconnect, and so find new replicas. Calls in flight are not cut short.
            self._command.append(f"--grpc-max-connection-age={age * 1000}")
        self._status = environment.status_folder() or scratch / "status"
        self._status.mkdir(parents=True, exist_ok=True)
        self._variables = triton.environment | {
            environment.STATUS_DIR: str(self._status),
            environment.METRICS_ADDRESS: settings.address(settings.metrics_port),
            STORE: settings.store or "",
        }
        if not gpu:
            self._variables["CUDA_VISIBLE_DEVICES"] = ""
        if triton.bundled and not ports.is_loopback(settings.host):
            log.warning(
                "warning: other machines can reach %s, and the Triton that pip installs (2.51) has "
                "published flaws that let a caller run code here, with or without a key. On a "
                "network that you do not trust, use the image that the Dockerfile builds.",
                settings.host,
            )

    def _start(self, *, first: bool) -> None:
        """Start Triton, and again with an earlier version for each that does not load."""
        keys = [key for key in (self._admin_key, self.settings.api_key) if key]
        # A restart waits out any outage: leaving would help nobody.
        deadline, said = time.monotonic() + (self._store_wait if first else math.inf), ""
        with self._following:
            while True:
                self._stop()
                try:
                    self._watcher.prepare(first=first)
                except StoreError as error:
                    said = self._wait_for_store(error, deadline, said)
                    continue
                ports.check_ports(self.settings)
                self._process = Process(self._command, self._variables, self._scratch, keys)
                try:
                    self._wait_until_ready(self._process)
                except LoadError as failure:
                    self._watcher.reject(failure)
                else:
                    self._process.ready = True
                    return

    def _wait_for_store(self, error: StoreError, deadline: float, said: str) -> str:
        """Pause, if there is time; returns what has been logged."""
        if time.monotonic() > deadline:
            raise error
        if str(error) != said:
            log.info("waiting for another try: %s", error)
        if self._closing.wait(_STORE_PAUSE_SECONDS):
            raise error
        self._watcher.forget_failures(only_the_store=True)
        return str(error)

    def _wait_until_ready(self, process: Process) -> None:
        deadline = time.monotonic() + self._start_seconds
        while not ports.answers(self.settings):
            process.check_starting()
            if self._closing.wait(0.05) or time.monotonic() > deadline:
                raise process.failure(f"Triton was not ready after {self._start_seconds} s")
        self._announce(self.models)

    def _announce(self, models: dict[str, list[int]]) -> None:
        """For the probes and the copy from S3. The repository may be ahead of what is served."""
        with atomic_write(self._status / environment.SERVED_MODELS) as aside:
            aside.write_text(json.dumps(models))
        self._announced = models

    def _follow(self) -> None:
        control = Control(self.settings, self._admin_key, self._start_seconds)
        while not self._closing.wait(FOLLOW_SECONDS):
            with self._following:
                process = self._process
                try:
                    if process and process.ready:
                        self._watcher.follow(control)
                except Exception:  # serving goes on, and so must this thread
                    log.exception("the repository was not followed")

    def _supervise(self) -> None:
        try:
            failures = 0
            while True:
                started = time.monotonic()
                if not (cause := self._watch()):
                    return
                failures = failures if time.monotonic() - started < HEALTHY_SECONDS else 0
                failures = self._recover(cause, failures)
        except BaseException as error:
            self._failure = error
        finally:
            self._closing.set()

    def _watch(self) -> str | None:
        """Returns the first fault, or None when the server closes."""
        before: list[str] = []
        while not self._closing.wait(_CHECK_SECONDS):
            assert self._process is not None
            faults = self._process.faults() or heartbeat.faults(self._status, self._stall_seconds)
            # Twice, because after a pause of the whole machine every heartbeat is old.
            if faults and before:
                return "; ".join(faults)
            before = faults
            if (models := self.models) != self._announced:
                with contextlib.suppress(OSError):  # a full disk is no reason to stop serving
                    self._announce(models)
        return None

    def _recover(self, cause: str, failures: int) -> int:
        """Serve again. Takes and returns the number of failures in a row."""
        while True:
            self._stop()
            if failures + 1 >= MOST_FAILURES:
                raise Error(f"gave up after {MOST_FAILURES} failures in a row. The last: {cause}")
            log.warning("warning: %s; restarting Triton", cause)
            if self._closing.wait(failures * _RESTART_PAUSE_SECONDS):
                return failures
            failures += 1
            try:
                self._start(first=False)
            except (Error, OSError) as error:
                if self._closing.is_set():
                    return failures
                cause = str(error)
                with self._following:
                    self._watcher.forget_failures()
            else:
                log.info("serving again: %s", ", ".join(self.models))
                return failures

    def _stop(self, grace_seconds: int = 0) -> None:
        (self._status / environment.SERVED_MODELS).unlink(missing_ok=True)
        process, self._process = self._process, None
        if process:
            process.stop(grace_seconds if process.ready else 0)
        heartbeat.forget_dead(self._status)

    def _close(self) -> None:
        self._closing.set()
        try:
            if self._supervisor.is_alive():
                self._supervisor.join()
        finally:
            self._stop(self._grace)
