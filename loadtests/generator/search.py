"""The search for the highest rate that holds a latency target."""

import math
from collections.abc import Callable

from loadtests.generator.outcome import Verdict

PRECISION = 1.1  # the search ends when the rates that held and missed are this close
MAX_HALVINGS = 3


def search(attempt: Callable[[float], Verdict], start: float, most: float, needed: float) -> float:
    """Double the rate until it misses, then bisect. Returns the highest that held, or 0.

    `needed` is tried before any higher rate, so that rounding never decides whether it is met.
    """
    held, missed = 0.0, math.inf
    rate = start = min(start, most)
    while True:
        if held < needed < min(rate, missed):
            rate = needed
        verdict = attempt(rate)
        if verdict is Verdict.WRONG:
            return 0.0
        if verdict is Verdict.HELD:
            held = rate
        else:
            missed = rate
        if held >= most or (not held and missed <= start / 2**MAX_HALVINGS):
            return held
        if missed <= held * PRECISION:
            if not held < needed < missed:
                return held
            rate = needed
        elif not held:
            rate = missed / 2
        elif missed == math.inf:
            rate = min(2 * held, most)
        else:
            rate = math.sqrt(held * missed)
