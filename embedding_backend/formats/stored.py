"""Arrays that stay in their files until read, a block at a time, and tables made of them."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from embedding_backend.base.arrays import Array, Floats, Int64s
from embedding_backend.base.errors import InputError
from embedding_backend.formats.source import SourceTable, some
from embedding_backend.store.schema import MAX_WIDTH, Table
from embedding_backend.store.writer import Chunk, chunk_rows

DType = np.dtype[Any]
Span = tuple[int, int]  # an offset and a size, in bytes
BFLOAT16 = np.dtype([("bfloat16", "<u2")])  # NumPy has none; `floats` widens it


@dataclass(frozen=True)
class Stored:
    """`blocks(n)` yields the array n rows at a time. No file is held open until then."""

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
        return next(self.blocks(max(1, self.shape[0])), np.empty(self.shape, self.dtype))


@dataclass(frozen=True)
class Part:
    """One shard of a table. With no ids, the id is the row number."""

    rows: Stored
    ids: Stored | None = None
    counts: Stored | None = None


def file_size(path: Path) -> int:
    if not path.is_file():
        raise InputError(f"{path} is missing")
    return path.stat().st_size


def raw(path: Path, dtype: DType, shape: Sequence[int], spans: Sequence[Span]) -> Stored:
    """An array whose bytes are some spans of a file. A span may end inside a row."""
    size, held = file_size(path), sum(length for _, length in spans)
    needed = math.prod(shape) * dtype.itemsize
    if (end := max(offset + length for offset, length in spans)) > size:
        raise InputError(f"{path} is truncated: it has {size:,} bytes and needs {end:,}")
    if held != needed or min((*shape, *(offset for offset, _ in spans))) < 0:
        raise InputError(
            f"{path} is truncated or damaged: an array of shape {list(shape)} needs {needed:,} "
            f"bytes and has {held:,}"
        )

    def blocks(step: int) -> Iterator[Array]:
        remaining, left = iter(spans), 0
        with path.open("rb") as file:
            for start in range(0, shape[0], step):
                block = np.empty((min(step, shape[0] - start), *shape[1:]), dtype)
                unfilled = block.reshape(-1).view(np.uint8).data
                while len(unfilled):
                    while not left:
                        offset, left = next(remaining)
                        file.seek(offset)
                    if not (count := file.readinto(unfilled[:left])):
                        raise InputError(f"{path} shrank while it was being read")
                    unfilled, left = unfilled[count:], left - count
                yield block

    return Stored(path, dtype, tuple(shape), blocks)


def sliced(path: Path, array: Array) -> Stored:
    """An array that is already in memory, or mapped."""

    def blocks(step: int) -> Iterator[Array]:
        return (array[start : start + step] for start in range(0, len(array), step))

    return Stored(path, array.dtype, array.shape, blocks)


def headerless(
    keys: Path, values: Path, types: tuple[DType, DType], width: int | None, skip: int = 0
) -> Part | None:
    """Two files that are bare arrays after `skip` bytes; None if empty and of unknown width."""
    key_bytes, value_bytes = file_size(keys) - skip, file_size(values) - skip
    count, odd = divmod(key_bytes, types[0].itemsize)
    if odd:
        raise InputError(
            f"{keys} is truncated: {key_bytes:,} bytes are not a whole number of {types[0]} keys"
        )
    if not count and not value_bytes and width is None:
        return None
    found = width or value_bytes // max(1, count * types[1].itemsize)
    if not found or count * found * types[1].itemsize != value_bytes:
        raise InputError(
            f"{values} has {value_bytes:,} bytes of values, which is not one {types[1]} row "
            f"{f'{width} wide ' if width else ''}for each of the {count:,} keys in {keys.name}; "
            "one of the two is truncated"
        )
    return Part(
        raw(values, types[1], (count, found), [(skip, value_bytes)]),
        raw(keys, types[0], (count,), [(skip, key_bytes)]),
    )


def table_of(name: str, parts: Sequence[Part]) -> SourceTable:
    for part in parts:
        _check(name, part, parts[0])
    first = parts[0]
    rows = sum(part.rows.shape[0] for part in parts)
    table = Table(name, first.rows.shape[1], hashed=first.ids is not None, rows=rows)
    origin = some(dict.fromkeys((part.ids or part.rows).path for part in parts))
    return SourceTable(table, (chunk for part in parts for chunk in chunks(name, part)), origin)


def chunks(name: str, part: Part) -> Iterator[Chunk]:
    step, first = chunk_rows(part.rows.shape[1]), 0
    columns = [column for column in (part.rows, part.ids, part.counts) if column]
    # Strict, so that each column runs to its end, where it may verify a checksum.
    for rows, *others in zip(*(column.blocks(step) for column in columns), strict=True):
        ids = bit_patterns(others.pop(0)) if part.ids else None
        counts = others.pop().reshape(-1) if part.counts else None
        yield finite(Chunk(floats(rows), ids, counts), name, part.rows.path, first)
        first += len(rows)


def floats(block: Array) -> Floats:
    if block.dtype == BFLOAT16:
        return (block["bfloat16"].astype(np.uint32) << np.uint32(16)).view(np.float32)
    with np.errstate(over="ignore", invalid="ignore"):  # `finite` names the row
        return np.ascontiguousarray(block, np.float32)


def bit_patterns(ids: Array) -> Int64s:
    """Ids as int64: a uint64 keeps its bits, and any narrower type its value."""
    return ids.reshape(-1).astype(np.int64, copy=False)


def finite(chunk: Chunk, name: str, path: Path, first_row: int = 0) -> Chunk:
    if not np.isfinite(chunk.rows).all():
        row, column = np.argwhere(~np.isfinite(chunk.rows))[0]
        key = first_row + row if chunk.ids is None else chunk.ids[row]
        cause = "NaN" if np.isnan(chunk.rows[row, column]) else "an infinity"
        raise InputError(f"{path}: the row of id {key} in table {name!r} holds {cause}")
    if chunk.counts is not None and not (chunk.counts >= 0).all():
        raise InputError(f"{path}: table {name!r} has a count that is negative or NaN")
    return chunk


def _check(name: str, part: Part, first: Part) -> None:
    rows = part.rows
    if not rows.is_matrix or not 0 < rows.shape[1] <= MAX_WIDTH:
        raise InputError(
            f"{rows.path}: table {name!r} is {rows}, not floating-point [rows, width] "
            f"with a width of 1 to {MAX_WIDTH:,}"
        )
    if rows.shape[1] != first.rows.shape[1]:
        raise InputError(
            f"{rows.path}: table {name!r} is {rows.shape[1]} wide here, but "
            f"{first.rows.shape[1]} wide in {first.rows.path.name}"
        )
    for noun, column, kinds in (("ids", part.ids, "iu"), ("counts", part.counts, "iuf")):
        fits = ((rows.shape[0],), (rows.shape[0], 1))
        if column and (column.shape not in fits or column.dtype.kind not in kinds):
            raise InputError(
                f"{column.path}: table {name!r} has {rows.shape[0]:,} rows and needs as many "
                f"integer {noun}, but they are {column}"
            )
