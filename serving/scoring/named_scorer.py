"""Scoring a named model's requests: the index graph, one lookup, and the dense graph."""

import collections
import itertools
import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from embedding_backend.bags import Bags
from embedding_backend.base.arrays import Int32s, Int64s, any_true
from embedding_backend.base.errors import InputError, StoreError
from embedding_backend.store.losses import LostRows
from embedding_backend.tables import Tables
from serving.protocol.named import Tensors, rows_of, take_rows
from serving.protocol.values import at
from serving.repository.named_info import NamedInfo
from serving.scoring.compiled import CompiledGraph
from serving.scoring.named_checks import NamedChecks
from serving.scoring.named_graphs import GraphFailure
from serving.scoring.named_stage import Route, Stage

if TYPE_CHECKING:
    from serving.scoring.named_strings import StringInputs

log = logging.getLogger(__name__)

TILE_BYTES = 200 << 10  # of looked-up vectors in one run of the dense graph, for each thread
SHARED_TILE_FACTOR = 4  # A shared call's rows take less memory, so its tiles have more of them.
FEWEST_TILE_ROWS = 16
FEWEST_TILES = 4  # With fewer, the extra calls cost more than the cache saves.


@dataclass(slots=True)
class NamedReply:
    """The outputs for one request, or for several that were joined."""

    outputs: Tensors
    delta: int  # the last live update that it saw
    # Its ids that read a default vector in place of a lost row: for each row of a batched model,
    # or else in all. Ids that the graph has not kept apart by row count for every row.
    lost_ids: Int32s | None = None


Result = NamedReply | InputError | StoreError


class _IndexFailure(GraphFailure):
    """The index graph fails on a request, so none of its ids has been looked up."""


@dataclass(slots=True)
class NamedBatch:
    """What came of a batch of requests."""

    results: list[Result]  # for each request
    lookup_seconds: float = 0.0  # including the index graph
    compute_seconds: float = 0.0


