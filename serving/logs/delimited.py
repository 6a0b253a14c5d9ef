"""Delimited text as batches of string columns, split by Arrow's CSV reader."""

import io
import itertools
import re
import statistics
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from embedding_backend.base.arrays import Int64s
from embedding_backend.base.errors import InputError
from serving.logs.layout import split_line
from serving.logs.rows import Rows, warn_once
from serving.logs.text import read_text

_FIRST_LINES = 1000
_MOST_SURPLUS_FIELDS = 1000
_LONGEST_ROW = 16 << 20  # characters
# Files that were joined with `cat` repeat their byte-order mark, and DOS's end-of-file mark.
_MARKS = re.compile("(?m)^[\ufeff\x1a]+|[\ufeff\x1a]+$")


class DelimitedFile:
    """A text file, which is read only once so that it may be a pipe."""

    first_number = 1  # of its first line

    def __init__(self, path: Path) -> None:
        self.path = path
        self._blocks = (
            _MARKS.sub("", text) if "\ufeff" in text or "\x1a" in text else text
            for text in read_text(path)
        )
        self._start = ""
        for text in self._blocks:
            self._start += text
            if self._start.count("\n") >= _FIRST_LINES:
                break
        start = self._start.split("\n", _FIRST_LINES)
        rest = len(start[-1]) if len(start) > _FIRST_LINES else 0
        self.first_lines = io.StringIO(self._start[: len(self._start) - rest]).readlines()
        self._warn = warn_once()

    def rows(
        self,
        delimiter: str,
        skip: int,
        width: int,
        *,
        multiline: bool = True,
        has_text: bool = False,
    ) -> Iterator[Rows]:
        """Yield the rows after `skip` lines, with at least `width` columns.

        Without `multiline`, quotes that would join rows are taken for stray ones. `has_text` says
        that some cells are read as strings, where nothing else would notice the loss of a quote.
        """
        widths = [len(split_line(line, delimiter)) for line in self.first_lines[skip:][:20]]
        usual = max(width, statistics.median_low(widths or [0]))  # as with a trailing delimiter
        start, self._start = self._start[sum(map(len, self.first_lines[:skip])) :], ""
        line, unclosed = skip + 1, ""
        for block in itertools.chain([start], self._blocks, [None]):
            if block is None:  # The end of the file closes a quote.
                unclosed, block = unclosed.rstrip("\n"), unclosed and '"'
            if not (text := unclosed + block):
                continue
            rows, unclosed = _split(self.path, text, line, delimiter, usual)
            joined = _joined_lines(rows, line, width)
            if (joined or unclosed) and not multiline:
                rows, unclosed = _split(self.path, text, line, delimiter, usual, quoted=False)
            elif joined:
                form = "%s: a quoted cell makes one row of lines %d to %d; remove any stray quote"
                self._warn(form, self.path, *joined)
            if has_text and (inner := _line_with_inner_quote(text, delimiter)) is not None:
                form = (
                    "%s, line %d: the quotes that start a cell are dropped, here and elsewhere; if "
                    "they are part of the text, quote the whole cell and double them"
                )
                self._warn(form, self.path, line + inner)
            if len(rows):
                line = int(rows.lines[-1]) + 1
                yield rows
            if len(unclosed) > _LONGEST_ROW:
                raise InputError(f"{self.path}, line {line}: a quote is never closed")


