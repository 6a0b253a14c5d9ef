"""Loading a named model's graphs on a device, and warming them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numpy as np

from embedding_backend.base.errors import DeviceError, Error, FormatError, InputError, StoreError
from embedding_backend.tables import Tables
from serving.protocol.named import Tensors, rows_of, take_rows
from serving.protocol.options import EngineOptions
from serving.repository.layout import DENSE_GRAPH
from serving.repository.named_info import INDEX_GRAPH, NamedInfo, StageInfo
from serving.scoring.choices import Choices
from serving.scoring.compiled import CompiledGraph
from serving.scoring.load_checks import FP16_TOLERANCE, TOLERANCE
from serving.scoring.named_graphs import Graph, GraphFailure
from serving.scoring.named_lookups import PlannedLookup
from serving.scoring.named_scorer import NamedScorer
from serving.scoring.named_stage import Route, Stage
from serving.scoring.onnx_cpu import CPU_PROVIDER, open_session

_WARM_ROWS = (1, 256)
_CHECKED_ROWS = 23  # which fills no block of rows evenly


def load_named(
    folder: Path, tables: Tables, info: NamedInfo, options: EngineOptions, choices: Choices
) -> NamedScorer:
    """Load and warm a version. On a GPU, the dense graphs run there, and must match the CPU's."""
    strings = None
    if info.encodings:
        from serving.scoring.named_strings import StringInputs  # Other models skip its kernels.

        strings = StringInputs(folder, info)

    def open_scorer(open_dense: Callable[[Path], Any], threads: int | None) -> NamedScorer:
        def stage(own: StageInfo) -> Stage:
            return Stage(
                Graph(open_session(folder / own.index, 1, [CPU_PROVIDER])) if own.index else None,
                [PlannedLookup(item, tables.schema, info.wrap_rows) for item in own.lookups],
                Graph(open_dense(folder / own.dense)) if own.dense else None,
            )

        whole = stage(StageInfo(INDEX_GRAPH, info.lookups, DENSE_GRAPH))
        if choices.plans:
            whole = _compiled(whole, folder, tables, info, options.threads, choices)
        shared = Route(stage(info.shared.rows), stage(info.shared.once)) if info.shared else None
        return NamedScorer(tables, info, Route(whole), shared, threads, strings)

    threads, gpu = options.threads, tables.gpu
    scorer = open_scorer(lambda path: open_session(path, threads, [CPU_PROVIDER]), threads)
    expected = _warm_up(scorer, folder)
    if gpu is None or gpu.device.type == "cpu":  # The latter is the interpreter.
        return scorer
    if options.dense_fp16 or options.dense_mode != "synchronised":
        raise InputError("dense_fp16 and dense_mode are for packed models, and this one is named")

    from serving.scoring.onnx_cuda import cuda_session  # Only now, since it imports torch.

    scorer = open_scorer(lambda path: cuda_session(path, gpu, "synchronised"), None)
    in_fp16 = any(table.dtype == "fp16" for table in tables.schema.tables)
    tolerance = FP16_TOLERANCE if in_fp16 else TOLERANCE
    for outputs, on_cpu in zip(_warm_up(scorer, folder), expected, strict=True):
        for name, output in outputs.items():
            if output.dtype.kind == "f" and not np.allclose(
                output, on_cpu[name], tolerance, tolerance, equal_nan=True
            ):
                raise DeviceError(
                    f"{tables.device} failed the check at load: its output {name} differs from the "
                    f"CPU's by over {tolerance:.0e}. Serve it on the CPU"
                )
    return scorer


def _compiled(
    stage: Stage, folder: Path, tables: Tables, info: NamedInfo, threads: int, choices: Choices
) -> Stage:
    """Compile each graph of a stage that can be, and check it on the version's example."""
    example = info.graph_signature.restore(info.example)
    request = take_rows(example, np.arange(_CHECKED_ROWS) % rows_of(example))

    def choose(name: str, reference: Any, values: Tensors) -> Graph | CompiledGraph:
        if plans := choices.plans.get(name):
            compiled = CompiledGraph(plans.rows, reference, threads)
            if (cause := compiled.difference(values, TOLERANCE)) is None:
                return compiled
            choices.reject(name, cause)
        return cast(Graph, reference)

    try:
        indices = stage.indices(request)
        pooled = tables.pool_many(stage.bags(indices), dry_run=True).vectors
        dense = choose(DENSE_GRAPH, stage.dense, stage.dense_inputs(request, indices, pooled))
        return Stage(choose(INDEX_GRAPH, stage.index, request), stage.lookups, dense)
    except GraphFailure as failure:
        raise FormatError(f"{folder} fails on its own example, in {failure}") from failure


def _warm_up(scorer: NamedScorer, folder: Path) -> list[Tensors]:
    """Score the version's example: at several sizes if it is batched, and as a shared call."""
    signature, requests = scorer.signature, [scorer.example]
    if signature.batched:
        rows = rows_of(scorer.example)
        requests = [take_rows(scorer.example, np.arange(size) % rows) for size in _WARM_ROWS]
    outputs = []
    for request in requests:
        (result,) = scorer.score([request], dry_run=True).results
        if isinstance(result, StoreError):
            raise result
        if isinstance(result, Error):
            raise FormatError(f"{folder} fails on its own example: {result}")
        outputs.append(result.outputs)
    if signature.shared:  # The graph need not accept one row's values beside another's.
        (result,) = scorer.score([signature.as_shared_call(request)], dry_run=True).results
        outputs.append({} if isinstance(result, Error) else result.outputs)
    return outputs
