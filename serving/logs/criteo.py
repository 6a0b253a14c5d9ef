"""The reader of Criteo-format logs: an optional label, 13 counts and 26 hexadecimal ids a row."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from embedding_backend.base.arrays import Array, Floats, Int32s, Int64s
from embedding_backend.base.errors import InputError
from embedding_backend.base.validation import checked
from serving.logs import values
from serving.logs.cells import Cells
from serving.logs.ids import IdFormat, report_format, warn_if_doubtful
from serving.logs.layout import DENSE_COLUMNS, FEATURES, ID_COLUMNS, LogLayout, find_layout
from serving.logs.parquet import ParquetFile
from serving.logs.rows import EmptyLines, Rows, data_rows, warn_once
from serving.logs.tabular import open_file, part_files

_SAMPLE_ROWS = 1000


@dataclass(frozen=True)
class Log:
    """Rows of a click log, in the file's order."""

    labels: Floats | None  # [n], 0 or 1; None if the log has no label column
    dense: Floats  # [n, 13] raw counts, NaN where missing
    ids: Int64s  # [n, 26] bit patterns, 0 where empty
    lengths: Int32s | None = None  # [n, features]; only in other models' logs, which have bags
    features: tuple[str, ...] = ID_COLUMNS  # their names

    def batches(self, rows: int) -> "Iterator[Log]":
        """Yield the log in consecutive parts of at most `rows` rows."""
        for start in range(0, len(self), rows):
            part = slice(start, start + rows)
            labels = None if self.labels is None else self.labels[part]
            lengths = None if self.lengths is None else self.lengths[part]
            yield Log(labels, self.dense[part], self.ids[part], lengths, self.features)

    def __len__(self) -> int:
        return len(self.ids)


def read_chunks(path: Path, id_format: IdFormat | None = None) -> Iterator[Log]:
    """Yield a log a few megabytes at a time. No chunk is empty, and a log of no rows is refused.

    With no `id_format`, ids are hexadecimal, but for Parquet's numbers, which are decimal.
    """
    return _chunks([path], id_format)


def read_log(*paths: Path, id_format: str | None = None) -> Log:
    """Read logs into memory, one after another. All of them have labels, or none.

    `id_format` is "hex" or "decimal", as for `--ids`.
    """
    chosen = checked(id_format, IdFormat | None, "id_format")
    if not paths:
        raise InputError("no click log was given")
    chunks = list(_chunks(paths, chosen))
    return Log(
        joined_labels([chunk.labels for chunk in chunks]),
        np.concatenate([chunk.dense for chunk in chunks]),
        np.concatenate([chunk.ids for chunk in chunks]),
    )


def joined_labels(parts: Sequence[Array | None]) -> Array | None:
    """Join the labels of a log's chunks. The log has none unless every chunk has."""
    labels = [part for part in parts if part is not None]
    return np.concatenate(labels) if len(labels) == len(parts) else None


def _chunks(paths: Iterable[Path], id_format: IdFormat | None) -> Iterator[Log]:
    seen: dict[bool, Path] = {}  # a file with labels, and one without
    for path in paths:
        ids, label_reader, first = _IdReader(path, id_format), values.LabelReader(), None
        for layout, rows in (batch for part in part_files(path) for batch in _batches(part)):
            seen.setdefault(layout.label is not None, rows.path)
            if len(seen) > 1:
                raise InputError(f"{seen[False]} has no label column, but {seen[True]} has one")
            first = first or layout
            if layout.header is None and layout.features != first.features:
                raise InputError(f"{rows.path} needs a header, like the first file in {path}")
            labels = None
            if layout.label is not None:
                labels = label_reader.read(rows.cells(layout.label, layout.label_name))
            columns = list(map(rows.cells, layout.features, FEATURES))
            counts = _counts(columns[: len(DENSE_COLUMNS)])
            yield Log(labels, counts, ids.read(columns[len(DENSE_COLUMNS) :]))
        if not ids.has_read:
            raise InputError(f"{path} has no rows")


