"""Names for the array types that cross module boundaries, and small helpers for them."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Floats = NDArray[np.float32]
Int32s = NDArray[np.int32]
Int64s = NDArray[np.int64]
TensorType = tuple[np.dtype[Any], tuple[int, ...]]  # the type of the elements, and the shape


def ceil_divide(total: int, size: int) -> int:
    """Return `total / size` rounded up. It is exact for numbers that a float would round."""
    return (total + size - 1) // size


def picker(names: Sequence[str]) -> Callable[[Mapping[str, Any]], tuple[Any, ...]]:
    """Make a quick function that gives a mapping's values for one or more names, as a tuple."""
    pick = operator.itemgetter(*names)
    return pick if len(names) > 1 else lambda values: (pick(values),)


def any_true(mask: Array) -> bool:
    """Tell whether a comparison holds anywhere. For a few values, `mask.any()` is far slower."""
    return True in mask.tobytes()
