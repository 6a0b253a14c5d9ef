"""Runs Triton as a child process, and leaves nothing of it behind."""

import collections
import contextlib
import ctypes
import http.client
import json
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from types import TracebackType
from typing import Self

from embedding_backend.devices import choose_device
from embedding_backend.errors import Error, InputError
from embedding_backend.files import written_aside
from serving.server import environment, heartbeat
from serving.server.binary import find_triton
from serving.server.mirror import mirror_repository
from serving.server.settings import LOG_PREFIX, Settings

START_SECONDS = 1800  # warming a large cache from a slow disk takes minutes
DRAIN_SECONDS = 30  # for requests in flight, on SIGTERM
INTERRUPT_SECONDS = 3  # on Ctrl-C: an idle keep-alive client would use up the whole drain

_SHARED_MEMORY = Path("/dev/shm")
_PR_SET_PDEATHSIG = 1
# Triton waits for ever on a stub that cannot start, so these lines end the start instead.
_FATAL = re.compile(r"error while loading shared libraries|Fatal Python error|stub: .*not found")
_LOAD_FAILURE = re.compile(r"failed to load '(.+?)' version (\d+): (?:\w+: )*(.+?)(?:\\n|\"?$)")


class Server:
    """A running Triton. Entering returns once every model is warm; leaving stops it."""

    def __init__(self, repository: Path, settings: Settings) -> None:
        self.settings = settings
        self.models: list[str] = []
        self._repository = repository
        self._lines: collections.deque[str] = collections.deque(maxlen=500)
        self._fatal = threading.Event()
        self._ready = False
        self._grace = INTERRUPT_SECONDS
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            start_seconds = environment.seconds(environment.START_SECONDS) or START_SECONDS
            self._start(stack)
            self._wait_until_ready(start_seconds)
            self._announce_models(stack)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        # Triton would wait out the whole drain for an instance that will never answer.
        if kind is SystemExit and not heartbeat.faults(self._status):
            self._grace = DRAIN_SECONDS + INTERRUPT_SECONDS
        self._cleanup.close()

    def wait(self) -> None:
        """Block while Triton runs. It should never end by itself, so that is an error."""
        os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOWAIT)
        raise Error(f"Triton stopped unexpectedly (exit status {self._process.wait()})")

    def _start(self, stack: contextlib.ExitStack) -> None:
        settings = self.settings
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ctrserve-")))
        gpu = choose_device(settings.device) != "cpu"
        self.models = mirror_repository(self._repository, scratch / "models", settings, gpu=gpu)
        _check_ports(settings)
        triton = find_triton(scratch / "backends")
        region = f"ctrserve_{os.getpid()}_{secrets.token_hex(4)}_"
        grpc_host = f"[{settings.host}]" if ":" in settings.host else settings.host
        command = [
            *triton.command,
            f"--model-repository={scratch / 'models'}",
            f"--http-address={settings.host}",
            f"--http-port={settings.http_port}",
            f"--grpc-address={grpc_host}",
            f"--grpc-port={settings.grpc_port}",
            f"--metrics-address={settings.host}",
            f"--metrics-port={settings.metrics_port}",
            f"--exit-timeout-secs={DRAIN_SECONDS}",
            f"--backend-config=python,shm-region-prefix-name={region}",
            "--disable-auto-complete-config",  # which would start each backend twice
            "--log-info=false",
        ]
        if age := environment.seconds(environment.GRPC_CONNECTION_SECONDS):
            # Clients then reconnect, and so find new replicas. Calls in flight are not cut short.
            command.append(f"--grpc-max-connection-age={age * 1000}")
        self._open_status(environment.status_folder() or scratch / "status")
        triton.environment[environment.STATUS_DIR] = str(self._status)
        if not gpu:
            triton.environment["CUDA_VISIBLE_DEVICES"] = ""
        stack.callback(_remove_shared_memory, region)
        prctl = ctypes.CDLL(None).prctl
        self._process = subprocess.Popen(
            command,
            env=triton.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            # Its own group, so that Ctrl-C reaches only us and one signal reaches every stub.
            start_new_session=True,
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
        )
        stack.callback(self._stop)
        self._relay = threading.Thread(target=self._relay_output, daemon=True)
        self._relay.start()

    def _open_status(self, folder: Path) -> None:
        self._status = folder
        folder.mkdir(parents=True, exist_ok=True)
        (folder / environment.SERVED_MODELS).unlink(missing_ok=True)
        heartbeat.forget_dead(folder)

    def _announce_models(self, stack: contextlib.ExitStack) -> None:
        """For the readiness probe, which cannot ask the repository: that may gain models."""
        path = self._status / environment.SERVED_MODELS
        with written_aside(path) as aside:
            aside.write_text(json.dumps(self.models))
        stack.callback(path.unlink, missing_ok=True)

    def _relay_output(self) -> None:
        """Until the server is ready only the backend's lines show; a failure is summed up once."""
        assert self._process.stdout is not None
        with self._process.stdout as output:
            for line in output:
                self._lines.append(line.rstrip())
                if _FATAL.search(line):
                    self._fatal.set()
                if self._ready or line.startswith(LOG_PREFIX):
                    with contextlib.suppress(OSError, ValueError):  # keep draining the pipe
                        print(line.removeprefix(LOG_PREFIX), end="", file=sys.stderr, flush=True)

    def _wait_until_ready(self, seconds: int) -> None:
        deadline = time.monotonic() + seconds
        while not self._answers_ready():
            if self._process.poll() is not None:
                self._relay.join(2)
                raise Error(self._failure("Triton did not start"))
            if self._fatal.wait(0.05):
                raise Error(self._failure("Triton's Python backend did not start"))
            if time.monotonic() > deadline:
                raise Error(self._failure(f"Triton was not ready after {seconds} s"))
        self._ready = True

    def _answers_ready(self) -> bool:
        address = self.settings.address(self.settings.http_port)
        with contextlib.closing(http.client.HTTPConnection(address, timeout=2)) as connection:
            try:
                connection.request("GET", "/v2/health/ready")
                ready = connection.getresponse().status == 200
            except (OSError, http.client.HTTPException):
                return False
        return ready and _listens(self.settings, self.settings.metrics_port)

    def _failure(self, headline: str) -> str:
        lines = list(self._lines)
        for line in lines:
            if found := _LOAD_FAILURE.search(line):
                cause = found[3].replace('\\"', '"')
                return f"model {found[1]} version {found[2]} did not load: {cause}"
        return "\n".join([f"{headline}. Its last words:", *lines[-12:]])

    def _stop(self) -> None:
        grace, self._ready = self._grace if self._ready else 0, False
        try:
            self._process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(grace)
        finally:  # a second Ctrl-C only cuts the wait short
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._relay.join(2)  # the pipe closes when the last stub has gone


def free_ports(count: int) -> list[int]:
    """Loopback ports that were free a moment ago."""
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in held]


def _check_ports(settings: Settings) -> None:
    ports = {
        "--http-port": settings.http_port,
        "--grpc-port": settings.grpc_port,
        "--metrics-port": settings.metrics_port,
    }
    if len(set(ports.values())) < len(ports):
        raise InputError(f"{', '.join(ports)} must all differ")
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    for flag, port in ports.items():
        try:
            socket.create_server((settings.host, port), family=family).close()
        except OSError as error:
            cause = str(error.strerror).partition(" (while")[0]
            raise InputError(
                f"cannot listen on {settings.host} port {port} ({flag}): {cause}"
            ) from error


def _listens(settings: Settings, port: int) -> bool:
    with contextlib.closing(http.client.HTTPConnection(settings.address(port), timeout=2)) as link:
        try:
            link.connect()
        except OSError:
            return False
    return True


def _remove_shared_memory(region: str) -> None:
    for path in _SHARED_MEMORY.glob(f"{region}*"):
        path.unlink(missing_ok=True)
