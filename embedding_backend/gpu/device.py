"""Everything that needs a real GPU: its memory, one stream, pinned host memory and graphs."""

import mmap
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from embedding_backend.base.arrays import Array
from embedding_backend.base.errors import DeviceError

_PORTABLE_AND_MAPPED = 3  # cudaHostRegister's flags

_cuda: Any = torch.cuda  # largely untyped


class Gpu:
    def __init__(self, device: str) -> None:
        self.device = torch.device(device)
        self.stream = _cuda.Stream(self.device)
        self._reply_sent = _cuda.Event()

    @property
    def name(self) -> str:
        return torch.cuda.get_device_name(self.device)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Within it, torch and Triton use this GPU and its stream, from any thread."""
        previous = torch.cuda.current_stream(torch.cuda.current_device())
        torch.cuda.set_stream(self.stream)  # several times quicker than torch's own context
        try:
            yield
        finally:
            torch.cuda.set_stream(previous)

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0]

    def zeros(self, count: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(max(1, count), dtype=dtype, device=self.device)

    def release_unused(self) -> None:
        """Give freed memory back to the GPU; torch would keep it from other processes."""
        torch.cuda.empty_cache()

    def pinned(self, count: int, dtype: torch.dtype) -> Tensor:
        """A host buffer for asynchronous copies, which kernels can also address."""
        return torch.empty(max(1, count), dtype=dtype, pin_memory=True)

    def pinned_copy(self, array: Array) -> Array:
        """A table's bytes where kernels can read them. Torch would round up to a power of two."""
        mapping = mmap.mmap(-1, array.nbytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
        copy = np.frombuffer(mapping, np.uint8)
        copy[:] = array.reshape(-1).view(np.uint8)
        status = _cuda.cudart().cudaHostRegister(
            copy.ctypes.data, copy.nbytes, _PORTABLE_AND_MAPPED
        )
        if int(status):
            raise DeviceError(
                f"CUDA could not pin {copy.nbytes:,} bytes of host memory ({status}); "
                "set misses=staged"
            )
        weakref.finalize(copy, _unpin, self.stream, copy.ctypes.data, mapping).atexit = False
        return copy

    def capture(self, launches: Callable[[], None]) -> Callable[[], None]:
        """Record kernels without running them; returns what replays them."""
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            launches()
        finally:
            graph.capture_end()
        return graph.replay

    def mark(self) -> None:
        self._reply_sent.record(self.stream)

    def wait_for_mark(self) -> None:
        self._reply_sent.synchronize()

    def synchronize(self) -> None:
        self.stream.synchronize()


def _unpin(stream: Any, address: int, _mapping: mmap.mmap) -> None:
    stream.synchronize()  # upkeep may still be reading
    _cuda.cudart().cudaHostUnregister(address)
