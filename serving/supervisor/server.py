"""The supervisor, which runs Triton, keeps it in step with the repository and restarts it."""

import contextlib
import logging
import math
import os
import secrets
import threading
import time
from pathlib import Path
from types import TracebackType
from typing import Annotated, Self

from msgspec import Meta

from embedding_backend.base.devices import choose_device
from embedding_backend.base.errors import Error, StoreError
from embedding_backend.base.validation import from_text
from embedding_backend.remote.client.url import STORE
from serving.protocol import access, environment, heartbeat, status
from serving.protocol.settings import Settings
from serving.supervisor import cleanup, ports
from serving.supervisor.binary import find_triton
from serving.supervisor.control import Control
from serving.supervisor.load_errors import LoadError
from serving.supervisor.process import TritonProcess
from serving.supervisor.triton_repository import TritonRepository
from serving.supervisor.watcher import Watcher

log = logging.getLogger(__name__)

START_SECONDS = 1800  # warming a large cache from a slow disk takes minutes
DRAIN_SECONDS = 30  # for requests in flight, on SIGTERM
INTERRUPT_SECONDS = 3  # on Ctrl-C: an idle keep-alive client would use up the whole drain
POLL_SECONDS = 0.5
MAX_FAILURES = 5  # in a row
HEALTHY_SECONDS = 60  # Serving for this long resets the count of failures.

_CHECK_SECONDS = 0.3  # longer than a heartbeat, so that two checks have one between them
_STORE_PAUSE_SECONDS = 1
_RESTART_PAUSE_SECONDS = 0.25  # multiplied by the number of earlier failures in a row
_Seconds = Annotated[int, Meta(ge=1, le=1_000_000)]  # Triton takes milliseconds in 32 bits.


