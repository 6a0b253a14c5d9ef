"""The time from host ids to host scores, for a Terabyte-size DLRM on a GPU."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch import Tensor

from embedding_backend.base.arrays import Int64s
from embedding_backend.gpu.device import Gpu
from embedding_backend.tables import Tables
from loadtests.fixtures.models import random_weights
from serving.convert.graph import build_graph
from serving.convert.reference import transformed
from serving.convert.weights import DenseWeights, Linear
from serving.protocol.options import DENSE_MODES, EngineOptions
from serving.protocol.packed import DENSE, EMBEDDINGS
from serving.repository.layout import ModelInfo
from serving.scoring.engine import Engine
from serving.scoring.gpu_executor import GpuExecutor
from serving.scoring.load_checks import TOLERANCE
from serving.scoring.onnx_cpu import OnnxCpuExecutor
from serving.scoring.onnx_cuda import CUDA_PROVIDER, open_cuda_executor

ROWS, REQUESTS = 256, 1000
BOTTOM, TOP = (13, 512, 256, 128), (1024, 1024, 512, 256, 1)


class TorchCopy(GpuExecutor):
    """A dot-product DLRM in float32 torch, as one CUDA graph.

    It stands in for ONNX Runtime where that has no CUDA provider.
    """

    def __init__(self, gpu: Gpu, weights: DenseWeights, transform: str) -> None:
        super().__init__(gpu)
        self._transform = transform
        self._width = weights.width
        vectors = math.isqrt(2 * (weights.top[0].weight.shape[1] - weights.width)) + 1
        row, column = np.triu_indices(vectors, 1)
        with gpu.active():
            self._pairs = torch.tensor(row * vectors + column, device=gpu.device)
            self._bottom = self._upload(weights.bottom)
            self._top = self._upload(weights.top)
        self._graphs: dict[tuple[int, int], Callable[[], None]] = {}

    def _upload(self, layers: Sequence[Linear]) -> list[tuple[Tensor, Tensor]]:
        """Return each layer's bias and transposed weight, on the GPU."""
        device = self.gpu.device
        return [
            (
                torch.tensor(layer.bias, device=device),
                torch.tensor(layer.weight.T.copy(), device=device),
            )
            for layer in layers
        ]

    def _forward(self, dense: Tensor, embeddings: Tensor, scores: Tensor) -> None:
        x = transformed(dense, self._transform)
        for bias, weight in self._bottom:
            x = (x @ weight).add_(bias).relu_()
        vectors = torch.cat([x, embeddings], dim=1).view(len(x), -1, self._width)
        products = (vectors @ vectors.transpose(1, 2)).flatten(1)
        x = torch.cat([x, products.index_select(1, self._pairs)], dim=1)
        for bias, weight in self._top[:-1]:
            x = (x @ weight).add_(bias).relu_()
        torch.sigmoid(torch.addmm(self._top[-1][0], x, self._top[-1][1]), out=scores)

    def launch(self, rows: int, inputs: Mapping[str, Tensor], scores: Tensor) -> None:
        dense, embeddings = inputs[DENSE], inputs[EMBEDDINGS]
        key = (scores.data_ptr(), embeddings.data_ptr())
        if key not in self._graphs:
            self._forward(dense, embeddings, scores)
            self._graphs[key] = self.gpu.capture(lambda: self._forward(dense, embeddings, scores))
        self._graphs[key]()


def latency(
    opened: Callable[..., Tables], ids: Int64s, scratch: Path
) -> Iterator[Sequence[object]]:
    """Yield the report's rows: the p50 and p99 of a request, for each cache and dense executor."""
    weights = random_weights(BOTTOM, ids.shape[1], TOP)
    graph = scratch / "dense.onnx"
    graph.write_bytes(build_graph(weights, ids.shape[1], "log1p").SerializeToString())
    dense = np.random.default_rng(0).integers(0, 100, (ROWS, BOTTOM[0])).astype(np.float32)
    for label, cache, options in (
        ("all rows cached", "100%", {}),
        ("10% cached, zero-copy", "10%", {"misses": "zero-copy"}),
        ("10% cached, staged", "10%", {"misses": "staged"}),
        ("10% cached, staged, no graphs", "10%", {"misses": "staged", "cuda_graphs": False}),
    ):
        tables = opened(cache, **options)
        for number, (name, part) in enumerate(_dense_parts(tables, weights, graph)):
            engine = Engine(tables, ModelInfo(BOTTOM[0], "log1p", "score"), part)
            engine.checks.compare_with(OnnxCpuExecutor(graph, 1), TOLERANCE)
            seconds = []
            for request in range(number * REQUESTS, (number + 1) * REQUESTS):
                first = request * ROWS % len(ids)
                start = time.perf_counter()
                engine.predict(dense, ids[first : first + ROWS])
                seconds.append(time.perf_counter() - start)
            p50, p99 = np.percentile(seconds, [50, 99]) * 1e6
            yield label, name, f"{p50:,.0f} µs", f"{p99:,.0f} µs"


def _dense_parts(
    tables: Tables, weights: DenseWeights, graph: Path
) -> Iterator[tuple[str, GpuExecutor]]:
    """Yield the name and the executor of each way in which this machine can run the dense part."""
    gpu = tables.gpu
    assert gpu is not None
    if CUDA_PROVIDER not in onnxruntime.get_available_providers():
        yield "a torch copy (no CUDA provider here)", TorchCopy(gpu, weights, "log1p")
        return
    for mode in DENSE_MODES:
        yield (
            f"ONNX Runtime, {mode}",
            open_cuda_executor(graph, gpu, EngineOptions(dense_mode=mode)),
        )
