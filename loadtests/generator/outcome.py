"""What happened during a run of load, and what that says about the server."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum

import numpy as np

from loadtests.generator.schedule import Schedule

BUSY_CPU = 0.9  # of a core: a worker this busy also reads its replies late


@dataclass
class Tally:
    """One worker's record of a run. It holds only plain values, since it is sent to the master."""

    latencies: list[float] = field(default_factory=list)  # seconds from due to a right reply
    lags: list[float] = field(default_factory=list)  # seconds from due to sent, or to skipped
    errors: dict[str, int] = field(default_factory=dict)  # failed requests, by cause
    wrong: int = 0  # of the failed requests, those with a wrong reply
    skipped: int = 0
    rows: int = 0
    ids: int = 0
    seconds: float = 0.0
    cpu: float = 0.0  # of a core


class Verdict(StrEnum):
    """What a run shows. The values are printed, and written to report.json."""

    HELD = "held"
    MISSED = "missed"
    GENERATOR = "generator fell behind"
    WRONG = "wrong replies"


@dataclass(frozen=True)
class Outcome:
    """The result of a run, over all workers. A request with no right reply has infinite latency."""

    schedule: Schedule
    requests: int  # that were due
    answered: int
    skipped: int
    wrong: int
    errors: dict[str, int]
    ids: int
    requests_per_second: float  # answered
    rows_per_second: float
    p50_ms: float
    p99_ms: float
    lag_p99_ms: float
    generator_cpu: float  # the busiest worker's share of a core

    @property
    def verdict(self) -> Verdict:
        if self.wrong:
            return Verdict.WRONG
        if self.skipped or not self.requests:
            return Verdict.GENERATOR
        if self.p99_ms <= self.schedule.p99_ms:
            return Verdict.MISSED if self.errors else Verdict.HELD
        # The generator is at fault if most of the p99 is its lag, and the rest is within target.
        without_lag = self.p99_ms - self.lag_p99_ms
        lagged = without_lag <= min(self.schedule.p99_ms, self.lag_p99_ms)
        return Verdict.GENERATOR if lagged or self.generator_cpu >= BUSY_CPU else Verdict.MISSED

    def explanation(self) -> str:
        """Give the reason for the verdict, in a phrase for the user."""
        latency = f"p99 {self.p99_ms:,.1f} ms against a target of {self.schedule.p99_ms:g} ms"
        if not self.requests:
            return "no request was due; raise the rate or the seconds"
        if self.verdict is Verdict.GENERATOR:
            skipped = f"{self.skipped:,} of {self.requests:,} skipped, " if self.skipped else ""
            return (
                f"the generator could not keep its rate ({skipped}p99 lag {self.lag_p99_ms:,.1f} "
                f"ms, {self.generator_cpu:.0%} of a core), so this says nothing about the server; "
                "give it more workers or cores"
            )
        if self.errors:
            cause = max(self.errors, key=self.errors.__getitem__)
            failed = sum(self.errors.values())
            return f"{failed:,} of {self.requests:,} requests failed, most often: {cause}"
        return latency


def combine(schedule: Schedule, tallies: Sequence[Tally]) -> Outcome:
    """Sum the workers' tallies of one run into its outcome."""
    errors = sum((Counter(tally.errors) for tally in tallies), Counter[str]())
    skipped = sum(tally.skipped for tally in tallies)
    answered = [latency for tally in tallies for latency in tally.latencies]
    latencies = answered + [math.inf] * (errors.total() + skipped)
    seconds = max(schedule.seconds, *(tally.seconds for tally in tallies))
    return Outcome(
        schedule,
        requests=len(latencies),
        answered=len(answered),
        skipped=skipped,
        wrong=sum(tally.wrong for tally in tallies),
        errors=dict(errors),
        ids=sum(tally.ids for tally in tallies),
        requests_per_second=len(answered) / seconds,
        rows_per_second=sum(tally.rows for tally in tallies) / seconds,
        p50_ms=_percentile_ms(latencies, 0.5),
        p99_ms=_percentile_ms(latencies, 0.99),
        lag_p99_ms=_percentile_ms([lag for tally in tallies for lag in tally.lags], 0.99),
        generator_cpu=max(tally.cpu for tally in tallies),
    )


def _percentile_ms(seconds: list[float], share: float) -> float:
    if not seconds:
        return math.inf
    return 1000 * float(np.sort(seconds)[math.ceil(share * len(seconds)) - 1])
