"""Loading a named model's graphs on a device, and warming them."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from embedding_backend.base.errors import Error, FormatError, StoreError
from embedding_backend.tables import Tables
from serving.protocol.named import Tensors, rows_of, take_rows
from serving.protocol.options import EngineOptions
from serving.repository.layout import DENSE_GRAPH
from serving.repository.named_info import INDEX_GRAPH, NamedInfo, StageInfo
from serving.scoring.choices import Choices
from serving.scoring.compiled import UNEVEN_ROWS, CompiledGraph
from serving.scoring.load_checks import TOLERANCE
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

    def open_stage(own: StageInfo, open_dense: Callable[[Path], Any]) -> Stage:
        return Stage(
            Graph(open_session(folder / own.index, 1, [CPU_PROVIDER])) if own.index else None,
            [PlannedLookup(item, tables.schema, info.wrap_rows) for item in own.lookups],
            Graph(open_dense(folder / own.dense)) if own.dense else None,
        )

    def open_shared(open_dense: Callable[[Path], Any]) -> Route | None:
        if info.shared is None:
            return None
        return Route(*(open_stage(own, open_dense) for own in (info.shared.rows, info.shared.once)))

    def on_cpu(graph: Path) -> Any:
        return open_session(graph, options.threads, [CPU_PROVIDER])

    whole = open_stage(StageInfo(INDEX_GRAPH, info.lookups, DENSE_GRAPH), on_cpu)
    if choices.plans:
        whole = _compiled(whole, folder, tables, info, options.threads, choices)
    reference = NamedScorer(
        tables, info, Route(whole), open_shared(on_cpu), options.threads, strings
    )
    expected = _warm_up(reference, folder)
    if tables.gpu is None:
        return reference

    from serving.scoring import named_gpu, named_pipelines  # Only now, since they import torch.

    if plans := choices.plans.get(DENSE_GRAPH):
        example, shared = _checked_rows(info), None
        whole = named_pipelines.with_pipeline(whole, plans, tables, example)
        if whole.for_pipeline(_CHECKED_ROWS, example, whole.indices(example)) is None:
            choices.reject(DENSE_GRAPH, UNEVEN_ROWS)  # This raises, as kernels were asked for.
        if info.signature.shared and whole.index:
            shared = named_pipelines.shared_route(folder, tables, info, whole.index, example)
    else:
        on_gpu = named_gpu.cuda_opener(tables.gpu)
        whole = replace(whole, dense=Graph(on_gpu(folder / DENSE_GRAPH)))
        shared = open_shared(on_gpu)
    scorer = NamedScorer(tables, info, Route(whole), shared, None, strings)
    named_gpu.compare(tables, _warm_up(scorer, folder), expected, compiled=plans is not None)
    if info.signature.batched:
        checked_against = reference if plans else None
        named_gpu.warm_up(scorer, tables, _checked_rows(info), options.warm_rows, checked_against)
    return scorer


def _checked_rows(info: NamedInfo) -> Tensors:
    example = info.graph_signature.restore(info.example)
    return take_rows(example, np.arange(_CHECKED_ROWS) % rows_of(example))


def _compiled(
    stage: Stage, folder: Path, tables: Tables, info: NamedInfo, threads: int, choices: Choices
) -> Stage:
    """Compile each graph of a stage that is planned for the CPU, and check it on the example."""
    request = _checked_rows(info)

    def choose(name: str, reference: Any, values: Tensors) -> Graph | CompiledGraph:
        if plans := choices.plans.get(name):
            compiled = CompiledGraph(plans.rows, reference, threads)
            if (cause := compiled.difference(values, TOLERANCE)) is None:
                return compiled
            choices.reject(name, cause)
        return cast(Graph, reference)

    try:
        indices, dense = stage.indices(request), stage.dense
        if tables.gpu is None:
            pooled = tables.pool_many(stage.bags(indices), dry_run=True).vectors
            dense = choose(DENSE_GRAPH, dense, stage.dense_inputs(request, indices, pooled))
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
