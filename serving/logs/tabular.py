"""Any table that a person or a job saved: delimited text, Parquet, or a folder of either."""

import logging
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path

import pyarrow.compute as pc

from embedding_backend.base.errors import InputError
from embedding_backend.formats.source import natural_key, short_list
from serving.logs.cells import Cells
from serving.logs.delimited import DelimitedFile
from serving.logs.layout import DELIMITERS, split_lines
from serving.logs.parquet import ParquetFile
from serving.logs.rows import EmptyLines, Rows, data_rows
from serving.logs.text import is_parquet

log = logging.getLogger(__name__)

Row = tuple[int, list[str]]  # a line number, and the cells in lower case
Batch = dict[int, Cells]  # by position in the header

_HEAD_ROWS = 200
_NO_DELIMITER = "\x1f"


def part_files(path: Path) -> list[Path]:
    """Return a folder's files in natural order, or the path itself if it is no folder.

    Spark, Hadoop and Dask start the names of their markers and unfinished work with _ or a dot.
    """
    if not path.is_dir():
        return [path]
    entries = sorted(path.iterdir(), key=lambda entry: natural_key(entry.name))
    return [
        part
        for entry in entries
        if not entry.name.startswith(("_", ".")) and entry.suffix != ".crc"
        for part in part_files(entry)
    ]


def refuse_overwriting(path: Path, out: Path) -> None:
    """Refuse an output file that is the log at `path`, or one of its parts."""
    if out.exists() and path.exists() and any(map(out.samefile, part_files(path))):
        which = "a part of the log" if path.is_dir() else "the log"
        raise InputError(f"--out {out} is {which}, which it would overwrite")


def open_file(path: Path) -> DelimitedFile | ParquetFile:
    return ParquetFile(path) if is_parquet(path) else DelimitedFile(path)


