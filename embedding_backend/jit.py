"""How CPU kernels are compiled: once, then cached on disk."""

import hashlib
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import ParamSpec, TypeVar, cast

import numba

P = ParamSpec("P")
R = TypeVar("R")

# numba's cache watches only the file that defines a kernel, not the helpers compiled into it.
# Naming each kernel after all of that source keeps stale machine code from running.
_PACKAGE = Path(__file__).parent
_PATTERNS = ("*.py", "store/*.py", "store/remote/*kernels.py", "cache/*.py", "cpu/*.py")
_FILES = (sorted(_PACKAGE.glob(pattern)) for pattern in _PATTERNS)
_SOURCE = hashlib.sha256(b"".join(map(Path.read_bytes, chain(*_FILES)))).hexdigest()[:12]


def kernel(function: Callable[P, R]) -> Callable[P, R]:
    """Compile a function that Python calls."""
    function.__qualname__ += f"_{_SOURCE}"
    try:
        compiled = numba.njit(nogil=True, error_model="numpy", cache=True)(function)
    except RuntimeError:  # no writable folder for the cache: compile in every process
        compiled = numba.njit(nogil=True, error_model="numpy")(function)
    return cast(Callable[P, R], compiled)


def helper(function: Callable[P, R]) -> Callable[P, R]:
    """Compile a function into the kernels that call it."""
    return cast(Callable[P, R], numba.njit(error_model="numpy", forceinline=True)(function))
