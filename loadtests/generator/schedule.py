"""When requests are due. The times never depend on replies, so a slow server cannot hide."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

SPIKE_BASE = 0.2  # of the peak rate

# The share of the peak rate, given the share of the run that has passed.
SHAPES: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "ramp": lambda done: done,
    "spike": lambda done: 1.0 if 0.4 <= done < 0.6 else SPIKE_BASE,
}


@dataclass(frozen=True)
class Plan:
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


def arrivals(plan: Plan, rng: np.random.Generator) -> Iterator[float]:
    """Poisson arrivals, in seconds from the start: drawn at the peak rate, then thinned."""
    share, due = SHAPES[plan.shape], 0.0
    while (due := due + rng.exponential(1 / plan.rate)) < plan.seconds:
        if rng.random() < share(due / plan.seconds):
            yield due