def _batches(path: Path) -> Iterator[tuple[LogLayout, Rows]]:
    file = open_file(path)
    if (layout := find_layout(path, file.first_lines)) is None:
        return
    # With no label or row number, a full line of empty fields may be a row of missing values.
    empty: EmptyLines = "rows" if layout.width == len(FEATURES) else "doubtful"
    if isinstance(file, ParquetFile):
        batches = file.rows([*layout.features, layout.label or 0])
        batches = data_rows(batches, layout.header, layout.width, empty)
    else:
        batches = file.rows(layout.delimiter, layout.skip, layout.width, multiline=False)
        batches = _whole_rows(data_rows(batches, layout.header, layout.width, empty), layout)
    yield from ((layout, rows) for rows in batches)


def _whole_rows(batches: Iterable[Rows], layout: LogLayout) -> Iterator[Rows]:
    """Refuse a row of the wrong width, though one may gain or lose empty fields at its end."""
    strips_empty_fields = keeps_empty_fields = False
    for rows in batches:
        ends_empty = np.zeros(len(rows), bool)
        for width in np.flatnonzero(np.bincount(rows.widths)).tolist():
            ends_empty |= (rows.widths == width) & rows.reading({width - 1: ""})
        short = rows.widths <= max(*layout.features, layout.label or 0)
        has_no_id = rows.widths <= min(layout.features[len(DENSE_COLUMNS) :])
        bad = short & (ends_empty | has_no_id)
        # A short last row was cut off if the file's other rows keep their empty fields.
        strips_empty_fields |= bool((short if rows.ended else short[:-1]).any())
        keeps_empty_fields |= bool(ends_empty.any())
        bad[-1] |= short[-1] and keeps_empty_fields and not strips_empty_fields
        rows.refuse_widths(bad, layout.width)
        yield rows


def _counts(columns: list[Cells]) -> Floats:
    counts = [values.numbers(cells, grouping_delimiters="\t;|") for cells in columns]
    matrix = values.side_by_side(counts, len(columns[0]), np.float32)
    if np.isinf(matrix).any():
        for cells, column in zip(columns, matrix.T, strict=True):
            cells.refuse(np.isinf(column), "is too large")
    return matrix


class _IdReader:
    """The reader of one log's ids, which says in what format it reads them."""

    def __init__(self, path: Path, id_format: IdFormat | None) -> None:
        self._path, self._given = path, id_format
        self._warn = warn_once()
        self.has_read = False

    def read(self, columns: list[Cells]) -> Int64s:
        used = self._given or self._default(columns)
        if not self.has_read:
            self.has_read = True
            report_format(self._path, used)
            if self._given is None and used == IdFormat.HEX:
                first = [replace(c, values=c.values[:_SAMPLE_ROWS]).words() for c in columns]
                sample = pa.concat_arrays(first).drop_null().unique()
                warn_if_doubtful(self._path, used, sample.to_pylist())
        strict = self._given is None and used == IdFormat.HEX
        ids = [values.integers(self._unsigned(cells), used, strict=strict)[0] for cells in columns]
        return values.side_by_side(ids, len(columns[0]), np.int64)

    def _default(self, columns: list[Cells]) -> IdFormat:
        filled = [cells for cells in columns if cells.values.null_count < len(cells)]
        numeric = [cells for cells in filled if values.is_numeric(cells)]
        if 0 < len(numeric) < len(filled):
            raise InputError(
                f"{numeric[0].path}: column {numeric[0].name} holds numbers and other id columns "
                "hold text, so its hexadecimal ids may have been read as decimal; save them as "
                "text, or give --ids hex or --ids decimal"
            )
        return IdFormat.DECIMAL if numeric else IdFormat.HEX

    def _unsigned(self, cells: Cells) -> Cells:
        """Take int32 numbers for the bit patterns of Criteo's 32-bit ids, unless told a format."""
        if self._given is not None or cells.values.type != pa.int32():
            return cells
        if (cells.values.to_numpy(zero_copy_only=False) < 0).any():
            self._warn(
                "%s has negative int32 ids, which are read as unsigned; --ids decimal keeps their "
                "sign, so give it to every command or to none",
                self._path,
            )
        return replace(cells, values=cells.values.view(pa.uint32()))
