"""Runs convert, update and compact on copies of a repository, and cuts each run short.

    python -m tests.serving.updates.faults REPO OUT

A *point* is a call into the operating system that touches a file. Each run is a forked
process that at one point gets SIGKILL, or finds the disk full. A process of its
own, because pytest's has threads, and so cannot fork.
"""

import errno
import os
import random
import shutil
import signal
import sys
from pathlib import Path

from serving.updates.compact import compact
from tests.support.deltas import Model, varied

ACTIONS = {
    "convert": lambda repository: varied(1).publish(repository, "m"),
    "update": lambda repository: Model(repository / "m", seed=2).update(),
    "compact": lambda repository: compact(repository / "m"),
}
FAULTS = ("kill", "full")
RANDOM_POINTS = 6  # besides those on either side of the call that publishes

_NEED_SPACE = {"write", "flush", "fsync", "mkdir", "link", "rename", "replace", "posix_fallocate"}
_MODULES = {"posix", "fcntl", "io", "_io"}
_POINTS = {"kill": _NEED_SPACE | {"open", "unlink", "rmdir", "flock"}, "full": _NEED_SPACE}


def run(action, repository, fault, at=None):
    """The names of the points passed."""
    passed = []

    def watch(_frame, event, function):
        if event == "c_call" and function.__name__ in _POINTS[fault] and _is_a_file_call(function):
            if len(passed) == at:
                if fault == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            passed.append(function.__name__)

    sys.setprofile(watch)
    try:
        ACTIONS[action](repository)
    finally:
        sys.setprofile(None)
    return passed


def _is_a_file_call(function):
    return (function.__module__ or type(function.__self__).__module__) in _MODULES


def main(start, out):
    for action in ACTIONS:
        ACTIONS[action](shutil.copytree(start, out / action))  # loads all that a first run loads
        for fault in FAULTS:
            points = run(action, shutil.copytree(start, out / f"{action}-{fault}"), fault)
            publishes = max(n for n, name in enumerate(points) if name in ("link", "rename"))
            chosen = random.Random(action).sample(range(len(points)), RANDOM_POINTS)
            for at in {*chosen, publishes, publishes + 1}:
                repository = shutil.copytree(start, out / f"{action}-{fault}-{at}")
                if not (child := os.fork()):
                    try:
                        run(action, repository, fault, at)
                    except OSError as error:
                        os._exit(error.errno)
                    os._exit(0)
                status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
                # A run may get by without the call that failed: a copy can stand in for a link.
                assert status in ([-signal.SIGKILL] if fault == "kill" else [errno.ENOSPC, 0])


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
