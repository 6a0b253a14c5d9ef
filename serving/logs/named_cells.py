"""A named model's tensors in the columns of a delimited or Parquet file.

A tensor is one column of its name, in which a cell may be a list, or a numbered column for each of
its values.
"""

import ast
import math
import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from embedding_backend.base.arrays import Array
from embedding_backend.base.errors import InputError
from serving.logs.ids import IdFormat, parse_id
from serving.logs.layout import MISSING
from serving.logs.tabular import Row, TabularFile
from serving.protocol.signature import ANY_SIZE, NUMPY_TYPES, TEXT

Shape = tuple[int, ...]

TRUTHS = {"true": True, "false": False, "1": True, "0": False, "1.0": True, "0.0": False}
_INFINITIES = ("inf", "+inf", "-inf", "infinity", "-infinity")
_SEPARATOR = re.compile(r"\s*[|^]\s*|,?\s+")
_THOUSANDS = r"-?[1-9][0-9]{0,2},[0-9]{3}"
_ONE_FLOAT = r"-?[0-9]+,[0-9]+"
_LIST_HINT = "put a list in [brackets], or separate it by spaces or |"
_NUMBER_IN_LIST = re.compile(r"[^\s,\[\]()]+")
_NUMPY_SCALAR = re.compile(r"np\.\w+\(([^()]*)\)")  # as NumPy 2 prints the items of a list
_QUOTED = re.compile(r"""b?'(?:[^'\\]|\\.)*'|b?"(?:[^"\\]|\\.)*\"""")


def size_of(shape: Shape) -> int | None:
    """Return the number of values in a shape, or None if it is not fixed."""
    return None if ANY_SIZE in shape else math.prod(shape)


def find_columns(
    name: str, size: int | None, header: Sequence[str], taken: Collection[str]
) -> list[int]:
    """Return the positions of a tensor's column, or of its numbered ones, or none.

    Those are `x_0`, `x0`, `x.0` or `x[0]` and so on, from 0 or 1. None has a name that is `taken`.
    """
    name = name.strip().lower()
    if name in header:
        return [header.index(name)]
    pattern = re.compile(rf"{re.escape(name)}[_. \[]?([0-9]+)\]?")
    matches = (None if column in taken else pattern.fullmatch(column) for column in header)
    found = sorted((int(match[1]), place) for place, match in enumerate(matches) if match)
    numbers = [number for number, _ in found]
    in_sequence = any(numbers == [*range(first, first + len(found))] for first in (0, 1))
    # A single value is never numbered, since C10 is not the first value of C1.
    if in_sequence and len(found) > 1 and size in (None, len(found)):
        return [place for _, place in found]
    return []


