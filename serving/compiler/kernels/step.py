"""What all steps share: the slots that they read and write, and how a kernel finds those."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from embedding_backend.base.arrays import Array, Int64s
from embedding_backend.native.memory import aligned_zeros
from serving.compiler.kernels.code import Function
from serving.compiler.targets import Target
from serving.compiler.values import DType

# A slot is the number of a buffer, times this, plus the place of an element in one of its rows.
SLOTS_PER_BUFFER = 1 << 32
# Kernels use whole vectors, so they may read and write this many bytes past the end of a buffer.
OVERRUN = 128


@dataclass
class Layout:
    """Where each buffer lies in a workspace, and the tables that all workspaces share."""

    target: Target
    offsets: Int64s
    row_bytes: Int64s  # 0 for a constant, which is the same in every row
    item_bytes: Int64s
    tables: list[Array] = field(default_factory=list)

    def place(self, slots: Any) -> tuple[Any, Any]:
        """Return where some slots lie in a tile's first row, and their stride in bytes."""
        buffers, elements = np.divmod(slots, SLOTS_PER_BUFFER)
        return self.offsets[buffers] + elements * self.item_bytes[buffers], self.row_bytes[buffers]

    def keep(self, values: Array) -> int:
        """Store a table for as long as the program lives, and return its address."""
        table = self.new_table(values.shape, values.dtype)
        table[...] = values
        return int(table.ctypes.data)

    def new_table(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """Return zeros that start on a cache line, and that last as long as the program."""
        self.tables.append(aligned_zeros(math.prod(shape), dtype).reshape(shape))
        return self.tables[-1]


class Step(Protocol):
    """One call of a kernel, for all the rows of a tile."""

    @property
    def kernel(self) -> str:
        """The kernel's name in the library."""

    def parameters(self, layout: Layout) -> Sequence[int]:
        """Return what the kernel finds at its first argument."""


def new_kernel(module: Any, target: Target, name: str) -> Function:
    """Start a kernel. Its arguments are its parameters' address, the workspace's, and the rows."""
    return Function(module, target, name, 3)
