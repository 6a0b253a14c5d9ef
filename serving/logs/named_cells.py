"""A named model's tensors in the columns of a delimited or Parquet file.

A tensor is one column of its name, in which a cell may be a list, or a numbered column for each of
its values.
"""

import math
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow.compute as pc

from embedding_backend.base.arrays import Array, Int64s
from serving.logs import values
from serving.logs.cells import Cells, contains, mask
from serving.logs.ids import IdFormat
from serving.logs.lists import NumberLists, StringLists, holds_lists, ranges
from serving.logs.rows import warn_once
from serving.logs.tabular import Batch
from serving.protocol.signature import ANY_SIZE, NUMPY_TYPES, TEXT

Shape = tuple[int, ...]

_NUMBERED = re.compile(r"[_. \[]?([0-9]+)\]?")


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
    found = sorted(
        (int(match[1]), place)
        for place, column in enumerate(header)
        if column.startswith(name) and column not in taken
        if (match := _NUMBERED.fullmatch(column, len(name)))
    )
    numbers = [number for number, _ in found]
    in_sequence = any(numbers == [*range(first, first + len(found))] for first in (0, 1))
    # A single value is never numbered, since C10 is not the first value of C1.
    if in_sequence and len(found) > 1 and size in (None, len(found)):
        return [place for _, place in found]
    return []


@dataclass(frozen=True)
class TensorRows:
    """One tensor's values for some rows, which need not all have the same shape."""

    values: Array  # flat, row after row
    shapes: list[Shape]  # the distinct ones
    kinds: Int64s  # [rows]: the place of each row's shape among those

    @cached_property
    def sizes(self) -> Int64s:
        return np.array([math.prod(shape) for shape in self.shapes], np.int64)[self.kinds]

    @cached_property
    def _starts(self) -> Int64s:
        return np.asarray(self.sizes.cumsum() - self.sizes)

    def take(self, rows: Int64s | slice) -> Array:
        """Return some rows of one shape as [rows, *shape]."""
        if isinstance(rows, slice):
            if len(self.shapes) == 1:
                return self.values.reshape(len(self.kinds), *self.shapes[0])[rows]
            rows = np.arange(rows.start, rows.stop)
        shape = self.shapes[self.kinds[rows[0]]]
        return self.values[ranges(self._starts[rows], self.sizes[rows])].reshape(len(rows), *shape)


class TensorColumns:
    """The reader of one tensor's values, which have the given shape in each row."""

    def __init__(
        self,
        positions: Sequence[int],
        datatype: str,
        shape: Shape,
        id_format: IdFormat = IdFormat.DECIMAL,
    ) -> None:
        self.positions, self._id_format = positions, id_format
        self._shape, self._size = shape, size_of(shape)
        self._is_text, self._dtype = datatype == TEXT, NUMPY_TYPES[datatype]
        self._warn = warn_once()
        floats = self._dtype.kind == "f"
        self._lists = (
            StringLists(self._size) if self._is_text else NumberLists(self._size, floats=floats)
        )

    def read(self, batch: Batch) -> TensorRows:
        """Read a batch's rows. An error names the line and the column."""
        columns = [batch[position] for position in self.positions]
        cells = columns[0]
        if len(columns) > 1:
            flat, written = self._numbered(columns)
        elif self._size == 1 and not self._may_be_lists(cells):
            shape = tuple(1 for _ in self._shape)
            kinds = np.broadcast_to(np.int64(0), len(cells))
            return TensorRows(self._values(cells), [shape], kinds)
        else:
            lists = self._lists.split(cells)
            flat = self._values(lists.items)
            written = lists.sizes[:, None] if lists.shapes is None else lists.shapes
        kinds = distinct_rows(written.T)
        shapes = []
        for row in np.unique(kinds, return_index=True)[1]:
            try:
                shapes.append(self._fitted(tuple(n for n in written[row].tolist() if n >= 0)))
            except ValueError as error:
                cells.refuse(kinds == kinds[row], str(error))
        return TensorRows(flat, shapes, kinds)

    def _may_be_lists(self, cells: Cells) -> bool:
        """Tell whether single values may be in brackets. One string keeps its brackets."""
        return holds_lists(cells) or (
            not self._is_text and cells.is_text and contains(cells.values, "[")
        )

    def _numbered(self, columns: list[Cells]) -> tuple[Array, Array]:
        """Read a column for each value. A sequence that is shorter leaves the last ones empty."""
        rows = len(columns[0])
        if self._size is not None:
            matrix = values.side_by_side(list(map(self._values, columns)), rows, self._dtype)
            return matrix.reshape(-1), np.full((rows, 1), len(columns))
        filled = np.array([mask(pc.not_equal(cells.text(), "")) for cells in columns])
        used = np.logical_or.accumulate(filled[::-1])[::-1]
        matrix = np.empty(used.shape, self._dtype)
        for place, cells in enumerate(columns):
            matrix[place, used[place]] = self._values(cells.only(used[place]))
        return matrix.T[used.T], used.sum(axis=0)[:, None]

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

    def _values(self, cells: Cells) -> Array:
        if self._is_text:
            return values.strings(cells, self._warn)
        if self._dtype.kind == "f":
            with np.errstate(over="ignore"):  # The model refuses an infinity, and names its row.
                return values.numbers(cells, infinite=True).astype(self._dtype)
        if self._dtype.kind == "b":
            truths = values.truths(cells)
            cells.refuse(np.isnan(truths), "is not true, false, 0 or 1")
            return truths.astype(bool)
        integers, missing = values.integers(cells, self._id_format, self._dtype)
        if missing is not None:
            cells.refuse(missing, "is missing; write the value that stood for that in training")
        return integers


def distinct_rows(columns: Iterable[Array]) -> Int64s:
    """Number rows from 0, so that those which agree in every column of integers share a number."""
    numbers = np.zeros(1, np.int64)
    for column in columns:
        if column.min() == column.max():
            numbers = np.broadcast_to(numbers, len(column))
        else:
            keys = numbers * (column.max() + 2) + column + 1
            numbers = np.unique(keys, return_inverse=True)[1]
    return numbers
