"""When requests are due. The times never depend on replies, so a slow server cannot hide."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class RateShape:
    """How the request rate varies over a run."""

    mean: float  # of the rate, as a share of the peak
    time: Callable[[float], float]  # the share of the run by which a share of the requests is due


SHAPES = {
    "constant": RateShape(1.0, lambda sent: sent),
    "ramp": RateShape(0.5, math.sqrt),
    # The peak lasts for the middle fifth of the run; the rest has a fifth of its rate.
    "spike": RateShape(
        0.36, lambda sent: float(np.interp(0.36 * sent, (0, 0.08, 0.28, 0.36), (0, 0.4, 0.6, 1)))
    ),
}


@dataclass(frozen=True)
class Schedule:
    """One run of load, and the latency that it should hold."""

    rate: float  # requests a second, at the peak
    seconds: float
    p99_ms: float
    shape: str = "constant"

    @property
    def timeout(self) -> float:
        """The seconds after which an unanswered request has failed."""
        return max(10.0, self.p99_ms / 500)

    @property
    def max_lag(self) -> float:
        """The seconds behind schedule at which the generator skips a request."""
        return max(1.0, self.p99_ms / 1000)


def arrivals(schedule: Schedule, rng: np.random.Generator) -> Iterator[float]:
    """Yield the times at which requests are due, in seconds from the start.

    They are Poisson arrivals, but of an exact number, so that no run is lighter by chance.
    """
    shape = SHAPES[schedule.shape]
    unsent = 1.0
    for left in range(round(schedule.rate * schedule.seconds * shape.mean), 0, -1):
        unsent *= rng.random() ** (1 / left)  # the largest of `left` uniform numbers
        yield schedule.seconds * shape.time(1 - unsent)
