"""The overlay on the device. Kernels find it through `descriptor`, which never moves.

Every call to the GPU is made under the lookup's lock and on its stream, so none can fall into a
graph that is being recorded. Rows go up in small pieces, with batches running in between.
"""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from embedding_backend.base.arrays import Array
from embedding_backend.base.errors import DeviceError
from embedding_backend.gpu.common import EXTENT_WORDS, OVERLAY_HEAD
from embedding_backend.gpu.device import Gpu
from embedding_backend.store.overlay import Overlay, Patch

_PIECE_BYTES = 4 << 20
_PAUSE_SECONDS = 0.0005  # locks are not fair, so a waiting batch needs a moment to take its turn


@dataclass(frozen=True)
class _DevicePatch:
    rows: Tensor
    index: Tensor


class DeviceOverlay:
    """A copy of each patch in GPU memory, and the descriptor that says where they are."""

    def __init__(self, gpu: Gpu, tables: int) -> None:
        self._gpu = gpu
        self.descriptor = gpu.zeros(OVERLAY_HEAD.value + tables * EXTENT_WORDS.value, torch.int64)
        self._copies: dict[Patch, _DevicePatch] = {}

    def prepare_overlay(self, overlay: Overlay, lock: threading.Lock) -> Callable[[], None]:
        """Upload the patches that are new. Returns a function that swaps them in, under `lock`."""
        try:
            copies = {
                patch: self._copies.get(patch)
                or _DevicePatch(self._upload(patch.rows, lock), self._upload(patch.index, lock))
                for patch in overlay.patches.values()
            }
        except torch.cuda.OutOfMemoryError as error:
            raise DeviceError(
                f"the deltas' {overlay.bytes:,} bytes do not fit in the memory of "
                f"{self._gpu.name}; fold them into a version with `ctrserve compact`"
            ) from error
        addresses = {
            number: (copies[patch].rows.data_ptr(), copies[patch].index.data_ptr())
            for number, patch in overlay.patches.items()
        }
        head = np.full(OVERLAY_HEAD.value, len(copies), np.int64)
        words = np.concatenate([head, overlay.extents(addresses).view(np.int64)])

        def swap() -> None:
            with self._gpu.active():
                self.descriptor.copy_(torch.from_numpy(words))
                self._gpu.synchronize()  # only then is nothing reading the old rows
                self._copies = copies
                self._gpu.release_unused()

        return swap

    def _upload(self, array: Array, lock: threading.Lock) -> Tensor:
        source = torch.from_numpy(array.reshape(-1).view(np.uint8))
        with lock, self._gpu.active():
            target = self._gpu.zeros(len(source), torch.uint8)
        for start in range(0, len(source), _PIECE_BYTES):
            time.sleep(_PAUSE_SECONDS)
            with lock, self._gpu.active():
                target[start : start + _PIECE_BYTES].copy_(source[start : start + _PIECE_BYTES])
        return target
