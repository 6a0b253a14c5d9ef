"""Tables made from stored arrays, and the checks that their rows pass as they stream."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from embedding_backend.base.arrays import Array, Int64s
from embedding_backend.base.errors import InputError
from embedding_backend.formats.source import SourceTable, short_list
from embedding_backend.formats.stored import (
    DType,
    Span,
    StoredArray,
    as_float32,
    file_size,
    from_spans,
)
from embedding_backend.store.schema import MAX_WIDTH, Table
from embedding_backend.store.writer import Chunk, chunk_rows

_SAMPLED_KEYS = 4096
_BY_CHANCE = 1e-6


@dataclass(frozen=True)
class TablePart:
    """The arrays of one shard of a table. With no ids, the id is the row number."""

    rows: StoredArray
    ids: StoredArray | None = None
    counts: StoredArray | None = None


def headerless_part(
    keys: Path,
    values: Path,
    key_dtype: DType,
    value_dtype: DType,
    width: int | None,
    skip: int = 0,
    *,
    keys_assumed: bool = True,
) -> TablePart | None:
    """Describe a file of keys and one of values, each a bare array after `skip` bytes.

    Without `width`, the files' sizes give it. If they are empty too, this returns None.
    """
    key_bytes, value_bytes = file_size(keys) - skip, file_size(values) - skip
    count, left_over = divmod(key_bytes, key_dtype.itemsize)
    # A header gives the keys' type, and some formats have only one.
    other_cause = ", or --option key_dtype is wrong" if keys_assumed and not skip else ""
    if left_over:
        raise InputError(
            f"{keys} is truncated{other_cause}: {key_bytes:,} bytes are not a whole number of "
            f"{key_dtype} keys"
        )
    if not count and not value_bytes and width is None:
        return None
    row_width = width or value_bytes // max(1, count * value_dtype.itemsize)
    if not row_width or count * row_width * value_dtype.itemsize != value_bytes:
        wide = f"{width} wide " if width else ""
        raise InputError(
            f"{values} has {value_bytes:,} bytes of values, which is not one {value_dtype} row "
            f"{wide}for each of the {count:,} keys in {keys.name}; one of the two is truncated"
            f"{other_cause}"
        )
    return TablePart(
        rows=from_spans(values, value_dtype, (count, row_width), [Span(skip, value_bytes)]),
        ids=from_spans(keys, key_dtype, (count,), [Span(skip, key_bytes)]),
    )


def require_wide_keys(part: TablePart, narrow: str) -> None:
    """Refuse keys that were assumed to have 64 bits, if each looks like two keys of type `narrow`.

    The sizes cannot tell, as half as many rows twice as wide fit them too. But the high halves of
    64-bit keys either repeat, as zeros do, or are spread over all 32 bits.
    """
    assert part.ids is not None
    if part.rows.shape[1] % 2 or not part.rows.shape[0]:
        return
    halves = np.ascontiguousarray(next(iter(part.ids.blocks(_SAMPLED_KEYS)))).view("<u4")
    are_distinct = halves[1::2].any() and len(np.unique(halves)) == len(halves)
    if are_distinct and (int(halves.max()) / 2**32) ** len(halves) < _BY_CHANCE:
        rows, width = part.rows.shape
        raise InputError(
            f"{part.ids.path} does not record its keys' type, and they look like {narrow}. Give "
            f"--option key_dtype={narrow} for {2 * rows:,} rows {width // 2} wide, or "
            f"key_dtype=int64 for {rows:,} rows {width} wide"
        )


def table_of(name: str, parts: Sequence[TablePart]) -> SourceTable:
    """Check that some parts fit together, and return the table that streams them in order."""
    for part in parts:
        _check_part(name, part, parts[0])
    first = parts[0]
    rows = sum(part.rows.shape[0] for part in parts)
    table = Table(name, first.rows.shape[1], hashed=first.ids is not None, rows=rows)
    origin = short_list(dict.fromkeys((part.ids or part.rows).path for part in parts))
    return SourceTable(
        table, (chunk for part in parts for chunk in part_chunks(name, part)), origin
    )


def part_chunks(name: str, part: TablePart) -> Iterator[Chunk]:
    """Stream a part of table `name`, as checked float32 rows with their ids and counts."""
    step = chunk_rows(part.rows.shape[1])
    first = 0
    columns = [column for column in (part.rows, part.ids, part.counts) if column]
    # Strict, so that each column runs to its end, where it may verify a checksum.
    for rows, *others in zip(*(column.blocks(step) for column in columns), strict=True):
        ids = bit_patterns(others.pop(0)) if part.ids else None
        counts = others.pop().reshape(-1) if part.counts else None
        yield require_finite(Chunk(as_float32(rows), ids, counts), name, part.rows.path, first)
        first += len(rows)


def bit_patterns(ids: Array) -> Int64s:
    """Convert ids to int64: a uint64 keeps its bits, and any narrower type its value."""
    return ids.reshape(-1).astype(np.int64, copy=False)


def require_finite(chunk: Chunk, name: str, path: Path, first_row: int = 0) -> Chunk:
    """Return the chunk, or raise if a value is not finite or a count is negative or NaN."""
    if not np.isfinite(chunk.rows).all():
        row, column = np.argwhere(~np.isfinite(chunk.rows))[0]
        key = first_row + row if chunk.ids is None else chunk.ids[row]
        cause = "NaN" if np.isnan(chunk.rows[row, column]) else "an infinity"
        raise InputError(f"{path}: the row of id {key} in table {name!r} holds {cause}")
    if chunk.counts is not None and not (chunk.counts >= 0).all():
        raise InputError(f"{path}: table {name!r} has a count that is negative or NaN")
    return chunk


def _check_part(name: str, part: TablePart, first: TablePart) -> None:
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
    fits = ((rows.shape[0],), (rows.shape[0], 1))
    for noun, column, kinds in (("ids", part.ids, "iu"), ("counts", part.counts, "iuf")):
        if column and (column.shape not in fits or column.dtype.kind not in kinds):
            raise InputError(
                f"{column.path}: table {name!r} has {rows.shape[0]:,} rows and needs as many "
                f"integer {noun}, but they are {column}"
            )
