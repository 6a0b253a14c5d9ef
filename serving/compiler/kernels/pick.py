"""Copying scattered floats of one buffer, one by one. Runs would be too short to pay for them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from embedding_backend.base.arrays import Int64s
from serving.compiler.kernels.code import F32, I32, I64
from serving.compiler.kernels.step import Layout, new_kernel
from serving.compiler.targets import Target

_AT_ONCE = 4


class _Parameters(NamedTuple):
    output: Any
    output_stride: Any
    source_stride: Any
    offsets: Any  # int32, for each element
    size: Any


@dataclass(frozen=True)
class Pick:
    source: Int64s  # slots
    output: int
    kernel = "pick"

    def parameters(self, layout: Layout) -> Sequence[int]:
        offsets, row_bytes = layout.place(self.source)
        table = layout.keep(np.pad(offsets, (0, _AT_ONCE), "edge").astype(np.int32))
        return _Parameters(*layout.place(self.output), row_bytes[0], table, len(offsets))


def emit(module: Any, target: Target) -> None:
    with new_kernel(module, target, Pick.kernel) as f:
        address, workspace, rows = f.arguments
        p = f.load_fields(address, _Parameters)
        with f.loop(0, rows) as row, f.loop(0, p.size * 4, 4 * _AT_ONCE) as start:
            source = workspace + row * p.source_stride
            output = workspace + p.output + row * p.output_stride
            for at in (start + 4 * number for number in range(_AT_ONCE)):
                offset = f.load(p.offsets + at, I32).convert("sext", I64)
                f.store(output + at, f.load(source + offset, F32))
