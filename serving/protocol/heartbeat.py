"""Whether each model instance is alive and making progress. Triton's health routes cannot tell.

An instance keeps one locked file in the status folder. A thread rewrites it with two readings of
the machine's monotonic clock: now, and the start of the running batch. A reader then sees

    dead     the lock is free, because the process has gone
    frozen   the file is old, because the process is stopped or something holds the GIL
    stuck    one batch has run for too long
    failed   the GPU has faulted, batch after batch ends in an exception, or one is deadlocked

A silent process that is computing or reading a disk may be in one long call, so it gets as long as
a batch does. One that is doing nothing is frozen much sooner.

Overload shows as none of these: it lengthens the queue, not the batch. A batch costs one clock
reading and two attribute writes. Probes import this module, so it uses the standard library only.
"""

import contextlib
import fcntl
import os
import re
import secrets
import signal
import struct
import threading
import time
from dataclasses import dataclass
from pathlib import Path

BEAT_SECONDS = 0.25
STALL_SECONDS = 30  # far above the largest batch on a cold disk
IDLE_SILENCE_SECONDS = 3
FAILED_BATCHES = 3  # in a row, that raise. A request that is refused does not count.

_SUFFIX = ".beat"
# The last beat, the batch's start or _IDLE, and the version. The model's name follows.
_HEADER = struct.Struct("ddq")
_IDLE = -1.0
_SEPARATOR = "\0"  # between the name and the cause, once the instance has failed
# Such an error spoils the process's GPU context for good.
_GPU_FAULT = re.compile(r"cuda|cudnn|cublas", re.IGNORECASE)


@dataclass(frozen=True)
class Backend:
    """The process of one model instance, as its file shows it."""

    model: str
    version: int
    pid: int
    file: Path
    fault: str | None  # such as "has died"
    finished_until: float = 0.0  # Every batch that began before this time has ended.

    def __str__(self) -> str:
        return f"model {self.model} version {self.version} (process {self.pid}) {self.fault}"


class Heartbeat:
    """An instance's status file, which a thread rewrites until it is closed.

    Run each batch within `with`. With no folder, it does nothing.
    """

    def __init__(self, folder: Path | None, model: str, version: int) -> None:
        self._batch_started = _IDLE
        self._model, self._version = model, version
        self._cause = ""
        self._failures = 0  # batches in a row that raised
        self._worker = threading.current_thread()  # which also runs the batches
        self._closing = threading.Event()
        self._cleanup = contextlib.ExitStack()
        if folder is None:
            return
        folder.mkdir(parents=True, exist_ok=True)
        # The file is locked and filled before it takes its name, and is unlinked before it is
        # unlocked, so that a reader never takes a live or closed instance for a dead one.
        temporary = folder / f"{os.getpid()}-{secrets.token_hex(4)}"
        self._file = self._cleanup.enter_context(temporary.open("xb", buffering=0))
        fcntl.flock(self._file, fcntl.LOCK_EX)
        self._beat()
        path = temporary.rename(temporary.with_suffix(_SUFFIX))
        self._cleanup.callback(path.unlink, missing_ok=True)
        thread = threading.Thread(target=self._run, name="heartbeat", daemon=True)
        thread.start()
        self._cleanup.callback(thread.join)

    def __enter__(self) -> None:
        self._batch_started = time.monotonic()

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        self._batch_started = _IDLE
        self._failures = 0 if error is None else self._failures + 1
        if error is not None and not self._cause:
            cause = f"{type(error).__name__}: {error}".partition("\n")[0]
            if self._failures >= FAILED_BATCHES or _GPU_FAULT.search(cause):
                self._cause = _SEPARATOR + cause

    def close(self) -> None:
        self._closing.set()
        self._cleanup.close()

    def _run(self) -> None:
        """Beat until closed, and note a batch that uses neither CPU nor disk for too long."""
        assert self._worker.ident is not None
        clock = time.pthread_getcpuclockid(self._worker.ident)
        worker_cpu, process_cpu = 0, 0.0  # nanoseconds, and seconds
        beats_asleep = 0
        while not self._closing.wait(BEAT_SECONDS):
            worker_before, process_before = worker_cpu, process_cpu
            worker_cpu, process_cpu = time.clock_gettime_ns(clock), time.process_time()
            # If another thread is working, the batch may only be waiting for its turn.
            quiet = worker_cpu == worker_before and process_cpu - process_before < BEAT_SECONDS / 10
            in_batch = self._batch_started != _IDLE
            if quiet and in_batch and "D" not in thread_states(os.getpid()):
                beats_asleep += 1
            else:
                beats_asleep = 0
            if beats_asleep * BEAT_SECONDS >= IDLE_SILENCE_SECONDS and not self._cause:
                self._cause = f"{_SEPARATOR}a batch is hung, using neither CPU nor disk"
            self._beat()

    def _beat(self) -> None:
        header = _HEADER.pack(time.monotonic(), self._batch_started, self._version)
        text = (self._model + self._cause).encode(errors="replace")
        os.pwrite(self._file.fileno(), header + text, 0)