def _split(
    path: Path, text: str, line: int, delimiter: str, width: int, *, quoted: bool = True
) -> tuple[Rows, str]:
    """Split text that starts at some line. Also returns any last row whose quote is still open."""
    quoted = quoted and '"' in text
    ended = text.endswith("\n")
    text += "" if ended else "\n"
    data = text.encode()
    if quoted and b' "' in data:  # Arrow sees a quote only at the very start of a field.
        pattern = rf'(?m)(^|[{delimiter}]) *("(?:[^"]|"")*"?)'
        data = pc.replace_substring_regex(pa.array([data]), pattern, r"\1\2")[0].as_py()
    # The line that is added is a row of its own, unless its quote closes one that was open.
    last = f'?"{delimiter * (width - 1)}\n'.encode() if quoted else b""
    try:
        columns, widths = _fields(data + last, delimiter, width, quoted)
    except ValueError as error:
        raise InputError(f"{path}, line {line} or later: {error}") from error
    spans = np.ones(len(widths), np.int64)
    unclosed = ""
    if quoted:
        is_open = columns[0][-1].as_py() != '?"' or widths[-1] > width
        if is_open or len(widths) != data.count(b"\n") + 1:
            spans += sum(pc.count_substring(c, "\n").fill_null(0).to_numpy() for c in columns)
        columns, widths, spans = [column[:-1] for column in columns], widths[:-1], spans[:-1]
        if is_open:
            unclosed = text.split("\n", int(spans.sum()))[-1]
    lines = line - 1 + spans.cumsum()
    rows = Rows(path, delimiter, dict(enumerate(columns)), lines, widths, ended or bool(unclosed))
    if len(empty := np.flatnonzero(rows.empty())):
        written = pc.split_pattern(pa.array([text]), "\n").flatten().take(lines[empty] - line)
        rows.widths[empty[pc.binary_length(pc.ascii_trim(written, " ")).to_numpy() == 0]] = 0
    return rows, unclosed


def _fields(data: bytes, delimiter: str, width: int, quoted: bool) -> tuple[list[pa.Array], Int64s]:
    """Return the columns of some lines, and each row's number of fields, mostly `width`."""
    ragged: list[pyarrow.csv.InvalidRow] = []

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        ragged.append(row)
        return "skip"

    names = [str(position) for position in range(width)]
    table = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter,
            quote_char=quoted and '"',
            newlines_in_values=quoted,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        pyarrow.csv.ConvertOptions(
            check_utf8=False,
            column_types=dict.fromkeys(names, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
        ),
    )
    columns = [c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for c in table.columns]
    widths = np.full(len(table) + len(ragged), width)
    if not ragged:
        return columns, widths
    # Arrow cannot read rows of another width, so they are padded, read again and put back.
    places = np.array([row.number - 1 for row in ragged])
    widths[places] = [row.actual_columns for row in ragged]
    widest = max(width, int(widths.max()))
    if widest > width + _MOST_SURPLUS_FIELDS:  # Every row would be padded to it.
        start = next(row.text[:40] for row in ragged if row.actual_columns == widest)
        raise ValueError(f"expected {width} fields but found {widest}, starting {start!r}")
    padded = "".join(
        f"{r.text}{delimiter * (widest - r.actual_columns)}\n" for r in ragged
    ).encode()
    others, _ = _fields(padded, delimiter, widest, quoted)
    columns += [pa.nulls(len(table), pa.string())] * (widest - width)
    order = np.argsort(np.argsort(widths != width, kind="stable"))
    pairs = zip(columns, others, strict=True)
    return [pa.concat_arrays(pair).take(order) for pair in pairs], widths


def _line_with_inner_quote(text: str, delimiter: str) -> int | None:
    """Count the lines before a cell like `"red" shoes`, whose writer knew nothing of quoting."""
    if '"' not in text:
        return None
    data, plain = text.encode(), f'[^"\n{delimiter}]'
    pattern = f'(?m)(^|[{delimiter}]) *"{plain}+" *[^ "\n{delimiter}]'
    if not pc.match_substring_regex(pa.array([data]), pattern)[0].as_py():
        return None
    return data.count(b"\n", 0, pc.find_substring_regex(pa.array([data]), pattern)[0].as_py())


def _joined_lines(rows: Rows, line: int, width: int) -> tuple[int, int] | None:
    """Find a row whose every line is as wide as a row, as after a stray quote."""
    assert rows.delimiter is not None
    spans = np.diff(rows.lines, prepend=line - 1)
    if not len(several := np.flatnonzero(spans > 1)):
        return None
    cells = (column.take(several).fill_null("") for column in rows.columns.values())
    texts = pc.binary_join_element_wise(*cells, rows.delimiter).to_pylist()
    for row, text in zip(several, texts, strict=True):
        if all(part.count(rows.delimiter) >= width - 1 for part in text.split("\n") if part):
            return int(rows.lines[row] - spans[row] + 1), int(rows.lines[row])
    return None
