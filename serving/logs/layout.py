"""Where a click log keeps its label, counts and ids, worked out from its first lines."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from embedding_backend.base.errors import InputError

DENSE_COLUMNS = tuple(f"I{number}" for number in range(1, 14))
ID_COLUMNS = tuple(f"C{number}" for number in range(1, 27))
FEATURES = DENSE_COLUMNS + ID_COLUMNS
MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "\\n")  # in lower case

TOTALS = r"(?i)^\W*(grand |sub)?(totals?|sum|average)\W*$"  # starts a spreadsheet's last row
DELIMITERS = "\t,;|"
CLICKS = "clk"  # a label in some logs, and in others a count
LABEL_NAMES = ("label", "labels", "click", "clicked", "target", "y", CLICKS)
SCORE_NAMES = ("score", "scores", "probability", "prob", "prediction", "pred", "y_pred")
ROW_NUMBER_NAMES = ("", "id", "index", "unnamed: 0")
_ROWS_WITH_A_FULL_ONE = 20  # this many short rows mean absent columns, not stripped empty fields
SURELY_AN_ID = re.compile(r"(?=.*[a-f])[0-9a-f]{8,16}")
_NAME = re.compile(r"(?![0-9a-f]{8,16}$)[a-z_].*")


@dataclass(frozen=True)
class LogLayout:
    """The form of a Criteo log's lines. Positions count fields from 0."""

    delimiter: str
    width: int  # fields in a full row
    label: int | None
    features: tuple[int, ...]  # of I1..I13, then C1..C26
    header: list[str] | None = None  # in lower case
    skip: int = 0  # lines before the first row
    label_name: str = "label"


def split_line(line: str, delimiter: str) -> list[str]:
    """Split one of a file's first lines into lower-case cells, to see what it is."""
    return next(split_lines([line], delimiter))[1]


def split_lines(lines: Sequence[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's last line, from 1, and its lower-case cells. Quotes may join lines."""
    csv.field_size_limit(max(csv.field_size_limit(), sum(map(len, lines))))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        yield reader.line_num, [cell.strip().lower() for cell in cells]


def find_layout(path: Path, lines: Sequence[str]) -> LogLayout | None:
    """Work out a log's layout: by the header's names if they are Criteo's, or else by position.

    Returns None if it has no rows.
    """
    delimiter = max(DELIMITERS, key="".join(lines).count)
    rows = [split_line(line, delimiter) for line in lines]
    start = next((n for n, row in enumerate(rows) if any(row) and not _is_title(row)), None)
    if start is None:
        if any(line.strip() for line in lines):
            raise _not_criteo(path, lines)
        return None

    names: list[str] = []
    header = None
    if _is_header(rows[start]):
        names = header = rows[start]
        start += 1
    if any(name.upper() in DENSE_COLUMNS for name in names):
        label, features = _by_name(f"{path}, line {start}", names)
        label_name = "" if label is None else names[label]
        return LogLayout(delimiter, len(names), label, features, header, start, label_name)

    if header is None and not any(map(any, rows[:start])):
        start = 0  # Lines of only empty fields may be rows, and the parser decides that.
    body = [row for row in rows[start:] if any(row)]
    if not body:
        return None
    first = 0  # the first field after any row numbers
    while first < len(names) - len(FEATURES) and names[first] in ROW_NUMBER_NAMES:
        first += 1
    labelled = _is_labelled([row[first:] for row in [names, *body] if row])
    if labelled is None:
        raise _not_criteo(path, lines, start, delimiter)
    first_feature = first + 1 if labelled else first
    width = first_feature + len(FEATURES)
    features = tuple(range(first_feature, width))
    return LogLayout(delimiter, width, first if labelled else None, features, header, start)


def _is_title(row: list[str]) -> bool:
    """Tell a caption, a comment or `sep=;` from a damaged row: it has only a few words."""
    filled = [field for field in row if field]
    return len(filled) < len(DENSE_COLUMNS) and not re.fullmatch(r"[-+.\d]*", filled[0])


def _is_header(row: list[str]) -> bool:
    # Columns named 0, 1, 2..., as pandas names them, would pass for a row.
    names = [name for name in row if name]
    for first in (0, 1):
        if len(names) >= len(FEATURES) and names == [str(first + n) for n in range(len(names))]:
            return True
    words = [name for name in row if name not in MISSING and _NAME.fullmatch(name)]
    return len(words) > len(row) * 3 / 4


def _by_name(where: str, names: list[str]) -> tuple[int | None, tuple[int, ...]]:
    """Return the positions in a header of the label, if it has one, and of the features."""
    if absent := [name for name in FEATURES if name.lower() not in names]:
        raise InputError(f"{where}: the header lacks {', '.join(absent)}")
    label = next((name for name in LABEL_NAMES if name in names), None)
    for name in (*FEATURES, label):
        if name and names.count(name.lower()) > 1:
            raise InputError(f"{where}: the header names {name} more than once")
    features = tuple(names.index(name.lower()) for name in FEATURES)
    return (names.index(label) if label else None), features


def _is_labelled(rows: list[list[str]]) -> bool | None:
    """Tell whether a label precedes the features. Returns None if the rows do not show it."""
    # The width alone misleads when trailing empty fields were stripped, so look for C1 first.
    for label_fields in (0, 1):
        position = label_fields + len(DENSE_COLUMNS)
        values = [row[position] for row in rows if len(row) > position and row[position]]
        if sum(bool(SURELY_AN_ID.fullmatch(value)) for value in values) > len(values) / 2:
            has_full_row = max(map(len, rows)) >= label_fields + len(FEATURES)
            if has_full_row or len(rows) < _ROWS_WITH_A_FULL_ONE:
                return label_fields == 1
            return None
    widths = {len(row) for row in rows}
    if len(FEATURES) + 1 in widths:
        return True
    return False if widths == {len(FEATURES)} else None


def _not_criteo(
    path: Path, lines: Sequence[str], start: int = 0, delimiter: str = "\t"
) -> InputError:
    number, line = next((n, line) for n, line in enumerate(lines, 1) if n > start and line.strip())
    return InputError(
        f"{path}, line {number}: expected an optional label, 13 counts and 26 ids, separated by "
        f"tabs, commas or semicolons, but found {line.count(delimiter) + 1} field(s) starting "
        f"{line.strip()[:40]!r}; other layouts need a header that names I1..I13 and C1..C26"
    )
