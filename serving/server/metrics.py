"""The backend's metrics, which appear on Triton's own page; docs/monitoring.md defines each.

One update of a Triton metric is a round trip to the server's process. So a batch only appends to
two lists, and a thread sums them up and sends what changed, within a budget of updates a second.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from embedding_backend.base.arrays import Array, Floats
from embedding_backend.base.errors import Error, StoreError
from embedding_backend.cache import counters
from embedding_backend.tables import Tables
from serving.scoring.engine import Engine
from serving.scoring.scorer import ScoredBatch
from serving.server.series import Family, Histogram, instance_labels

FLUSH_SECONDS = 1.0
UPDATES_PER_SECOND = 30  # A busy model with many tables is flushed less often.
SAVED_SECONDS = 60.0  # of unused budget that may be spent at once

_ROW_BOUNDS = (1, 4, 16, 64, 128, 256, 512, 1024, 2048, 4096, 8192)
_SECOND_BOUNDS = (0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1)
_SCORE_BOUNDS = (0.001, 0.003, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.8, 1)

# The name and the meaning of the metric for each column of `Tables.counters`.
_PER_TABLE = {
    counters.HITS: ("cache_hits_total", "Ids answered from the cache"),
    counters.MISSES: ("cache_misses_total", "Known ids that the cache did not hold"),
    counters.UNKNOWNS: ("unknown_ids_total", "Ids that have no row"),
    counters.ADMISSIONS: ("cache_admissions_total", "Rows written into the cache"),
    counters.EVICTIONS: ("cache_evictions_total", "Rows that left the cache to make room"),
    counters.CACHED_ROWS: ("cache_rows", "Rows in the cache"),
}

_OUTCOMES = ("answered", "refused")  # requests
_STAGES = ("validate", "lookup", "dense", "reply")  # seconds
# The numbers that `Metrics.record` notes of each batch, in order. `Metrics._totals` sums each.
_BATCH_FIELDS = (*_OUTCOMES, "rows", *_STAGES)
_BATCH = np.dtype([(name, np.float64) for name in _BATCH_FIELDS])

T = TypeVar("T")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reading:
    """A metric with one value for the instance. It is a counter if its name ends in `_total`.

    Readings are sent every second, outside the budget, since someone may be waiting to see one.
    """

    name: str
    meaning: str
    read: Callable[[], float]


class Metrics:
    """The series of one model instance. `args` are Triton's."""

    def __init__(self, engine: Engine, args: Mapping[str, str]) -> None:
        self._tables, self._has_scores = engine.tables, _returns_scores(engine)
        # Flat, because a tuple kept for each batch would wake the garbage collector.
        self._batches: list[float] = []
        self._scores: list[Floats] = []
        self._totals = dict.fromkeys(_BATCH_FIELDS, 0.0)
        self._unavailable_requests = 0
        self.out_of_memory_batches = 0

        own = instance_labels(args)

        def labelled(label: str, values: tuple[str, ...] | list[str]) -> list[dict[str, str]]:
            return [{**own, label: value} for value in values]

        self._per_table = {
            column: Family(name, meaning, labelled("table", self._tables.names))
            for column, (name, meaning) in _PER_TABLE.items()
        }
        strings = engine.named and engine.named.strings
        self._per_input: dict[Family, Mapping[str, int]] = {}
        if strings:
            inputs = labelled("input", list(strings.encoders))
            self._per_input = {
                Family("tokens_total", "Strings turned into ids", inputs): strings.token_counts,
                Family("oov_tokens_total", "Strings out of vocabulary", inputs): strings.oov_counts,
            }
        self._readings = {
            reading: Family(reading.name, reading.meaning, [own])
            for reading in self._declare_readings(self._tables)
        }
        self._requests = Family(
            "requests_total", "Requests that reached the model", labelled("outcome", _OUTCOMES)
        )
        self._stages = Family(
            "stage_seconds_total", "Time in each stage", labelled("stage", _STAGES)
        )
        self._batch_rows = Histogram("batch_rows", "Rows answered by a batch", own, _ROW_BOUNDS)
        self._batch_seconds = Histogram(
            "batch_seconds", "Time to answer a batch", own, _SECOND_BOUNDS
        )
        self._score_values = Histogram("score", "Scores returned", own, _SCORE_BOUNDS)
        self._histograms = (self._batch_rows, self._batch_seconds, self._score_values)
        self._send()
        self._send_readings()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="metrics", daemon=True)
        self._thread.start()

    def _declare_readings(self, tables: Tables) -> list[Reading]:
        readings = [
            Reading("cache_bytes", "Memory that the cache holds", lambda: tables.cache_bytes),
            Reading("delta", "The last delta applied", lambda: tables.delta),
            Reading(
                "delta_fault",
                "1 while a delta is damaged, missing or cannot be applied",
                lambda: tables.delta_fault is not None,
            ),
            Reading(
                "overlay_bytes", "Memory that the applied deltas hold", lambda: tables.overlay_bytes
            ),
            Reading(
                "out_of_memory_batches_total",
                "Batches that failed for lack of memory",
                lambda: self.out_of_memory_batches,
            ),
        ]
        fetched = tables.fetch_totals
        if fetched is None:
            return readings
        return [
            *readings,
            Reading("store_rows_total", "Distinct rows asked of the store", lambda: fetched.rows),
            Reading("store_fetches_total", "Fetches from the store", lambda: fetched.fetches),
            Reading("store_seconds_total", "Time in fetches", lambda: fetched.seconds),
            Reading(
                "store_failed_requests_total",
                "Requests that needed rows which the store could not give",
                lambda: self._unavailable_requests,
            ),
            Reading(
                "store_defaulted_ids_total",
                "Ids that read a default vector in place of such a row",
                lambda: int(tables.defaulted.sum()),
            ),
            Reading(
                "store_open_breakers",
                "Nodes of the store whose circuit breaker is open",
                fetched.open_breakers,
            ),
        ]

    def record(
        self, batch: ScoredBatch, requests: int, validate_seconds: float, reply_seconds: float
    ) -> None:
        """Note one batch. `requests` also counts those that were refused before it was scored."""
        outputs = [result for result in batch.results if not isinstance(result, Error)]
        refused = requests - len(outputs)
        if refused:
            unavailable = sum(isinstance(result, StoreError) for result in batch.results)
            self._unavailable_requests += unavailable
            refused -= unavailable
        rows = sum(map(len, outputs))
        seconds = (validate_seconds, batch.lookup_seconds, batch.compute_seconds, reply_seconds)
        self._batches.extend((len(outputs), refused, rows, *seconds))
        if self._has_scores:
            self._scores.extend(outputs)

    def close(self) -> None:
        """Take this instance's series off the page."""
        self._closing.set()
        self._thread.join()
        for family in (*self._per_table.values(), *self._per_input, *self._readings.values()):
            family.close()
        self._requests.close()
        self._stages.close()
        for histogram in self._histograms:
            histogram.close()

    def _run(self) -> None:
        paid_until = -math.inf  # when the budget will have covered the updates so far
        while not self._closing.wait(FLUSH_SECONDS):
            try:
                self._sum_up()  # This is done even when no flush is due, so the lists stay short.
                self._send_readings()
                if (now := time.monotonic()) >= paid_until:
                    cost = self._send() / UPDATES_PER_SECOND
                    paid_until = max(paid_until, now - SAVED_SECONDS) + cost
            except Exception:  # What was not sent goes with the next flush.
                log.exception("metrics were not updated")

    def _sum_up(self) -> None:
        if noted := _take(self._batches):
            batches: Array = np.array(noted, np.float64).view(_BATCH)
            for name in self._totals:
                self._totals[name] += batches[name].sum()
            answered = batches[batches["answered"] > 0]
            self._batch_rows.observe(answered["rows"])
            self._batch_seconds.observe(np.sum([answered[stage] for stage in _STAGES], axis=0))
        if outputs := _take(self._scores):
            self._score_values.observe(np.concatenate(outputs, axis=None))

    def _send(self) -> int:
        """Send the series that are within the budget, and return the number of updates."""
        counts = self._tables.counters()
        return (
            sum(family.update(counts[:, column]) for column, family in self._per_table.items())
            + sum(family.update(list(own.values())) for family, own in self._per_input.items())
            + self._requests.update([self._totals[outcome] for outcome in _OUTCOMES])
            + self._stages.update([self._totals[stage] for stage in _STAGES])
            + sum(histogram.update() for histogram in self._histograms)
        )

    def _send_readings(self) -> None:
        for reading, family in self._readings.items():
            family.update([reading.read()])


def _returns_scores(engine: Engine) -> bool:
    """Tell whether a model's first output is one float for each row, and so counts as its score."""
    if engine.named is None:
        return engine.info.has_dense_part
    first = engine.named.signature.outputs[0]
    return first.datatype.startswith("FP") and all(size == 1 for size in first.shape[1:])


def _take(items: list[T]) -> list[T]:
    """Empty a list that another thread extends. Each step is atomic, so nothing is lost."""
    taken = items[:]
    del items[: len(taken)]
    return taken
