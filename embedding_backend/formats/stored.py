"""Arrays that stay in their files until they are read, a block at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from embedding_backend.base.arrays import Array, Floats
from embedding_backend.base.errors import InputError

DType = np.dtype[Any]
BFLOAT16 = np.dtype([("bfloat16", "<u2")])  # NumPy has none; `as_float32` widens it


@dataclass(frozen=True)
class Span:
    """A run of bytes in a file."""

    offset: int
    size: int


@dataclass(frozen=True)
class StoredArray:
    """An array in a file, which `blocks(n)` yields n rows at a time.

    No file is held open until then.
    """

    path: Path
    dtype: DType
    shape: tuple[int, ...]
    blocks: Callable[[int], Iterator[Array]]

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f" or self.dtype == BFLOAT16

    @property
    def is_matrix(self) -> bool:
        return self.is_float and len(self.shape) == 2

    def __str__(self) -> str:
        return f"{'bfloat16' if self.dtype == BFLOAT16 else self.dtype} {list(self.shape)}"

    def whole(self) -> Array:
        """Read all of the array into memory."""
        return next(self.blocks(max(1, self.shape[0])), np.empty(self.shape, self.dtype))


def file_size(path: Path) -> int:
    """Return a file's size in bytes, or raise an InputError if it is missing."""
    if not path.is_file():
        raise InputError(f"{path} is missing")
    return path.stat().st_size


def from_spans(
    path: Path, dtype: DType, shape: Sequence[int], spans: Sequence[Span]
) -> StoredArray:
    """Describe an array whose bytes are some spans of a file. A span may end inside a row."""
    size = file_size(path)
    held = sum(span.size for span in spans)
    needed = math.prod(shape) * dtype.itemsize
    end = max(span.offset + span.size for span in spans)
    if end > size:
        raise InputError(f"{path} is truncated: it has {size:,} bytes and needs {end:,}")
    negative = any(side < 0 for side in shape) or any(span.offset < 0 for span in spans)
    if held != needed or negative:
        raise InputError(
            f"{path} is truncated or damaged: an array of shape {list(shape)} needs {needed:,} "
            f"bytes and has {held:,}"
        )

    def blocks(step: int) -> Iterator[Array]:
        remaining = iter(spans)
        left = 0  # bytes of the current span
        with path.open("rb") as file:
            for start in range(0, shape[0], step):
                block = np.empty((min(step, shape[0] - start), *shape[1:]), dtype)
                unfilled = block.reshape(-1).view(np.uint8).data
                while len(unfilled):
                    while not left:
                        span = next(remaining)
                        file.seek(span.offset)
                        left = span.size
                    if not (count := file.readinto(unfilled[:left])):
                        raise InputError(f"{path} shrank while it was being read")
                    unfilled = unfilled[count:]
                    left -= count
                yield block

    return StoredArray(path, dtype, tuple(shape), blocks)


def from_array(path: Path, array: Array) -> StoredArray:
    """Wrap an array that is already in memory, or mapped."""

    def blocks(step: int) -> Iterator[Array]:
        return (array[start : start + step] for start in range(0, len(array), step))

    return StoredArray(path, array.dtype, array.shape, blocks)


def as_float32(block: Array) -> Floats:
    """Convert a block to float32. A value that is too large becomes an infinity."""
    if block.dtype == BFLOAT16:
        return (block["bfloat16"].astype(np.uint32) << np.uint32(16)).view(np.float32)
    with np.errstate(over="ignore", invalid="ignore"):  # `require_finite` names the row
        return np.ascontiguousarray(block, np.float32)
