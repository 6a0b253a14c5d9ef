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
from serving.scoring.choices import Choices
from serving.scoring.dense import per_request_inputs
from serving.scoring.executors import open_executor
from serving.scoring.load_checks import LoadChecks
from serving.scoring.named_loading import load_named
from serving.scoring.named_scorer import NamedScorer
from serving.scoring.packed_inputs import PackedInputs
from serving.scoring.scorer import Scorer


class Engine:
    """One model version, loaded and warm. Threads may share it.

    `load`, `infer`, `predict` and `tables` are public. For a packed model, the Triton backend
    checks each request with `inputs`, and then gives them all to `scorer` as one batch. A named
    model has `named` for both.
    """

    def __init__(self, tables: Tables, info: ModelInfo, named: NamedScorer | None = None) -> None:
        self.tables, self.info, self.named = tables, info, named
        self.inputs = PackedInputs(info, tables.schema, tables.layout)
        self.scorer = Scorer(tables, self.inputs)
        self.checks = LoadChecks(tables, info, self.inputs, self.scorer)
        self.executor_notes: list[str] = []  # for each graph, what runs it and why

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
        device = choose_device(device)
        on_gpu = device != "cpu"
        if on_gpu:
            _check_for_gpu(folder, info, options)
        tables = open_with_options(folder, device, options)
        choices = Choices(folder, info, options.dense_executor, gpu=on_gpu)
        if info.named is not None:
            engine = cls(tables, info, load_named(folder, tables, info.named, options, choices))
        else:
            engine = cls(tables, info)
            engine._open_executors(folder, options, choices)
            engine.checks.run(folder, options, choices)
        engine.executor_notes = list(choices.notes.values())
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

    def _open_executors(self, folder: Path, options: EngineOptions, choices: Choices) -> None:
        tables, scorer, shared = self.tables, self.scorer, self.inputs.shared
        if self.info.has_dense_part:
            layouts = {packed.EMBEDDINGS: tables.layout}
            scorer.executor = open_executor(folder / DENSE_GRAPH, tables, layouts, options, choices)
            if shared is not None:
                per_request = per_request_inputs(self.info)
                scorer.shared_executor = open_executor(
                    folder / SHARED_GRAPH, tables, shared.layouts, options, choices, per_request
                )

    def _predict(self, tensors: Mapping[str, ArrayLike]) -> Floats:
        (result,) = self.scorer.score([self.inputs.check(tensors)]).results
        if isinstance(result, Error):
            raise result
        return result


def _check_for_gpu(folder: Path, info: ModelInfo, options: EngineOptions) -> None:
    """Refuse a model that no GPU runs, and options that would have no effect on this one."""
    if info.dense_dtype == "int8":
        raise DeviceError(
            f"{folder} has an int8 dense part, which runs only on a CPU; use --device cpu, or "
            "convert it without --dense-dtype"
        )
    if options.dense_fp16 or options.dense_mode != "synchronised":
        if info.named is not None:
            raise InputError(
                "dense_fp16 and dense_mode are for packed models, and this one is named"
            )
        if options.dense_executor == "compiled":
            raise InputError(
                "dense_fp16 and dense_mode are for ONNX Runtime, and dense_executor is compiled"
            )
