"""Parquet: a row per id, with its vector in one list column or in numbered columns."""

import contextlib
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
from embedding_backend.formats.source import Format, Found, SourceTable, natural, some
from embedding_backend.formats.stored import bit_patterns, finite, floats
from embedding_backend.store.schema import Table
from embedding_backend.store.writer import Chunk, chunk_rows

_PART = re.compile(r"part[-_.]?(\d+)|(\d+)(?=[-_.])")
_BUFFER_BYTES = 1 << 20


@dataclass(frozen=True)
class _Columns:
    vector: tuple[str, ...]  # one list column, or a column per element
    ids: str | None
    counts: str | None


@contextlib.contextmanager
def open_parquet(path: Path) -> Iterator[pq.ParquetFile]:
    """A file that streams, and whose faults, then or later, are reported with its name."""
    try:
        with pq.ParquetFile(
            path, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        ) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{path} is truncated, or not a Parquet file: {cause}") from error


def _find(files: Sequence[Path], options: FormatOptions) -> Iterator[Found]:
    """Numbered files in a folder, as Spark and Dask write them, are one table."""
    tables: dict[Path, list[Path]] = defaultdict(list)
    for path in files:
        if path.suffix in (".parquet", ".pq") or len(files) == 1:
            is_part = _PART.match(path.name)
            tables[path.absolute().parent if is_part else path].append(path)
    for place, paths in tables.items():
        # Spark writes no file for an empty partition, so a gap is suspect but not proof.
        matches = (match for path in paths if (match := _PART.match(path.name)))
        numbers = {int(match[1] or match[2]) for match in matches}
        gap = min(set(range(len(numbers) + 1)) - numbers)
        if gap < len(numbers) and options.whole("parts", 1, 1 << 30) != len(paths):
            raise InputError(
                f"{place}: part {gap} is missing; if the {len(paths)} files there are all, "
                f"give --option parts={len(paths)}"
            )
        yield Found(place.stem, partial(_table, place.stem, paths, options))


def _table(name: str, paths: Sequence[Path], options: FormatOptions) -> SourceTable:
    rows, width = 0, 0
    with open_parquet(paths[0]) as file:
        columns = _columns(paths[0], file.schema_arrow, options)
    for path in paths:
        with open_parquet(path) as file:
            if _columns(path, file.schema_arrow, options) != columns:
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
    return SourceTable(table, chunks, some(paths))


def _columns(path: Path, schema: pa.Schema, options: FormatOptions) -> _Columns:
    def pick(option: str, candidates: list[str]) -> str | None:
        given = options.text(option)
        if given not in (None, named.NONE, *schema.names):
            raise InputError(f"{path} has no column {given!r}, only {some(schema.names, 10)}")
        if given is None and len(candidates) > 1:
            raise InputError(
                f"{path}: the {option} could be {' or '.join(candidates)}; "
                f"give --option {option}=COLUMN"
            )
        return None if given == named.NONE else given or next(iter(candidates), None)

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
            f"{some(unclaimed)}), or --option ids={named.NONE} if an id is a row number"
        )
    if ids and not pa.types.is_integer(kind := schema.field(ids).type):
        raise InputError(f"{path}: the ids in column {ids!r} are {kind}, not integers")
    if vector := pick("vector", lists):
        return _Columns((vector,), ids, counts)
    elements = [field.name for field in rest if pa.types.is_floating(field.type)]
    if len({re.sub(r"\d+$", "", name) for name in elements}) != 1:
        raise InputError(
            f"{path}: a vector is one list column, or columns numbered as v0, v1, ..., but the "
            f"floating-point columns are {some(elements, 10)}"
        )
    return _Columns(tuple(sorted(elements, key=natural)), ids, counts)


def _chunks(path: Path, table: Table, columns: _Columns) -> Iterator[Chunk]:
    wanted = [name for name in (*columns.vector, columns.ids, columns.counts) if name]
    first = 0
    with open_parquet(path) as file:
        for batch in file.iter_batches(chunk_rows(table.width), columns=wanted, use_threads=False):
            rows = floats(_vectors(path, batch, columns, first, table.width))
            ids, counts = (
                _numbers(path, _filled(path, batch, name, first), name) if name else None
                for name in (columns.ids, columns.counts)
            )
            chunk = Chunk(rows, None if ids is None else bit_patterns(ids), counts)
            yield finite(chunk, table.name, path, first)
            first += len(rows)


def _vectors(
    path: Path, batch: pa.RecordBatch, columns: _Columns, first: int, width: int | None
) -> Array:
    arrays = {name: _filled(path, batch, name, first) for name in columns.vector}
    name, lists = next(iter(arrays.items()))
    if not hasattr(lists.type, "value_field"):
        return np.stack([_numbers(path, array, name) for name, array in arrays.items()], axis=1)
    sizes = pc.list_value_length(lists).to_numpy()
    width = width or int(sizes[0])
    if len(odd := np.flatnonzero(sizes != width)):
        raise InputError(
            f"{path}, row {first + odd[0] + 1}: the vector has {sizes[odd[0]]} values, "
            f"and the first row's has {width}"
        )
    return _numbers(path, lists.flatten(), name).reshape(len(sizes), width)


def _filled(path: Path, batch: pa.RecordBatch, name: str, first: int) -> pa.Array:
    if (column := batch.column(name)).null_count:
        row = first + pc.index(column.is_null(), True).as_py() + 1
        raise InputError(f"{path}, row {row}: column {name!r} is null or NaN")
    return column


def _numbers(path: Path, array: pa.Array, name: str) -> Array:
    if not (pa.types.is_integer(array.type) or pa.types.is_floating(array.type)):
        raise InputError(f"{path}: column {name!r} holds {array.type}, not numbers")
    return np.asarray(array.to_numpy(zero_copy_only=False))


FORMAT = Format(
    "Parquet",
    "a .parquet file with a column of ids and a column of vectors",
    lambda files: any(file.suffix in (".parquet", ".pq") for file in files),
    _find,
    (*named.OPTIONS, "vector", "parts"),
)
