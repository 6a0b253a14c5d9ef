"""Running a command that may hang, within a time limit."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

# The most that a command overruns its limit. In the first half of it, pytest prints its summary and
# a server clears up.
GRACE_SECONDS = 8


@dataclass(frozen=True)
class Run:
    """How a command ended, and what it had printed."""

    status: int | None  # None if its time ran out; minus a signal's number if one ended it
    seconds: float
    output: str
    errors: str


def run_within(
    command: Sequence[str],
    seconds: float,
    environment: Mapping[str, str],
    grace_seconds: float = GRACE_SECONDS,
) -> Run:
    """Run a command, and after `seconds` interrupt and then kill its process group.

    Its temporary files are removed, however it ends.
    """
    start = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="ctrserve-", ignore_cleanup_errors=True) as folder:
        # These are not pipes, which a descendant could hold open after the command has ended.
        output, errors = Path(folder, "output"), Path(folder, "errors")
        with output.open("w") as stdout, errors.open("w") as stderr:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                env={**environment, "TMPDIR": folder, "PYTHONUNBUFFERED": "1"},
                process_group=0,
            )
        try:
            status = _wait(process, seconds)
        finally:
            # Each wait has a limit, since even SIGKILL cannot end a process that a GPU holds.
            for number in (signal.SIGINT, signal.SIGKILL):
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, number)
                _wait(process, grace_seconds / 2)
        printed = (path.read_text(errors="replace") for path in (output, errors))
        return Run(status, time.monotonic() - start, *printed)


def _wait(process: subprocess.Popen[bytes], seconds: float) -> int | None:
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
