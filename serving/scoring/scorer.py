"""Scoring a batch of checked requests: one run against the tables, and a result for each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from embedding_backend.bags import Bags
from embedding_backend.base.arrays import Array, Floats, Int32s, any_true
from embedding_backend.base.errors import InputError, StoreError
from embedding_backend.store.losses import LostRows
from embedding_backend.tables import BatchResult, Tables
from serving.protocol.packed import DENSE, EMBEDDINGS, SCORE
from serving.scoring.dense import (
    REQUEST_OF_ROW,
    SHARED_EMBEDDINGS,
    Executor,
    GraphError,
    PipelineExecutor,
)
from serving.scoring.packed_inputs import PackedInputs
from serving.scoring.request import Request

Result = Floats | InputError | StoreError


@dataclass(slots=True)
class ScoredBatch:
    """What came of a batch of requests. Each list has an item for each request."""

    results: list[Result]  # its output, or why it alone failed
    deltas: list[int]  # the last live update that it saw
    lost_ids: list[Int32s | None]  # for each row, if lost rows were defaulted
    lookup_seconds: float = 0.0
    compute_seconds: float = 0.0

    @classmethod
    def failed(cls, errors: Sequence[InputError | StoreError]) -> "ScoredBatch":
        return cls([*errors], [0] * len(errors), [None] * len(errors))

    def followed_by(self, other: "ScoredBatch") -> "ScoredBatch":
        return ScoredBatch(
            self.results + other.results,
            self.deltas + other.deltas,
            self.lost_ids + other.lost_ids,
            self.lookup_seconds + other.lookup_seconds,
            self.compute_seconds + other.compute_seconds,
        )


class Scorer:
    """The tables and the dense executors of one version, on any device.

    With no `executor` the output is the pooled vectors. `shared_executor` runs the graph for shared
    calls. They are broadcast if there is none, or if their batch has an ordinary request too.
    """

    def __init__(self, tables: Tables, inputs: PackedInputs) -> None:
        self._tables, self._inputs = tables, inputs
        self.executor: Executor | None = None
        self.shared_executor: Executor | None = None

    def score(
        self, requests: Sequence[Request], *, dry_run: bool = False, default_lost_rows: bool = False
    ) -> ScoredBatch:
        """Score requests as one batch, with the options of `Tables.run`.

        A request fails alone if the dense graph fails on it, or if it needs lost rows.
        """
        try:
            return self._score_together(requests, dry_run, default_lost_rows)
        except GraphError as error:
            if len(requests) == 1:
                return ScoredBatch.failed([error])
        # The halves are dry runs, since the lookup has seen these ids once already.
        middle = len(requests) // 2
        first, second = (
            self.score(half, dry_run=True, default_lost_rows=default_lost_rows)
            for half in (requests[:middle], requests[middle:])
        )
        return first.followed_by(second)

    def run(
        self, request: Request, *, dry_run: bool = False, default_lost_rows: bool = False
    ) -> BatchResult[Floats]:
        """Run one ordinary request, with the options of `Tables.run`."""
        executor, rows, inputs = self.executor, request.bags.rows, {DENSE: request.dense}
        if isinstance(executor, PipelineExecutor):
            bags = {EMBEDDINGS: request.bags}
            return _scores(
                executor.run(
                    rows, inputs, bags, dry_run=dry_run, default_lost_rows=default_lost_rows
                )
            )

        def dense_part(vectors: Sequence[Any]) -> Floats:
            assert executor is not None
            return executor.run(rows, inputs, {EMBEDDINGS: vectors[0]})

        return self._tables.run(
            [request.bags],
            None if executor is None else dense_part,
            dry_run=dry_run,
            default_lost_rows=default_lost_rows,
        )

    def run_shared(self, request: Request, *, dry_run: bool = False) -> BatchResult[Floats]:
        """Run shared calls, whose shared inputs are looked up and computed once a request."""
        executor, rows = self.shared_executor, request.bags.rows
        assert executor is not None
        inputs, bags = shared_graph_inputs(request)
        if isinstance(executor, PipelineExecutor):
            return _scores(executor.run(rows, inputs, bags, dry_run=dry_run))

        def dense_part(vectors: Sequence[Any]) -> Floats:
            return executor.run(rows, inputs, dict(zip(bags, vectors, strict=True)))

        return self._tables.run(list(bags.values()), dense_part, dry_run=dry_run)

    def _score_together(
        self, requests: Sequence[Request], dry_run: bool, default_lost_rows: bool
    ) -> ScoredBatch:
        try:
            run = self._run_joined(requests, dry_run)
        except LostRows as loss:
            if not default_lost_rows:
                return self._score_the_rest(requests, loss, dry_run)
            run = self.run(self._inputs.join(requests), dry_run=dry_run, default_lost_rows=True)
        outputs = _split(run.output, requests)
        results: list[Result] = [*outputs]
        if self.executor is not None and any_true(~np.isfinite(run.output)):
            results = [_unless_unscored(scores) for scores in outputs]
        lost_ids: list[Int32s | None] = [None] * len(requests)
        if run.lost_ids is not None:
            lost_ids = [*_split(run.lost_ids[0], requests)]
        deltas = [run.delta] * len(requests)
        return ScoredBatch(results, deltas, lost_ids, run.lookup_seconds, run.compute_seconds)

    def _run_joined(self, requests: Sequence[Request], dry_run: bool) -> BatchResult[Floats]:
        if len(requests) == 1 and requests[0].request_of_row is None and requests[0].bags.rows:
            return self.run(requests[0], dry_run=dry_run)
        if not any(request.bags.rows for request in requests):
            width = self._tables.layout.width if self.executor is None else 1
            return BatchResult(np.empty((0, width), np.float32), self._tables.delta, 0.0, 0.0)
        shared = self._inputs.shared
        if shared and self.shared_executor and all(r.request_of_row is not None for r in requests):
            return self.run_shared(shared.join(requests), dry_run=dry_run)
        return self.run(self._inputs.join(requests), dry_run=dry_run)

    def _score_the_rest(
        self, requests: Sequence[Request], loss: LostRows, dry_run: bool
    ) -> ScoredBatch:
        """Fail the requests that need lost rows, and score the others again without them."""
        bags = self._inputs.join(requests).bags
        lost_ids = _split(bags.per_row(loss.among(bags.tables, bags.ids)), requests)
        rest = [r for r, lost in zip(requests, lost_ids, strict=True) if not lost.any()]
        batch = self.score(rest, dry_run=dry_run)
        for place, lost in enumerate(lost_ids):
            if lost.any():
                batch.results.insert(place, _unavailable(lost, loss))
                batch.deltas.insert(place, 0)
                batch.lost_ids.insert(place, None)
        return batch


def shared_graph_inputs(request: Request) -> tuple[dict[str, Array], dict[str, Bags]]:
    """Return by name what the graph for shared calls takes as it is, and what it takes pooled."""
    assert request.request_of_row is not None
    bags = {} if request.shared_bags is None else {SHARED_EMBEDDINGS: request.shared_bags}
    bags[EMBEDDINGS] = request.bags
    return {DENSE: request.dense, REQUEST_OF_ROW: request.request_of_row}, bags


def _scores(run: BatchResult[dict[str, Array]]) -> BatchResult[Floats]:
    """Turn a pipeline's outputs by name into the one that a packed model has."""
    return BatchResult(
        run.output[SCORE], run.delta, run.lookup_seconds, run.compute_seconds, run.lost_ids
    )


def _split(rows: Array, requests: Sequence[Request]) -> list[Array]:
    """Give each request its part of a batch's rows."""
    if len(requests) == 1:
        return [rows]
    parts, start = [], 0
    for request in requests:
        parts.append(rows[start : start + request.bags.rows])
        start += request.bags.rows
    return parts


def _unavailable(lost_ids: Int32s, loss: LostRows) -> StoreError:
    row = np.flatnonzero(lost_ids)[0]
    return StoreError(f"ids: row {row} cannot be looked up now, since {loss}")


def _unless_unscored(scores: Floats) -> Floats | InputError:
    bad = np.flatnonzero(~np.isfinite(scores))
    if len(bad):
        return InputError(
            f"dense: row {bad[0]} has no score, because its values are beyond the model's range"
        )
    return scores