def backends(folder: Path, stall_seconds: float = STALL_SECONDS) -> list[Backend]:
    """List the loaded instances, and say of each whether it is dead, failed, frozen or stuck."""
    found = []
    for path in sorted(folder.glob(f"*{_SUFFIX}")):
        try:
            record, dead = _read(path)
        except FileNotFoundError:  # unloaded since the listing
            continue
        beat, batch_started, version = _HEADER.unpack_from(record)
        model, _, cause = record[_HEADER.size :].decode(errors="replace").partition(_SEPARATOR)
        pid = int(path.name.partition("-")[0])
        silence = time.monotonic() - beat
        fault = None
        if dead:
            fault = "has died"
        elif cause:
            fault = f"has failed: {cause}"
        elif silence > stall_seconds or (
            silence > IDLE_SILENCE_SECONDS and not thread_states(pid) & {"R", "D"}
        ):
            fault = f"has been frozen for {silence:.0f} s"
        elif batch_started != _IDLE and beat - batch_started > stall_seconds:
            fault = f"has been stuck in one batch for {beat - batch_started:.0f} s"
        finished_until = beat if batch_started == _IDLE else batch_started
        found.append(Backend(model, version, pid, path, fault, finished_until))
    return found


def faults(folder: Path, stall_seconds: float = STALL_SECONDS) -> list[Backend]:
    """List the instances that have a fault."""
    return [backend for backend in backends(folder, stall_seconds) if backend.fault]


def kill(backend: Backend) -> bool:
    """Kill an instance unless it is dead, and remove its file. False means that it had gone."""
    try:
        _, dead = _read(backend.file)
        backend.file.unlink()
    except FileNotFoundError:
        return False
    if not dead:  # While the file is locked, the pid is still that instance's.
        with contextlib.suppress(ProcessLookupError):
            os.kill(backend.pid, signal.SIGKILL)
    return True


def thread_states(pid: int) -> set[str]:
    """Return the states of a process's threads, as Linux's letters.

    R is running, D reading a disk, T stopped and S asleep.
    """
    states = set()
    with contextlib.suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with contextlib.suppress(OSError, IndexError):  # it has just ended
                states.add((thread / "stat").read_bytes().rpartition(b")")[2].split()[0].decode())
    return states


def forget_dead(folder: Path) -> None:
    """Remove the files of dead instances, since a pod's folders outlive its container's restart."""
    for path in folder.glob(f"*{_SUFFIX}"):
        with contextlib.suppress(FileNotFoundError):
            _, dead = _read(path)
            if dead:
                path.unlink()


def _read(path: Path) -> tuple[bytes, bool]:
    """Return a file's content, and whether its writer has died."""
    with path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return file.read(), False
        path.stat()  # raises if the lock was freed by an orderly close
        return file.read(), True
