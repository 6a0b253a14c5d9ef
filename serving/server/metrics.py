"""Metrics on Triton's own endpoint.

One update of a Triton metric is a round trip to the server's process, so batches count in arrays
and a thread sends what changed on a timer.
"""

import threading

import numpy as np
import triton_python_backend_utils as pb_utils

from embedding_backend import counters
from embedding_backend.arrays import Floats
from serving.engine import Engine

FLUSH_SECONDS = 1.0

_PER_TABLE = {
    counters.HITS: ("ctrserve_cache_hits_total", "Ids answered from the cache"),
    counters.MISSES: ("ctrserve_cache_misses_total", "Known ids that the cache did not hold"),
    counters.UNKNOWNS: ("ctrserve_unknown_ids_total", "Ids that have no row"),
}


class Metrics:
    def __init__(self, engine: Engine, args: dict[str, str]) -> None:
        self._tables = engine.tables
        labels = {"model": args["model_name"], "version": args["model_version"]}
        self._families = {
            column: pb_utils.MetricFamily(name, description, pb_utils.MetricFamily.COUNTER)
            for column, (name, description) in _PER_TABLE.items()
        }
        self._series = {
            (number, column): family.Metric(labels={**labels, "table": table})
            for column, family in self._families.items()
            for number, table in enumerate(self._tables.names)
        }
        self._sent = np.zeros((len(self._tables.names), counters.COUNT), np.int64)
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="metrics", daemon=True)
        self._thread.start()

    def record(
        self, requests: int, outputs: list[Floats], validate_seconds: float, reply_seconds: float
    ) -> None:
        """Note one batch: how many requests it had, and the outputs of those that succeeded."""

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        self._series.clear()  # Triton requires metrics to go before their families

    def _run(self) -> None:
        while not self._closing.wait(FLUSH_SECONDS):
            with self._tables.lock:
                now = self._tables.lookup.counters()
            change, self._sent = now - self._sent, now
            for key, series in self._series.items():
                if change[key]:
                    series.increment(int(change[key]))
