"""One column of some rows, and the few operations on Arrow's strings that every parser needs."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedding_backend.base.arrays import Array, Int64s
from embedding_backend.base.errors import InputError
from serving.logs.layout import MISSING


@dataclass(frozen=True)
class Cells:
    """A column's values, and what it takes to say where one came from. An empty cell is null."""

    values: pa.Array
    path: Path
    name: str
    lines: Int64s  # [rows]
    delimiter: str | None  # None in a Parquet file
    whole: "tuple[Cells, Array] | None" = None  # the cells that `parts` split, and their sizes

    def __len__(self) -> int:
        return len(self.values)

    @property
    def is_text(self) -> bool:
        return bool(self.values.type == pa.string())

    def parts(self, values: pa.Array, sizes: Array) -> "Cells":
        """Return the values that these cells hold, `sizes` to each. An error cites the cell."""
        return Cells(values, self.path, self.name, self.lines, self.delimiter, (self, sizes))

    def only(self, kept: Array) -> "Cells":
        """Return the cells that a mask marks."""
        return self if kept.all() else self.parts(self.values.filter(kept), kept)

    def text(self) -> pa.Array:
        """Return the values as strings, with no null."""
        if pa.types.is_nested(self.values.type):
            self.refuse(np.ones(len(self), bool), "is not a single value")
            return pa.array([], pa.string())
        try:
            text = self.values.cast(pa.string())
            if self.delimiter is None:  # Nothing has checked a Parquet file's strings.
                text.validate(full=True)
        except pa.ArrowInvalid:
            raw = self.values.cast(pa.large_binary()).fill_null(b"").to_pylist()
            invalid = [value.decode(errors="ignore").encode() != value for value in raw]
            self.refuse(np.array(invalid), "is not UTF-8 text")
            raise
        return text.fill_null("") if text.null_count else text

    def words(self) -> pa.Array:
        """Return the text in lower case and without spaces around it. A missing value is null."""
        text = pc.ascii_lower(pc.utf8_trim_whitespace(self.text()))
        return pc.if_else(pc.is_in(text, pa.array(MISSING)), None, text)

    def refuse(self, bad: Array, cause: str | Callable[[int], str]) -> None:
        """Raise for the first value, if any, that `bad` marks. `cause` may take its place."""
        if bad.any():
            place = int(bad.argmax())
            raise InputError(f"{self.cite(place)} {cause(place) if callable(cause) else cause}")

    def cite(self, place: int) -> str:
        """Name the file, the line, the column and the cell that hold one of the values."""
        if self.whole is not None:
            cells, sizes = self.whole
            return cells.cite(int(np.searchsorted(sizes.cumsum(), place, side="right")))
        try:
            value = self.values[place].as_py()
        except UnicodeDecodeError as error:
            value = error.object
        cell = "" if value is None else str(value)
        return f"{self.path}, line {self.lines[place]}, column {self.name}: {cell[:40]!r}"


def mask(flags: pa.Array) -> Array:
    """Convert Arrow's booleans to NumPy's. A null is False."""
    return np.asarray((flags.fill_null(False) if flags.null_count else flags).to_numpy(False))


def matches(text: pa.Array, pattern: str) -> Array:
    """Mark the strings that match a pattern in full."""
    return mask(pc.match_substring_regex(text, f"(?s)^(?:{pattern})$"))


def offsets(text: pa.Array) -> Array:
    """Return where each string starts in the array's buffer, and where the last one ends."""
    return np.frombuffer(text.buffers()[1], np.int32, len(text) + 1, 4 * text.offset)


def joined(text: pa.Array) -> memoryview:
    """Return the strings' bytes, back to back, without copying them."""
    bounds = offsets(text)
    return memoryview(text.buffers()[2] or b"")[bounds[0] : bounds[-1]]


def contains(text: pa.Array, characters: str) -> bool:
    """Tell whether any string has one of some characters."""
    data = bytes(joined(text))  # Searching that is far faster than searching each string.
    needles = (character.encode() for character in characters)
    return any(needle[0] in data and needle in data for needle in needles)  # One byte is faster.


def split_at(text: pa.Array, characters: str) -> tuple[pa.Array, Int64s]:
    """Split strings at runs of some ASCII characters. Returns the pieces, and how many each had.

    This works on all the strings' bytes at once, which is faster than Arrow's own splitting.
    """
    bounds, data = offsets(text), bytes(joined(text))
    bounds, codes = bounds - bounds[0], np.frombuffer(data, np.uint8)
    present = bytes(code for code in characters.encode() if code in data)
    is_separator = np.zeros(len(data), bool)
    for code in present:
        is_separator |= codes == code
    places = np.flatnonzero(is_separator).astype(np.int32)
    before = np.searchsorted(places, bounds)  # the number of separators before each string
    # From here on, positions are in the bytes that remain without the separators.
    bounds = (bounds - before).astype(np.int32)
    edges = np.insert(places - np.arange(len(places), dtype=np.int32), before, bounds)
    if (repeated := np.diff(edges, prepend=-1) == 0).any():
        edges = edges[~repeated]
    buffers = pa.py_buffer(edges), pa.py_buffer(data.translate(None, present))
    pieces = pa.StringArray.from_buffers(len(edges) - 1, *buffers)
    return pieces, np.diff(np.searchsorted(edges, bounds))


def spaced(text: pa.Array, characters: str) -> pa.Array:
    """Replace some ASCII characters with spaces, in strings that have no null."""
    table = bytes.maketrans(characters.encode(), b" " * len(characters))
    bounds, data = offsets(text), bytes(joined(text)).translate(table)
    buffers = pa.py_buffer(bounds - bounds[0]), pa.py_buffer(data)
    return pa.StringArray.from_buffers(len(text), *buffers)
