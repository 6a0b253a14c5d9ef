"""The soak: a steady load through deltas and version swaps, in which no request may fail."""

import threading
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from embedding_backend.base.errors import Error
from loadtests.soak.load import RATE, TIMEOUT_SECONDS, TimedReply, summary
from loadtests.soak.model import DELTA_ROWS, SoakModel
from loadtests.soak.server import served, usage

REQUEST_ROWS = 64
DELTAS_PER_VERSION = 2

# An update's span goes on for this long after its first reply, while the old state is released.
_AFTERMATH_SECONDS = 1


@dataclass(frozen=True)
class _Update:
    """When a delta or a version was published, and when a reply first came from it."""

    published: float
    served: float

    def covers(self, reply: TimedReply) -> bool:
        return self.published <= reply.due <= self.served + _AFTERMATH_SECONDS


def soak(folder: Path, minutes: float) -> bool:
    """Run the soak, and return whether every reply was right.

    Each period of about a minute has two deltas and then a swap, so every line that is printed
    shows a fresh version.
    """
    model = SoakModel(folder, REQUEST_ROWS)
    periods = max(1, round(minutes))
    gap = minutes * 60 / periods / (DELTAS_PER_VERSION + 2)
    steps = [("delta", model.new_delta)] * DELTAS_PER_VERSION + [("swap", model.new_version)]
    updates: dict[str, list[_Update]] = {"delta": [], "swap": []}
    with served(model) as (supervisor, load):
        print(f"{RATE} requests/s of {REQUEST_ROWS} rows; deltas of {DELTA_ROWS:,} rows")
        stop = threading.Event()
        start = time.monotonic()
        peak = 0.0
        sender = threading.Thread(target=load.run, args=(RATE, np.inf, stop))
        sender.start()
        try:
            for period in range(periods):
                first = len(load.replies)
                opened = start + period * gap * (len(steps) + 1)
                for place, (kind, prepare) in enumerate(steps, 1):
                    publish = prepare()
                    time.sleep(max(0, opened + place * gap - time.monotonic()))
                    # The file's time is used, as a delta may be served before its publisher exits.
                    published = publish().stat().st_ctime - time.time() + time.monotonic()
                    while model.state not in load.first_seen:
                        if time.monotonic() > published + 4 * TIMEOUT_SECONDS:
                            raise Error(f"the server never reached {model.state}")
                        peak = max(peak, usage(supervisor).mebibytes)
                        time.sleep(0.1)
                    updates[kind].append(_Update(published, load.first_seen[model.state]))
                    time.sleep(_AFTERMATH_SECONDS)
                time.sleep(max(0, opened + (len(steps) + 1) * gap - time.monotonic()))
                now = usage(supervisor)
                print(
                    f"{time.monotonic() - start:4.0f} s: {now.mebibytes:4.0f} MiB, "
                    f"{now.descriptors} descriptors, {summary(load.replies[first:])}",
                    flush=True,
                )
        finally:
            stop.set()
            sender.join()
    replies = [reply for reply in load.replies if reply.due >= start]
    _print_latencies(replies, updates)
    print(f"Peak memory {peak:.0f} MiB.")
    outcomes = [reply.outcome for reply in replies]
    bad = {outcome: outcomes.count(outcome) for outcome in ("wrong", "refused", "failed")}
    counts = ", ".join(f"{count} {outcome}" for outcome, count in bad.items())
    print(f"Of {len(replies):,} requests: {counts}")
    return not any(bad.values())


def _print_latencies(replies: list[TimedReply], updates: dict[str, list[_Update]]) -> None:
    """Print the latencies during each kind of update, and at all other times."""
    quiet = replies
    for kind, own in updates.items():
        during = {reply for reply in replies if any(update.covers(reply) for update in own)}
        quiet = [reply for reply in quiet if reply not in during]
        slowest = max(update.served - update.published for update in own)
        print(f"{len(own):3} {kind + 's':7}{summary(list(during))}; served within {slowest:.1f} s")
    print(f"otherwise  {summary(quiet)}")