class NamedScorer:
    """The tables and the graphs of one version of a named model. Threads may share it.

    `whole` takes every row of every input, and `shared` takes each shared input as one row.
    `threads` are those of the dense graphs, or None if they run on a GPU.
    """

    def __init__(
        self,
        tables: Tables,
        info: NamedInfo,
        whole: Route,
        shared: Route | None,
        threads: int | None,
        strings: "StringInputs | None" = None,
    ) -> None:
        self.info, self.signature, self.strings = info, info.signature, strings
        self.example = info.graph_signature.restore(info.example)  # as `check` would return it
        self._tables, self._whole, self._shared = tables, whole, shared
        self._checks = strings or NamedChecks(info.signature)
        self._repeated_calls = 0
        self._led_by_rows = {whole.rows: self._indices_led_by_rows(whole.rows, ())}
        if shared:
            once = info.signature.shared
            self._led_by_rows[shared.rows] = self._indices_led_by_rows(shared.rows, once)
        self._tile_values = None  # how many of a request's values make a tile
        if threads and info.signature.batched:
            vector_bytes = sum(4 * b.rows * b.layout.width for b in self.bags(self.example))
            values = sum(array.size for array in self.example.values())
            self._tile_values = 1 + threads * TILE_BYTES * values // max(1, vector_bytes)

    def check(self, given: Mapping[str, ArrayLike]) -> Tensors:
        """Turn a caller's values into a checked request, as the graphs take it."""
        return self._checks.check(given)

    def score(
        self, requests: Sequence[Tensors], *, dry_run: bool = False, default_lost_rows: bool = False
    ) -> NamedBatch:
        """Score checked requests, with the options of `Tables.run`. A request fails alone.

        They are joined if the model allows that and their shapes agree. None is ever padded.
        """
        batch = NamedBatch([])
        if len(requests) == 1:
            batch.results.append(self._score_one(requests[0], batch, dry_run, default_lost_rows))
            return batch
        groups: dict[object, list[int]] = collections.defaultdict(list)
        for place, request in enumerate(requests):
            shapes = tuple(array.shape[1:] for array in request.values())
            groups[shapes if self.signature.joins_requests else place].append(place)
        results: dict[int, Result] = {}
        for places in groups.values():
            group = [requests[place] for place in places]
            scored = self._score_group(group, batch, dry_run, default_lost_rows)
            results.update(zip(places, scored, strict=True))
        batch.results = [results[place] for place in range(len(requests))]
        return batch

    def bags(self, request: Tensors) -> list[Bags]:
        """Return the ids that a checked request looks up, with the number of each one's table."""
        route, inputs = self._prepare(request)
        return [b for stage, own in route.steps([inputs]) for b in stage.bags(stage.indices(own))]

    def id_counts(self, request: Tensors) -> Int64s:
        """Count each table's known and unknown ids in a checked request, as [tables, 2]."""
        counts = np.zeros((len(self._tables.names), 2), np.int64)
        for bags in self.bags(request):
            tables = bags.layout.features["table"].astype(np.int64)
            np.add.at(counts, tables, self._tables.id_counts(bags).sum(axis=0))
        return counts // 2 if self._is_doubled(request) else counts

    def _score_group(
        self, requests: list[Tensors], batch: NamedBatch, dry_run: bool, default_lost_rows: bool
    ) -> list[Result]:
        if len(requests) == 1:
            return [self._score_one(requests[0], batch, dry_run, default_lost_rows)]
        joined = {name: np.concatenate([r[name] for r in requests]) for name in requests[0]}
        try:
            reply = self._run(joined, batch, dry_run=dry_run)
        except (_IndexFailure, LostRows):
            pass
        except GraphFailure:
            dry_run = True  # The lookup has seen these ids once already.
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
            if self.signature.given_once(request):  # The whole graph decides what is an error.
                dry_run = dry_run or not isinstance(failure, _IndexFailure)
                repeated = self.signature.repeated(request)
                result = self._score_one(repeated, batch, dry_run, default_lost_rows)
                if isinstance(result, NamedReply):
                    self._note_repeated_call(failure)
                return result
            return InputError(f"{self._blame(request)} has no score; the model fails in {failure}")
        except LostRows as loss:
            return StoreError(f"the request's ids cannot be looked up now, since {loss}")
        return _unless_unscored(request, reply)

    def _note_repeated_call(self, failure: GraphFailure) -> None:
        self._repeated_calls += 1
        if self._repeated_calls.bit_count() == 1:  # ever more rarely
            log.warning(
                "warning: a shared call was scored the slow way, with its shared inputs repeated, "
                "since the graphs for shared calls fail in %s",
                failure,
            )

    def _run(
        self, request: Tensors, batch: NamedBatch, *, dry_run: bool, default_lost_rows: bool = False
    ) -> NamedReply:
        route, inputs = self._prepare(request)
        # Compiled kernels make tiles of their own.
        tiles = [inputs] if isinstance(route.rows.dense, CompiledGraph) else self._tiles(inputs)
        replies = self._run_tiles(route, tiles, batch, dry_run, default_lost_rows)
        if len(replies) > 1 and not _can_join(replies):  # The values decide an output's shape.
            replies = self._run_tiles(route, [inputs], batch, True, default_lost_rows)
        reply = replies[0] if len(replies) == 1 else _joined(replies)
        if self._is_doubled(request):
            reply.outputs = take_rows(reply.outputs, slice(1))
            reply.lost_ids = None if reply.lost_ids is None else reply.lost_ids[:1]
        return reply

    def _prepare(self, request: Tensors) -> tuple[Route, Tensors]:
        """Choose the route for a checked request, and return it with the inputs that it takes."""
        if self._is_doubled(request):
            return self._whole, take_rows(request, np.zeros(2, int))
        if not self.signature.shared:
            return self._whole, request
        if self._shared and self._suits_shared_route(request):
            return self._shared, request
        return self._whole, self.signature.repeated(request)

    def _suits_shared_route(self, request: Tensors) -> bool:
        """Tell whether the shared inputs have one row, and no input that may have several does.

        An unbatched graph may broadcast such an input, where the route counts on it for the rows.
        """
        of_one_row = (
            tensor.name
            for tensor in self.signature.inputs
            if tensor.shape[:1] not in ((), (1,)) and len(request[tensor.name]) == 1
        )
        return set(of_one_row) == set(self.signature.shared)

    def _is_doubled(self, request: Tensors) -> bool:
        """Tell whether a request has one row, and the graph needs two."""
        return self.info.needs_two_rows and self.signature.rows(request) == 1

    def _run_tiles(
        self,
        route: Route,
        tiles: list[Tensors],
        batch: NamedBatch,
        dry_run: bool,
        default_lost_rows: bool,
    ) -> list[NamedReply]:
        """Look up the ids of every stage and tile together, so that all see the same delta."""
        if route.rows.pipeline and (
            reply := self._run_pipeline(route.rows, tiles[0], batch, dry_run, default_lost_rows)
        ):
            return [reply]
        if route.once is None and len(tiles) == 1 and not default_lost_rows:
            return [self._run_stage(route.rows, tiles[0], batch, dry_run)]
        started = time.perf_counter()
        steps = route.steps(tiles)
        indices = [_indices(stage, inputs) for stage, inputs in steps]
        pooled = self._tables.pool_many(
            [b for (stage, _), own in zip(steps, indices, strict=True) for b in stage.bags(own)],
            dry_run=dry_run,
            default_lost_rows=default_lost_rows,
        )
        looked_up = time.perf_counter()
        replies, stop = [], 0
        from_once: Tensors = {}
        lost_once = 0
        for (stage, inputs), own in zip(steps, indices, strict=True):
            lookups = slice(stop, stop := stop + len(own))
            outputs = stage.outputs(inputs | from_once, own, pooled.vectors[lookups])
            lost = None if pooled.lost_ids is None else pooled.lost_ids[lookups]
            if stage is route.once:
                from_once, lost_once = outputs, sum(int(counts.sum()) for counts in lost or ())
            else:
                lost_ids = (
                    None if lost is None else self._by_row(stage, inputs, own, lost) + lost_once
                )
                replies.append(NamedReply(outputs, pooled.delta, lost_ids))
        batch.lookup_seconds += looked_up - started
        batch.compute_seconds += time.perf_counter() - looked_up
        return replies

    def _run_stage(
        self, stage: Stage, inputs: Tensors, batch: NamedBatch, dry_run: bool
    ) -> NamedReply:
        """Do what `_run_tiles` does for the usual request, which has one stage and one tile."""
        started = time.perf_counter()
        indices = _indices(stage, inputs)
        pooled = self._tables.pool_many(stage.bags(indices), dry_run=dry_run)
        looked_up = time.perf_counter()
        outputs = stage.outputs(inputs, indices, pooled.vectors)
        batch.lookup_seconds += looked_up - started
        batch.compute_seconds += time.perf_counter() - looked_up
        return NamedReply(outputs, pooled.delta)

    def _run_pipeline(
        self,
        stage: Stage,
        inputs: Tensors,
        batch: NamedBatch,
        dry_run: bool,
        default_lost_rows: bool,
    ) -> NamedReply | None:
        """Do the same on a GPU, unless an index lacks the rows that its kernels were made for."""
        started, rows = time.perf_counter(), self.signature.rows(inputs)
        indices = _indices(stage, inputs)
        if stage.pipeline is None or (bags := stage.for_pipeline(rows, inputs, indices)) is None:
            return None
        batch.lookup_seconds += time.perf_counter() - started
        run = stage.pipeline.run(
            rows, inputs, bags, dry_run=dry_run, default_lost_rows=default_lost_rows
        )
        batch.compute_seconds += run.compute_seconds
        lost = None if run.lost_ids is None else self._by_row(stage, inputs, indices, run.lost_ids)
        return NamedReply(run.output, run.delta, lost)

    def _tiles(self, request: Tensors) -> list[Tensors]:
        """Split a large batch into parts whose activations stay in the processor's cache."""
        if (
            self._tile_values is None
            or (rows := self.signature.rows(request)) < FEWEST_TILES * FEWEST_TILE_ROWS
        ):
            return [request]
        values = rows * sum(array[:1].size for array in request.values())
        if self.signature.given_once(request):
            values //= SHARED_TILE_FACTOR
        count = min(values // self._tile_values, rows // FEWEST_TILE_ROWS)
        if count < FEWEST_TILES:
            return [request]
        edges = [rows * number // count for number in range(count + 1)]
        return [self.signature.part(request, slice(*edge)) for edge in itertools.pairwise(edges)]

    def _indices_led_by_rows(self, stage: Stage, once: Sequence[str]) -> list[bool]:
        """Tell which indices are led by the rows. At one size, that could be chance."""
        led = [self.signature.batched] * len(stage.lookups)
        for rows in (2, 3) if self.signature.batched else ():
            request = {n: a[[0] * (1 if n in once else rows)] for n, a in self.example.items()}
            pairs = zip(led, stage.indices(request), strict=True)
            led = [so_far and index.shape[:1] == (rows,) for so_far, index in pairs]
        return led

    def _by_row(
        self, stage: Stage, tile: Tensors, indices: Sequence[Int64s], lost: Sequence[Int32s]
    ) -> Int32s:
        """Total the lost ids of each lookup, as `NamedReply.lost_ids` has them."""
        totals = np.zeros(self.signature.rows(tile) if self.signature.batched else 1, np.int32)
        for is_led, index, own in zip(self._led_by_rows[stage], indices, lost, strict=True):
            parts = len(totals) if is_led and index.shape[:1] == totals.shape else 1
            totals += own.reshape(parts, len(own) // parts).sum(axis=1, dtype=np.int32)
        return totals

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
            self._run(request, NamedBatch([]), dry_run=True, default_lost_rows=True)
        except GraphFailure:
            return True
        return False


def _indices(stage: Stage, inputs: Tensors) -> list[Int64s]:
    try:
        return stage.indices(inputs)
    except GraphFailure as failure:
        raise _IndexFailure(str(failure)) from failure


def _can_join(replies: Sequence[NamedReply]) -> bool:
    return len({tuple(o.shape[1:] for o in reply.outputs.values()) for reply in replies}) == 1


def _joined(replies: Sequence[NamedReply]) -> NamedReply:
    outputs = {n: np.concatenate([r.outputs[n] for r in replies]) for n in replies[0].outputs}
    lost_ids = [reply.lost_ids for reply in replies if reply.lost_ids is not None]
    return NamedReply(outputs, replies[0].delta, np.concatenate(lost_ids) if lost_ids else None)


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
    if any(o.dtype.kind == "f" and any_true(np.isnan(o)) for o in reply.outputs.values()):
        for name, array in request.items():
            if array.dtype.kind == "f" and not np.isfinite(array).all():
                place = tuple(np.argwhere(~np.isfinite(array))[0])
                return InputError(f"{name}: {at(place)} is {array[place]}, which gives no score")
    return reply
