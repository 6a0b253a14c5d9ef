"""The overload test: three times a server's capacity, which it must answer rightly or refuse."""

import itertools
from dataclasses import dataclass
from pathlib import Path

from loadtests.soak.load import RATE, summary
from loadtests.soak.model import SoakModel
from loadtests.soak.server import served, usage

REQUEST_ROWS = 256
OVERLOAD_SECONDS = 10
QUICK_SECONDS = 0.1


@dataclass(frozen=True)
class _Phase:
    factor: float  # the rate, as a multiple of the capacity
    seconds: int


_PHASES = (
    _Phase(0.5, 3),
    _Phase(3, OVERLOAD_SECONDS),
    _Phase(3, OVERLOAD_SECONDS),
    _Phase(3, OVERLOAD_SECONDS),
    _Phase(0.5, 1),  # short, to show how soon the server recovers
    _Phase(0.5, 3),
)


def overload(folder: Path) -> bool:
    """Find the capacity and run each phase. Returns whether every reply was right or a refusal."""
    model = SoakModel(folder, REQUEST_ROWS)
    with served(model) as (supervisor, load):
        for rate in (RATE * 2**doublings for doublings in itertools.count()):
            replies = load.run(rate, 2)  # until the server cannot keep up
            answered = [reply for reply in replies if reply.outcome == "right"]
            end = max(reply.due + reply.seconds for reply in answered)
            capacity = len(answered) / (end - min(reply.due for reply in replies))
            if capacity < 0.7 * rate:
                break
        print(f"Capacity: {capacity:.0f} requests/s of {REQUEST_ROWS} rows")
        first = len(load.replies)
        for phase in _PHASES:
            replies = load.run(phase.factor * capacity, phase.seconds)
            memory = usage(supervisor).mebibytes
            print(f"{phase.factor} x capacity for {phase.seconds} s: {memory:.0f} MiB after")
            for outcome in sorted({reply.outcome for reply in replies}, reverse=True):
                print(f"  {outcome:8}{summary([r for r in replies if r.outcome == outcome])}")
    if refusals := [reply.seconds for reply in load.replies[first:] if reply.outcome == "refused"]:
        quick = sum(seconds < QUICK_SECONDS for seconds in refusals) / len(refusals)
        print(f"{quick:.0%} of the refusals came within {QUICK_SECONDS} s")
    return all(reply.outcome in ("right", "refused") for reply in load.replies)
