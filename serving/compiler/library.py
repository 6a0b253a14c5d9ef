"""The library: every kernel, compiled once for a target and kept on disk.

No kernel is specific to a model, so loading a model compiles no machine code. An image's build runs
this module, to compile the library for every target: python -m serving.compiler.library.
"""

import contextlib
import hashlib
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
from llvmlite import ir

from embedding_backend.base.files import atomic_write, source_digest
from embedding_backend.native.cache_folder import cache_folder
from serving.compiler.kernels import dots, elementwise, linear, pick, reduce, runner
from serving.compiler.machine_code import compile_module, load
from serving.compiler.operators.elementwise import FUNCTIONS
from serving.compiler.operators.layers import REDUCTIONS
from serving.compiler.plan import kernel_name
from serving.compiler.targets import AVX2, AVX512, Target

_FOLDER = Path(__file__).parent
_CHECKSUM_BYTES = hashlib.sha256().digest_size


@cache
def open_library(target: Target) -> Any:
    """Load the library. The result has `get_function_address(name)`, and must be kept alive."""
    return load(object_code(target), target)


def object_code(target: Target) -> bytes:
    """Return the library's object file, which is kept beside numba's kernels."""
    if (folder := cache_folder()) is None:
        return _compile(target)
    path = folder / f"dense-{target.level}-{llvmlite.__version__}-{source_digest(_FOLDER)}.kernels"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        code = stored[_CHECKSUM_BYTES:]
        if stored == _with_checksum(code):  # LLVM would crash on a damaged file.
            return code
    code = _compile(target)
    with contextlib.suppress(OSError), atomic_write(path) as temporary:  # The disk may be full.
        temporary.write_bytes(_with_checksum(code))
    return code


def _with_checksum(code: bytes) -> bytes:
    return hashlib.sha256(code).digest() + code


def _compile(target: Target) -> bytes:
    source = ir.Module()
    for kernel in (runner, linear, dots, pick):
        kernel.emit(source, target)
    for name, function in FUNCTIONS.items():
        for dtypes, result in function.signatures.items():
            lanes = 1 if function.scalar else target.lanes
            elementwise.emit(
                source, target, kernel_name(name, dtypes), function.emit, dtypes, result, lanes
            )
    for name, reduced in REDUCTIONS.items():
        for dtype in reduced:
            own_name = kernel_name(f"reduce_{name}", [dtype])
            reduce.emit(source, target, own_name, FUNCTIONS[name].emit, dtype)
    return compile_module(source, target)


if __name__ == "__main__":
    for each in (AVX2, AVX512):
        object_code(each)
