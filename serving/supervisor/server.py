"""The supervisor, which runs Triton and keeps it in step with the repository.

A backend's fault is handed to the watcher, which loads that one model again. Triton is restarted
only for a fault of its own.
"""

import contextlib
import logging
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
from serving.supervisor.binary import find_triton, newer_flags
from serving.supervisor.control import Control
from serving.supervisor.drain import Drain
from serving.supervisor.load_errors import LoadError
from serving.supervisor.metrics_port import MetricsPort, metrics_page
from serving.supervisor.port_check import PortCheck
from serving.supervisor.process import TritonProcess
from serving.supervisor.triton_repository import TritonRepository
from serving.supervisor.watched_model import HEALTHY_SECONDS
from serving.supervisor.watcher import Watcher

log = logging.getLogger(__name__)

START_SECONDS = 1800  # warming a large cache from a slow disk takes minutes
DRAIN_SECONDS = 30  # for requests in flight, on SIGTERM
INTERRUPT_SECONDS = 3  # the same, on Ctrl-C
POLL_SECONDS = 0.5
MAX_FAILURES = 5  # of Triton, in a row
# Triton never frees a backend that died under load, which costs it 36 threads and a descriptor.
MAX_LOST_BACKENDS = 50

_CHECK_SECONDS = 0.3  # longer than a heartbeat, so that two checks have one between them
_STORE_PAUSE_SECONDS = 1
_RESTART_PAUSE_SECONDS = 0.25  # multiplied by the number of earlier failures in a row
_Seconds = Annotated[int, Meta(ge=1, le=1_000_000)]  # Triton takes milliseconds in 32 bits.


