"""Starting from the kernels that were compiled when an image was built.

numba files machine code under the name and features of the processor that it was compiled for, so
code for the builder's own processor would be of no use on most nodes. An image's kernels are
therefore for x86-64-v3, which is any processor with AVX2. A process takes that as its target only
if its processor has every feature of that level; otherwise it compiles for itself, as usual.
"""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

import llvmlite.binding
import numba

KERNELS = "CTRSERVE_KERNELS"  # names the folder that `embedding_backend.precompile` filled

_TARGET = "x86-64-v3"
_TARGET_FEATURES = (
    *("cx16", "popcnt", "sahf", "sse3", "sse4.1", "sse4.2", "ssse3"),  # from x86-64-v2
    *("avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "xsave"),
)


def runs_target(features: Mapping[str, bool]) -> bool:
    """Say whether a processor with these features, by LLVM's names, can run an image's kernels."""
    return all(features.get(name) for name in _TARGET_FEATURES)


def use_precompiled_kernels() -> None:
    """Point numba at an image's kernels, if there are any. Call it before any kernel is defined."""
    folder, cache = os.environ.get(KERNELS), os.environ.get("NUMBA_CACHE_DIR")
    if not folder or not cache:
        return
    chosen_by_user = {"NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES"} & os.environ.keys()
    if not chosen_by_user and runs_target(llvmlite.binding.get_host_cpu_features()):
        os.environ.update(NUMBA_CPU_NAME=_TARGET, NUMBA_CPU_FEATURES="")
        numba.core.config.reload_config()
    _start_cache(Path(folder), Path(cache))


def _start_cache(kernels: Path, cache: Path) -> None:
    """Copy the kernels to a new cache, since numba reads only a folder that it can write to.

    The copy appears whole, as several processes start at once. If it fails, numba compiles.
    """
    with contextlib.suppress(OSError):
        if cache.exists() and any(cache.iterdir()):
            return
        with tempfile.TemporaryDirectory(dir=cache.parent) as scratch:
            shutil.copytree(kernels, Path(scratch, "cache")).rename(cache)
