"""Tensors as they are sent.

Text is encoded once, when the traffic is opened. Triton's own encoder takes a microsecond a string,
which a worker cannot spend on every request.
"""

import sys
from collections.abc import Callable

import numpy as np

from embedding_backend.base.arrays import Array

Tensors = dict[str, Array]  # Text is as `encoded` returns it.
# The next rows, given their number and the time in seconds.
Traffic = Callable[[int, float], Tensors]


def encoded(array: Array) -> Array:
    """Replace each string with its bytes on the wire: a length, and then UTF-8."""
    if array.dtype != object:
        return array
    texts = array.reshape(-1).tolist()
    known = {text: _with_length(text.encode()) for text in set(texts)}
    return np.fromiter(map(known.get, texts), object, len(texts)).reshape(array.shape)


def as_bytes(array: Array) -> bytes:
    """Return the contents of a tensor that has been `encoded`."""
    return b"".join(array.reshape(-1).tolist()) if array.dtype == object else array.tobytes()


def memory_of(array: Array) -> int:
    """Return about how many bytes an array holds on to, with its header and its strings."""
    strings = set(array.reshape(-1).tolist()) if array.dtype == object else ()
    return sys.getsizeof(array.view()) + array.nbytes + sum(map(sys.getsizeof, strings))


def _with_length(data: bytes) -> bytes:
    return len(data).to_bytes(4, "little") + data