class Server:
    """A supervised Triton. Entering returns once every model is warm; leaving stops it."""

    def __init__(self, repository: Path, settings: Settings) -> None:
        self.settings = settings
        self._repository = repository
        self._admin_key = settings.admin_key or secrets.token_hex(16)
        self._process: TritonProcess | None = None
        self._failure: BaseException | None = None
        self._closing = threading.Event()
        self._watcher_lock = threading.Lock()
        self._supervisor = threading.Thread(target=self._supervise, name="supervisor", daemon=True)
        self._grace_seconds = 0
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
            threading.Thread(target=self._watch_repository, name="watcher", daemon=True).start()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self._grace_seconds = INTERRUPT_SECONDS
        # Triton would wait out the whole drain for an instance that will never answer.
        if kind is SystemExit and not self._instance_faults():
            self._grace_seconds += DRAIN_SECONDS
        self._cleanup.close()

    def wait(self) -> None:
        """Block while the server runs. It ends by itself only by failing again and again."""
        while not self._closing.wait(_CHECK_SECONDS):  # a signal may land on another thread
            pass
        if self._failure:
            raise self._failure

    def _configure(self, scratch: Path) -> None:
        """Make the watcher, and work out Triton's command and environment."""
        settings = self.settings
        self._scratch = scratch
        self._start_seconds = _seconds_in(environment.START_SECONDS) or START_SECONDS
        self._stall_seconds = _seconds_in(environment.STALL_SECONDS) or heartbeat.STALL_SECONDS
        gpu = choose_device(settings.device) != "cpu"
        triton_repository = TritonRepository(scratch / "models", settings, gpu=gpu)
        self._store_wait_seconds = _seconds_in(environment.STORE_WAIT_SECONDS) or 0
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
        if age := _seconds_in(environment.GRPC_CONNECTION_SECONDS):
            # Clients then reconnect, and so find new replicas. Calls in flight are not cut short.
            self._command.append(f"--grpc-max-connection-age={age * 1000}")
        self._status_folder = status.status_folder() or scratch / "status"
        self._status_folder.mkdir(parents=True, exist_ok=True)
        self._environment = triton.environment | {
            environment.STATUS_DIR: str(self._status_folder),
            environment.METRICS_ADDRESS: settings.address(settings.metrics_port),
            STORE: settings.store or "",
        }
        if not gpu:
            self._environment["CUDA_VISIBLE_DEVICES"] = ""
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
        # A restart waits for the store without limit, since exiting would not bring it back.
        deadline = time.monotonic() + (self._store_wait_seconds if first else math.inf)
        logged = ""
        with self._watcher_lock:
            while True:
                self._stop()
                try:
                    self._watcher.prepare(first=first)
                except StoreError as error:
                    logged = self._wait_for_store(error, deadline, logged)
                    continue
                ports.check_ports(self.settings)
                self._process = TritonProcess(self._command, self._environment, self._scratch, keys)
                try:
                    self._wait_until_ready(self._process)
                except LoadError as failure:
                    self._watcher.reject(failure)
                else:
                    self._process.ready = True
                    return

    def _wait_for_store(self, error: StoreError, deadline: float, logged: str) -> str:
        """Pause before another try, or raise `error` if time is up or the server is closing.

        The error is logged unless its text is `logged`, and that text is returned for the next
        call.
        """
        if time.monotonic() > deadline:
            raise error
        if str(error) != logged:
            log.info("waiting for another try: %s", error)
        if self._closing.wait(_STORE_PAUSE_SECONDS):
            raise error
        self._watcher.forget_failures(only_store_faults=True)
        return str(error)

    def _wait_until_ready(self, process: TritonProcess) -> None:
        deadline = time.monotonic() + self._start_seconds
        while not ports.triton_is_ready(self.settings):
            self._check_starting(process)
            if self._closing.wait(0.05) or time.monotonic() > deadline:
                raise process.failure(f"Triton was not ready after {self._start_seconds} s")
        self._publish_served(self.models)

    def _check_starting(self, process: TritonProcess) -> None:
        """Raise the reason, if Triton will never be ready. A backend's record comes first."""
        # A backend writes its record before Triton hears of the failure, hence this order.
        reported = process.start_failure()
        if recorded := status.take_load_failures(self._status_folder):
            raise LoadError(recorded[0])
        if reported:
            raise reported

    def _publish_served(self, models: dict[str, list[int]]) -> None:
        """Tell the probes and the copy from S3 what is served. The repository may be ahead."""
        status.publish_served_versions(self._status_folder, models)
        self._published = models

    def _watch_repository(self) -> None:
        """Poll the repository whenever Triton is ready, until the server closes."""
        control = Control(self.settings, self._admin_key, self._start_seconds, self._status_folder)
        while not self._closing.wait(POLL_SECONDS):
            with self._watcher_lock:
                process = self._process
                try:
                    if process and process.ready:
                        self._watcher.poll(control)
                except Exception:  # serving goes on, and so must this thread
                    log.exception("the repository was not followed")

    def _supervise(self) -> None:
        """Restart Triton after each fault, until the server closes or gives up."""
        try:
            failures = 0
            while True:
                started = time.monotonic()
                if not (cause := self._wait_for_fault()):
                    return
                if time.monotonic() - started >= HEALTHY_SECONDS:
                    failures = 0
                failures = self._recover(cause, failures)
        except BaseException as error:
            self._failure = error
        finally:
            self._closing.set()

    def _wait_for_fault(self) -> str | None:
        """Wait for a fault and describe it, or return None when the server closes.

        Meanwhile, this keeps the published list of served versions up to date.
        """
        before: list[str] = []
        while not self._closing.wait(_CHECK_SECONDS):
            assert self._process is not None
            faults = self._process.faults() or self._instance_faults()
            # Two checks must agree, since a pause of the whole machine makes every heartbeat old.
            if faults and before:
                return "; ".join(faults)
            before = faults
            if (models := self.models) != self._published:
                with contextlib.suppress(OSError):  # a full disk is no reason to stop serving
                    self._publish_served(models)
        return None

    def _instance_faults(self) -> list[str]:
        return heartbeat.faults(self._status_folder, self._stall_seconds)

    def _recover(self, cause: str, failures: int) -> int:
        """Restart Triton until it serves. Takes and returns the number of failures in a row."""
        while True:
            self._stop()
            if failures + 1 >= MAX_FAILURES:
                raise Error(f"gave up after {MAX_FAILURES} failures in a row. The last: {cause}")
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
                with self._watcher_lock:
                    self._watcher.forget_failures()
            else:
                log.info("serving again: %s", ", ".join(self.models))
                return failures

    def _stop(self, grace_seconds: int = 0) -> None:
        status.withdraw_served_versions(self._status_folder)
        process, self._process = self._process, None
        if process:
            process.stop(grace_seconds if process.ready else 0)
        heartbeat.forget_dead(self._status_folder)
        status.take_load_failures(self._status_folder)  # These would be taken for the next run's.

    def _close(self) -> None:
        self._closing.set()
        try:
            if self._supervisor.is_alive():
                self._supervisor.join()
        finally:
            self._stop(self._grace_seconds)


def _seconds_in(variable: str) -> int | None:
    """Read a number of seconds from an environment variable, if it is set."""
    text = os.environ.get(variable)
    return int(from_text(text, _Seconds, variable)) if text else None
