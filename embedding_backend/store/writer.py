"""Writing a version's tables chunk by chunk, so that memory stays bounded whatever their size."""

import hashlib
import os
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from embedding_backend.base.arrays import Array, Floats, Int64s
from embedding_backend.base.errors import InputError
from embedding_backend.base.files import sync
from embedding_backend.store import codecs
from embedding_backend.store.index import build_index
from embedding_backend.store.manifest import (
    COUNTS,
    PRIORITIES,
    FileEntry,
    Manifest,
    table_file,
    write_manifest,
)
from embedding_backend.store.schema import Feature, Schema, Table

CHUNK_BYTES = 32 << 20  # what a reader should aim for in one chunk of float32 rows
_ID_CHUNK_BYTES = 32 << 20
_MAX_COUNT = np.iinfo(np.uint32).max


class RowError(InputError):
    """Rows cannot be stored. The message names the table; a caller may know the file."""


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of one table. Either every chunk of a table has a field, or none has."""

    rows: Floats  # [n, width]
    ids: Int64s | None = None  # [n]; hashed tables only
    counts: Array | None = None  # [n]: occurrences in training, which warm the cache
    priorities: Array | None = None  # [n] uint32: priorities for the custom eviction strategy


def chunk_rows(width: int) -> int:
    """Return how many float32 rows of this width make a chunk."""
    return max(1, CHUNK_BYTES // (4 * width))


def write_table(folder: Path, number: int, table: Table, chunks: Iterable[Chunk]) -> Table:
    """Write a table's files under `folder`; returns the table with its row count.

    An id may come again with the same row, which is dropped; with another row it is an error.
    """
    rows_path = folder / table_file(number, "rows")
    rows_path.parent.mkdir(parents=True, exist_ok=True)
    count = 0
    with ExitStack() as stack:
        rows_file = stack.enter_context(rows_path.open("w+b"))
        ids_file = stack.enter_context(tempfile.TemporaryFile(dir=rows_path.parent))
        extras: dict[str, IO[bytes]] = {}
        for chunk in chunks:
            check_chunk(table, chunk, count)
            if not len(chunk.rows):
                continue
            rows_file.write(codecs.encode(table.dtype, chunk.rows).data)
            if chunk.ids is not None:
                ids_file.write(np.ascontiguousarray(chunk.ids, np.int64).data)
            for kind, values in ((COUNTS, chunk.counts), (PRIORITIES, chunk.priorities)):
                if values is not None:
                    if kind not in extras:
                        path = folder / table_file(number, kind)
                        extras[kind] = stack.enter_context(path.open("w+b"))
                    clipped = np.clip(values.astype(np.float64), 0, _MAX_COUNT)
                    extras[kind].write(clipped.astype(np.uint32).data)
            count += len(chunk.rows)
        for kind, file in extras.items():
            if file.tell() != 4 * count:
                raise RowError(f"table {table.name!r}: only some of the rows have {kind}")
        table = replace(table, rows=count)
        if table.hashed:
            index = folder / table_file(number, "index")
            table = _write_index(index, table, ids_file, rows_file, extras.values())
    return table


def seal(
    folder: Path,
    tables: Sequence[Table],
    features: Sequence[Feature],
    model: dict[str, Any],
    format_version: int = 1,
) -> None:
    """Sync every file in the folder, then write the manifest that lists them."""
    files = {}
    for path in sorted(folder.rglob("*")):
        if path.is_file():
            files[path.relative_to(folder).as_posix()] = sync_and_describe(path)
        else:
            sync(path)
    write_manifest(
        folder, Manifest(Schema(tuple(tables), tuple(features)), files, model, format_version)
    )


def sync_and_describe(path: Path) -> FileEntry:
    """Sync a file, and describe it for the manifest."""
    sync(path)
    with path.open("rb") as file:
        return FileEntry(path.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest())


def _write_index(
    path: Path, table: Table, ids: IO[bytes], rows: IO[bytes], extras: Iterable[IO[bytes]]
) -> Table:
    """Index the ids, remove repeated rows from every file, and return the table that is left."""
    rows.flush()
    ids.seek(0)
    blocks = iter(lambda: ids.read(_ID_CHUNK_BYTES), b"")
    with tempfile.TemporaryFile(dir=path.parent) as flags_file:
        dropped: Array | None = None  # a flag per row, on the disk

        def on_repeats(keys: Int64s, firsts: Int64s, laters: Int64s) -> None:
            nonlocal dropped
            _require_equal(table, rows, keys, firsts, laters)
            if dropped is None:
                os.posix_fallocate(flags_file.fileno(), 0, table.rows)
                dropped = np.memmap(flags_file, bool, "r+")
            dropped[laters] = True

        build_index(path, (np.frombuffer(b, np.int64) for b in blocks), table.rows, on_repeats)
        if dropped is None:
            return table
        _remove_records(ids, 8, dropped)
        _remove_records(rows, table.row_bytes, dropped)
        for file in extras:
            _remove_records(file, 4, dropped)
        left = table.rows - int(np.count_nonzero(dropped))
    return _write_index(path, replace(table, rows=left), ids, rows, ())


def _require_equal(
    table: Table, file: IO[bytes], ids: Int64s, firsts: Int64s, laters: Int64s
) -> None:
    """Raise a RowError unless each repeated id's later row has the bytes of its first."""
    stored = np.memmap(file, np.uint8, "r", shape=(table.rows, table.row_bytes))
    step = chunk_rows(table.width)
    for start in range(0, len(ids), step):
        part = slice(start, start + step)
        differ = (stored[firsts[part]] != stored[laters[part]]).any(axis=1)
        if differ.any():
            raise RowError(
                f"table {table.name!r}: id {ids[part][differ][0]} has more than one row, and "
                "the duplicates differ"
            )


def _remove_records(file: IO[bytes], size: int, dropped: Array) -> None:
    """Remove the marked records, of `size` bytes each, in place."""
    step = max(1, CHUNK_BYTES // size)
    end = 0
    for start in range(0, len(dropped), step):
        file.seek(start * size)
        records = np.frombuffer(file.read(step * size), f"V{size}")
        file.seek(end)
        end += file.write(records[~dropped[start : start + step]].tobytes())
    file.truncate(end)


def check_chunk(table: Table, chunk: Chunk, first_row: int) -> None:
    """Raise a RowError unless the chunk suits the table, and every value survives encoding."""
    subject = f"table {table.name!r}"
    rows = chunk.rows
    if rows.dtype != np.float32 or rows.shape[1:] != (table.width,):
        raise RowError(
            f"{subject}: expected float32 rows {table.width} wide, got {rows.dtype} {rows.shape}"
        )
    if (chunk.ids is not None) != table.hashed:
        raise RowError(f"{subject}: hashed tables, and only they, come with ids")
    for values in (chunk.ids, chunk.counts, chunk.priorities):
        if values is not None and values.shape != (len(rows),):
            raise RowError(f"{subject}: {len(rows)} rows came with {values.size} ids or counts")
    largest = codecs.LARGEST[table.dtype]
    if len(rows) and not (-largest <= rows.min() and rows.max() <= largest):
        row, column = np.argwhere(~(np.abs(rows) <= largest))[0]
        key = first_row + row if chunk.ids is None else chunk.ids[row]
        raise RowError(
            f"{subject}: the row of id {key} holds {rows[row, column]}, "
            f"which is not a finite {table.dtype} value"
        )
