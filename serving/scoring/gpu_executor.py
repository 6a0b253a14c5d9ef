"""What every dense executor on a GPU does: it moves the host's inputs there, and scores back."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from embedding_backend.base.arrays import Array, Floats
from embedding_backend.gpu.batch import padded_size
from embedding_backend.gpu.device import Gpu
from serving.protocol.packed import SCORE


class _Buffer:
    """A tensor on the GPU, and its pinned twin on the host."""

    def __init__(self, gpu: Gpu, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        size, kind = math.prod(shape), getattr(torch, dtype.name)
        self.host = gpu.pinned(size, kind)[:size].view(shape).zero_()
        self.device = gpu.zeros(size, kind)[:size].view(shape)
        self.host_array: Array = self.host.numpy()


class GpuExecutor(ABC):
    """A `DenseExecutor` on a GPU, which a subclass completes with `launch`."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        # By name and padded number of rows. They never move, so that CUDA graphs can be replayed.
        self._buffers: dict[tuple[str, int], _Buffer] = {}

    @abstractmethod
    def launch(self, rows: int, inputs: Mapping[str, Tensor], scores: Tensor) -> None:
        """Fill the first `rows` of `scores` from the graph's inputs, in order with the stream.

        Every tensor's rows, or requests, are padded to a power of two, and it rarely moves. The
        padding of pooled vectors holds anything. That of other inputs repeats their last row.
        """

    def run(self, rows: int, inputs: Mapping[str, Array], vectors: Mapping[str, Tensor]) -> Floats:
        uploaded = {name: self._to_device(name, values) for name, values in inputs.items()}
        scores = self._buffer(SCORE, (rows, 1), np.dtype(np.float32))
        self.launch(rows, {**uploaded, **vectors}, scores.device)
        scores.host.copy_(scores.device, non_blocking=True)
        return scores.host_array[:rows]

    def _to_device(self, name: str, values: Array) -> Tensor:
        buffer = self._buffer(name, values.shape, values.dtype)
        buffer.host_array[: len(values)] = values
        # What an earlier batch left there could name a request that this one does not have.
        buffer.host_array[len(values) :] = values[-1]
        return buffer.device.copy_(buffer.host, non_blocking=True)

    def _buffer(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> _Buffer:
        rows = padded_size(shape[0])
        if (name, rows) not in self._buffers:
            self._buffers[name, rows] = _Buffer(self.gpu, (rows, *shape[1:]), dtype)
        return self._buffers[name, rows]
