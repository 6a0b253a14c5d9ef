"""The reader of Criteo-format logs: an optional label, 13 counts and 26 hexadecimal ids a row.

Lines are split with Arrow's string kernels, not its CSV reader, which can only drop or refuse
a row whose trailing empty fields were stripped, and would read an id like 12e45678 as a number.
"""

import binascii
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedding_backend.base.arrays import Array, Floats, Int32s, Int64s
from embedding_backend.base.errors import InputError
from embedding_backend.base.validation import checked
from serving.logs import empty_rows
from serving.logs.ids import IdFormat, not_an_id, parse_id, report_format, warn_if_doubtful
from serving.logs.layout import (
    DENSE_COLUMNS,
    ID_COLUMNS,
    MISSING,
    TOTALS,
    LogLayout,
    find_layout,
)
from serving.logs.text import is_parquet, read_blocks

_ID_DIGITS = 16

logger = logging.getLogger(__name__)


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
    parser = None
    rows = 0
    for number, lines in _blocks(path, id_format):
        if parser is None:
            parser = _Parser(path, find_layout(path, lines), id_format)
            number += parser.layout.skip
            lines = lines[parser.layout.skip :]
        if chunk := parser.parse(number, lines):
            rows += len(chunk)
            yield chunk
    if not rows:
        raise InputError(f"{path} has no rows")


def _blocks(path: Path, id_format: IdFormat | None) -> Iterator[tuple[int, list[str]]]:
    if not is_parquet(path):
        return read_blocks(path)
    from serving.logs.parquet import as_lines  # slow to import, and rarely needed

    return as_lines(path, id_format)


def _holds_numeric_ids(path: Path, layout: LogLayout) -> bool:
    if not is_parquet(path):
        return False
    from serving.logs.parquet import holds_numbers

    return holds_numbers(path, layout.features[len(DENSE_COLUMNS) :])


def read_log(*paths: Path, id_format: str | None = None) -> Log:
    """Read logs into memory, one after another. All of them have labels, or none.

    `id_format` is "hex" or "decimal", as for `--ids`.
    """
    chosen = checked(id_format, IdFormat | None, "id_format")
    if not paths:
        raise InputError("no click log was given")
    chunks: list[Log] = []
    for path in paths:
        for chunk in read_chunks(path, chosen):
            if chunks and (chunk.labels is None) != (chunks[0].labels is None):
                without, other = (path, paths[0]) if chunk.labels is None else (paths[0], path)
                raise InputError(f"{without} has no label column, but {other} has one")
            chunks.append(chunk)
    labels = [chunk.labels for chunk in chunks if chunk.labels is not None]
    return Log(
        np.concatenate(labels) if labels else None,
        np.concatenate([chunk.dense for chunk in chunks]),
        np.concatenate([chunk.ids for chunk in chunks]),
    )


@dataclass(frozen=True)
class _Cells:
    """The text of some columns, row by row, and what it takes to say where a cell came from."""

    text: pa.Array  # [rows * columns]
    path: Path
    lines: Int64s  # [rows]
    columns: Sequence[str]

    def refuse(self, bad: Array, reason: str) -> None:
        """Raise for the first cell, if any, that `bad` [rows * columns] marks."""
        if bad.any():
            cell = int(bad.argmax())
            row, column = divmod(cell, len(self.columns))
            raise InputError(
                f"{self.path}, line {self.lines[row]}, column {self.columns[column]}: "
                f"{self.text[cell].as_py()[:40]!r} {reason}"
            )

    def matching(self, pattern: str) -> Array:
        """Mark the cells that match a pattern in full, ignoring case."""
        return _mask(pc.match_substring_regex(self.text, f"^(?i:{pattern})$"))

    def absent(self) -> Array:
        """Mark the cells that are empty, or say that a value is missing."""
        return _mask(pc.is_in(pc.ascii_lower(self.text), pa.array(MISSING)))

    def filled(self, pattern: str, missing: str, reason: str) -> pa.Array:
        """Return the text with `missing` for absent values. Other cells must match `pattern`."""
        absent = self.absent()
        self.refuse(~(absent | self.matching(pattern)), reason)
        return pc.if_else(absent, missing, self.text)


