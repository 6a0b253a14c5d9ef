"""The staged miss path: one sync per batch, and the CPU gathers the rows. It suits any source."""

import itertools
from functools import partial

import numpy as np
import torch

from embedding_backend.base.threads import run_together
from embedding_backend.cache.host_kernels import copy_rows
from embedding_backend.gpu.batch import DeviceIds, padded_size
from embedding_backend.gpu.cache import VECTOR_BYTES
from embedding_backend.gpu.common import DISTINCT, HEADER_WORDS
from embedding_backend.gpu.device import Gpu
from embedding_backend.store.base import UNKNOWN, BaseStore, RowSource

PIECE_BYTES = 1 << 20  # A thread gathers so much and sends it, while others gather more.


class StagedMisses:
    """Gathers missed rows from `source` into a pinned buffer, and copies them to the GPU.

    With `priorities`, each row's priority goes with it.
    """

    def __init__(
        self, gpu: Gpu, store: BaseStore, source: RowSource, threads: int, *, priorities: bool
    ) -> None:
        self._gpu = gpu
        self._store = store
        self._threads = threads
        self._priorities = priorities
        self.source = source
        self._header = gpu.pinned(HEADER_WORDS, torch.int64)
        self._host, self._device = gpu.pinned(0, torch.uint8), gpu.zeros(0, torch.uint8)

    def fetch(self, batch: DeviceIds) -> None:
        """Wait for the probe, then send the rows that it wants, and say where they are."""
        scratch = batch.scratch
        self._header.copy_(batch.header, non_blocking=True)
        self._gpu.synchronize()
        count = int(self._header.numpy()[DISTINCT.value])
        wanted = scratch.wanted.numpy()[: 2 * count].reshape(count, 2)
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
            self._host, self._device = (
                self._gpu.pinned(capacity, torch.uint8),
                self._gpu.zeros(capacity, torch.uint8),
            )
        targets = self._host.data_ptr() + starts

        def send(first: int, stop: int) -> None:
            copy_rows(sources[first:stop], targets[first:stop], sizes[first:stop])
            piece = slice(int(starts[first]), int(ends[stop - 1]))
            with self._gpu.active():
                self._device[piece].copy_(self._host[piece], non_blocking=True)

        pieces = min(count, 1 + total // PIECE_BYTES)
        edges = [count * number // pieces for number in range(pieces + 1)]
        run_together([partial(send, *edge) for edge in itertools.pairwise(edges)], self._threads)
        # The list has been read, so its pinned buffer can carry the answers back.
        wanted[:, 0] = np.where(known, self._device.data_ptr() + starts, UNKNOWN)
        if self._priorities:
            wanted[:, 1] = self._store.priorities(tables, ids)
        scratch.found[: 2 * count].copy_(scratch.wanted[: 2 * count], non_blocking=True)
