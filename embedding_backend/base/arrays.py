"""Names for the array types that cross module boundaries, and arithmetic on their sizes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Floats = NDArray[np.float32]
Int32s = NDArray[np.int32]
Int64s = NDArray[np.int64]


def ceil_divide(total: int, size: int) -> int:
    """Return `total / size` rounded up. It is exact for numbers that a float would round."""
    return (total + size - 1) // size
