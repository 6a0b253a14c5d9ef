"""The standard backend, with metrics that time themselves and that can be switched off."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from loadtests.metrics_cost import ENABLED, FLUSHING, RECORD_SECONDS, SHARED_FILE, THREAD_SECONDS
from serving.scoring.engine import Engine
from serving.scoring.scorer import ScoredBatch
from serving.server import metrics, model
from serving.server.metrics import Metrics
from serving.server.model import TritonPythonModel

__all__ = ["TritonPythonModel"]


class _SwitchedMetrics(Metrics):
    """`Metrics` that work only while the shared file says so, and add their time to it."""

    def __init__(self, engine: Engine, args: Mapping[str, str]) -> None:
        path = Path(args["model_repository"], args["model_version"], SHARED_FILE)
        self._shared: Any = np.memmap(path, np.float64, "r+").data  # quicker than the array
        self._updates = 0
        super().__init__(engine, args)

    def record(
        self, batch: ScoredBatch, requests: int, validate_seconds: float, reply_seconds: float
    ) -> None:
        if self._shared[ENABLED]:
            start = time.perf_counter()
            Metrics.record(self, batch, requests, validate_seconds, reply_seconds)
            self._shared[RECORD_SECONDS] += time.perf_counter() - start

    def _sum_up(self) -> None:
        if self._shared[ENABLED]:
            start = time.thread_time()
            super()._sum_up()
            self._shared[THREAD_SECONDS] += time.thread_time() - start

    def _send(self) -> int:
        if self._shared[ENABLED]:
            start = time.thread_time()
            self._shared[FLUSHING] = True
            self._updates = super()._send()
            self._shared[FLUSHING] = False
            self._shared[THREAD_SECONDS] += time.thread_time() - start
        return self._updates  # even when off, so that the timer keeps its period


vars(model)["Metrics"] = _SwitchedMetrics
# Allow no burst of updates from a saved-up budget, as is the case after long traffic.
metrics.SAVED_SECONDS = metrics.FLUSH_SECONDS
