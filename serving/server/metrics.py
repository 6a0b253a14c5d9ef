"""Metrics on Triton's own endpoint; docs/monitoring.md defines each.

One update of a Triton metric is a round trip to the server's process. So a batch only appends to
two lists, and a thread sums them up and sends what changed, within a budget of updates a second.
"""

import logging
import math
import os
import threading
import time
from typing import TypeVar

import numpy as np

from embedding_backend.base.arrays import Floats
from embedding_backend.cache import counters
from serving.scoring.engine import Engine
from serving.server.series import Family, Histogram

FLUSH_SECONDS = 1.0
UPDATES_PER_SECOND = 30  # a busy model with many tables is flushed less often
SAVED_SECONDS = 60.0  # of unused budget that may be spent at once

_STAGES = ("validate", "lookup", "dense", "reply")
_ROW_BOUNDS = (1, 4, 16, 64, 128, 256, 512, 1024, 2048, 4096, 8192)
_SECOND_BOUNDS = (0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1)
_SCORE_BOUNDS = (0.001, 0.003, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.8, 1)
_PER_TABLE = {
    counters.HITS: ("cache_hits_total", "Ids answered from the cache"),
    counters.MISSES: ("cache_misses_total", "Known ids that the cache did not hold"),
    counters.UNKNOWNS: ("unknown_ids_total", "Ids that have no row"),
    counters.ADMISSIONS: ("cache_admissions_total", "Rows written into the cache"),
    counters.EVICTIONS: ("cache_evictions_total", "Rows that left the cache to make room"),
    counters.CACHED_ROWS: ("cache_rows", "Rows in the cache"),
}
_OF_DELTAS = {
    "delta": "The last delta applied",
    "delta_fault": "1 while a delta is damaged, missing or cannot be applied",
    "overlay_bytes": "Memory that the applied deltas hold",
}
_OF_A_STORE = {
    "store_rows_total": "Distinct rows asked of the store",
    "store_fetches_total": "Fetches from the store",
    "store_seconds_total": "Time in fetches",
    "store_failed_requests_total": "Requests that needed rows which the store could not give",
    "store_defaulted_ids_total": "Ids that read a default vector in place of such a row",
    "store_open_breakers": "Nodes of the store whose circuit breaker is open",
}
_FIELDS = 3 + len(_STAGES)  # of a batch: requests answered and refused, rows, seconds per stage

T = TypeVar("T")

log = logging.getLogger(__name__)


