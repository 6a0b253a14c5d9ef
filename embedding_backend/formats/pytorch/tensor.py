"""A saved tensor: rectangular shards that stay in their files until their rows are read."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from embedding_backend.base.arrays import Array, Floats
from embedding_backend.base.errors import InputError
from embedding_backend.formats.stored import BFLOAT16, DType, StoredArray

Shape = tuple[int, ...]

_NUMPY_TYPES = "float16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64 bool"
_FLOAT8_TYPES = "float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz"
DTYPES: dict[str, DType] = {  # by torch's names
    "bfloat16": BFLOAT16,
    **{name: np.dtype(name) for name in _NUMPY_TYPES.split()},
    **{name: np.dtype([(name, "u1")]) for name in _FLOAT8_TYPES.split()},
}
_MOST_SKIPPED = 4  # Rows are mapped, not read, if they lie among this many times their bytes.


@dataclass(frozen=True)
class File:
    """A file as it was when its tensors were listed. A trainer may save over it at any time."""

    path: Path
    size: int
    modified: int

    @classmethod
    def at(cls, path: Path) -> "File":
        if not path.is_file():
            raise InputError(f"{path} is missing")
        status = path.stat()
        return cls(path, status.st_size, status.st_mtime_ns)

    def require(self, size: int) -> None:
        if self.size < size:
            raise InputError(
                f"{self.path} is truncated: it has {self.size:,} bytes and needs {size:,}"
            )

    def require_unchanged(self) -> None:
        if File.at(self.path) != self:
            raise InputError(f"{self.path} changed while it was being read; run the command again")


@dataclass(frozen=True)
class View:
    """Values in a file, as a function from a range of rows to those rows."""

    file: File
    offset: int  # in bytes
    dtype: DType
    shape: Shape
    strides: Shape  # in values

    def __call__(self, start: int, stop: int) -> Array:
        shape, size = (stop - start, *self.shape[1:]), self.dtype.itemsize
        first = self.offset + start * self.strides[0] * size
        count = extent(shape, self.strides)
        self.file.require_unchanged()
        if count <= _MOST_SKIPPED * math.prod(shape):
            values = np.fromfile(self.file.path, self.dtype, count, offset=first)
        else:  # A map lasts for one block only, so that its pages do not add up.
            values = np.memmap(self.file.path, self.dtype, "r", first, count)
        self.file.require_unchanged()
        steps = [stride * size for stride in self.strides]
        return np.ascontiguousarray(np.ndarray(shape, self.dtype, values, strides=steps))


def row_major(shape: Shape) -> Shape:
    """Return the strides of values that lie one row after another."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def extent(shape: Shape, strides: Shape) -> int:
    """Count the values from a view's first to its last."""
    if 0 in shape:
        return 0
    return 1 + sum((side - 1) * stride for side, stride in zip(shape, strides, strict=True))


@dataclass(frozen=True)
class Shard:
    """A rectangular piece of a tensor."""

    corner: Shape  # where in the tensor it starts
    shape: Shape
    rows: Callable[[int, int], Array]  # reads a range of its rows