class Server:
    """A supervised Triton. Entering returns once every model is warm; leaving stops it."""

    def __init__(self, repository: Path, settings: Settings) -> None:
        self.settings = ports.with_numeric_host(settings)
        self._repository = repository
        self._admin_key = settings.admin_key or secrets.token_hex(16)
        self._process: TritonProcess | None = None
        self._port_check: PortCheck | None = None
        self._private_metrics_port = 0
        self._published: tuple[dict[str, list[int]], list[str]] | None = None
        self._lost_backends = 0  # in this run of Triton
        self._failure: BaseException | None = None
        self._closing = threading.Event()
        self._watcher_lock = threading.Lock()
        self._poll_now = threading.Event()
        self._supervisor = threading.Thread(target=self._supervise, name="supervisor", daemon=True)
        self._grace_seconds = 0
        self._cleanup = contextlib.ExitStack()

    @property
    def models(self) -> dict[str, list[int]]:
        """The versions being served, by model."""
        return {model.name: model.versions for model in self._watcher.models if model.versions}

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            self._configure(stack.enter_context(cleanup.scratch_folder()))
            self._private_metrics_port = stack.enter_context(ports.private_port(self.settings))
            stack.callback(self._close)
            self._start(first=True)
            stack.enter_context(MetricsPort(self.settings, self._metrics_page))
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
        self._grace_seconds = DRAIN_SECONDS if kind is SystemExit else INTERRUPT_SECONDS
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
            *newer_flags(triton, client_shared_memory=bool(settings.admin_key)),
            *access.triton_flags(settings, self._admin_key),
            f"--model-repository={triton_repository.folder}",
            "--model-control-mode=explicit",
            "--load-model=*",
            "--strict-readiness=false",  # or one failed load would leave it unready for good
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
        """Start Triton, and again without each version that does not load."""
        deadline = time.monotonic() + self._store_wait_seconds
        logged = ""
        with self._watcher_lock:
            while True:
                self._stop()
                errors = self._watcher.prepare(first=first)
                nothing_to_serve = bool(errors) and not self.models
                # A restart waits for the store without limit, as exiting would not bring it back.
                may_wait = time.monotonic() < deadline if first else nothing_to_serve
                if may_wait and (outages := [e for e in errors if isinstance(e, StoreError)]):
                    logged = self._wait_for_store(outages[0], logged)
                elif nothing_to_serve:
                    raise errors[0]
                else:
                    ports.check_ports(self.settings, metrics=first)
                    try:
                        self._launch()
                        return
                    except LoadError as failure:
                        self._watcher.reject(failure)

    def _wait_for_store(self, error: StoreError, logged: str) -> str:
        """Pause before another try, or raise `error` if the server is closing.

        The error is logged unless its text is `logged`, and that text is returned for the next
        call.
        """
        if str(error) != logged:
            log.info("waiting for another try: %s", error)
        if self._closing.wait(_STORE_PAUSE_SECONDS):
            raise error
        self._watcher.allow_retries("store faults")
        return str(error)

    def _launch(self) -> None:
        """Run Triton on the versions that the watcher has prepared, and wait until it is ready."""
        port = self._private_metrics_port
        self._process = process = TritonProcess(
            [*self._command, *ports.address_flags(self.settings, port)],
            self._environment | {environment.METRICS_ADDRESS: f"{ports.LOOPBACK}:{port}"},
            self._scratch,
            [key for key in (self._admin_key, self.settings.api_key) if key],
        )
        deadline = time.monotonic() + self._start_seconds
        while not ports.triton_is_ready(self.settings, port):
            self._check_starting(process)
            if self._closing.wait(0.05) or time.monotonic() > deadline:
                raise process.failure(f"Triton was not ready after {self._start_seconds} s")
        self._watcher.started()
        self._publish_served()
        self._port_check = PortCheck(self.settings, self._stall_seconds)
        process.ready = True

    def _check_starting(self, process: TritonProcess) -> None:
        """Raise the reason, if Triton will never be ready. A backend's record comes first."""
        # A backend writes its record before Triton hears of the failure, hence this order.
        reported = process.start_failure()
        if recorded := status.take_load_failures(self._status_folder):
            raise LoadError(recorded[0])
        if reported:
            raise reported

    def _publish_served(self) -> None:
        """Tell the probes and the copy from S3 what is served, if that has changed."""
        state = (self.models, [model.name for model in self._watcher.models if model.is_lacking])
        if state != self._published:
            status.publish_served_versions(self._status_folder, *state)
            self._published = state

    def _metrics_page(self) -> str:
        process = self._process
        port = self._private_metrics_port if process and process.ready else None
        return metrics_page(self._watcher.models, port, self._status_folder)

    def _watch_repository(self) -> None:
        """Poll the repository whenever Triton is ready, until the server closes."""
        control = Control(self.settings, self._admin_key, self._start_seconds, self._status_folder)
        while not self._closing.is_set():
            self._poll_now.wait(POLL_SECONDS)
            self._poll_now.clear()
            with self._watcher_lock:
                process = self._process
                try:
                    if process and process.ready and not self._closing.is_set():
                        self._watcher.poll(control)
                except Exception:  # serving goes on, and so must this thread
                    log.exception("the repository was not followed")

    def _supervise(self) -> None:
        """Restart Triton after each fault of its own, until the server closes or gives up."""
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
        """Wait for a fault of Triton's and describe it, or return None when the server closes.

        Meanwhile, this deals with the backends' faults, and publishes what is served.
        """
        # Two checks must agree, since a pause of the whole machine makes every heartbeat old.
        faults_before: list[str] = []
        suspects: set[Path] = set()
        while not self._closing.wait(_CHECK_SECONDS):
            faults = self._triton_faults()
            if faults and faults_before:
                return "; ".join(faults)
            faults_before = faults
            faulty = [] if faults else heartbeat.faults(self._status_folder, self._stall_seconds)
            for backend in faulty:
                if backend.file in suspects and heartbeat.kill(backend):
                    self._lost_backends += 1
                    self._watcher.report(backend)
                    self._poll_now.set()
            suspects = {backend.file for backend in faulty}
            with contextlib.suppress(OSError):  # a full disk is no reason to stop serving
                self._publish_served()
        return None

    def _triton_faults(self) -> list[str]:
        assert self._process is not None
        assert self._port_check is not None
        if self._lost_backends >= MAX_LOST_BACKENDS:
            return [f"Triton still holds the threads of {self._lost_backends} dead backends"]
        return self._process.faults() or self._port_check.faults()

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
                    self._watcher.allow_retries("all")
            else:
                log.info("serving again: %s", ", ".join(self.models))
                return failures

    def _stop(self, grace_seconds: int = 0) -> None:
        status.withdraw_served_versions(self._status_folder)
        self._published = None
        if self._port_check:
            self._port_check.close()
        process, self._process = self._process, None
        if process:
            try:
                if grace_seconds and process.ready and not process.faults():
                    self._drain(grace_seconds)
            finally:  # A second Ctrl-C only cuts the wait short.
                process.kill()
        self._lost_backends = 0
        heartbeat.forget_dead(self._status_folder)
        status.take_load_failures(self._status_folder)  # These would be taken for the next run's.

    def _drain(self, seconds: int) -> None:
        request_ports = (self.settings.http_port, self.settings.grpc_port)
        Drain(
            self._status_folder,
            self._stall_seconds,
            self._private_metrics_port,
            request_ports,
            self.models,
        ).run(seconds)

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
