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
from embedding_backend.base.devices import show_driver_to_compiler
from embedding_backend.base.errors import DeviceError

_PORTABLE_AND_MAPPED = 3  # cudaHostRegister's flags

_cuda: Any = torch.cuda  # largely untyped


class Gpu:
    """One CUDA GPU, and the stream on which all of a model's work runs."""

    def __init__(self, device: str) -> None:
        show_driver_to_compiler()
        self.device = torch.device(device)
        self.stream = _cuda.Stream(self.device)
        self._mark = _cuda.Event()

    @property
    def name(self) -> str:
        return torch.cuda.get_device_name(self.device)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Make torch and Triton use this GPU and its stream within the block, from any thread."""
        previous = torch.cuda.current_stream(torch.cuda.current_device())
        torch.cuda.set_stream(self.stream)  # several times quicker than torch's own context
        try:
            yield
        finally:
            torch.cuda.set_stream(previous)

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0]

    def zeros(self, count: int, dtype: torch.dtype) -> Tensor:
        """Allocate zeros on the device: at least one, so that the tensor has an address."""
        return torch.zeros(max(1, count), dtype=dtype, device=self.device)

    def release_unused(self) -> None:
        """Give freed memory back to the GPU; torch would keep it from other processes."""
        torch.cuda.empty_cache()

    def pinned(self, count: int, dtype: torch.dtype) -> Tensor:
        """Allocate a host buffer for asynchronous copies, which kernels can also address."""
        return torch.empty(max(1, count), dtype=dtype, pin_memory=True)

    def pinned_copy(self, array: Array) -> Array:
        """Copy a table's bytes to pinned host memory, where kernels can read them.

        It does not use torch's allocator, which would round the size up to a power of two.
        """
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
        """Record kernels as a CUDA graph, without running them. Returns its replay function."""
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            launches()
        finally:
            graph.capture_end()
        return graph.replay

    def mark(self) -> None:
        """Mark the present end of the stream, for `wait_for_mark`."""
        self._mark.record(self.stream)

    def wait_for_mark(self) -> None:
        """Wait for the work that came before the last `mark`, and not for what came after."""
        self._mark.synchronize()

    def synchronize(self) -> None:
        self.stream.synchronize()


def _unpin(stream: Any, address: int, _mapping: mmap.mmap) -> None:
    stream.synchronize()  # upkeep may still be reading
    _cuda.cudart().cudaHostUnregister(address)
