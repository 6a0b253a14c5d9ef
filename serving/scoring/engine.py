"""The engine, which scores one model version in this process. The Triton backend wraps it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from numpy.typing import ArrayLike

from embedding_backend.base.arrays import Array, Floats
from embedding_backend.base.devices import choose_device
from embedding_backend.base.errors import DeviceError, Error, InputError
from embedding_backend.tables import Tables, open_with_options
from serving.protocol import packed
from serving.protocol.options import EngineOptions
from serving.repository.layout import (
    DENSE_GRAPH,
    SHARED_GRAPH,
    ModelInfo,
    check_graphs,
    find_version,
    model_info,
)
from serving.scoring.dense import SHARED_EMBEDDINGS, DenseExecutor
from serving.scoring.executors import open_executor
from serving.scoring.load_checks import FP16_TOLERANCE, SHARED_TOLERANCE, TOLERANCE, LoadChecks
from serving.scoring.named_loading import load_named
from serving.scoring.named_scorer import NamedScorer
from serving.scoring.onnx_cpu import OnnxCpuExecutor
from serving.scoring.packed_inputs import PackedInputs
from serving.scoring.scorer import Scorer


class Engine:
    """One model version, loaded and warm. Threads may share it.

    `load`, `infer`, `predict` and `tables` are public. For a packed model, the Triton backend
    checks each request with `inputs`, and then gives them all to `scorer` as one batch. A named
    model has `named` for both.
    """

    def __init__(
        self,
        tables: Tables,
        info: ModelInfo,
        executor: DenseExecutor | None,
        shared_executor: DenseExecutor | None = None,
        named: NamedScorer | None = None,
    ) -> None:
        self.tables, self.info, self.named = tables, info, named
        self.inputs = PackedInputs(info, tables.schema, tables.layout)
        self.scorer = Scorer(tables, self.inputs, executor, shared_executor)
        self.checks = LoadChecks(tables, info, self.inputs, self.scorer)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        device: str = "cpu",
        cache: str | int | None = None,
        threads: int = 1,
        **options: Any,
    ) -> Self:
        """Load the pinned or newest version in REPO/NAME, or the version REPO/NAME/<number>.

        `EngineOptions` lists the options.
        """
        checked = EngineOptions(cache, threads=threads, **options)
        return cls.load_with_options(Path(path), device, checked)

    @classmethod
    def load_with_options(cls, path: Path, device: str, options: EngineOptions) -> Self:
        """Load a version, with options that have been checked."""
        folder = find_version(path)
        info = model_info(folder, check_graphs(folder, tables=options.store is None))
        if info.dense_dtype == "int8" and (device := choose_device(device)) != "cpu":
            raise DeviceError(
                f"{folder} has an int8 dense part, which runs only on a CPU; use --device cpu, or "
                "convert it without --dense-dtype"
            )
        tables = open_with_options(folder, device, options)
        if info.named is not None:
            return cls(tables, info, None, named=load_named(folder, tables, info.named, options))
        executor = shared_executor = None
        if info.has_dense_part:
            executor = open_executor(folder / DENSE_GRAPH, tables.gpu, options)
            if info.shares:
                shared_executor = open_executor(
                    folder / SHARED_GRAPH, tables.gpu, options, _per_request_inputs(info)
                )
        engine = cls(tables, info, executor, shared_executor)
        engine._check_at_load(folder, options)
        return engine

    def infer(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """Return the model's outputs by name, for its inputs by name.

        A named model takes and returns its graph's own types and shapes. A packed model takes the
        arguments of `predict`, and returns `score` or `embeddings`.
        """
        if self.named is None:
            return {self.info.output: self._predict(packed.from_mapping(inputs))}
        (result,) = self.named.score([self.named.check(inputs)]).results
        if isinstance(result, Error):
            raise result
        return result.outputs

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
        """Return click probabilities [B, 1] for dense [B, D], ids [B, L] and bag sizes [B, F].

        A model with no dense part returns its pooled vectors, [B, sum of widths]. If the spec
        shares inputs, they may be given once as `shared_*`, and left out of the rows.
        """
        if self.named is not None:
            raise InputError(packed.NOT_PACKED)
        return self._predict(
            packed.by_name(dense, ids, lengths, shared_dense, shared_ids, shared_lengths)
        )

    def _check_at_load(self, folder: Path, options: EngineOptions) -> None:
        """Warm a packed model up, and refuse it if an executor or a graph gives other scores."""
        executor, shared_executor = self.scorer.executor, self.scorer.shared_executor
        in_fp16 = options.dense_fp16 and self.tables.gpu is not None
        tolerance = FP16_TOLERANCE if in_fp16 else TOLERANCE
        # Not isinstance: a subclass of the reference is another executor, and must match it too.
        if executor is None or type(executor) is OnnxCpuExecutor:
            self.checks.warm_up()
        else:
            reference = OnnxCpuExecutor(folder / DENSE_GRAPH, options.threads)
            self.checks.compare_with(reference, tolerance)
        if shared_executor is None:
            return
        graph = folder / SHARED_GRAPH
        if type(shared_executor) is not OnnxCpuExecutor:
            reference = OnnxCpuExecutor(graph, options.threads, _per_request_inputs(self.info))
            self.checks.compare_shared_with(reference, tolerance)
        # In float16, each of the two graphs may be off by the whole tolerance.
        self.checks.compare_shared_graph(graph, 2 * tolerance if in_fp16 else SHARED_TOLERANCE)

    def _predict(self, tensors: Mapping[str, ArrayLike]) -> Floats:
        (result,) = self.scorer.score([self.inputs.check(tensors)]).results
        if isinstance(result, Error):
            raise result
        return result


def _per_request_inputs(info: ModelInfo) -> list[str]:
    """Name the inputs of the graph for shared calls that have a row for each request."""
    names = [packed.DENSE] if info.shared_dense else []
    if info.shared_features:
        names.append(SHARED_EMBEDDINGS)
    return names
