"""The ways in which an array can be copies of a smaller one, and telling those apart."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from embedding_backend.base.arrays import Array

_ROUNDING = {2: 2e-3, 4: 1e-5, 8: 1e-5}  # between batch sizes, by the bytes of a float
_LARGEST_INTEGER = 100  # of those that are made up


@dataclass(frozen=True, order=True)
class Repeat:
    """Along an axis, `a b` becomes `a b a b`, or `a a b b` if the copies are interleaved.

    That is what merging the rows with a later axis gives, or with an earlier one.
    """

    axis: int
    interleaved: bool = False

    def apply(self, once: Array, rows: int) -> Array:
        if self.interleaved:
            return once.repeat(rows, self.axis)
        return np.concatenate([once] * rows, self.axis)

    def first_copy(self, full: Array, rows: int) -> Array:
        size = full.shape[self.axis]
        return full.take(
            range(0, size, rows) if self.interleaved else range(size // rows), self.axis
        )


def fitting_repeats(
    once: Sequence[Array], full: Sequence[Array], rows: Sequence[int]
) -> set[Repeat]:
    """Return the repeats that turn each of `once` into its `full`, for its number of `rows`."""
    fitting = {Repeat(axis, mode) for axis in range(once[0].ndim) for mode in (False, True)}
    for small, large, count in zip(once, full, rows, strict=True):
        if not small.size or not small.ndim == large.ndim == once[0].ndim:
            return set()
        grown = (each for each in fitting if large.shape[each.axis] != small.shape[each.axis])
        fitting = {each for each in grown if agree(each.apply(small, count), large)}
    return fitting


def agree(first: Array, second: Array) -> bool:
    """Tell whether two arrays are equal but for rounding."""
    if first.shape != second.shape or first.dtype.kind != "f":
        return np.array_equal(first, second)
    tolerance = _ROUNDING[first.dtype.itemsize]
    scale = np.abs(first[np.isfinite(first)]).max(initial=0)
    return np.allclose(first, second, 0, tolerance * scale, equal_nan=True)


def varied_like(array: Array, rng: np.random.Generator) -> Array:
    """Make up an array of the same shape and type, whose values are not all alike."""
    if array.dtype.kind == "f":
        values: Array = rng.uniform(0.1, 0.9, array.shape)
    elif array.dtype.kind == "b":
        values = rng.permutation(array.size).reshape(array.shape) % 2
    elif array.dtype.kind == "O":
        values = rng.integers(1, _LARGEST_INTEGER, array.shape).astype(str)
    else:
        values = rng.integers(1, _LARGEST_INTEGER, array.shape)
    return values.astype(array.dtype)
