"""The processors that kernels are compiled for."""

from dataclasses import dataclass
from functools import cache

import llvmlite.binding

from embedding_backend.native.precompiled import runs_target


@dataclass(frozen=True)
class Target:
    """A level of x86-64, and the sizes that suit its registers."""

    name: str
    level: str  # as LLVM names it
    lanes: int  # float32 values in a vector
    panel_vectors: int  # the width of a panel of weights; with six rows, it fills the registers
    row_cost_percent: int  # of a multiplication in a layer that goes by row, against one by block

    @property
    def panel_columns(self) -> int:
        return self.lanes * self.panel_vectors


AVX2 = Target("AVX2", "x86-64-v3", lanes=8, panel_vectors=2, row_cost_percent=135)
AVX512 = Target("AVX-512", "x86-64-v4", lanes=16, panel_vectors=4, row_cost_percent=170)
# A GPU's kernels mask their loads, so its plans pad nothing. The other sizes are of no use to it.
GPU = Target("tf32x3 on the GPU", "", lanes=1, panel_vectors=0, row_cost_percent=0)

_AVX512_FEATURES = ("avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")


@cache
def host_targets() -> tuple[Target, ...]:
    """Return the targets that this processor can run, the widest first."""
    features = llvmlite.binding.get_host_cpu_features()
    if not runs_target(features):
        return ()
    return (AVX512, AVX2) if all(features.get(name) for name in _AVX512_FEATURES) else (AVX2,)
