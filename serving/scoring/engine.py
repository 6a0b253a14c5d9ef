"""Scoring with no server. The Triton backend is a thin layer over this."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from embedding_backend.base.arrays import Array, Floats, Int32s
from embedding_backend.base.devices import choose_device
from embedding_backend.base.errors import DeviceError, Error, FormatError, InputError, StoreError
from embedding_backend.store.losses import LostRows
from embedding_backend.store.sample import sample_request
from embedding_backend.tables import Tables, open_with_options
from serving.protocol.options import EngineOptions
from serving.repository.layout import (
    DENSE_GRAPH,
    SHARED_GRAPH,
    ModelInfo,
    check_graphs,
    find_version,
    model_info,
)
from serving.scoring.onnx_cpu import CpuDense, checked_dense
from serving.scoring.scorer import HostScorer, Scorer, SharedScorer
from serving.scoring.shared_inputs import INPUTS, Request, Sharing

TOLERANCE, FP16_TOLERANCE = 2e-5, 5e-3  # between a GPU's probabilities and the CPU's
SHARED_TOLERANCE = 1e-4  # the same sums in another order

_CHECK_ROUNDS = 3  # ONNX Runtime replays a graph only from its third run
_WARM_UP = ((1, False), (7, True), (256, False), (256, False), (100, True))  # rows, ragged

Result = Floats | InputError | StoreError


class Engine:
    """One model version, loaded and warm. Safe to share between threads.

    `load`, `predict` and `tables` are public; the other members serve the Triton backend.
    """

    def __init__(self, tables: Tables, info: ModelInfo, scorer: Scorer) -> None:
        self.tables, self.info, self.scorer = tables, info, scorer
        self.sharing = Sharing(tables.store.schema, info, tables.layout) if info.shares else None
        self._shared_scorer: SharedScorer | None = None  # without one, shared calls are spelled out

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        device: str = "cpu",
        cache: str | int | None = None,
        threads: int = 1,
        **options: Any,
    ) -> Self:
        """Load the pinned or newest version in REPO/NAME, or the version REPO/NAME/<number>."""
        return cls.load_with_options(
            Path(path), device, EngineOptions(cache, threads=threads, **options)
        )

    @classmethod
    def load_with_options(cls, path: Path, device: str, options: EngineOptions) -> Self:
        threads, dense_mode, dense_fp16 = (
            options.threads,
            options.dense_mode,
            bool(options.dense_fp16),
        )
        folder = find_version(path)
        info = model_info(folder, check_graphs(folder, tables=options.store is None))
        if info.dense_dtype == "int8" and (device := choose_device(device)) != "cpu":
            raise DeviceError(
                f"{folder} has an int8 dense part, which runs only on a CPU; use --device cpu, or "
                "convert it without --dense-dtype"
            )
        tables = open_with_options(folder, device, options)
        dense = CpuDense(folder / DENSE_GRAPH, threads) if info.output == "score" else None
        if dense is None or tables.device == "cpu":
            engine = cls(tables, info, HostScorer(tables, dense))
            for request in engine.samples():
                engine.scorer(request.dense, request.bags, record=False)
            if dense is not None and info.shares:
                engine._load_shared_graph(folder / SHARED_GRAPH, threads)
            return engine

        from serving.scoring.gpu import gpu_scorer

        engine = cls(tables, info, gpu_scorer(tables, dense_mode, fp16=dense_fp16))
        engine.check_against(dense, FP16_TOLERANCE if dense_fp16 else TOLERANCE)
        return engine

    def predict(
        self,
        dense: ArrayLike | None,
        ids: ArrayLike,
        lengths: ArrayLike | None = None,
        *,
        shared_dense: ArrayLike | None = None,
        shared_ids: ArrayLike | None = None,
        shared_lengths: ArrayLike | None = None,
    ) -> Floats:
        """Click probabilities [B, 1] for dense [B, D], ids [B, L] and bag sizes [B, F].

        A model with no dense part returns its pooled vectors, [B, sum of widths]. If the spec
        shares inputs, they may be given once as `shared_*`, and left out of the rows.
        """
        values = (shared_dense, shared_ids, shared_lengths)
        shared = {name: v for name, v in zip(INPUTS, values, strict=True) if v is not None}
        (result,) = self.score([self.prepare(dense, ids, lengths, shared)])
        if isinstance(result, Error):
            raise result
        return result

    def prepare(
        self,
        dense: ArrayLike | None,
        ids: ArrayLike,
        lengths: ArrayLike | None,
        shared: Mapping[str, ArrayLike] | None = None,
    ) -> Request:
        if shared:
            if self.sharing is None:
                raise InputError(f"{next(iter(shared))}: this model's spec shares no input")
            return self.sharing.prepare(dense, ids, lengths, shared)
        bags = self.tables.layout.bags(ids, lengths)
        return Request(checked_dense(self.info, dense, bags.rows), bags)

    def score(self, requests: Sequence[Request]) -> list[Result]:
        """Join requests into one batch; each gets its own rows, or its own error."""
        try:
            return self._score(requests)
        except LostRows as loss:
            # Once more, without the requests that need what the store could not give.
            bags = self._joined(requests).bags
            lost = _split(bags.per_row(loss.among(bags.tables, bags.ids)), requests)
            spared = iter(
                self.score([r for r, n in zip(requests, lost, strict=True) if not n.any()])
            )
            return [_unavailable(own, loss) if own.any() else next(spared) for own in lost]

    def score_with_defaults(
        self, requests: Sequence[Request]
    ) -> tuple[list[Result], list[Int32s] | None]:
        """Like `score`, but lost rows read default vectors. Also returns how many did, by row."""
        with contextlib.suppress(LostRows):
            return self._score(requests), None
        joined = self._joined(requests)
        with self.tables.defaulting(joined.bags) as lost:
            output = self.scorer(joined.dense, joined.bags)
        return self._results(output, requests), _split(joined.bags.per_row(lost), requests)

    def check_against(self, dense: CpuDense, tolerance: float) -> None:
        """Refuse a device whose scores are not the CPU's. This also warms it."""
        tables, requests = self.tables, list(self.samples())
        expected = [dense(r.dense, tables.reference(tables.layout, r.bags)) for r in requests]
        for request, scores in list(zip(requests, expected, strict=True)) * _CHECK_ROUNDS:
            error = np.abs(self.scorer(request.dense, request.bags, record=False) - scores).max()
            if not error <= tolerance:
                raise DeviceError(
                    f"{self.tables.device} failed the check at load: its scores differ from the "
                    f"CPU's by {error:.1e}, and {tolerance:.0e} is allowed. Leave dense_mode and "
                    "dense_fp16 unset, or serve on the CPU"
                )

    def samples(self) -> Iterator[Request]:
        """Requests that between them run every kernel, at several batch sizes."""
        for seed, (rows, ragged) in enumerate(_WARM_UP):
            dense = np.random.default_rng(seed).random((rows, self.info.dense_features))
            if self.info.transform != "none":  # raw counts, some of them missing
                dense = np.where(dense < 0.1, np.nan, 1000 * dense**8)
            yield self.prepare(dense, *sample_request(self.tables.store, rows, seed, ragged=ragged))

    def _score(self, requests: Sequence[Request]) -> list[Result]:
        if not any(request.bags.rows for request in requests):
            width = 1 if self.info.output == "score" else self.tables.layout.width
            output = np.empty((0, width), np.float32)
        elif self.sharing and self._shared_scorer and all(r.owners is not None for r in requests):
            output = self._shared_scorer(
                self.sharing.join(requests) if requests[1:] else requests[0]
            )
        else:
            joined = self._joined(requests)
            output = self.scorer(joined.dense, joined.bags)
        return self._results(output, requests)

    def _joined(self, requests: Sequence[Request]) -> Request:
        """As one ordinary request."""
        if self.sharing:
            requests = [self.sharing.broadcast(request) for request in requests]
        if len(requests) == 1:
            return requests[0]
        bags = self.tables.layout.join([request.bags for request in requests])
        return Request(np.concatenate([request.dense for request in requests]), bags)

    def _results(self, output: Floats, requests: Sequence[Request]) -> list[Result]:
        parts = _split(output, requests)
        if self.info.output == "score" and not np.isfinite(output).all():
            return list(map(_unless_unscored, parts))
        return [*parts]

    def _load_shared_graph(self, graph: Path, threads: int) -> None:
        """Also warms it, and refuses one whose scores are not those of the rows spelled out."""
        assert self.sharing is not None
        sharing, rng = self.sharing, np.random.default_rng(0)
        self._shared_scorer = SharedScorer(
            self.tables, sharing, CpuDense(graph, threads), self.scorer, self.info.shared_dense
        )
        calls = [
            sharing.from_rows(
                rng.random((rows, self.info.dense_features)),
                sample_request(self.tables.store, rows, rows, ragged=False)[0],
            )
            for rows in (5, 1, 20)
        ]
        joined = sharing.join(calls)
        plain = sharing.broadcast(joined)
        scores = self._shared_scorer(joined, record=False)
        error = np.abs(scores - self.scorer(plain.dense, plain.bags, record=False)).max()
        if not error <= SHARED_TOLERANCE:
            raise FormatError(f"{graph} scores {error:.1e} away from {DENSE_GRAPH}")


def _split(rows: Array, requests: Sequence[Request]) -> list[Array]:
    parts, start = [], 0
    for request in requests:
        parts.append(rows[start : start + request.bags.rows])
        start += request.bags.rows
    return parts


def _unavailable(lost: Int32s, loss: LostRows) -> StoreError:
    return StoreError(f"ids: row {np.flatnonzero(lost)[0]} cannot be looked up now, since {loss}")


def _unless_unscored(scores: Floats) -> Floats | InputError:
    bad = np.flatnonzero(~np.isfinite(scores))
    if len(bad):
        return InputError(
            f"dense: row {bad[0]} has no score, because its values are beyond the model's range"
        )
    return scores
