"""One run of Triton as a child process, which leaves nothing of itself behind."""

import collections
import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from embedding_backend.base.errors import Error
from serving.protocol import heartbeat
from serving.protocol.settings import LOG_PREFIX
from serving.supervisor import cleanup
from serving.supervisor.load_errors import LoadError, failure_in_log

# Triton waits for ever on a stub that cannot start, so these lines end the start instead.
_FATAL = re.compile(r"error while loading shared libraries|Fatal Python error|stub: .*not found")
_ECHO = "Failed to create instance"  # the cause of a load failure again, with a traceback


class Process:
    """Until `ready` is set only the backend's lines show; a failure is summed up once."""

    def __init__(
        self, command: list[str], variables: dict[str, str], scratch: Path, secrets: Sequence[str]
    ) -> None:
        self.ready = False
        self._scratch, self._secrets = scratch, secrets
        self._lines: collections.deque[str] = collections.deque(maxlen=12)
        self._start_failure: Error | None = None
        self._seen_running = time.monotonic()
        # A group of their own, so that Ctrl-C reaches only us and one signal reaches every stub.
        self._sweeper = subprocess.Popen(
            [sys.executable, "-I", "-S", cleanup.__file__, scratch],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        try:
            self._triton = subprocess.Popen(
                command,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                process_group=self._sweeper.pid,
            )
        except BaseException:
            self._kill_group()
            raise
        self._relay = threading.Thread(target=self._relay_output, name="relay", daemon=True)
        self._relay.start()

    def start_failure(self) -> Error | None:
        """Why Triton will never be ready, as far as its log and its exit show."""
        if ended := self._triton.poll() is not None:
            self._relay.join(2)
        if self._start_failure or not ended:
            return self._start_failure
        return self.failure("Triton did not start")

    def failure(self, headline: str) -> Error:
        return Error("\n".join([f"{headline}. Its last words:", *self._lines.copy()]))

    def faults(self) -> list[str]:
        """Like `heartbeat.faults`, for Triton's own process. Call it often."""
        if (status := self._triton.poll()) is not None:
            how = f"signal {-status}" if status < 0 else f"exit status {status}"
            return [f"Triton has ended ({how})"]
        if heartbeat.thread_states(self._triton.pid) != {"T"}:
            self._seen_running = time.monotonic()
        seconds = time.monotonic() - self._seen_running
        frozen = seconds > heartbeat.IDLE_SILENCE_SECONDS
        return [f"Triton has been frozen for {seconds:.0f} s"] if frozen else []

    def stop(self, grace_seconds: float = 0) -> None:
        self.ready = False
        try:
            self._triton.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._triton.wait(grace_seconds)
        finally:  # a second Ctrl-C only cuts the wait short
            self._kill_group()
            self._triton.wait()
            self._relay.join(2)  # the pipe closes when the last stub has gone
            with contextlib.suppress(ChildProcessError):
                while True:  # a container's first process inherits the stubs
                    os.waitpid(-self._sweeper.pid, 0)
            cleanup.remove_regions(self._scratch)

    def _kill_group(self) -> None:
        if self._sweeper.returncode is None:  # until it is reaped, the number is ours
            os.killpg(self._sweeper.pid, signal.SIGKILL)
            self._sweeper.communicate()

    def _relay_output(self) -> None:
        assert self._triton.stdout is not None
        with self._triton.stdout as output:
            for line in output:
                for secret in self._secrets:
                    line = line.replace(secret, "[key]")
                self._lines.append(line.rstrip())
                if failure := failure_in_log(line):  # Whoever asked for the load reports it.
                    self._start_failure = self._start_failure or LoadError(failure)
                    continue
                if _FATAL.search(line) and not self._start_failure:
                    self._start_failure = self.failure("Triton's Python backend did not start")
                if (self.ready and _ECHO not in line) or line.startswith(LOG_PREFIX):
                    with contextlib.suppress(OSError, ValueError):  # keep draining the pipe
                        print(line.removeprefix(LOG_PREFIX), end="", file=sys.stderr, flush=True)
