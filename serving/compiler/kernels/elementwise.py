"""Applying a function element by element.

The output is cut into *runs*, along which each operand either advances or repeats one element.
Broadcasting, slicing and concatenating thus need no step of their own. Runs are written in order,
so whatever a run's last vector writes past its end is overwritten by the next.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from embedding_backend.base.arrays import Int64s
from serving.compiler.kernels.code import I8, STORED, WORD, Expr, Function
from serving.compiler.kernels.step import Layout, new_kernel
from serving.compiler.targets import Target
from serving.compiler.values import BOOL, DType


class _Parameters(NamedTuple):
    output: Any
    output_stride: Any
    runs: Any  # Each is its first element, its length, and then an `_Operand` for each operand.
    run_count: Any


class _Operand(NamedTuple):
    offset: Any
    stride: Any
    advances: Any


_RUN_HEAD = 2


@dataclass(frozen=True)
class Elementwise:
    kernel: str
    function: str
    operands: Int64s  # slots, [operands, elements]
    output: int

    def parameters(self, layout: Layout) -> Sequence[int]:
        size = self.operands.shape[1]
        starts = run_starts(self.operands)
        lengths = np.diff(starts, append=size)
        columns = [starts, lengths]
        for slots in self.operands:
            advances = slots[starts + lengths - 1] != slots[starts]
            columns += _Operand(*layout.place(slots[starts]), advances)
        runs = layout.keep(np.stack(columns, axis=1))
        return _Parameters(*layout.place(self.output), runs, len(starts))


def run_starts(operands: Int64s) -> Int64s:
    """Return the element at which each run starts, given slots [operands, elements]."""
    moves = np.diff(operands, axis=1)
    jumps = ((moves != 0) & (moves != 1)).any(axis=0)
    ends = jumps.copy()
    ends[1:] |= ~jumps[:-1] & (moves[:, 1:] != moves[:, :-1]).any(axis=0)
    return np.concatenate([[0], np.flatnonzero(ends) + 1])


def emit(
    module: Any,
    target: Target,
    name: str,
    function: Callable[..., Expr],
    dtypes: Sequence[DType],
    result_dtype: DType,
    lanes: int,
) -> None:
    """Add the kernel of a function, for operands of these types. A bool is a condition to it."""
    operand_words = len(_Operand._fields)
    run_bytes = WORD * (_RUN_HEAD + operand_words * len(dtypes))
    with new_kernel(module, target, name) as f:
        address, workspace, rows = f.arguments
        p = f.load_fields(address, _Parameters)
        with (
            f.loop(0, rows) as row,
            f.loop(p.runs, p.runs + p.run_count * run_bytes, run_bytes) as run,
        ):
            first, length = f.load(run), f.load(run + WORD)
            operands = [
                f.load_fields(run + WORD * (_RUN_HEAD + operand_words * number), _Operand)
                for number in range(len(dtypes))
            ]
            with f.loop(0, length, lanes) as element:
                vectors = [
                    _read(
                        f, workspace + o.offset + row * o.stride, element, o.advances, dtype, lanes
                    )
                    for o, dtype in zip(operands, dtypes, strict=True)
                ]
                result = function(*vectors)
                if result_dtype == BOOL:
                    result = result.convert("zext", I8)
                output = workspace + p.output + row * p.output_stride
                f.store(output + (first + element) * result_dtype.itemsize, result)


def _read(f: Function, run: Expr, element: Expr, advances: Expr, dtype: DType, lanes: int) -> Expr:
    along = f.load(run + element * advances * dtype.itemsize, STORED[dtype], lanes)
    vector = advances.equals(0).choose(f.load(run, STORED[dtype]).splat(lanes), along)
    return ~vector.equals(0) if dtype == BOOL else vector
