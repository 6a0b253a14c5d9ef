"""Scoring a named model's requests: the index graph, one lookup, and the dense graph."""

import collections
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from embedding_backend.bags import Bags
from embedding_backend.base.arrays import Int32s, Int64s
from embedding_backend.base.errors import InputError, StoreError
from embedding_backend.store.losses import LostRows
from embedding_backend.tables import Tables
from serving.protocol.named import Tensors, rows_of, take_rows
from serving.protocol.values import at
from serving.repository.named_info import NamedInfo
from serving.scoring.named_graphs import Graph, GraphFailure
from serving.scoring.named_lookups import PlannedLookup


@dataclass(slots=True)
class NamedReply:
    """The outputs for one request, or for several that were joined."""

    outputs: Tensors
    delta: int  # the last live update that it saw
    # Its ids that read a default vector in place of a lost row: for each row of a batched model,
    # or else in all. Ids that the graph has not kept apart by row count for every row.
    lost_ids: Int32s | None = None


Result = NamedReply | InputError | StoreError


@dataclass(slots=True)
class NamedBatch:
    """What came of a batch of requests."""

    results: list[Result] = field(default_factory=list)  # for each request
    lookup_seconds: float = 0.0  # including the index graph
    compute_seconds: float = 0.0


class NamedScorer:
    """The tables and the two graphs of one version of a named model. Threads may share it."""

    def __init__(self, tables: Tables, info: NamedInfo, index: Graph, dense: Graph) -> None:
        self.info, self.signature = info, info.signature
        self.example = info.signature.restore(info.example)
        self._tables, self._index, self._dense = tables, index, dense
        self._lookups = [
            PlannedLookup(item, tables.schema, info.wrap_rows) for item in info.lookups
        ]

    def score(
        self, requests: Sequence[Tensors], *, dry_run: bool = False, default_lost_rows: bool = False
    ) -> NamedBatch:
        """Score checked requests, with the options of `Tables.run`. A request fails alone.

        Those of a batched model are joined if their shapes agree. None is ever padded.
        """
        batch = NamedBatch()
        groups: dict[object, list[int]] = collections.defaultdict(list)
        for place, request in enumerate(requests):
            can_join = self.signature.batched and len(requests) > 1
            groups[tuple(a.shape[1:] for a in request.values()) if can_join else place].append(
                place
            )
        results: dict[int, Result] = {}
        for places in groups.values():
            group = [requests[place] for place in places]
            scored = self._score_group(group, batch, dry_run, default_lost_rows)
            results.update(zip(places, scored, strict=True))
        batch.results = [results[place] for place in range(len(requests))]
        return batch

    def bags(self, request: Tensors) -> list[Bags]:
        """Return the ids that a checked request looks up, with the number of each one's table."""
        indices = self._index.run(self._at_least_two_rows(request))
        return [lookup.bags(indices[lookup.index]) for lookup in self._lookups]

    def id_counts(self, request: Tensors) -> Int64s:
        """Count each table's known and unknown ids in a checked request, as [tables, 2]."""
        counts = np.zeros((len(self._tables.names), 2), np.int64)
        for bags in self.bags(request):
            np.add.at(
                counts, bags.layout.features["table"], self._tables.id_counts(bags).sum(axis=0)
            )
        return counts // 2 if self._at_least_two_rows(request) is not request else counts

    def _score_group(
        self, requests: list[Tensors], batch: NamedBatch, dry_run: bool, default_lost_rows: bool
    ) -> list[Result]:
        if len(requests) == 1:
            return [self._score_one(requests[0], batch, dry_run, default_lost_rows)]
        joined = {name: np.concatenate([r[name] for r in requests]) for name in requests[0]}
        try:
            reply = self._run(joined, batch, dry_run=dry_run)
        except GraphFailure:
            dry_run = True  # The lookup may have seen these ids once already.
        except LostRows:
            pass
        else:
            if all(output.shape[:1] == (rows_of(joined),) for output in reply.outputs.values()):
                return _split(reply, requests)
            dry_run = True
        middle = len(requests) // 2
        return [
            result
            for half in (requests[:middle], requests[middle:])
            for result in self._score_group(half, batch, dry_run, default_lost_rows)
        ]

    def _score_one(
        self, request: Tensors, batch: NamedBatch, dry_run: bool, default_lost_rows: bool
    ) -> Result:
        try:
            reply = self._run(request, batch, dry_run=dry_run, default_lost_rows=default_lost_rows)
        except GraphFailure as failure:
            return InputError(f"{self._blame(request)} has no score; the model fails in {failure}")
        except LostRows as loss:
            return StoreError(f"the request's ids cannot be looked up now, since {loss}")
        return _unless_unscored(request, reply)

    def _run(
        self, request: Tensors, batch: NamedBatch, *, dry_run: bool, default_lost_rows: bool = False
    ) -> NamedReply:
        started = time.perf_counter()
        inputs = self._at_least_two_rows(request)
        indices = self._index.run(inputs)
        bags = [lookup.bags(indices[lookup.index]) for lookup in self._lookups]
        pooled = self._tables.pool_many(bags, dry_run=dry_run, default_lost_rows=default_lost_rows)
        values = dict(inputs)
        for lookup, vectors in zip(self._lookups, pooled.vectors, strict=True):
            values[lookup.vectors] = lookup.shaped(indices[lookup.index], vectors)
        looked_up = time.perf_counter()
        reply = NamedReply(self._dense.run(values), pooled.delta)
        if pooled.lost_ids is not None:
            reply.lost_ids = np.zeros(rows_of(inputs) if self.signature.batched else 1, np.int32)
            for lookup, lost in zip(self._lookups, pooled.lost_ids, strict=True):
                by_row = indices[lookup.index].shape[:1] == reply.lost_ids.shape
                reply.lost_ids += lost.reshape(len(reply.lost_ids) if by_row else 1, -1).sum(axis=1)
        if inputs is not request:
            reply.outputs = take_rows(reply.outputs, slice(1))
            reply.lost_ids = None if reply.lost_ids is None else reply.lost_ids[:1]
        batch.lookup_seconds += looked_up - started
        batch.compute_seconds += time.perf_counter() - looked_up
        return reply

    def _at_least_two_rows(self, request: Tensors) -> Tensors:
        if self.info.needs_two_rows and rows_of(request) == 1:
            return take_rows(request, np.zeros(2, int))
        return request

    def _blame(self, request: Tensors) -> str:
        """Name the first row that a graph fails on, and the inputs that are to blame for it."""
        subject, first = "the request", 0
        if self.signature.batched:
            while (rows := rows_of(request)) > 1:
                half = take_rows(request, slice(rows // 2))
                if not self._fails(half):
                    half, first = take_rows(request, slice(rows // 2, None)), first + rows // 2
                request = half
            subject = f"row {first}"
        # An input is to blame if the example's values in its place make the graph run.
        names = [
            name
            for name, array in request.items()
            if not self._fails(request | {name: np.resize(self.example[name], array.shape)})
        ]
        return f"{', '.join(names or request)}: {subject}"

    def _fails(self, request: Tensors) -> bool:
        try:
            self._run(request, NamedBatch(), dry_run=True, default_lost_rows=True)
        except GraphFailure:
            return True
        return False


def _split(reply: NamedReply, requests: Sequence[Tensors]) -> list[Result]:
    """Give each request its rows of a reply."""
    results, start = [], 0
    for request in requests:
        stop = start + rows_of(request)
        own = NamedReply(take_rows(reply.outputs, slice(start, stop)), reply.delta)
        results.append(_unless_unscored(request, own))
        start = stop
    return results


def _unless_unscored(request: Tensors, reply: NamedReply) -> Result:
    """Refuse a request whose NaN or infinite value made an output NaN. A graph may expect those."""
    if any(o.dtype.kind == "f" and np.count_nonzero(np.isnan(o)) for o in reply.outputs.values()):
        for name, array in request.items():
            if array.dtype.kind == "f" and not np.isfinite(array).all():
                place = tuple(np.argwhere(~np.isfinite(array))[0])
                return InputError(f"{name}: {at(place)} is {array[place]}, which gives no score")
    return reply
