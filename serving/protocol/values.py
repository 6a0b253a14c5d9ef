"""A caller's values as a tensor of a given type, with no conversion that could change an id."""

import struct
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from embedding_backend.base.arrays import Array
from embedding_backend.base.errors import InputError
from embedding_backend.base.inputs import as_array
from serving.protocol.signature import NUMPY_TYPES, TEXT


@dataclass(frozen=True, slots=True)
class WireText:
    """A BYTES tensor as it was sent, in which each string follows its length, a uint32."""

    raw: Array  # uint8
    shape: tuple[int, ...]

    def reshape(self, shape: tuple[int, ...]) -> "WireText":
        return WireText(self.raw, shape)

    def as_array(self) -> Array:
        """Make an array of `bytes` objects, as Triton would have."""
        raw, items, end = self.raw.tobytes(), [], 0
        while end < len(raw):
            start = end + 4
            end = start + struct.unpack_from("<I", raw, end)[0]
            items.append(raw[start:end])
        return np.array(items, object).reshape(self.shape)


def as_datatype(values: ArrayLike, datatype: str, name: str) -> Array:
    """Convert values to one of Triton's types. Text becomes an array of `str` objects."""
    if datatype == TEXT:
        return as_text(values, name)
    array, dtype = as_array(values, name), NUMPY_TYPES[datatype]
    if array.dtype == dtype:
        return array
    if array.size and array.dtype.kind not in ("biuf" if dtype.kind == "f" else "biu"):
        expected = "numbers" if dtype.kind == "f" else "integers of at most 64 bits"
        raise InputError(f"{name}: expected {expected} ({datatype}), got {array.dtype}")
    with np.errstate(over="ignore", invalid="ignore"):
        converted = array.astype(dtype)
        # Floats may be rounded, and unsigned ids keep their bit pattern.
        if array.dtype.kind == "f" or (array.dtype == np.uint64 and dtype == np.int64):
            return converted
        changed = (converted.astype(array.dtype) != array) | ((converted < 0) != (array < 0))
    if changed.any():
        place = tuple(np.argwhere(changed)[0])
        raise InputError(f"{name}: {at(place)} is {array[place]}, which {datatype} cannot hold")
    return converted


def at(place: tuple[int, ...]) -> str:
    """Name a place in an array, as messages do."""
    if not place:
        return "the value"
    columns = ", ".join(map(str, place[1:]))
    return f"row {place[0]}" + (f", column {columns}" if columns else "")


def as_text(values: ArrayLike | WireText, name: str) -> Array:
    try:
        given = values.as_array() if isinstance(values, WireText) else values
        array = np.array(given, object, order="C")  # In any other order, `flat` would be a copy.
    except (ValueError, struct.error) as error:
        raise InputError(f"{name}: its strings do not make up an array: {error}") from error
    flat = array.reshape(-1)
    for number, value in enumerate(flat):
        try:
            flat[number] = (value if isinstance(value, bytes) else str.encode(value)).decode()
        except (TypeError, UnicodeError) as error:
            place = at(tuple(map(int, np.unravel_index(number, array.shape))))
            raise InputError(f"{name}: {place} is {value!r:.50}, not UTF-8 text") from error
    return array
