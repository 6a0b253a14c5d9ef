"""A Parquet click log as comma-separated lines, so that one parser checks every log."""

import binascii
import itertools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedding_backend.base.arrays import Array
from embedding_backend.base.errors import InputError
from embedding_backend.formats.parquet import open_parquet
from serving.logs.ids import IdFormat
from serving.logs.layout import DENSE_COLUMNS, find_layout

log = logging.getLogger(__name__)

BATCH_ROWS = 16384
_PANDAS_INDEX = "__index_level_"


def batches(path: Path) -> Iterator[pa.RecordBatch]:
    """Yield a Parquet file's rows in batches, without the index columns that pandas adds."""
    with open_parquet(path) as file:
        names = [name for name in file.schema_arrow.names if not name.startswith(_PANDAS_INDEX)]
        yield from file.iter_batches(BATCH_ROWS, columns=names)


def holds_numbers(path: Path, positions: Sequence[int]) -> bool:
    """Tell whether any of the columns at these positions holds numbers rather than text."""
    return any(_numeric(batch, positions) for batch in itertools.islice(batches(path), 1))


def as_lines(path: Path, id_format: IdFormat | None) -> Iterator[tuple[int, list[str]]]:
    """Yield blocks as `read_blocks` does. The header is line 0, so that line n is row n.

    With an `id_format`, an id that is a number has the digits that it would have in a CSV file.
    With none, its value is written in hexadecimal, since the parser then expects that.
    """
    number = 0
    header = []
    ids: Sequence[int] = ()
    warned = False
    for batch in batches(path):
        columns = [_text(column) for column in batch.columns]
        if not number:
            header = [",".join(_text(pa.array(batch.schema.names)).to_pylist()) + "\n"]
            ids = find_layout(path, header + _lines(columns)).features[len(DENSE_COLUMNS) :]
        if any(position >= batch.num_columns for position in ids):
            raise InputError(f"{path} has {batch.num_columns} columns, too few for Criteo's format")
        if id_format is None:
            _refuse_mixed_ids(path, batch, ids)
        for position in _numeric(batch, ids):
            values = _whole_numbers(path, batch, position)
            if not (id_format or warned) and values.dtype == np.int32 and (values < 0).any():
                warned = True
                log.warning(
                    "warning: %s has negative int32 ids, which are read as unsigned; --ids decimal "
                    "keeps their sign, so give it to every command or to none",
                    path,
                )
            columns[position] = _text(pa.array(values)) if id_format else _hexadecimal(values)
        lines = ([] if number else header) + _lines(columns)
        yield number, lines
        number += len(lines)


def _text(column: pa.Array) -> pa.Array:
    """Convert a column to text, with `?` for any character that would break a line apart."""
    if pa.types.is_nested(column.type):
        return pa.repeat("(a list)", len(column))
    return pc.replace_substring_regex(column.cast(pa.string()), r'[,;|\t\r\n"]', "?").fill_null("")


def _lines(columns: Sequence[pa.Array]) -> list[str]:
    return [line + "\n" for line in pc.binary_join_element_wise(*columns, ",").to_pylist()]


def _filled(batch: pa.RecordBatch, positions: Sequence[int]) -> list[int]:
    return [n for n in positions if batch.column(n).null_count < len(batch)]


def _numeric(batch: pa.RecordBatch, positions: Sequence[int]) -> list[int]:
    """Return those of the positions whose columns hold numbers."""
    types = {n: batch.column(n).type for n in _filled(batch, positions)}
    return [n for n, t in types.items() if pa.types.is_integer(t) or pa.types.is_floating(t)]


def _refuse_mixed_ids(path: Path, batch: pa.RecordBatch, ids: Sequence[int]) -> None:
    numeric = _numeric(batch, ids)
    if 0 < len(numeric) < len(_filled(batch, ids)):
        raise InputError(
            f"{path}: column {batch.schema.names[numeric[0]]} holds numbers and other id columns "
            "hold text, so its hexadecimal ids may have been read as decimal; save them as text, "
            "or give --ids hex or --ids decimal"
        )


def _whole_numbers(path: Path, batch: pa.RecordBatch, position: int) -> Array:
    """Return a column of numeric ids as integers, with 0 for a missing one."""
    values: Array = batch.column(position).fill_null(0).to_numpy()
    if values.dtype.kind == "f":  # pandas widens integers that have gaps
        values = np.where(np.isnan(values), 0, values)
        exact = 2.0 ** (np.finfo(values.dtype).nmant + 1)
        if ((values != np.rint(values)) | (np.abs(values) >= exact)).any():
            raise InputError(
                f"{path}: column {batch.schema.names[position]} holds floating-point numbers "
                "that are not exact ids; save ids as integers or as hexadecimal text"
            )
        return values.astype(np.int64)
    return values


def _hexadecimal(values: Array) -> pa.Array:
    """Convert integers to 16 hexadecimal digits each."""
    if values.dtype == np.int32:  # Criteo's 32-bit ids, as their bit patterns
        values = values.view(np.uint32)
    digits = binascii.hexlify(values.astype(np.int64).astype(">i8").tobytes())
    return pa.array(np.frombuffer(digits, "S16")).cast(pa.string())
