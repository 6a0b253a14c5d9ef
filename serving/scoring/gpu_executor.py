"""What every dense executor on a GPU does: it moves dense values there, and scores back."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import torch
from torch import Tensor

from embedding_backend.base.arrays import Array, Floats
from embedding_backend.gpu.device import Gpu
from serving.protocol.packed import DENSE, EMBEDDINGS


class _Buffer:
    """A float32 matrix on the GPU, and its pinned twin on the host."""

    def __init__(self, gpu: Gpu, rows: int, columns: int) -> None:
        size = rows * columns
        self.host = gpu.pinned(size, torch.float32)[:size].view(rows, columns).zero_()
        self.device = gpu.zeros(size, torch.float32)[:size].view(rows, columns)
        self.host_array: Floats = self.host.numpy()


class GpuExecutor(ABC):
    """A `DenseExecutor` on a GPU, which a subclass completes with `launch`."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        # By padded number of rows. They never move, so that CUDA graphs can be replayed.
        self._dense: dict[int, _Buffer] = {}
        self._scores: dict[int, _Buffer] = {}

    @abstractmethod
    def launch(self, rows: int, dense: Tensor, embeddings: Tensor, scores: Tensor) -> None:
        """Fill the first `rows` of `scores`, in order with the GPU's stream.

        All three tensors have a padded number of rows, which is a power of two, and rarely move.
        """

    def run(self, rows: int, inputs: Mapping[str, Array], vectors: Mapping[str, Tensor]) -> Floats:
        embeddings = vectors[EMBEDDINGS]
        padded_rows = len(embeddings)
        if padded_rows not in self._scores:
            self._dense[padded_rows] = _Buffer(self.gpu, padded_rows, inputs[DENSE].shape[1])
            self._scores[padded_rows] = _Buffer(self.gpu, padded_rows, 1)
        dense, scores = self._dense[padded_rows], self._scores[padded_rows]
        dense.host_array[:rows] = inputs[DENSE]
        dense.device.copy_(dense.host, non_blocking=True)
        self.launch(rows, dense.device, embeddings, scores.device)
        scores.host.copy_(scores.device, non_blocking=True)
        return scores.host_array[:rows]
