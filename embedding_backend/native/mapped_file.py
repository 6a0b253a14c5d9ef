"""Read-only file mappings that hold no descriptor.

Before Python 3.13, its `mmap` keeps one open for each mapping. A model with hundreds of tables
would then pass the usual limit of 1,024.
"""

import ctypes
import mmap
import os
import weakref
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from embedding_backend.base.arrays import Array

WINDOW_BYTES = 32 << 20  # how much of a mapping a streaming reader keeps in memory
MADV_HUGEPAGE, MADV_NOHUGEPAGE = 14, 15  # Linux's. Some builds of Python lack these names.

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_MAP_FAILED = ctypes.c_void_p(-1).value


class _Mapping:
    """The owner of a mapping, which NumPy keeps alive for as long as any view of it."""

    def __init__(self, address: int, size: int) -> None:
        read_only = True
        self.__array_interface__ = {
            "version": 3,
            "data": (address, read_only),
            "shape": (size,),
            "typestr": "|u1",
        }
        # Not at exit, when other threads may still be reading it.
        weakref.finalize(self, _libc.munmap, address, size).atexit = False


def map_file(path: Path) -> Array:
    """Map all of a file that is not empty, as uint8."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == _MAP_FAILED:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), str(path))
    return np.asarray(_Mapping(address, size))


def advise(mapping: Array, advice: int) -> None:
    """Tell the kernel how a mapping will be read. It may not take the advice, which is no fault."""
    _libc.madvise(mapping.ctypes.data, mapping.nbytes, advice)


def read_in_windows(array: Array) -> Iterator[Array]:
    """Yield a flat array in parts. If it views a `map_file`, each part's pages are then let go."""
    whole = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    step = WINDOW_BYTES // array.itemsize
    for start in range(0, len(array), step):
        yield array[start : start + step]
        if isinstance(whole.base, _Mapping):  # The advice would zero any other memory.
            advise(whole, mmap.MADV_DONTNEED)
