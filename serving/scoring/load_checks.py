"""What a version runs before it serves: a warm-up, and checks against the reference executor.

These are all dry runs, so they change no cache and no counter.
"""

import contextlib
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import numpy as np

from embedding_backend.base.arrays import Floats, Int32s, Int64s
from embedding_backend.base.errors import DeviceError, FormatError
from embedding_backend.tables import BatchResult, Tables
from serving.protocol import packed
from serving.protocol.options import EngineOptions
from serving.repository.layout import DENSE_GRAPH, SHARED_GRAPH, ModelInfo
from serving.scoring.choices import Choices
from serving.scoring.compiled import CompiledExecutor
from serving.scoring.dense import (
    DenseExecutor,
    Executor,
    GraphError,
    per_request_inputs,
    run_on_host,
)
from serving.scoring.gpu_warm_up import warm_every_size
from serving.scoring.onnx_cpu import OnnxCpuExecutor
from serving.scoring.packed_inputs import PackedInputs
from serving.scoring.request import Request
from serving.scoring.scorer import Scorer, shared_graph_inputs

TOLERANCE = 2e-5  # between an executor's probabilities and the reference's
FP16_TOLERANCE = 5e-3  # the same, with dense_fp16
SHARED_TOLERANCE = 1e-4  # between the two graphs, which do the same sums in another order

_GPU_ROUNDS = 3  # ONNX Runtime replays a CUDA graph only from its third run.
# Each sample's rows, and whether its bags are ragged. Between them they run every kernel.
_GPU_SAMPLES = ((1, False), (7, True), (256, False), (256, False), (100, True))
_DRAWN_FROM_ROWS = 61  # the sample from which batches of every size are drawn
_CPU_SAMPLES = ((1, False), (7, True), (64, False), (29, True))
# The rows of each call, in batches of shared calls. The second batch has the padded sizes of the
# first, and the third has its padded rows but fewer requests.
_SHARED_SAMPLES = ((5, 1, 20), (9, 2, 7, 3), (19,))


class _Mismatch(DeviceError):
    """An executor's scores are not the reference's."""