class _Parser:
    """A parser of one file's blocks, which remembers how the file treats empty last fields."""

    def __init__(self, path: Path, layout: LogLayout, id_format: IdFormat | None) -> None:
        self.path = path
        self.layout = layout
        self._id_format = id_format
        self._reported_id_format = False
        self._strips_empty_fields = False
        self._keeps_empty_fields = False

    def parse(self, first_number: int, lines: list[str]) -> Log | None:
        """Parse a block whose first line has the number given. Returns None if it has no row."""
        layout = self.layout
        # Files joined with `cat` repeat their byte-order mark and their header.
        text = pc.utf8_trim(pa.array(lines, pa.string()), "\n\ufeff\x1a")
        skipped = _mask(pc.equal(pc.utf8_trim(text, f' "\t{layout.delimiter}'), ""))
        # With no label or row number, a full line of empty fields may be a row of missing values,
        # and dropping it would shift every later score.
        only_inputs = layout.width == len(layout.features)
        full = pc.count_substring(text, layout.delimiter).to_numpy() >= layout.width - 1
        if (empty := np.flatnonzero(skipped & full)).size:
            logger.warning(
                "warning: %s: %d row(s) from line %d on have only empty fields, and are %s",
                self.path,
                empty.size,
                first_number + empty[0],
                empty_rows.READ if only_inputs else empty_rows.SKIPPED,
            )
        if only_inputs:
            skipped &= ~full
        if layout.header is not None:
            skipped |= _mask(pc.equal(text, layout.header))
        if skipped.all():
            return None
        numbers = first_number + np.flatnonzero(~skipped)

        rows = pc.split_pattern(text.filter(~skipped), layout.delimiter)
        fields = _unquoted(rows.flatten())
        offsets = rows.offsets.to_numpy()
        self._check_widths(fields, offsets, numbers, ended=skipped[-1] or lines[-1][-1] == "\n")

        totals = _mask(pc.match_substring_regex(fields.take(offsets[:-1]), TOTALS))
        if totals.any():
            raise InputError(f"{self.path}, line {numbers[totals][0]}: remove this row of totals")

        def cells(positions: Sequence[int], names: Sequence[str]) -> _Cells:
            index = offsets[:-1, None] + np.array(positions)
            present = pa.array(index.ravel(), mask=(index >= offsets[1:, None]).ravel())
            return _Cells(fields.take(present).fill_null(""), self.path, numbers, names)

        split = len(DENSE_COLUMNS)
        return Log(
            labels=None if layout.label is None else _labels(cells([layout.label], ["label"])),
            dense=_counts(cells(layout.features[:split], DENSE_COLUMNS), layout.delimiter),
            ids=self._ids(cells(layout.features[split:], ID_COLUMNS)),
        )

    def _ids(self, cells: _Cells) -> Int64s:
        text = pc.if_else(cells.absent(), "0", pc.ascii_lower(cells.text))
        if not self._reported_id_format:
            self._reported_id_format = True
            self._report_id_format(text)
        plain_hex = _mask(pc.match_substring_regex(text, f"^[0-9a-f]{{1,{_ID_DIGITS}}}$"))
        if self._id_format is None and not plain_hex.all():
            cells.refuse(~plain_hex, not_an_id(text[plain_hex.argmin()].as_py(), IdFormat.HEX))
        id_format = self._id_format or IdFormat.HEX
        if id_format == IdFormat.HEX and plain_hex.all():
            ids = _plain_hex_ids(text)
        else:
            ids = _any_ids(cells, text, id_format)
        return ids.reshape(-1, len(ID_COLUMNS))

    def _report_id_format(self, text: pa.Array) -> None:
        if self._id_format is not None:
            report_format(self.path, self._id_format)
        elif _holds_numeric_ids(self.path, self.layout):
            report_format(self.path, IdFormat.DECIMAL)
        else:
            report_format(self.path, IdFormat.HEX)
            warn_if_doubtful(self.path, IdFormat.HEX, text.unique().to_pylist())

    def _check_widths(self, fields: pa.Array, offsets: Array, numbers: Int64s, ended: bool) -> None:
        """Refuse a row of the wrong width, though one may gain or lose empty fields at its end.

        `ended` says whether the last row ends in a newline.
        """
        layout = self.layout
        widths = np.diff(offsets)
        filled = pc.binary_length(fields).to_numpy() > 0
        ends_empty = ~filled[offsets[1:] - 1]
        filled_before = np.concatenate([[0], np.cumsum(filled)])
        row_ends = np.minimum(offsets[:-1] + layout.width, offsets[1:])
        overflows = filled_before[offsets[1:]] > filled_before[row_ends]
        short = widths <= max(*layout.features, layout.label or 0)
        has_no_id = widths <= min(layout.features[len(DENSE_COLUMNS) :])
        bad = overflows | (short & (ends_empty | has_no_id))

        # A short last row was cut off if the file's other rows keep their empty fields.
        short_and_ended = short if ended else short[:-1]
        self._strips_empty_fields |= bool(short_and_ended.any())
        self._keeps_empty_fields |= bool(ends_empty.any())
        cut_off = short[-1] and self._keeps_empty_fields and not self._strips_empty_fields
        if bad.any() or cut_off:
            row = int(bad.argmax()) if bad.any() else len(bad) - 1
            hint = "; the file looks truncated" if row == len(bad) - 1 and not ended else ""
            raise InputError(
                f"{self.path}, line {numbers[row]}: expected {layout.width} fields but found "
                f"{widths[row]}, starting {fields[offsets[row]].as_py()[:40]!r}{hint}"
            )


