"""One batch's way through a device: one lookup, then one call of the dense part."""

import time
from dataclasses import dataclass
from typing import Protocol

from embedding_backend.arrays import Floats
from embedding_backend.bags import Bags
from embedding_backend.tables import Tables
from serving.dense import CpuDense


@dataclass(slots=True)
class StageSeconds:
    """Running totals of wall time."""

    lookup: float = 0.0
    dense: float = 0.0


class Scorer(Protocol):
    seconds: StageSeconds
    delta: int  # the live update that the last batch saw

    def __call__(self, dense: Floats, bags: Bags, *, record: bool = True) -> Floats:
        """The model's output for a batch. Unless `record` is set, no cache or counter changes."""


class HostScorer:
    """Pooled vectors come to the host: any model on a CPU, and models with no dense part."""

    def __init__(self, tables: Tables, dense: CpuDense | None) -> None:
        self._tables, self._dense = tables, dense
        self.seconds, self.delta = StageSeconds(), 0

    def __call__(self, dense: Floats, bags: Bags, *, record: bool = True) -> Floats:
        start = time.perf_counter()
        with self._tables.lock:
            self.delta = self._tables.delta
            output = self._tables.lookup.pool(self._tables.layout, bags, record=record)
        pooled = time.perf_counter()
        if self._dense is not None:
            output = self._dense(dense, output)
        if record:
            self.seconds.lookup += pooled - start
            self.seconds.dense += time.perf_counter() - pooled
        return output