class LoadChecks:
    """Made-up requests for one version, and the checks that use them."""

    def __init__(
        self, tables: Tables, info: ModelInfo, inputs: PackedInputs, scorer: Scorer
    ) -> None:
        self._tables, self._info, self._inputs, self._scorer = tables, info, inputs, scorer

    def run(self, folder: Path, options: EngineOptions, choices: Choices) -> None:
        """Warm a packed model up, and refuse it if an executor or a graph gives other scores.

        A compiled graph that gives other scores is left to ONNX Runtime, if `choices` allow that.
        """
        scorer = self._scorer
        in_fp16 = options.dense_fp16 and self._tables.gpu is not None
        tolerance = FP16_TOLERANCE if in_fp16 else TOLERANCE

        def checked(
            executor: Executor,
            graph: Path,
            per_request: Collection[str],
            compare: Callable[[DenseExecutor, float], None],
        ) -> Executor:
            # Not isinstance: a subclass of the reference is another executor, and must match too.
            if type(executor) is OnnxCpuExecutor:
                return executor
            reference = OnnxCpuExecutor(graph, options.threads, per_request)
            try:
                compare(reference, tolerance)
            except _Mismatch as mismatch:
                if not isinstance(executor, CompiledExecutor):
                    raise
                choices.reject(graph.name, str(mismatch))
                return reference
            return executor

        if scorer.executor is not None:
            scorer.executor = checked(scorer.executor, folder / DENSE_GRAPH, (), self.compare_with)
        if scorer.executor is None or type(scorer.executor) is OnnxCpuExecutor:
            self.warm_up()
        if scorer.shared_executor is not None:
            graph, per_request = folder / SHARED_GRAPH, per_request_inputs(self._info)
            scorer.shared_executor = checked(
                scorer.shared_executor, graph, per_request, self.compare_shared_with
            )
            # In float16, each of the two graphs may be off by the whole tolerance.
            self.compare_shared_graph(graph, 2 * tolerance if in_fp16 else SHARED_TOLERANCE)
        if self._tables.gpu is not None:
            self._check_every_size(options.warm_rows, 2 * tolerance)

    def warm_up(self) -> None:
        for request in self._samples():
            with contextlib.suppress(GraphError):  # A user's graph need not take made-up values.
                self._scorer.run(request, dry_run=True)

    def compare_with(self, reference: DenseExecutor, tolerance: float) -> None:
        """Refuse an executor whose scores are not those of `reference`. This also warms it."""
        tables, requests = self._tables, self._samples()
        expected = [run_on_host(reference, r.dense, tables.reference(r.bags)) for r in requests]
        self._compare(self._scorer.run, requests, expected, tolerance)

    def compare_shared_with(self, reference: DenseExecutor, tolerance: float) -> None:
        """Do the same for the executor of shared calls, with a `reference` for their graph."""
        requests, expected = [self._shared_sample(sizes) for sizes in _SHARED_SAMPLES], []
        for request in requests:
            inputs, bags = shared_graph_inputs(request)
            vectors = {name: self._tables.reference(bags[name]) for name in bags}
            expected.append(reference.run(request.bags.rows, inputs, vectors))
        self._compare(self._scorer.run_shared, requests, expected, tolerance)

    def compare_shared_graph(self, graph: Path, tolerance: float) -> None:
        """Refuse a graph for shared calls that does not score as their broadcast rows do."""
        joined = self._shared_sample(_SHARED_SAMPLES[0])
        scores = self._scorer.run_shared(joined, dry_run=True).output
        expected = self._scorer.run(self._inputs.join([joined]), dry_run=True).output
        error = np.abs(scores - expected).max()
        if not error <= tolerance:
            raise FormatError(
                f"{graph}, run by {type(self._scorer.shared_executor).__name__}, scores "
                f"{error:.1e} away from {DENSE_GRAPH}"
            )

    def _check_every_size(self, most_rows: int, tolerance: float) -> None:
        """Warm a GPU up. Large batches have kernels of their own, and must score as small ones."""
        scorer, shared = self._scorer, self._inputs.shared
        dense, ids = self._values(_DRAWN_FROM_ROWS, seed=0, ragged=False)[:2]

        def check(
            run: Callable[..., BatchResult[Floats]], request: Callable[[Floats, Int64s], Request]
        ) -> None:
            expected = run(request(dense, ids), dry_run=True).output

            def run_rows(rows: Int64s) -> None:
                drawn = request(dense[rows], ids[rows])
                if scorer.executor is None:
                    run(drawn, dry_run=True)
                else:
                    self._compare(run, [drawn], [expected[rows]], tolerance)

            warm_every_size(most_rows, _DRAWN_FROM_ROWS, run_rows)

        with contextlib.suppress(GraphError):  # A user's graph need not take made-up values.
            check(scorer.run, lambda *values: self._inputs.check(packed.by_name(*values, None)))
            if shared is not None and scorer.shared_executor is not None:
                check(scorer.run_shared, shared.from_rows)

    def _compare(
        self,
        run: Callable[..., BatchResult[Floats]],
        requests: Sequence[Request],
        expected: Sequence[Floats],
        tolerance: float,
    ) -> None:
        for _ in range(1 if self._tables.gpu is None else _GPU_ROUNDS):
            for request, scores in zip(requests, expected, strict=True):
                output = run(request, dry_run=True).output
                if not np.allclose(output, scores, 0, tolerance, equal_nan=True):
                    raise self._mismatch(np.abs(output - scores).max(), tolerance)

    def _mismatch(self, error: float, tolerance: float) -> _Mismatch:
        difference = f"by {error:.1e}, and {tolerance:.0e} is allowed"
        if self._tables.gpu is None:
            return _Mismatch(
                "the dense executor failed the check at load: its scores differ from ONNX "
                f"Runtime's {difference}"
            )
        return _Mismatch(
            f"{self._tables.device} failed the check at load: its scores differ from the CPU's "
            f"{difference}. Leave dense_executor, dense_mode and dense_fp16 unset, or serve on "
            "the CPU"
        )

    def _shared_sample(self, sizes: Sequence[int]) -> Request:
        """Make up shared calls with these numbers of rows, and join them."""
        shared, rng = self._inputs.shared, np.random.default_rng(0)
        assert shared is not None
        calls = []
        for rows in sizes:
            ids, _ = self._tables.sample_request(rows, seed=rows, ragged=False)
            dense = rng.random((rows, self._info.dense_features)).astype(np.float32)
            calls.append(shared.from_rows(dense, ids))
        return shared.join(calls)

    def _samples(self) -> list[Request]:
        samples = _CPU_SAMPLES if self._tables.gpu is None else _GPU_SAMPLES
        return [
            self._inputs.check(packed.by_name(*self._values(rows, seed, ragged=ragged)))
            for seed, (rows, ragged) in enumerate(samples)
        ]

    def _values(
        self, rows: int, seed: int, *, ragged: bool
    ) -> tuple[Floats, Int64s, Int32s | None]:
        """Make up a request's `dense`, `ids` and `lengths`."""
        dense = np.random.default_rng(seed).random((rows, self._info.dense_features))
        if self._info.transform != "none":  # It takes raw counts, of which some are missing.
            dense = np.where(dense < 0.1, np.nan, 1000 * dense**8)
        return dense.astype(np.float32), *self._tables.sample_request(rows, seed, ragged=ragged)
