"""One batch's way through a device: one lookup, then one call of the dense part."""

import time
from dataclasses import dataclass
from typing import Protocol

from embedding_backend.bags import Bags
from embedding_backend.base.arrays import Array, Floats
from embedding_backend.tables import Tables
from serving.scoring.onnx_cpu import CpuDense
from serving.scoring.shared_inputs import Request, Sharing


@dataclass(slots=True)
class StageSeconds:
    """Running totals of wall time."""

    lookup: float = 0.0
    dense: float = 0.0

    def add(self, start: float, pooled: float) -> None:
        """A batch has just ended; it began at `start`, and its lookup ended at `pooled`."""
        self.lookup += pooled - start
        self.dense += time.perf_counter() - pooled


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
            self.seconds.add(start, pooled)
        return output


class SharedScorer:
    """Shared calls on a CPU: their common inputs are looked up, and run, once a request."""

    def __init__(
        self, tables: Tables, sharing: Sharing, dense: CpuDense, totals: Scorer, shared_dense: bool
    ) -> None:
        self._tables, self._sharing, self._dense = tables, sharing, dense
        self._totals, self._shared_dense = totals, shared_dense

    def __call__(self, request: Request, *, record: bool = True) -> Floats:
        assert request.owners is not None
        start, lookup, sharing = time.perf_counter(), self._tables.lookup, self._sharing
        each: dict[str, Array] = {"owners": request.owners}
        once: dict[str, Array] = {}
        (once if self._shared_dense else each)["dense"] = request.dense
        with self._tables.lock:  # held over both lookups, so that they see one delta
            self._totals.delta = self._tables.delta
            each["embeddings"] = lookup.pool(sharing.own, request.bags, record=record)
            if sharing.shared and request.shared:
                once["shared"] = lookup.pool(sharing.shared, request.shared, record=record)
        pooled = time.perf_counter()
        scores = self._dense.run(each, once)
        if record:
            self._totals.seconds.add(start, pooled)
        return scores
