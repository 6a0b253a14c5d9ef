"""The staged miss path: one sync per batch, and the CPU gathers the rows. It suits any source."""

import numpy as np
import torch

from embedding_backend.cache.host_kernels import copy_rows
from embedding_backend.gpu.cache import VECTOR_BYTES
from embedding_backend.gpu.common import DISTINCT, HEADER_WORDS
from embedding_backend.gpu.device import Gpu
from embedding_backend.gpu.workspace import Workspace, padded_size
from embedding_backend.store.base import UNKNOWN, BaseStore, RowSource


class StagedMisses:
    """Gathers missed rows from `source` into a pinned buffer, and copies them to the GPU.

    With `priorities`, each row's priority goes with it.
    """

    def __init__(self, gpu: Gpu, store: BaseStore, source: RowSource, *, priorities: bool) -> None:
        self._gpu = gpu
        self._store = store
        self._priorities = priorities
        self.source = source
        self._header = gpu.pinned(HEADER_WORDS, torch.int64)
        self._host, self._device = gpu.pinned(0, torch.uint8), gpu.zeros(0, torch.uint8)

    def fetch(self, workspace: Workspace) -> None:
        """Wait for the probe, then send the rows it wants and fill `workspace.found`."""
        self._header.copy_(workspace.header, non_blocking=True)
        self._gpu.synchronize()
        count = int(self._header.numpy()[DISTINCT.value])
        wanted = workspace.wanted.numpy()[: 2 * count].reshape(count, 2)
        tables, ids = wanted[:, 0].astype(np.int32), wanted[:, 1].copy()
        sources = self.source.locate(tables, ids)
        if not count:
            return
        known = sources != UNKNOWN
        sizes = np.where(known, self._store.extents["row_bytes"][tables], 0)
        aligned_sizes = (sizes + (VECTOR_BYTES - 1)) & -VECTOR_BYTES  # rounded up to a multiple
        ends = aligned_sizes.cumsum()
        starts = ends - aligned_sizes
        total = int(ends[-1])
        if total > len(self._host):
            capacity = padded_size(total)
            self._host = self._gpu.pinned(capacity, torch.uint8)
            self._device = self._gpu.zeros(capacity, torch.uint8)
        copy_rows(sources, self._host.data_ptr() + starts, sizes)
        # The list has been read, so its pinned buffer can carry the answers back.
        wanted[:, 0] = np.where(known, self._device.data_ptr() + starts, UNKNOWN)
        if self._priorities:
            wanted[:, 1] = self._store.priorities(tables, ids)
        self._device[:total].copy_(self._host[:total], non_blocking=True)
        workspace.found[: 2 * count].copy_(workspace.wanted[: 2 * count], non_blocking=True)
