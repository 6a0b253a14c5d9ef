"""A locust master in this process, with workers as child processes on loopback."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator

import gevent
from locust.env import Environment

from embedding_backend.base.errors import Error
from loadtests.generator.driver import Driver
from loadtests.generator.users import USERS
from loadtests.generator.workload import Workload

_START_SECONDS = 120
_PR_SET_PDEATHSIG = 1  # prctl's option for a signal when the parent dies


@contextlib.contextmanager
def local_fleet(workload: Workload, workers: int) -> Iterator[Driver]:
    """Start local workers, and yield a driver once they are ready to send the workload."""
    environment = Environment(user_classes=[USERS[workload.protocol]])
    master = environment.create_master_runner("127.0.0.1", 0)
    driver = Driver(master)
    command = [
        sys.executable,
        *(["-P"] if sys.flags.safe_path else []),
        "-m",
        "loadtests.run",
        "--worker",
        "--loglevel=ERROR",
        "--master-host=127.0.0.1",
        f"--master-port={master.server.port}",
    ]
    prctl = ctypes.CDLL(None).prctl
    with contextlib.ExitStack() as stack:
        children = []
        for _ in range(workers):
            child = subprocess.Popen(
                command,
                close_fds=False,  # The log may be /dev/stdin, or a shell's /dev/fd/N.
                env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C reaches only the master
                preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
            )
            stack.callback(child.wait)
            stack.callback(child.kill)  # a worker holds nothing that needs a clean exit
            children.append(child)
        stack.callback(master.greenlet.kill)
        deadline = time.monotonic() + _START_SECONDS
        while len(driver.workers()) < workers:
            if time.monotonic() > deadline or any(child.poll() is not None for child in children):
                raise Error("a locust worker did not start")
            gevent.sleep(0.05)
        master.start(workers, workers)
        driver.prepare(workload)
        yield driver
