"""Everything that needs a real GPU: its memory, its streams, pinned host memory and graphs."""

import ctypes
import fcntl
import gc
import mmap
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from embedding_backend.base.arrays import Array, ceil_divide
from embedding_backend.base.devices import DRIVER, show_driver_to_compiler
from embedding_backend.base.errors import DeviceError
from embedding_backend.native.mapped_file import MADV_HUGEPAGE, advise

LARGE_PAGE_BYTES = 2 << 20
# Kernels round as a CPU does: they fuse no multiply-add unasked, and flush no tiny value to zero.
COMPILER_OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False}
_PORTABLE_AND_MAPPED = 3  # the flags of cudaHostRegister, and of cuMemHostAlloc

_cuda: Any = torch.cuda  # largely untyped

Launch = Callable[[], None]  # puts work on the current stream, and does not wait for it


class Gpu:
    """One CUDA GPU, and the stream on which a model's work runs."""

    def __init__(self, device: str) -> None:
        show_driver_to_compiler()
        self.device = torch.device(device)
        self.stream = _cuda.Stream(self.device)
        self._side_stream = _cuda.Stream(self.device)
        self._mark = _cuda.Event()

    @property
    def name(self) -> str:
        return str(_cuda.get_device_name(self.device))

    @property
    def uuid(self) -> str:
        """What all processes call this GPU, whatever number it has in each."""
        return str(_cuda.get_device_properties(self.device).uuid)

    @property
    def capability(self) -> tuple[int, int]:
        major, minor = _cuda.get_device_capability(self.device)
        return major, minor

    @contextmanager
    def active(self) -> Iterator[None]:
        """Make torch and Triton use this GPU and its stream within the block, from any thread."""
        # A thread starts on GPU 0, and going back to a stream there would open a context on it.
        with _cuda.device(self.device.index):
            previous = _cuda.current_stream(self.device.index)
            _cuda.set_stream(self.stream)  # several times quicker than torch's own context
            try:
                yield
            finally:
                _cuda.set_stream(previous)

    @contextmanager
    def turn_to_allocate(self) -> Iterator[None]:
        """Wait for other loads on this GPU, so that no two count the same memory as free."""
        path = Path(tempfile.gettempdir(), f"ctrserve.{os.getuid()}.{self.uuid}.lock")
        with path.open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def free_bytes(self) -> int:
        return int(_cuda.mem_get_info(self.device)[0])

    def zeros(self, count: int, dtype: torch.dtype) -> Tensor:
        """Allocate zeros on the device: at least one, so that the tensor has an address."""
        return torch.zeros(max(1, count), dtype=dtype, device=self.device)

    def release_unused(self) -> None:
        """Give freed memory back to the GPU; torch would keep it from other processes."""
        _cuda.empty_cache()

    def pinned(self, count: int, dtype: torch.dtype) -> Tensor:
        """Allocate a host buffer for asynchronous copies, which kernels can also address."""
        return torch.empty(max(1, count), dtype=dtype, pin_memory=True)

    def pinned_copy(self, array: Array, *, large_pages: bool) -> Array:
        """Copy a table's bytes to pinned host memory, where kernels can read them.

        It does not use torch's allocator, which would round the size up to a power of two.
        """
        source = array.reshape(-1).view(np.uint8)
        copy, release = _copy_to_driver(source) if large_pages else _copy_and_register(source)

        def finalize() -> None:
            with self.active():
                self.synchronize()  # upkeep may still be reading
                release()

        weakref.finalize(copy, finalize).atexit = False
        return copy

    def launch(self, kernel: Any, grid: tuple[int, ...], **arguments: Any) -> None:
        """Launch one kernel, with its buffers and constants given by name."""
        kernel[grid](**arguments, **COMPILER_OPTIONS)

    def capture(self, launch: Launch) -> Launch:
        """Record work as a CUDA graph, without running it. Returns its replay function."""
        graph = _cuda.CUDAGraph()
        with ExitStack() as ending:
            # Freeing another engine's graphs or pinned memory would spoil the capture.
            if gc.isenabled():
                gc.disable()
                ending.callback(gc.enable)
            graph.capture_begin(capture_error_mode="thread_local")
            ending.callback(graph.capture_end)
            launch()
        replay: Launch = graph.replay
        return replay

    def fork(self, launch: Launch) -> None:
        """Put work on a second stream. It follows the work so far, and runs beside later work."""
        self._side_stream.wait_stream(self.stream)
        with _cuda.stream(self._side_stream):
            launch()

    def join(self) -> None:
        """Make later work follow all that was forked."""
        self.stream.wait_stream(self._side_stream)

    def mark(self) -> None:
        """Mark the present end of the stream, for `wait_for_mark`."""
        self._mark.record(self.stream)

    def wait_for_mark(self) -> None:
        """Wait for the work that came before the last `mark`, and not for what came after."""
        self._mark.synchronize()

    def synchronize(self) -> None:
        self.stream.synchronize()


def in_turn(work: Sequence[Launch]) -> None:
    for launch in work:
        launch()


def _copy_and_register(source: Array) -> tuple[Array, Callable[[], object]]:
    """Copy bytes to this process's memory, and pin that. Also returns what releases it.

    A GPU maps such memory in 4 KiB pages, whatever pages the host has.
    """
    mapping = mmap.mmap(-1, len(source), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    copy = np.frombuffer(mapping, np.uint8)
    advise(copy, MADV_HUGEPAGE)
    copy[:] = source
    status = _cuda.cudart().cudaHostRegister(copy.ctypes.data, len(copy), _PORTABLE_AND_MAPPED)
    _check_pinned(status, len(copy))
    return copy, partial(_unregister, copy.ctypes.data, mapping)


def _unregister(address: int, _mapping: mmap.mmap) -> None:
    _cuda.cudart().cudaHostUnregister(address)


def _copy_to_driver(source: Array) -> tuple[Array, Callable[[], object]]:
    """Do the same with memory from the driver, which can map it in large pages."""
    driver, address, size = ctypes.CDLL(DRIVER), ctypes.c_void_p(), len(source)
    whole_pages = ctypes.c_size_t(ceil_divide(size, LARGE_PAGE_BYTES) * LARGE_PAGE_BYTES)
    status = driver.cuMemHostAlloc(ctypes.byref(address), whole_pages, _PORTABLE_AND_MAPPED)
    _check_pinned(status, size)
    copy = np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_uint8)), (size,))
    copy[:] = source
    return copy, partial(driver.cuMemFreeHost, address)


def _check_pinned(status: Any, size: int) -> None:
    if int(status):
        raise DeviceError(
            f"CUDA could not pin {size:,} bytes of host memory ({status}); set misses=staged"
        )