class Metrics:
    """The series of one model instance."""

    def __init__(self, engine: Engine, args: dict[str, str]) -> None:
        self._tables, self._seconds = engine.tables, engine.scorer.seconds
        self._scored = engine.info.output == "score"
        self._lookup_seconds, self._dense_seconds = self._seconds.lookup, self._seconds.dense
        # Flat, because a tuple kept for each batch would wake the garbage collector.
        self._batches: list[float] = []
        self._scores: list[Floats] = []
        self._totals = np.zeros(_FIELDS)

        # No two processes may share a series: Triton frees it when the first of them unloads.
        # An instance's name is not enough, since a reloaded version overlaps its namesake.
        own = {
            "model": args["model_name"],
            "version": args["model_version"],
            "pid": str(os.getpid()),
        }

        def each(label: str, values: tuple[str, ...] | list[str]) -> list[dict[str, str]]:
            return [{**own, label: value} for value in values]

        tables = each("table", self._tables.names)
        self._per_table = {
            column: Family(name, meaning, tables, gauge=column == counters.CACHED_ROWS)
            for column, (name, meaning) in _PER_TABLE.items()
        }
        self._bytes = Family("cache_bytes", "Memory that the cache holds", [own], gauge=True)
        self._of_deltas = [Family(*item, [own], gauge=True) for item in _OF_DELTAS.items()]
        self.unavailable = 0  # requests
        self._of_a_store = [
            Family(name, meaning, [own], gauge=not name.endswith("_total"))
            for name, meaning in _OF_A_STORE.items()
            if self._tables.store.fetch_totals is not None
        ]
        self._requests = Family(
            "requests_total",
            "Requests that reached the model",
            each("outcome", ("answered", "refused")),
        )
        self._stages = Family("stage_seconds_total", "Time in each stage", each("stage", _STAGES))
        self._histograms = (
            Histogram("batch_rows", "Rows answered by a batch", own, _ROW_BOUNDS),
            Histogram("batch_seconds", "Time to answer a batch", own, _SECOND_BOUNDS),
            Histogram("score", "Scores returned", own, _SCORE_BOUNDS),
        )
        self._send()
        self._send_deltas()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="metrics", daemon=True)
        self._thread.start()

    def record(
        self, requests: int, outputs: list[Floats], validate_seconds: float, reply_seconds: float
    ) -> None:
        """Note one batch: how many requests it had, and the outputs of those that succeeded."""
        lookup, dense = self._seconds.lookup, self._seconds.dense
        self._batches.extend(
            (
                len(outputs),
                requests - len(outputs),
                sum(map(len, outputs)),
                validate_seconds,
                lookup - self._lookup_seconds,
                dense - self._dense_seconds,
                reply_seconds,
            )
        )
        self._lookup_seconds, self._dense_seconds = lookup, dense
        if self._scored:
            self._scores.extend(outputs)

    def close(self) -> None:
        """Take this instance's series off the page."""
        self._closing.set()
        self._thread.join()
        others = (self._bytes, self._requests, self._stages, *self._of_a_store)
        for family in (*self._per_table.values(), *self._of_deltas, *others):
            family.close()
        for histogram in self._histograms:
            histogram.close()

    def _run(self) -> None:
        paid_until = -math.inf  # when the budget will have covered the updates so far
        while not self._closing.wait(FLUSH_SECONDS):
            try:
                self._sum_up()  # even when no flush is due, so that the lists stay short
                self._send_deltas()  # outside the budget: a publisher may be waiting to see it
                self._send_store()  # likewise an operator, during an outage
                if (now := time.monotonic()) >= paid_until:
                    cost = self._send() / UPDATES_PER_SECOND
                    paid_until = max(paid_until, now - SAVED_SECONDS) + cost
            except Exception:  # what was not sent goes with the next flush
                log.exception("metrics were not updated")

    def _sum_up(self) -> None:
        rows, seconds, scores = self._histograms
        if noted := _take(self._batches):
            batches = np.array(noted, np.float64).reshape(-1, _FIELDS)
            self._totals += batches.sum(axis=0)
            answered = batches[batches[:, 0] > 0]
            rows.observe(answered[:, 2])
            seconds.observe(answered[:, 3:].sum(axis=1))
        if outputs := _take(self._scores):
            scores.observe(np.concatenate(outputs))

    def _send(self) -> int:
        """Returns the number of updates that it took."""
        counts, size = self._tables.counters(), self._tables.lookup.cache_bytes
        return (
            sum(family.update(counts[:, column]) for column, family in self._per_table.items())
            + self._bytes.update([size])
            + self._requests.update(self._totals[:2])
            + self._stages.update(self._totals[3:])
            + sum(histogram.update() for histogram in self._histograms)
        )

    def _send_deltas(self) -> None:
        tables = self._tables
        values = (tables.delta, tables.delta_fault is not None, tables.overlay.bytes)
        for family, value in zip(self._of_deltas, values, strict=True):
            family.update([value])

    def _send_store(self) -> None:
        if traffic := self._tables.store.fetch_totals:
            lost = (self.unavailable, int(self._tables.defaulted.sum()), traffic.open_breakers())
            values = (traffic.rows, traffic.fetches, traffic.seconds, *lost)
            for family, value in zip(self._of_a_store, values, strict=True):
                family.update([value])


def _take(items: list[T]) -> list[T]:
    """Empty a list that another thread extends; each step is atomic, so nothing is lost."""
    taken = items[:]
    del items[: len(taken)]
    return taken
