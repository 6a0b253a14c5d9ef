"""Reducing the middle axis of a row's [outer, count, inner] elements, from left to right."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from serving.compiler.kernels.code import STORED, Expr, Variable
from serving.compiler.kernels.step import Layout, new_kernel
from serving.compiler.targets import Target
from serving.compiler.values import DType


class _Parameters(NamedTuple):
    source: Any
    source_stride: Any
    output: Any
    output_stride: Any
    outer: Any
    terms: Any
    inner: Any


@dataclass(frozen=True)
class Reduce:
    kernel: str
    function: str
    source: int  # the first slot
    shape: tuple[int, int, int]
    output: int

    def parameters(self, layout: Layout) -> Sequence[int]:
        return _Parameters(*layout.place(self.source), *layout.place(self.output), *self.shape)


def emit(
    module: Any, target: Target, name: str, function: Callable[[Expr, Expr], Expr], dtype: DType
) -> None:
    """Add the kernel that reduces with a function of two operands."""
    with new_kernel(module, target, name) as f:
        address, workspace, rows = f.arguments
        p = f.load_fields(address, _Parameters)
        inner_bytes = p.inner * dtype.itemsize
        with (
            f.loop(0, rows) as row,
            f.loop(0, p.outer) as outer,
            f.loop(0, inner_bytes, target.lanes * dtype.itemsize) as column,
        ):
            first = workspace + p.source + row * p.source_stride + outer * p.terms * inner_bytes
            total = Variable(f.load(first + column, STORED[dtype], target.lanes))
            with f.loop(1, p.terms) as term:
                vector = f.load(first + term * inner_bytes + column, STORED[dtype], target.lanes)
                total.value = function(total.value, vector)
            output = workspace + p.output + row * p.output_stride + outer * inner_bytes
            f.store(output + column, total.value)
