"""Scoring on a GPU: the dense part reads the pooled vectors where the lookup left them."""

import time
from typing import Protocol

import torch
from torch import Tensor

from embedding_backend.arrays import Floats
from embedding_backend.bags import Bags
from embedding_backend.gpu.lookup import GpuLookup
from embedding_backend.tables import Tables
from serving.gpu_dense import OnnxOnDevice, cuda_session
from serving.half_precision import with_fp16_products
from serving.model_folder import DENSE_GRAPH
from serving.scorer import StageSeconds


class DevicePart(Protocol):
    def __call__(self, rows: int, dense: Tensor, embeddings: Tensor, scores: Tensor) -> None:
        """Fill the first `rows` of `scores`, in order with the card's stream.

        All three tensors have a power-of-two number of rows, and rarely move.
        """


class GpuScorer:
    """The GPU runs behind the host, so `seconds.dense` includes waiting for the lookup."""

    def __init__(self, tables: Tables, part: DevicePart) -> None:
        assert isinstance(tables.lookup, GpuLookup)
        self._tables, self._lookup, self._part = tables, tables.lookup, part
        self._buffers: dict[int, tuple[Tensor, ...]] = {}
        self.seconds = StageSeconds()

    def __call__(self, dense: Floats, bags: Bags, *, record: bool = True) -> Floats:
        start, rows = time.perf_counter(), bags.rows
        with self._tables.lock:
            with self._lookup.pooled(self._tables.layout, bags, record=record) as embeddings:
                pooled = time.perf_counter()
                host_in, device_in, device_out, host_out = self._room(
                    len(embeddings), dense.shape[1]
                )
                host_in.numpy()[:rows] = dense
                device_in.copy_(host_in, non_blocking=True)
                self._part(rows, device_in, embeddings, device_out)
                host_out.copy_(device_out, non_blocking=True)
            scores: Floats = host_out.numpy()[:rows].copy()
        if record:
            self.seconds.lookup += pooled - start
            self.seconds.dense += time.perf_counter() - pooled
        return scores

    def _room(self, rows: int, columns: int) -> tuple[Tensor, ...]:
        if rows not in self._buffers:
            card = self._lookup.card
            self._buffers[rows] = tuple(
                allocate(rows * width, torch.float32)[: rows * width].view(rows, width).zero_()
                for allocate, width in (
                    *((card.pinned, columns), (card.zeros, columns)),
                    *((card.zeros, 1), (card.pinned, 1)),
                )
            )
        return self._buffers[rows]


def gpu_scorer(tables: Tables, mode: str, *, fp16: bool) -> GpuScorer:
    assert isinstance(tables.lookup, GpuLookup)
    card, graph = tables.lookup.card, tables.store.folder / DENSE_GRAPH
    session = cuda_session(with_fp16_products(graph) if fp16 else graph, card, mode)
    return GpuScorer(tables, OnnxOnDevice(session, card, mode))
