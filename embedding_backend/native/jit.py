"""The decorators that compile CPU kernels with numba, and keep the machine code on disk."""

from collections.abc import Callable
from pathlib import Path
from typing import ParamSpec, TypeVar, cast

import numba

from embedding_backend.base.files import source_digest
from embedding_backend.native.precompiled import use_precompiled_kernels

P = ParamSpec("P")
R = TypeVar("R")

# numba's cache watches only the file that defines a kernel, not the helpers and constants that are
# compiled into it. Naming each kernel after the whole package keeps stale code from running.
_SOURCE_DIGEST = source_digest(Path(__file__).parents[1])

use_precompiled_kernels()


def kernel(function: Callable[P, R]) -> Callable[P, R]:
    """Compile a function of this package that Python calls."""
    function.__qualname__ += f"_{_SOURCE_DIGEST}"
    try:
        compiled = numba.njit(nogil=True, error_model="numpy", cache=True)(function)
    except RuntimeError:  # No folder for the cache is writable, so every process compiles.
        compiled = numba.njit(nogil=True, error_model="numpy")(function)
    return cast(Callable[P, R], compiled)


def helper(function: Callable[P, R]) -> Callable[P, R]:
    """Compile a function into the kernels that call it."""
    return cast(Callable[P, R], numba.njit(error_model="numpy", forceinline=True)(function))
