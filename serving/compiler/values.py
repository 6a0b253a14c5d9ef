"""A graph's tensors while it is compiled: constants, and values with a part in each row."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from embedding_backend.base.arrays import Array, Int64s

DType = np.dtype[Any]
DTYPES: tuple[DType, ...] = tuple(map(np.dtype, ("float32", "float64", "int64", "int32", "bool")))
FLOAT, DOUBLE, INT64, INT32, BOOL = DTYPES


class Unsupported(Exception):
    """A graph cannot be compiled. The message is a clause that says why."""


@dataclass(frozen=True, eq=False)
class Rows:
    """A size that is `factor` times the batch's rows, which are unknown but at least 1.

    It stands in the object arrays that hold shapes. Any arithmetic that is not defined here stops
    the compilation, so no program can depend on the size of its batch.
    """

    factor: int

    def __mul__(self, other: int) -> Self:
        if isinstance(other, Rows) or other < 1:
            raise Unsupported("computes with the number of rows")
        return replace(self, factor=self.factor * int(other))

    __rmul__ = __mul__

    def __eq__(self, other: Any) -> bool:
        if isinstance(other, Rows):
            return self.factor == other.factor
        if other >= 1:
            raise Unsupported("depends on the number of rows")
        return False


@dataclass(frozen=True)
class PerRow:
    """A tensor in which one axis runs over the batch's rows.

    `slots` has the shape of one row's part, and says where each element is kept. A tensor of shape
    [B, 26, 16] has slots [1, 26, 16], and one of [50 * B, 8] has [50, 8].

    Few operators take a `batch_axis` other than the first.
    """

    slots: Int64s
    dtype: DType
    batch_axis: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return self.slots.shape

    @property
    def ndim(self) -> int:
        return self.slots.ndim

    def moved(self, slots: Array) -> Self:
        """Return a tensor made of this one's elements."""
        return replace(self, slots=slots)


Value = PerRow | Array


def dtype_of(value: Value) -> DType:
    """Return a value's type. A shape that holds `Rows` counts as int64."""
    return INT64 if value.dtype == object else value.dtype