class TensorColumns:
    """The reader of one tensor's values in a row, which have the given shape."""

    def __init__(
        self,
        file: TabularFile,
        positions: Sequence[int],
        datatype: str,
        shape: Shape,
        id_format: IdFormat = IdFormat.DECIMAL,
    ) -> None:
        self._file, self.positions, self._id_format = file, positions, id_format
        self._datatype, self._shape, self._size = datatype, shape, size_of(shape)
        self.dtype = NUMPY_TYPES[datatype]
        self._names = [(file.header or [])[position] for position in positions]
        for name in self._names:
            if (file.header or []).count(name) > 1:
                raise InputError(f"{file.path}: the header names {name} more than once")

    def read(self, row: Row) -> tuple[list[Any], Shape]:
        """Return a row's values, flat, and their shape. An error names the line and the column."""
        cells = self._file.cells_of(row)
        own = [cells[position] for position in self.positions]
        place = 0  # of the cell being parsed, for the error
        try:
            if len(own) == 1:
                tokens, written = self._split(own[0])
                values = [self._value(token) for token in tokens]
            else:
                count = len(own)
                while self._size is None and count and not own[count - 1]:
                    count -= 1  # A sequence that is shorter than the columns leaves the last empty.
                values, written = [], (count,)
                for place in range(count):
                    values.append(self._value(own[place]))
            return values, self._fitted(written)
        except ValueError as error:
            raise self._file.refusal(row[0], self._names[place], own[place], error) from error

    def _split(self, cell: str) -> tuple[list[str], Shape]:
        """Return the text of each value in a cell, and the shape in which they are written."""
        is_text = self._datatype == TEXT
        # One string stays text, brackets and all, unless a Parquet file holds it in a list.
        may_be_list = self._file.is_parquet and self._shape if is_text else True
        starts = ("['", '["', "[b'", "[[") if is_text else "["
        if self._size == 1 and not (may_be_list and cell.startswith(starts)):
            return [cell], ()
        # A spreadsheet writes -5 as (5), so that is no list.
        if re.fullmatch(r"\[.*\]|\((.*[,\s].*)?\)", cell, re.DOTALL):
            array = _bracketed(cell, is_text)
            return array.reshape(-1).tolist(), array.shape
        if not cell or (not is_text and cell.lower() in MISSING):
            return [], (0,)
        tokens = self._strings(cell) if is_text else self._numbers(cell)
        return tokens, (len(tokens),)

    def _strings(self, cell: str) -> list[str]:
        """Split a bare list of strings. A space or a comma separates only if the size says so."""
        if "|" in cell or not re.search(r"[\s,^]", cell):
            return cell.split("|")
        if len(tokens := re.split(r"[\s,^]+", cell)) != self._size:
            raise ValueError("may be one string or several; use | between them, or a JSON list")
        return tokens

    def _numbers(self, cell: str) -> list[str]:
        """Split a bare list of numbers. Its commas may instead be decimal, or mark thousands."""
        tokens = _SEPARATOR.split(cell)
        if len(tokens) > 1 or "," not in cell:
            return tokens
        if cell.count(",") + 1 != self._size:
            raise ValueError(f"has a comma; {_LIST_HINT}")
        if re.fullmatch(_ONE_FLOAT if self.dtype.kind == "f" else _THOUSANDS, cell):
            raise ValueError(f"may be one number or a list; {_LIST_HINT}")
        return cell.split(",")

    def _fitted(self, written: Shape) -> Shape:
        """Give values the tensor's shape. A flat list runs along its last axis of any size."""
        count = math.prod(written)
        shape = [1 if size == ANY_SIZE else size for size in self._shape]
        if len(written) > 1 and len(written) <= len(shape):
            shape[len(shape) - len(written) :] = written
        elif self._size is None:
            last = max(n for n, size in enumerate(self._shape) if size == ANY_SIZE)
            shape[last] = count // max(1, math.prod(shape))
        fits = all(own in (ANY_SIZE, size) for own, size in zip(self._shape, shape, strict=True))
        if not fits or math.prod(shape) != count or len(written) > max(1, len(shape)):
            found = f"the shape {list(written)}" if len(written) > 1 else f"{count} value(s)"
            wanted = f"the shape {list(self._shape)}" if self._shape else "one"
            hint = "; pad it as in training" if count < (self._size or 0) else ""
            raise ValueError(f"has {found}, but the model takes {wanted}{hint}")
        return tuple(shape)

    def _value(self, token: str) -> Any:
        if self._datatype == TEXT:
            if "\ufffd" in token:
                raise ValueError("is not UTF-8 text; save the file as UTF-8")
            return token
        token = token.lower()
        if self.dtype.kind == "f":
            return float(token) if token in _INFINITIES else self._file.number(token)
        if token in MISSING:
            raise ValueError("is missing; write the value that stood for that in training")
        if self.dtype.kind == "b":
            if token not in TRUTHS:
                raise ValueError("is not true, false, 0 or 1")
            return TRUTHS[token]
        value = parse_id(token, self._id_format)
        # An unsigned id of 64 bits keeps its bit pattern.
        if value >> 63 and (token.startswith("-") or self.dtype == np.int64):
            value -= 1 << 64
        bits = 8 * self.dtype.itemsize
        least = -(1 << bits - 1) if self.dtype.kind == "i" else 0
        if not least <= value < least + (1 << bits):
            raise ValueError(f"does not fit in {self._datatype}")
        return value


def _bracketed(cell: str, is_text: bool) -> Array:
    """Parse a list, maybe nested, as JSON, Python or NumPy writes it, into an array of its text."""
    if not is_text and re.search("[0-9],[0-9]", cell) and re.search(r"\w\s+[-\w]", cell):
        raise ValueError("has both commas and spaces between numbers; write a decimal point")
    items: list[str] = []

    def keep(match: re.Match[str]) -> str:
        item = ast.literal_eval(match[0]) if is_text else match[0]
        if isinstance(item, bytes):
            item = item.decode(errors="replace")
        # JSON escapes a rare character as two surrogates.
        items.append(item.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
        return "0,"

    try:
        if is_text:
            outline = _QUOTED.sub(keep, cell)
        else:
            outline = _NUMBER_IN_LIST.sub(keep, _NUMPY_SCALAR.sub(r"\1", cell))
        # What is left is the brackets, and a 0 for each item. NumPy writes no commas between them.
        outline = re.sub(r"[\])]", "],", outline.replace("(", "["))
        outline = re.sub(r",\s*,", ",", outline).rstrip(",")
        return np.array(items, object).reshape(np.shape(ast.literal_eval(outline)))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        kind = "quoted strings" if is_text else "numbers"
        raise ValueError(f"is not a list of {kind}, or of lists of one length") from error
