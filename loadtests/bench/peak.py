"""This core's peak rate of float32 multiplications, measured with its widest vectors."""

import ctypes

from llvmlite import ir

from loadtests.bench.rounds import interleave
from serving.compiler.kernels.code import F32, Function, Variable
from serving.compiler.machine_code import compile_module, load
from serving.compiler.targets import host_targets

_CHAINS = 12  # of multiplications, which is enough to hide their latency
_TURNS = 200_000


def peak_multiplications() -> float:
    """Return the most fused multiplications and additions a second, of values in registers."""
    module, target = ir.Module(), host_targets()[0]
    with Function(module, target, "peak", 1) as f:
        (turns,) = f.arguments
        factor = (f.vector(F32, [1] * target.lanes)) / turns.convert("sitofp", F32).splat(
            target.lanes
        )
        chains = [Variable(factor + number) for number in range(_CHAINS)]
        with f.loop(0, turns):
            for chain in chains:
                chain.value = factor.times_plus(factor, chain.value)
        total = sum((chain.value for chain in chains), factor)
        with f.when((total > 0).as_bits() > 0):  # Unless the sums are used, LLVM drops them.
            f.leave(1)
    library = load(compile_module(module, target), target)
    run = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(library.get_function_address("peak"))
    seconds = interleave({"peak": lambda _: run(_TURNS)}, 1, 200)["peak"]
    return float(_TURNS * _CHAINS * target.lanes / seconds.min())
