"""The choice of a dense executor for a graph and a device."""

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from serving.protocol.options import EngineOptions
from serving.scoring.choices import Choices
from serving.scoring.compiled import CompiledExecutor
from serving.scoring.dense import DenseExecutor
from serving.scoring.onnx_cpu import OnnxCpuExecutor

if TYPE_CHECKING:
    from embedding_backend.gpu.device import Gpu


def open_executor(
    graph: Path,
    gpu: "Gpu | None",
    options: EngineOptions,
    choices: Choices,
    per_request: Collection[str] = (),
) -> DenseExecutor:
    """Load a dense graph on a GPU, or with none on the CPU.

    `per_request` names the inputs that have a row for each request, in the graph for shared calls.
    """
    if gpu is None:
        if plans := choices.plans.get(graph.name):
            return CompiledExecutor(plans, options.threads)
        return OnnxCpuExecutor(graph, options.threads, per_request)

    from serving.scoring.onnx_cuda import open_cuda_executor  # Only now, since it imports torch.

    return open_cuda_executor(graph, gpu, options, per_request)
