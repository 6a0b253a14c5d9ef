"""The fault test: of two models under load, one gets bad requests, and has its backend killed."""

import contextlib
import shutil
import statistics
import threading
import time
from pathlib import Path

import numpy as np
import psutil

from embedding_backend.base.errors import Error
from loadtests.soak.load import RATE, TIMEOUT_SECONDS, CheckedLoad, summary
from loadtests.soak.model import NAME, SoakModel
from loadtests.soak.server import served
from serving.client import Client, ServerError

VICTIM = "victim"
REQUEST_ROWS = 64
BAD_REQUESTS = 200
KILLS = 4  # The supervisor pauses for longer after each, so a fifth would measure that pause.


def faults(folder: Path) -> bool:
    """Run the test. Returns whether no reply was wrong, and the other model lost no request."""
    model = SoakModel(folder, REQUEST_ROWS)
    shutil.copytree(model.repository / NAME, model.repository / VICTIM)
    with (
        served(model) as (supervisor, other),
        contextlib.closing(CheckedLoad(other.url, model, VICTIM)) as victim,
    ):
        stop = threading.Event()
        senders = [
            threading.Thread(target=load.run, args=(RATE, np.inf, stop)) for load in (other, victim)
        ]
        for sender in senders:
            sender.start()
        try:
            refused = _send_bad_requests(victim.url, model)
            print(f"{refused} of {BAD_REQUESTS} bad requests were refused as invalid")
            outages = [_kill_and_time(supervisor, victim) for _ in range(KILLS)]
        finally:
            stop.set()
            for sender in senders:
                sender.join()
    median, longest = statistics.median(outages), max(outages)
    print(f"It served again after {median:.1f} s at the median, and {longest:.1f} s at most")
    lost = sum(reply.outcome != "right" for reply in other.replies)
    print(f"The other model: {summary(other.replies)}; {lost} failed or wrong")
    wrong = any(reply.outcome == "wrong" for reply in victim.replies)
    return refused == BAD_REQUESTS and not lost and not wrong


def _send_bad_requests(url: str, model: SoakModel) -> int:
    """Send requests with infinite values, and return how many were refused as invalid."""
    refused = 0
    with Client(url, VICTIM, retries=0) as client:
        for _ in range(BAD_REQUESTS):
            try:
                client.predict(np.full_like(model.dense[0], np.inf), model.ids[0])
            except ServerError as error:
                refused += error.status == "INVALID_ARGUMENT"
    return refused


def _kill_and_time(supervisor: psutil.Process, victim: CheckedLoad) -> float:
    """Kill the victim's backend, and return the seconds until a later request had its scores."""
    time.sleep(2)
    (backend,) = (
        child
        for child in supervisor.children(recursive=True)
        if child.status() != psutil.STATUS_ZOMBIE and f"/{VICTIM}/" in str(child.cmdline())
    )
    backend.kill()
    killed = time.monotonic()
    while time.monotonic() < killed + TIMEOUT_SECONDS:
        later = [r for r in victim.replies if r.due > killed and r.outcome == "right"]
        if later:
            return min(reply.due + reply.seconds for reply in later) - killed
        time.sleep(0.1)
    raise Error(f"model {VICTIM} did not serve again")
