"""Host arrays that start on a cache line, so that no row or vector straddles one needlessly."""

from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from embedding_backend.base.arrays import Array
from embedding_backend.native.intrinsics import CACHE_LINE


def aligned_empty(count: int, dtype: DTypeLike) -> Array:
    return _aligned(np.empty, count, dtype)


def aligned_zeros(count: int, dtype: DTypeLike) -> Array:
    return _aligned(np.zeros, count, dtype)


def aligned_copy(array: Array) -> Array:
    """Return a copy of an array's bytes, as flat uint8."""
    copy = aligned_empty(array.nbytes, np.uint8)
    copy[:] = array.reshape(-1).view(np.uint8)
    return copy


def _aligned(allocate: Callable[..., Array], count: int, dtype: DTypeLike) -> Array:
    size = count * np.dtype(dtype).itemsize
    memory = allocate(size + CACHE_LINE - 1, np.uint8)
    skip = -memory.ctypes.data % CACHE_LINE
    return memory[skip : skip + size].view(dtype)