def _mask(flags: pa.Array) -> Array:
    return np.asarray(flags.to_numpy(zero_copy_only=False))


def _unquoted(fields: pa.Array) -> pa.Array:
    fields = pc.utf8_trim_whitespace(fields)
    # Quotes go only in pairs: a lone one means a quoted delimiter, and must fail its field's check.
    quoted = pc.and_(pc.starts_with(fields, '"'), pc.ends_with(fields, '"'))
    if not pc.any(quoted).as_py():
        return fields
    return pc.if_else(quoted, pc.utf8_trim(fields, '" '), fields)


def _labels(cells: _Cells) -> Floats:
    clicked = cells.matching(r"1([.,]0+)?(e[-+]?0+)?|true")
    cells.refuse(~(clicked | cells.matching(r"0([.,]0+)?(e[-+]?0+)?|false")), "is not 0 or 1")
    return clicked.astype(np.float32)


def _counts(cells: _Cells, delimiter: str) -> Floats:
    # A decimal comma is safe before one or two digits; before three it may group thousands.
    number = r"[-+]?(\d+\.?\d*|\.\d+|\d+,\d\d?)(e[-+]?\d+)?"
    text = cells.filled(number, "nan", "is not a plain number")
    if delimiter != ",":
        grouped = cells.matching(r"[-+]?[1-9]\d{0,2}\.\d{3}")
        cells.refuse(grouped, "may be a fraction or thousands; write counts as plain integers")
    values: Floats = pc.replace_substring(text, ",", ".").cast(pa.float32()).to_numpy().copy()
    cells.refuse(np.isinf(values), "is too large")
    return values.reshape(-1, len(DENSE_COLUMNS))


def _plain_hex_ids(text: pa.Array) -> Int64s:
    # Padded to one length, the strings lie back to back in the array's data buffer.
    padded = pc.ascii_lpad(text, _ID_DIGITS, "0")
    packed = binascii.unhexlify(padded.buffers()[2][: len(text) * _ID_DIGITS])
    return np.frombuffer(packed, ">i8").astype(np.int64)


def _any_ids(cells: _Cells, text: pa.Array, id_format: IdFormat) -> Int64s:
    """Parse the lower-case `text` of some cells, each distinct id once."""
    encoded = text.dictionary_encode()
    places = encoded.indices.to_numpy()
    values = []
    for place, token in enumerate(encoded.dictionary.to_pylist()):
        try:
            values.append(parse_id(token, id_format))
        except ValueError as error:
            cells.refuse(places == place, str(error))
    ids: Int64s = np.array(values, np.uint64).view(np.int64)[places]
    return ids
