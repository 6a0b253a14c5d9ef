"""Any table that a person saved, as numbered rows of text: delimited, or Parquet."""

import csv
import itertools
import logging
import math
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from embedding_backend.base.errors import InputError
from serving.logs.layout import DELIMITERS, MISSING, TOTALS
from serving.logs.text import is_parquet, read_blocks

Row = tuple[int, list[str]]  # a line number, and the cells

log = logging.getLogger(__name__)

_HEAD_ROWS = 200
_NUMBER = re.compile(r"[-+]?([0-9]+[.,]?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_GROUPED = re.compile(r"[-+]?[1-9][0-9]{0,2}([.,])[0-9]{3}")


class TabularFile:
    """A delimited or Parquet file, which is read only once so that it may be a pipe.

    `head` is its first rows. `header` is the names in the first of those that `is_header` accepts,
    or None. Both `is_header` and `header` get the names in lower case. `null` is the text that
    stands for Parquet's null.
    """

    def __init__(
        self, path: Path, is_header: Callable[[list[str]], bool], null: str = "null"
    ) -> None:
        self.path = path
        self.delimiter = ","
        self.is_parquet = is_parquet(path)
        if self.is_parquet:
            rows = _parquet_rows(path, null)
        else:
            lines: Iterator[str] = (line for _, block in read_blocks(path) for line in block)
            start = list(itertools.islice(lines, _HEAD_ROWS))
            self.delimiter = max(
                DELIMITERS, key=lambda d: _delimiter_rank(path, start, d, is_header)
            )
            rows = _text_rows(path, itertools.chain(start, lines), self.delimiter)
        self.head = list(itertools.islice(rows, _HEAD_ROWS))
        self._rest = rows
        found = (n for n, (_, cells) in enumerate(self.head) if is_header(header_names(cells)))
        self._header_at = next(found, -1)
        self.header = None if self._header_at < 0 else header_names(self.head[self._header_at][1])

    @property
    def has_one_column(self) -> bool:
        """Whether the header is one name, with no delimiter after it."""
        return self.header is not None and len(self.head[self._header_at][1]) == 1

    def rows(self, *, text_first: bool = False) -> Iterator[Row]:
        """Yield the rows after the header, but for its repeats. A blank line has no cells.

        `text_first` says that the first column holds any text, such as "total" or its own name.
        """
        warned_of_text = warned_of_quote = False
        for number, cells in itertools.chain(self.head[self._header_at + 1 :], self._rest):
            is_header = header_names(cells) == self.header
            if is_header and not (text_first and self.has_one_column):
                continue
            if is_header or (cells and re.match(TOTALS, cells[0])):
                if not text_first:
                    raise InputError(f"{self.path}, line {number}: remove this row of totals")
                if not warned_of_text:
                    warned_of_text = True
                    log.warning(
                        "warning: %s: line %d and any others like it are read as rows; remove "
                        "them if they are headers or totals",
                        self.path,
                        number,
                    )
            if not warned_of_quote and (lines := self._joined_rows(cells)):
                warned_of_quote = True
                log.warning(
                    "warning: %s: a quoted cell makes one row of lines %d to %d; if they are "
                    "several rows, remove the quote",
                    self.path,
                    number - lines + 1,
                    number,
                )
            yield number, cells

    def _joined_rows(self, cells: list[str]) -> int:
        """Count a row's lines if each is as wide as a row, as after a stray quote, or return 0."""
        if self.is_parquet or not self.header or "\n" not in "".join(cells):
            return 0
        lines = self.delimiter.join(cells).split("\n")
        widths = (line.count(self.delimiter) + 1 for line in lines if line)
        return len(lines) if min(widths) >= len(self.header) else 0

    def cells_of(self, row: Row) -> list[str]:
        """Return a row's cells, as many as the header has names. Only empty ones may be extra."""
        number, cells = row
        width = len(self.header or ())
        if len(cells) < width or any(cells[width:]):
            raise InputError(
                f"{self.path}, line {number}: expected {width} fields but found {len(cells)}"
            )
        return cells[:width]

    def number(self, cell: str) -> float:
        """Parse a cell as a number, or NaN if it is missing. A ValueError says what is wrong."""
        if cell.lower() in MISSING:
            return math.nan
        if not _NUMBER.fullmatch(cell):
            raise ValueError("is not a plain number")
        # 1,234 is always ambiguous. So is 1.234 in a file with semicolons, since the locales that
        # use those write a decimal comma and put points between thousands.
        if (grouped := _GROUPED.fullmatch(cell)) and (grouped[1] == "," or self.delimiter == ";"):
            raise ValueError("may be a fraction or thousands; write it without separators")
        return float(cell.replace(",", "."))

    def refusal(self, number: int, column: str, cell: str, cause: object) -> InputError:
        """Make the error for a bad cell on line `number`."""
        return InputError(f"{self.path}, line {number}, column {column}: {cell[:40]!r} {cause}")


def header_names(cells: list[str]) -> list[str]:
    """Return cells as lower-case names, without the empty ones that trailing delimiters make."""
    names = [cell.lower() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _delimiter_rank(
    path: Path, lines: list[str], delimiter: str, is_header: Callable[[list[str]], bool]
) -> tuple[int, int]:
    """Rank a delimiter: by the width of the header that it gives, or else by its frequency."""
    rows = (cells for line in lines for _, cells in _text_rows(path, [line], delimiter))
    header = next((cells for cells in rows if is_header(header_names(cells))), [])
    return len(header), 0 if header else "".join(lines).count(delimiter)


def _text_rows(path: Path, lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    # Files joined with `cat` repeat their byte-order mark.
    cleaned = (line.strip("\ufeff\x1a") for line in lines)
    # A line of spaces is a blank one, and not an empty cell.
    cleaned = (line if line.strip(" \n") else "\n" for line in cleaned)
    reader = csv.reader(cleaned, delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            yield reader.line_num, [cell.strip() for cell in cells]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}") from error


def _parquet_rows(path: Path, null: str) -> Iterator[Row]:
    from serving.logs.parquet import batches  # slow to import, and rarely needed

    number = 0
    for batch in batches(path):
        if not number:
            yield 0, batch.schema.names
        for values in zip(*(column.to_pylist() for column in batch.columns), strict=True):
            number += 1
            yield number, [null if value is None else _as_text(value) for value in values]


def _as_text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
