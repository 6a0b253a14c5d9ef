"""The reader of Parquet: a row per id, with its vector in a list column or in numbered columns."""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from embedding_backend.base.arrays import Array
from embedding_backend.base.errors import InputError
from embedding_backend.formats import named
from embedding_backend.formats.options import FormatOptions
from embedding_backend.formats.parts import bit_patterns, require_finite
from embedding_backend.formats.source import (
    Format,
    FoundTable,
    SourceTable,
    natural_key,
    short_list,
)
from embedding_backend.formats.stored import as_float32
from embedding_backend.store.schema import Table
from embedding_backend.store.writer import Chunk, chunk_rows

_PART = re.compile(r"part[-_.]?(\d+)|(\d+)(?=[-_.])")
_BUFFER_BYTES = 1 << 20


@dataclass(frozen=True)
class _Columns:
    """The names of the columns that hold a table."""

    vector: tuple[str, ...]  # one list column, or a column per element
    ids: str | None
    counts: str | None


@contextlib.contextmanager
def open_parquet(path: Path) -> Iterator[pq.ParquetFile]:
    """Open a file for streaming. A fault, then or while it is read, is reported with its name."""
    try:
        with (
            pa.OSFile(os.fsencode(path)) as source,  # Arrow takes a `str` only if it is UTF-8.
            pq.ParquetFile(
                source, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
            ) as file,
        ):
            yield file
    except (pa.ArrowException, OSError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{path} is truncated, or not a Parquet file: {cause}") from error


def _find(files: Sequence[Path], options: FormatOptions) -> Iterator[FoundTable]:
    """Find a table in each file, or in each folder of numbered files as Spark and Dask write."""
    tables: dict[Path, list[Path]] = defaultdict(list)
    for path in files:
        if path.suffix in (".parquet", ".pq") or len(files) == 1:
            is_part = _PART.match(path.name)
            tables[path.absolute().parent if is_part else path].append(path)
    for table_path, paths in tables.items():
        # Spark writes no file for an empty partition, so a gap is suspect but not proof.
        matches = (match for path in paths if (match := _PART.match(path.name)))
        numbers = {int(match[1] or match[2]) for match in matches}
        gap = min(set(range(len(numbers) + 1)) - numbers)  # the lowest number that is absent
        if gap < len(numbers) and options.integer("parts", 1, 1 << 30) != len(paths):
            raise InputError(
                f"{table_path}: part {gap} is missing; if the {len(paths)} files there are all, "
                f"give --option parts={len(paths)}"
            )
        yield FoundTable(table_path.stem, partial(_table, table_path.stem, paths, options))


def _table(name: str, paths: Sequence[Path], options: FormatOptions) -> SourceTable:
    rows, width = 0, 0
    with open_parquet(paths[0]) as file:
        columns = _choose_columns(paths[0], file.schema_arrow, options)
    for path in paths:
        with open_parquet(path) as file:
            if _choose_columns(path, file.schema_arrow, options) != columns:
                raise InputError(f"{path} does not have the columns that {paths[0].name} has")
            rows += file.metadata.num_rows
            if not width and file.metadata.num_rows:
                width = _vectors(path, next(file.iter_batches(1)), columns, 0, None).shape[1]
    if not width:
        raise InputError(f"{paths[0]} has no rows, or its first vector is empty")
    if columns.ids is None and len(paths) > 1:
        raise InputError(f"{paths[0]} is one of several parts, so it needs a column of ids")
    table = Table(name, width, hashed=columns.ids is not None, rows=rows)
    chunks = (chunk for path in paths for chunk in _chunks(path, table, columns))
    return SourceTable(table, chunks, short_list(paths))


def _choose_columns(path: Path, schema: pa.Schema, options: FormatOptions) -> _Columns:
    """Work out which columns hold the vectors, the ids and the counts, and refuse to guess."""

    def pick(option: str, candidates: list[str]) -> str | None:
        given = options.text(option)
        if given not in (None, named.NONE, *schema.names):
            raise InputError(f"{path} has no column {given!r}, only {short_list(schema.names, 10)}")
        if given is None and len(candidates) > 1:
            raise InputError(
                f"{path}: the {option} could be {' or '.join(candidates)}; "
                f"give --option {option}=COLUMN"
            )
        if given == named.NONE:
            return None
        return given or next(iter(candidates), None)

    if len(set(schema.names)) < len(schema.names):
        raise InputError(f"{path} has two columns of the same name")
    lists = [field.name for field in schema if hasattr(field.type, "value_field")]
    counts = pick("counts", [name for name in schema.names if name.lower() in named.COUNT_NAMES])
    ids = pick("ids", [n for n in schema.names if named.stem(n, named.ID_NAMES) is not None])
    rest = [field for field in schema if field.name not in (ids, counts, *lists)]
    unclaimed = [field.name for field in rest if not pa.types.is_floating(field.type)]
    if ids is None and options.text("ids") is None and unclaimed:
        raise InputError(
            f"{path}: no column is named id or key. Give --option ids=COLUMN (it has "
            f"{short_list(unclaimed)}), or --option ids={named.NONE} if an id is a row number"
        )
    if ids and not pa.types.is_integer(kind := schema.field(ids).type):
        raise InputError(f"{path}: the ids in column {ids!r} are {kind}, not integers")
    if vector := pick("vector", lists):
        return _Columns((vector,), ids, counts)
    elements = [field.name for field in rest if pa.types.is_floating(field.type)]
    if len({re.sub(r"\d+$", "", name) for name in elements}) != 1:
        raise InputError(
            f"{path}: a vector is one list column, or columns numbered as v0, v1, ..., but the "
            f"floating-point columns are {short_list(elements, 10)}"
        )
    return _Columns(tuple(sorted(elements, key=natural_key)), ids, counts)


def _chunks(path: Path, table: Table, columns: _Columns) -> Iterator[Chunk]:
    wanted = [name for name in (*columns.vector, columns.ids, columns.counts) if name]
    first = 0
    with open_parquet(path) as file:
        for batch in file.iter_batches(chunk_rows(table.width), columns=wanted, use_threads=False):
            rows = as_float32(_vectors(path, batch, columns, first, table.width))
            ids, counts = (
                _numbers(path, _without_nulls(path, batch, name, first), name) if name else None
                for name in (columns.ids, columns.counts)
            )
            chunk = Chunk(rows, None if ids is None else bit_patterns(ids), counts)
            yield require_finite(chunk, table.name, path, first)
            first += len(rows)


def _vectors(
    path: Path, batch: pa.RecordBatch, columns: _Columns, first: int, width: int | None
) -> Array:
    """Return a batch's vectors as a matrix. `first` is the batch's first row within the file."""
    arrays = {name: _without_nulls(path, batch, name, first) for name in columns.vector}
    name, lists = next(iter(arrays.items()))
    if not hasattr(lists.type, "value_field"):
        return np.stack([_numbers(path, array, name) for name, array in arrays.items()], axis=1)
    sizes = pc.list_value_length(lists).to_numpy()
    width = width or int(sizes[0])
    if len(wrong := np.flatnonzero(sizes != width)):
        raise InputError(
            f"{path}, row {first + wrong[0] + 1}: the vector has {sizes[wrong[0]]} values, "
            f"and the first row's has {width}"
        )
    return _numbers(path, lists.flatten(), name).reshape(len(sizes), width)


def _without_nulls(path: Path, batch: pa.RecordBatch, name: str, first: int) -> pa.Array:
    """Return a column of a batch, which must have no null."""
    if (column := batch.column(name)).null_count:
        row = first + pc.index(column.is_null(), True).as_py() + 1
        raise InputError(f"{path}, row {row}: column {name!r} is null or NaN")
    return column


def _numbers(path: Path, array: pa.Array, name: str) -> Array:
    if not (pa.types.is_integer(array.type) or pa.types.is_floating(array.type)):
        raise InputError(f"{path}: column {name!r} holds {array.type}, not numbers")
    return np.asarray(array.to_numpy(zero_copy_only=False))


FORMAT = Format(
    title="Parquet",
    expects="a .parquet file with a column of ids and a column of vectors",
    recognises=lambda files: any(file.suffix in (".parquet", ".pq") for file in files),
    find=_find,
    options=(*named.OPTIONS, "vector", "parts"),
)