class TabularFile:
    """A table whose columns go by name. In a folder, the first part with rows speaks for all.

    `head` is its first rows. `header` is the names in the first of those that `is_header` accepts,
    or None. All are in lower case.
    """

    def __init__(self, path: Path, is_header: Callable[[list[str]], bool]) -> None:
        self._log, self._is_header = path, is_header
        self._later = part_files(path)
        if not self._later:
            raise InputError(f"{path} has no rows, since it holds no part files")
        self._open(self._later.pop(0))
        while self._later and not any(cells for _, cells in self._body):
            self._open(self._later.pop(0))

    def _open(self, path: Path) -> None:
        self.path, self._file = path, open_file(path)
        lines = self._file.first_lines[:_HEAD_ROWS]
        delimiters = "," if isinstance(self._file, ParquetFile) else DELIMITERS
        self._delimiter = max(delimiters, key=lambda delimiter: self._rank(lines, delimiter))
        rows = list(split_lines(lines, self._delimiter))
        self.head = [(line - 1 + self._file.first_number, cells) for line, cells in rows]
        # `_skip` counts the lines up to the header's last, and `_body` is the rest of `head`.
        self._skip, names = next((row for row in rows if self._accepts(row[1])), (0, []))
        self._body = [row for row in self.head if row[0] >= self._skip + self._file.first_number]
        self.header = header_names(names) if self._skip else None

    def _accepts(self, cells: list[str]) -> bool:
        return self._is_header(header_names(cells))

    def _rank(self, lines: list[str], delimiter: str) -> tuple[int, int]:
        """Rank a delimiter: by the width of the header that it gives, or else by its frequency."""
        header = next((row for _, row in split_lines(lines, delimiter) if self._accepts(row)), [])
        return len(header), 0 if header else "".join(lines).count(delimiter)

    def sample(self, position: int) -> list[str]:
        """Return a column's first cells."""
        cells = (row[position] for _, row in self._body if position < len(row))
        name = (self.header or [])[position]
        return [cell for cell in cells if cell != name]  # The header may be repeated.

    def batches(
        self,
        inputs: Collection[int],
        label: int | None = None,
        *,
        text: Collection[int] = (),
        empty_lines: EmptyLines | None = None,
    ) -> Iterator[Batch]:
        """Yield the columns at the positions of some inputs and a label. None is empty.

        The inputs in `text` hold any text. A line of empty fields is a row if every column is an
        input, unless `empty_lines` says otherwise.
        """
        header = self.header or []
        names = {n: header[n] for n in (*inputs, *([] if label is None else [label]))}
        for name in names.values():
            if header.count(name) > 1:
                raise InputError(f"{self.path}: the header names {name} more than once")
        has_rows = False
        for part in self._parts():
            own = part.header or []
            if unclear := [name for name in names.values() if own.count(name) != 1]:
                raise InputError(
                    f"{part.path}: expected a header that names {short_list(unclear, 30)} once, "
                    f"as {self.path.name} has; a folder must hold only the parts of one log"
                )
            places = {n: own.index(name) for n, name in names.items()}
            usual: EmptyLines = "rows" if len({*inputs}) == len(own) else "doubtful"
            for batch in part._read(places, empty_lines or usual, {places[n] for n in text}):
                has_rows = True
                yield batch
        if not has_rows:
            raise InputError(f"{self._log} has no rows")

    def _parts(self) -> Iterator["TabularFile"]:
        yield self
        for path in self._later:
            part = TabularFile(path, self._is_header)
            if any(cells for _, cells in part.head):
                yield part

    def _warn_of_rows_above_header(self) -> None:
        """Warn of a line that is skipped as a title but looks like a row, as in a sorted file."""
        *above, (header_line, _) = self.head[: len(self.head) - len(self._body)]
        for line, cells in above:
            filled = [cell for cell in cells if cell]
            is_title = len(filled) < 2 and not "".join(filled).isdecimal()
            if line and len(cells) >= len(self.header or []) and not is_title:
                form = "warning: %s: line %d looks like a row, but all lines above the header on "
                log.warning(f"{form}line %d are skipped", self.path, line, header_line)
                return

    def _read(
        self, places: dict[int, int], empty_lines: EmptyLines, text: Collection[int]
    ) -> Iterator[Batch]:
        header = self.header or []
        self._warn_of_rows_above_header()
        batches: Iterator[Rows]
        if isinstance(self._file, ParquetFile):
            batches = (r.without(r.lines < self._skip) for r in self._file.rows(places.values()))
            is_padded = False
        else:
            batches = self._file.rows(self._delimiter, self._skip, len(header), has_text=bool(text))
            # A space is part of a string, unless the header shows that this file pads its fields.
            names = self._file.first_lines[self._skip - 1].rstrip("\n").split(self._delimiter)
            is_padded = len(names) > 1 and all(
                name != name.strip() for name in names[1:-1] or names[1:]
            )
        for rows in data_rows(batches, header, len(header), empty_lines, text=text):
            if rows.delimiter is not None:
                rows.refuse_widths(rows.widths < len(header), len(header))
            batch = {n: rows.cells(place, header[place]) for n, place in places.items()}
            if is_padded:
                batch = {
                    n: replace(cells, values=pc.utf8_trim_whitespace(cells.values))
                    for n, cells in batch.items()
                }
            yield batch

    def only_column(self) -> Iterator[Cells]:
        """Yield a table of one column, whose name may be any or none, without its empty lines.

        A line is never split, so a comma may be a decimal one.
        """
        name = self.header[0] if self.header else "1"
        for part in self._parts():
            file, (number, first) = part._file, next((r for r in part.head if any(r[1])), (0, [""]))
            if isinstance(file, ParquetFile):
                if len(first) > 1:
                    raise InputError(f"{part.path} has several columns, and none named `score`")
                yield from (rows.cells(0, name) for rows in file.rows([0]))
                continue
            is_name = first[0].isidentifier() and first[0] not in ("nan", "inf", "true", "false")
            skip = part._skip or number * (is_name and not any(first[1:]))
            for rows in file.rows(_NO_DELIMITER, skip, 1):
                column = pc.utf8_trim(rows.columns[0], f'{part._delimiter}" ')
                rows = replace(rows, delimiter=part._delimiter, columns={0: column})
                for kept in data_rows([rows], part.header, 1, "gaps"):
                    yield kept.cells(0, name)


def header_names(cells: list[str]) -> list[str]:
    """Return a header's names, without the empty ones that trailing delimiters make."""
    names = list(cells)
    while names and not names[-1]:
        names.pop()
    return names
