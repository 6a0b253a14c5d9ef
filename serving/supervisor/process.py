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
# Such a line repeats the cause of a load failure, with a traceback.
_REPEATED_FAILURE = "Failed to create instance"


class TritonProcess:
    """A running Triton, whose output is copied to stderr with the `secrets` masked.

    Until `ready` is set, only the backend's lines are shown, so that a failure to start is reported
    once, by `start_failure`.
    """

    def __init__(
        self, command: list[str], environment: dict[str, str], scratch: Path, secrets: Sequence[str]
    ) -> None:
        self.ready = False
        self._scratch, self._secrets = scratch, secrets
        self._last_lines: collections.deque[str] = collections.deque(maxlen=12)
        self._start_failure: Error | None = None
        self._stopped_since: float | None = None
        # Triton and its stubs get a process group of their own, which the clean-up script leads.
        # Ctrl-C then reaches only the supervisor, and one signal reaches every stub.
        self._group_leader = subprocess.Popen(
            [sys.executable, "-I", "-S", cleanup.__file__, scratch],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        try:
            self._triton = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                process_group=self._group_leader.pid,
            )
        except BaseException:
            self._kill_group()
            raise
        self._output_thread = threading.Thread(target=self._copy_output, name="output", daemon=True)
        self._output_thread.start()

    def start_failure(self) -> Error | None:
        """Return why Triton will never be ready, if its log or its exit shows a reason."""
        ended = self._triton.poll() is not None
        if ended:
            self._output_thread.join(2)
        if self._start_failure or not ended:
            return self._start_failure
        return self.failure("Triton did not start")

    def failure(self, headline: str) -> Error:
        """Make an error from a headline and Triton's last lines of output."""
        return Error("\n".join([f"{headline}. Its last words:", *self._last_lines.copy()]))

    def faults(self) -> list[str]:
        """Return a sentence if Triton has ended or is frozen.

        Call it often, since a freeze is timed from the first call that saw Triton stopped.
        """
        if (status := self._triton.poll()) is not None:
            how = f"signal {-status}" if status < 0 else f"exit status {status}"
            return [f"Triton has ended ({how})"]
        if heartbeat.thread_states(self._triton.pid) != {"T"}:
            self._stopped_since = None
            return []
        now = time.monotonic()
        if self._stopped_since is None:
            self._stopped_since = now
        seconds = now - self._stopped_since
        frozen = seconds > heartbeat.IDLE_SILENCE_SECONDS
        return [f"Triton has been frozen for {seconds:.0f} s"] if frozen else []

    def kill(self) -> None:
        """Kill Triton and its backends, and remove their shared memory."""
        self.ready = False
        self._kill_group()
        self._triton.wait()
        self._output_thread.join(2)  # the pipe closes when the last stub has gone
        with contextlib.suppress(ChildProcessError):
            while True:  # a container's first process inherits the stubs
                os.waitpid(-self._group_leader.pid, 0)
        cleanup.remove_regions(self._scratch)

    def _kill_group(self) -> None:
        if self._group_leader.returncode is None:  # Once reaped, its pid may be reused.
            os.killpg(self._group_leader.pid, signal.SIGKILL)
            self._group_leader.communicate()

    def _copy_output(self) -> None:
        """Read Triton's output to its end, noting failures and showing what the user needs."""
        assert self._triton.stdout is not None
        with self._triton.stdout as output:
            for line in output:
                for secret in self._secrets:
                    line = line.replace(secret, "[key]")
                self._last_lines.append(line.rstrip())
                if failure := failure_in_log(line):
                    self._start_failure = self._start_failure or LoadError(failure)
                    # Whoever asked for the load reports it, but a reply lacks a config's fault.
                    if failure.version is not None:
                        continue
                if _FATAL.search(line) and not self._start_failure:
                    self._start_failure = self.failure("Triton's Python backend did not start")
                from_backend = line.startswith(LOG_PREFIX)
                if from_backend or (self.ready and _REPEATED_FAILURE not in line):
                    with contextlib.suppress(OSError, ValueError):  # keep draining the pipe
                        print(line.removeprefix(LOG_PREFIX), end="", file=sys.stderr, flush=True)
