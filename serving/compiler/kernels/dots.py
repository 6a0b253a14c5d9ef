"""Dot products of listed pairs of a row's vectors, as in a DLRM's interaction or in attention.

As many pairs are taken at once as a vector has lanes. Each sums its products in a vector of its
own, and a tree of shuffles then adds up each of those vectors into one lane of the result.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from embedding_backend.base.arrays import Int64s
from serving.compiler.kernels.code import F32, I32, I64, Expr, Variable
from serving.compiler.kernels.step import Layout, new_kernel
from serving.compiler.targets import Target

_PAIR_BYTES = 8
_BLOCK = 4  # Shuffles are cheapest within, or of, blocks of so many lanes.


class _Parameters(NamedTuple):
    output: Any
    output_stride: Any
    left_stride: Any
    right_stride: Any
    pairs: Any  # int32, the offsets of each pair's two vectors
    pair_count: Any
    length: Any


@dataclass(frozen=True)
class Dots:
    left: Int64s  # the first slot of each vector; all are in one buffer
    right: Int64s
    length: int
    output: int
    kernel = "dots"

    def parameters(self, layout: Layout) -> Sequence[int]:
        (left, left_stride), (right, right_stride) = (
            layout.place(self.left),
            layout.place(self.right),
        )
        pairs = np.pad(np.stack([left, right], axis=1), ((0, layout.target.lanes), (0, 0)), "edge")
        return _Parameters(
            *layout.place(self.output),
            left_stride[0],
            right_stride[0],
            layout.keep(pairs.astype(np.int32)),
            len(left),
            self.length,
        )


def emit(module: Any, target: Target) -> None:
    lanes = target.lanes
    with new_kernel(module, target, Dots.kernel) as f:
        address, workspace, rows = f.arguments
        p = f.load_fields(address, _Parameters)
        rest = p.length % lanes
        whole_bytes = (p.length - rest) * 4
        in_rest = f.vector(I32, range(lanes)) < rest.convert("trunc", I32).splat(lanes)
        with f.loop(0, rows) as row, f.loop(0, p.pair_count, lanes) as first:
            sums = [Variable(f.vector(F32, [0] * lanes)) for _ in range(lanes)]

            def add_products(at: Expr, only: Expr | None) -> None:
                bases = [workspace + row * step + at for step in (p.left_stride, p.right_stride)]
                for number, total in enumerate(sums):
                    pair = p.pairs + (first + number) * _PAIR_BYTES
                    left, right = (
                        f.load_floats(base + f.load(pair + 4 * side, I32).convert("sext", I64))
                        for side, base in enumerate(bases)
                    )
                    more = left.times_plus(right, total.value)
                    total.value = more if only is None else only.choose(more, total.value)

            with f.loop(0, whole_bytes, 4 * lanes) as at:
                add_products(at, None)
            with f.when(rest > 0):
                add_products(whole_bytes, in_rest)
            output = workspace + p.output + row * p.output_stride + first * 4
            f.store(output, _totals([total.value for total in sums]))


def _totals(vectors: list[Expr]) -> Expr:
    """Return a vector whose lane n is the sum of the lanes of vector n."""
    lanes = len(vectors)

    def picks(unit: int, span: int, parity: int) -> list[int]:
        """Pick every other `unit` of lanes, from a `span` of one vector and then of the other."""
        return [
            vector * lanes + start + lane
            for start in range(0, lanes, span)
            for vector in (0, 1)
            for lane in range(span)
            if lane // unit % 2 == parity
        ]

    while len(vectors) > 1:
        unit, span = (1, _BLOCK) if len(vectors) > lanes // _BLOCK else (_BLOCK, lanes)
        vectors = [
            one.shuffle(other, picks(unit, span, 0)) + one.shuffle(other, picks(unit, span, 1))
            for one, other in zip(vectors[::2], vectors[1::2], strict=True)
        ]
    return vectors[0]