@dataclass(frozen=True)
class Tensor:
    """A tensor's shards. Several ranks may each have saved a copy of one."""

    path: Path
    dtype: DType
    shape: Shape
    shards: tuple[Shard, ...] = ()
    bits: int | None = None  # of each value, if the file says that several share a byte
    fault: str | None = None  # why it cannot be read, in words that follow its name
    # False for a NumPy array, a list or some other object, which may be mere bookkeeping.
    is_torch: bool = True
    is_sharded: bool = False  # whether it is known to have been a ShardedTensor or a DTensor

    @property
    def is_matrix(self) -> bool:
        return len(self.shape) == 2 and (self.dtype.kind == "f" or self.dtype.names is not None)

    @property
    def is_weights(self) -> bool:
        """Whether it could be a model's: a torch tensor, or a floating-point array."""
        return self.is_torch or (self.dtype.kind == "f" and not self.fault)

    @property
    def lacks_shards(self) -> bool:
        places = {(shard.corner, shard.shape) for shard in self.shards}
        held = sum(math.prod(shape) for _, shape in places)
        return self.fault is None and held < math.prod(self.shape)

    def placed(self, corner: Shape) -> tuple[Shard, ...]:
        """Return this whole tensor as the shard at `corner` of a larger one."""
        if self.fault:
            raise InputError(self.fault)
        return tuple(replace(shard, corner=corner) for shard in self.shards)

    def merged(self, other: "Tensor") -> "Tensor":
        """Join this with what another rank saved under the same name."""
        if self.fault or other.fault:
            return self if self.fault else other
        if self.shape == other.shape and not (self.shards and other.shards):
            return self if self.shards else other
        if (self.dtype, self.shape) != (other.dtype, other.shape):
            return replace(self, fault="has different shapes or types on different ranks")
        return replace(self, shards=self.shards + other.shards)

    def check(self, name: str) -> None:
        """Refuse a tensor that cannot be read, or whose shards do not make it up."""
        if self.fault:
            raise InputError(f"{self.path}: {name} {self.fault}")
        for shard in self.shards:
            sides = zip(shard.corner, shard.shape, self.shape, strict=False)
            inside = all(0 <= first <= first + size <= side for first, size, side in sides)
            if not inside or not len(shard.corner) == len(shard.shape) == len(self.shape):
                raise InputError(f"{self.path}: a shard of {name} has sizes that disagree")
        if self.lacks_shards:
            raise InputError(f"{self.path}: a shard of {name} {list(self.shape)} is missing")

    def array(self, name: str) -> StoredArray:
        """Return the array that joins the shards. Any fault is raised when it is read."""
        float8 = self.dtype.names[0] if self.dtype.names and self.dtype != BFLOAT16 else None

        def blocks(step: int) -> Iterator[Array]:
            self.check(name)
            for start in range(0, self.shape[0], step):
                block = self._rows(name, start, min(start + step, self.shape[0]))
                yield _float8_values(float8)[block[float8]] if float8 else block

        return StoredArray(self.path, np.dtype("f4") if float8 else self.dtype, self.shape, blocks)

    def _rows(self, name: str, start: int, stop: int) -> Array:
        if len(self.shards) == 1:
            return self.shards[0].rows(start, stop)
        block = np.empty((stop - start, *self.shape[1:]), self.dtype)
        filled = np.zeros(block.shape, bool)
        places = set()
        for shard in self.shards:
            top = shard.corner[0]
            first, last = max(start, top), min(stop, top + shard.shape[0])
            if first >= last or 0 in shard.shape:
                continue
            sides = zip(shard.corner[1:], shard.shape[1:], strict=True)
            where = (slice(first - start, last - start), *(slice(at, at + n) for at, n in sides))
            values = shard.rows(first - top, last - top)
            if (shard.corner, shard.shape) in places:
                if block[where].tobytes() != values.tobytes():
                    raise InputError(
                        f"{self.path}: the ranks' copies of {name} differ, so they are not of one "
                        "model at one step"
                    )
            elif filled[where].any():
                raise InputError(f"{self.path}: the shards of {name} overlap")
            block[where], filled[where] = values, True
            places.add((shard.corner, shard.shape))
        if not filled.all():
            raise InputError(f"{self.path}: the shards of {name} overlap")
        return block


def whole(path: Path, dtype: DType, shape: Shape, rows: Callable[[int, int], Array]) -> Tensor:
    """Make a tensor that is in one piece."""
    return Tensor(path, dtype, shape, (Shard((0,) * len(shape), shape, rows),))


def unreadable(path: Path, fault: str, shape: Sequence[int] = ()) -> Tensor:
    """Make a tensor that is refused if it turns out to be needed, and harmless if not."""
    return Tensor(path, np.dtype(np.float32), tuple(shape), fault=fault)


@cache
def _float8_values(name: str) -> Floats:
    """Return the value of each of a float8 type's 256 codes."""
    mantissa_bits = 3 if "e4m3" in name else 2
    bias = 2 ** (6 - mantissa_bits) - (0 if name.endswith("uz") else 1)
    exponent, mantissa = np.divmod(np.arange(128), 2**mantissa_bits)
    sizes = np.ldexp(mantissa / 2**mantissa_bits + (exponent > 0), np.maximum(exponent, 1) - bias)
    not_finite = {"float8_e4m3fn": 1, "float8_e5m2": 4}.get(name, 0)  # the last few codes
    sizes[128 - not_finite :] = np.nan
    values: Floats = np.concatenate([sizes, -sizes]).astype(np.float32)
    if name.endswith("uz"):
        values[128] = np.nan  # in place of a negative zero
    return values
