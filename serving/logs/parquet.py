"""A Parquet log as batches of columns. Its names are line 0, so that line n is row n."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedding_backend.base.errors import InputError
from embedding_backend.formats.parquet import open_parquet
from serving.logs.cells import contains
from serving.logs.rows import Rows

BATCH_ROWS = 65536
_BATCH_BYTES = 16 << 20
_FIRST_ROWS = 200
_BREAKING = ',;|\t\r\n"'
_PANDAS_INDEX = "__index_level_"


class ParquetFile:
    """A Parquet file, without the index columns that pandas adds.

    `first_lines` are its names and first rows as comma-separated text, to find its layout by.
    """

    first_number = 0

    def __init__(self, path: Path) -> None:
        self.path = path
        with open_parquet(path) as file:
            self._names = [n for n in file.schema_arrow.names if not n.startswith(_PANDAS_INDEX)]
            batch = next(
                file.iter_batches(_FIRST_ROWS, columns=self._names, use_threads=False), None
            )
        row_bytes = batch.nbytes // len(batch) if batch else 0
        self._batch_rows = min(BATCH_ROWS, 1 + _BATCH_BYTES // max(1, row_bytes))
        columns = [] if batch is None else [_sample(plain(column)) for column in batch.columns]
        text = io.StringIO()
        names = [re.sub("[\r\n]", " ", name) for name in self._names]
        csv.writer(text, lineterminator="\n").writerows([names, *zip(*columns, strict=True)])
        self.first_lines = io.StringIO(text.getvalue()).readlines()

    def rows(self, positions: Collection[int]) -> Iterator[Rows]:
        """Yield the first column and those at some positions."""
        width, line = len(self._names), 1
        if max(positions, default=0) >= width:
            raise InputError(f"{self.path} has only {width} columns, which is too few")
        names = {position: self._names[position] for position in sorted({0, *positions})}
        with open_parquet(self.path) as file:
            wanted = list(names.values())
            for batch in file.iter_batches(self._batch_rows, columns=wanted, use_threads=False):
                found = batch.schema.names
                columns = {n: plain(batch.column(found.index(name))) for n, name in names.items()}
                lines = np.arange(line, line + len(batch))
                yield Rows(self.path, None, columns, lines, np.full(len(batch), width))
                line += len(batch)


def plain(column: pa.Array) -> pa.Array:
    """Undo a column's encoding, and give every kind of string one type."""
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if column.type in (pa.large_string(), pa.string_view(), pa.null()):
        return column.cast(pa.string())
    return column


def _sample(column: pa.Array) -> list[str]:
    """Convert a column to text, with `?` for whatever would break a line apart."""
    try:
        if hasattr(column.type, "value_type"):
            column = pc.binary_join(column.cast(pa.list_(pa.string())), " ")
        text = column.cast(pa.string())
        text.validate(full=True)  # A writer may have stored bytes that are not UTF-8.
    except pa.ArrowException:
        return ["?"] * len(column)
    if contains(text, _BREAKING):
        text = pc.replace_substring_regex(text, f"[{_BREAKING}]", "?")
    return list(text.fill_null("").to_pylist())
