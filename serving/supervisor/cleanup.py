"""Clearing up after a supervisor that was killed.

A supervisor keeps everything in one locked scratch folder, and names Triton's shared memory after
it. Run as a script, this module leads Triton's process group and waits for the supervisor to die.
When a whole container is killed it dies too, and the next supervisor clears up instead.
It uses the standard library only.
"""

import contextlib
import fcntl
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

_PREFIX = "ctrserve-serve-"
_SHARED_MEMORY = Path("/dev/shm")


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """Make and lock a scratch folder, after clearing those that dead supervisors left."""
    for old in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        # A folder is locked before anything is put in it, so an empty one may be live.
        with contextlib.suppress(OSError):
            if old.lstat().st_uid == os.getuid() and any(old.iterdir()):
                with _locked(old):
                    _clear(old)
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX)).absolute()
    with _locked(folder):
        try:
            yield folder
        finally:
            _clear(folder)


def region_prefix(scratch: Path) -> str:
    """Return how the names of Triton's shared-memory regions begin, for this scratch folder."""
    return f"{scratch.name}-"


def remove_regions(scratch: Path) -> None:
    """Remove the shared-memory regions that are named after this scratch folder."""
    for path in _SHARED_MEMORY.glob(f"{region_prefix(scratch)}*"):
        path.unlink(missing_ok=True)


def _clear(scratch: Path) -> None:
    remove_regions(scratch)
    shutil.rmtree(scratch, ignore_errors=True)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Hold a folder's lock, or raise `OSError` if another process has it."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def _outlive_supervisor(scratch: Path) -> None:
    """Wait until the supervisor dies, then kill Triton's process group and clear up."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    sys.stdin.read()  # This ends with the supervisor, which alone holds the pipe's other end.
    group = os.getpid()
    if os.fork() == 0:  # The child must leave the group to survive it, which a leader cannot do.
        os.setsid()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)
        _clear(scratch)


if __name__ == "__main__":
    _outlive_supervisor(Path(sys.argv[1]))
