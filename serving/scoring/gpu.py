"""Scoring on a GPU: the dense part reads the pooled vectors where the lookup left them."""

import time
from typing import Protocol

import torch
from torch import Tensor

from embedding_backend.bags import Bags
from embedding_backend.base.arrays import Floats
from embedding_backend.gpu.device import Gpu
from embedding_backend.gpu.lookup import GpuLookup
from embedding_backend.gpu.workspace import bucket
from embedding_backend.tables import Tables
from serving.repository.layout import DENSE_GRAPH
from serving.scoring.onnx_cuda import OnnxOnDevice, cuda_session
from serving.scoring.onnx_edits import with_fp16_products
from serving.scoring.scorer import StageSeconds


class DevicePart(Protocol):
    def __call__(self, rows: int, dense: Tensor, embeddings: Tensor, scores: Tensor) -> None:
        """Fill the first `rows` of `scores`, in order with the GPU's stream.

        All three tensors have a power-of-two number of rows, and rarely move.
        """


class _Mirror:
    """A float32 matrix on the device, and its pinned twin on the host."""

    def __init__(self, gpu: Gpu, rows: int, columns: int) -> None:
        self.host, self.device = (
            allocate(rows * columns, torch.float32)[: rows * columns].view(rows, columns).zero_()
            for allocate in (gpu.pinned, gpu.zeros)
        )
        self.array: Floats = self.host.numpy()


class GpuScorer:
    """The GPU runs behind the host, so `seconds.dense` includes waiting for the lookup."""

    def __init__(self, tables: Tables, part: DevicePart) -> None:
        assert isinstance(tables.lookup, GpuLookup)
        self._tables, self._lookup, self._part = tables, tables.lookup, part
        self._buffers: dict[int, tuple[_Mirror, _Mirror]] = {}
        self.seconds, self.delta = StageSeconds(), 0

    def __call__(self, dense: Floats, bags: Bags, *, record: bool = True) -> Floats:
        start, rows = time.perf_counter(), bags.rows
        room = bucket(rows)
        with self._tables.lock:
            self.delta = self._tables.delta
            with self._lookup.pooled(self._tables.layout, bags, record=record) as embeddings:
                pooled = time.perf_counter()
                if room not in self._buffers:
                    gpu = self._lookup.gpu
                    self._buffers[room] = (
                        _Mirror(gpu, room, dense.shape[1]),
                        _Mirror(gpu, room, 1),
                    )
                inputs, outputs = self._buffers[room]
                inputs.array[:rows] = dense
                inputs.device.copy_(inputs.host, non_blocking=True)
                self._part(rows, inputs.device, embeddings, outputs.device)
                outputs.host.copy_(outputs.device, non_blocking=True)
            scores = outputs.array[:rows].copy()
        if record:
            self.seconds.add(start, pooled)
        return scores


def gpu_scorer(tables: Tables, mode: str, *, fp16: bool) -> GpuScorer:
    assert isinstance(tables.lookup, GpuLookup)
    gpu, graph = tables.lookup.gpu, tables.store.folder / DENSE_GRAPH
    session = cuda_session(with_fp16_products(graph) if fp16 else graph, gpu, mode)
    return GpuScorer(tables, OnnxOnDevice(session, gpu, mode))
