"""When requests are due. The times never depend on replies, so a slow server cannot hide."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Shape:
    mean: float  # of the rate, as a share of the peak
    time: Callable[[float], float]  # the share of the run by which a share of the requests is due


SHAPES = {
    "constant": Shape(1.0, lambda sent: sent),
    "ramp": Shape(0.5, math.sqrt),
    # The peak lasts for the middle fifth of the run; the rest has a fifth of its rate.
    "spike": Shape(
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
        """Seconds after which a request has failed."""
        return max(10.0, self.p99_ms / 500)

    @property
    def patience(self) -> float:
        """Seconds behind schedule at which the generator skips a request."""
        return max(1.0, self.p99_ms / 1000)


def arrivals(plan: Schedule, rng: np.random.Generator) -> Iterator[float]:
    """Poisson arrivals in seconds from the start, but of an exact number: no run is lucky."""
    shape, unsent = SHAPES[plan.shape], 1.0
    for left in range(round(plan.rate * plan.seconds * shape.mean), 0, -1):
        unsent *= rng.random() ** (1 / left)  # the largest of `left` uniform numbers
        yield plan.seconds * shape.time(1 - unsent)
