"""A batch of a file's rows, and which of them hold data. Dropping one shifts every later score."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedding_backend.base.arrays import Array, Int64s
from embedding_backend.base.errors import InputError
from serving.logs.cells import Cells, mask
from serving.logs.layout import TOTALS

log = logging.getLogger(__name__)

# What a full line of empty fields is: a row, a gap that might be a row, or surely a gap.
EmptyLines = Literal["rows", "doubtful", "gaps"]

# Lines that reports and database shells add, which a column of text would take for values.
_DECORATION = rf"{TOTALS}|^\s*(total:.*|\(\d+ rows?\)|[,;|][\s,;|]*|[-=_:+|]{{3,}})\s*$"

_READ = "read as missing values; delete such lines if they are not rows"
_SKIPPED = "skipped, with no score; if they are rows, write NA as an input, and fill in any label"


@dataclass(frozen=True)
class Rows:
    """Consecutive rows of a file. A cell that is empty, or that its row lacks, is null."""

    path: Path
    delimiter: str | None  # None in a Parquet file
    columns: dict[int, pa.Array]  # by position
    lines: Int64s  # where each row ends
    widths: Int64s  # the number of its fields, which is 0 for a blank line
    ended: bool = True  # whether a newline follows the last

    def __len__(self) -> int:
        return len(self.lines)

    def cells(self, position: int, name: str) -> Cells:
        return Cells(self.columns[position], self.path, name, self.lines, self.delimiter)

    def without(self, dropped: Array) -> "Rows":
        if not dropped.any():
            return self
        kept = ~dropped
        columns = {position: column.filter(kept) for position, column in self.columns.items()}
        lines, widths, ended = self.lines[kept], self.widths[kept], self.ended or bool(dropped[-1])
        return replace(self, columns=columns, lines=lines, widths=widths, ended=ended)

    def reading(self, words: Mapping[int, str]) -> Array:
        """Mark the rows that have these lower-case words at these positions."""
        found = np.arange(len(self))
        for position, word in words.items():
            column = self.columns[position]
            if column.type != pa.string():
                found = found[:0]
            elif not word.isdecimal():  # Most cells are ruled out by this, the cheaper test.
                column = column if len(found) == len(self) else column.take(found)
                found = found[~mask(pc.ascii_is_decimal(column))]
            if len(found):
                text = pc.utf8_trim_whitespace(self.columns[position].take(found).fill_null(""))
                found = found[mask(pc.equal(pc.utf8_lower(text), word))]
            if not len(found):
                break
        marked = np.zeros(len(self), bool)
        marked[found] = True
        return marked

    def empty(self, start: int = 0) -> Array:
        """Mark the rows that have only empty fields from a position on."""
        return self.reading({position: "" for position in self.columns if position >= start})

    def refuse_widths(self, bad: Array, width: int) -> None:
        """Raise for the first row that `bad` marks, or that has a value beyond the last field."""
        if (bad := bad | ~self.empty(width)).any():
            row = int(bad.argmax())
            hint = "; the file looks truncated" if row == len(self) - 1 and not self.ended else ""
            raise InputError(
                f"{self.path}, line {self.lines[row]}: expected {width} fields but found "
                f"{self.widths[row]}, starting {(self.columns[0][row].as_py() or '')[:40]!r}{hint}"
            )


def warn_once() -> Callable[..., None]:
    """Make a function that logs a warning, unless it has logged one of the same form."""
    said = set()

    def warn(form: str, *values: object) -> None:
        if form not in said:
            said.add(form)
            log.warning(f"warning: {form}", *values)

    return warn


def data_rows(
    batches: Iterable[Rows],
    header: list[str] | None,
    width: int,
    empty_lines: EmptyLines,
    *,
    text: Collection[int] = (),
) -> Iterator[Rows]:
    """Drop gaps and the header's repeats, and refuse a row of totals. No batch is left empty.

    The columns at the positions in `text` hold any text, such as "total" or their own names. So a
    row that might be data is kept there, with a warning.
    """
    warn, text_first = warn_once(), 0 in text
    for rows in batches:
        if not len(rows):
            continue
        if rows.delimiter is None and text:  # No one joins or adds up Parquet files by hand.
            yield rows
            continue
        dropped, totals, suspect = np.zeros((3, len(rows)), bool)
        if not text_first:
            totals = _matching(rows.columns[0], TOTALS)
        if text:
            suspect = _matching(_first_filled(rows), _DECORATION)
        if header is not None:
            repeats = rows.reading({n: header[n] if n < len(header) else "" for n in rows.columns})
            if text_first and width == 1:
                suspect |= repeats
            else:
                dropped = repeats
        if (totals := totals & ~dropped).any():
            line = rows.lines[totals][0]
            raise InputError(f"{rows.path}, line {line}: remove this row of totals")
        if (suspect := suspect & ~dropped).any():
            form = "%s, line %d and any others like it are read as rows; remove any that are %s"
            warn(form, rows.path, rows.lines[suspect][0], "headers, totals or dividing lines")
        if rows.delimiter is not None and (empty := rows.empty()).any():
            full = empty & (rows.widths >= width)
            are_rows = empty_lines == "rows"
            dropped |= empty & ~(full & are_rows)
            # In one column, `""` is an empty cell, but some programs write a blank line for it.
            doubtful = empty & ~full if width == 1 and are_rows else full
            if doubtful.any() and empty_lines != "gaps":
                fate = _SKIPPED if dropped[doubtful][0] else _READ
                form = "%s: line %d and any others of only empty fields are %s"
                warn(form, rows.path, rows.lines[doubtful][0], fate)
        if not dropped.all():
            yield rows.without(dropped)


def _first_filled(rows: Rows) -> pa.Array:
    """Return the first cell that is not empty in each row of a delimited file."""
    return pc.coalesce(*rows.columns.values()) if rows.columns[0].null_count else rows.columns[0]


def _matching(column: pa.Array, pattern: str) -> Array:
    """Mark the cells that match a pattern, which no whole number does."""
    found = np.zeros(len(column), bool)
    if column.type == pa.string():
        worded = ~mask(pc.ascii_is_decimal(column))
        found[worded] = mask(pc.match_substring_regex(column.filter(worded), pattern))
    return found
