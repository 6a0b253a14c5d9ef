"""The choice of a dense executor for a packed model's graph and a device."""

from collections.abc import Collection, Mapping
from pathlib import Path

from embedding_backend.bags import FeatureLayout
from embedding_backend.tables import Tables
from serving.protocol.options import EngineOptions
from serving.scoring.choices import Choices
from serving.scoring.compiled import CompiledExecutor
from serving.scoring.dense import Executor
from serving.scoring.onnx_cpu import OnnxCpuExecutor


def open_executor(
    graph: Path,
    tables: Tables,
    layouts: Mapping[str, FeatureLayout],
    options: EngineOptions,
    choices: Choices,
    per_request: Collection[str] = (),
) -> Executor:
    """Load a dense graph on the tables' device. `layouts` are those of its inputs of vectors.

    `per_request` names the inputs that have a row for each request, in the graph for shared calls.
    """
    plans = choices.plans.get(graph.name)
    if tables.gpu is None:
        if plans:
            return CompiledExecutor(plans, options.threads)
        return OnnxCpuExecutor(graph, options.threads, per_request)

    # Only now, since these import torch.
    from serving.scoring.compiled_gpu import CompiledGpuExecutor
    from serving.scoring.onnx_cuda import open_cuda_executor

    if plans:
        lookups = {name: (layout, 1) for name, layout in layouts.items()}
        return CompiledGpuExecutor(plans, tables, lookups, per_request)
    return open_cuda_executor(graph, tables.gpu, options, per_request)
