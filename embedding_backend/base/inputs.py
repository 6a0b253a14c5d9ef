"""Callers' values as arrays, with no conversion that could silently change an id."""

import numpy as np
from numpy.typing import ArrayLike

from embedding_backend.base.arrays import Array, Floats, Int64s
from embedding_backend.base.errors import InputError


def as_ids(ids: ArrayLike) -> Int64s:
    """Return ids as contiguous int64. Unsigned ones keep their bit pattern."""
    return as_integers(ids, "ids")


def as_integers(values: ArrayLike, name: str) -> Int64s:
    """Return integers as contiguous, writable int64. `name` is the input's, for messages."""
    array = as_array(values, name)
    # Writable too, because numba would compile each kernel again for a read-only array.
    if array.dtype == np.int64 and array.flags.carray:
        return array
    if array.dtype.kind not in "iu" and array.size:
        raise InputError(
            f"{name}: expected integers of at most 64 bits, got {array.dtype}; "
            "pass an int64 or uint64 array"
        )
    return np.array(array, np.int64, order="C")


def as_floats(values: ArrayLike, name: str) -> Floats:
    """Return numbers as contiguous float32. One that is too large for that becomes infinite."""
    array = as_array(values, name)
    if array.dtype == np.float32 and array.flags.c_contiguous:
        return array
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name}: expected numbers, got {array.dtype}")
    with np.errstate(over="ignore"):
        return array.astype(np.float32, order="C")


def as_array(values: ArrayLike, name: str) -> Array:
    """Return values as an array of whatever type they have."""
    try:
        return np.asarray(values)
    except ValueError as error:
        raise InputError(f"{name}: every row must have the same size") from error
