"""The server's own count of hits and unknown ids during a run."""

import logging
import time

from embedding_backend.base.errors import Error
from loadtests.generator.outcome import Outcome
from loadtests.generator.report import Step
from serving.protocol.metrics_page import Scraper

_SETTLE_SECONDS = 8  # a busy model's counters reach the page only every few seconds

log = logging.getLogger(__name__)


class LookupCounter:
    """A reader of one model's lookup counters, which attributes their growth to each run."""

    def __init__(self, scraper: Scraper, model: str) -> None:
        self._scraper, self._model = scraper, model
        self._before = scraper.lookup_totals(model)

    def step(self, outcome: Outcome) -> Step:
        """Make a `Step` of the run that has just ended, with the lookups since the last call."""
        deadline = time.monotonic() + _SETTLE_SECONDS
        try:
            while True:
                now = self._scraper.lookup_totals(self._model)
                change = {key: count - self._before[key] for key, count in now.items()}
                # Only the server knows how many ids a named model looks up, so that takes the wait.
                if 0 < outcome.ids <= sum(change.values()) or time.monotonic() > deadline:
                    break
                time.sleep(0.1)
        except Error as error:  # the latencies are still worth having
            log.warning("%s", error)
            return Step(outcome)
        self._before = now
        known = change["hits"] + change["misses"]
        total = sum(change.values())
        if not total or min(change.values()) < 0:  # a restart or a new version resets the counts
            return Step(outcome)
        hit_rate = change["hits"] / known if known else None
        return Step(outcome, hit_rate, unknown_share=change["unknown"] / total)
