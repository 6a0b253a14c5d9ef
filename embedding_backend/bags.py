"""The step from a request's `ids` and `lengths` to the flat, checked bags that kernels read.

Padding ids are dropped and modulo tables are wrapped here, so no cache or kernel knows of either.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from embedding_backend.base.arrays import Array, Floats, Int32s, Int64s
from embedding_backend.base.errors import InputError
from embedding_backend.base.inputs import as_ids, as_integers
from embedding_backend.native.jit import kernel
from embedding_backend.store.codecs import RowType
from embedding_backend.store.schema import Schema

MAX_IDS = (1 << 31) - 1  # in one call, since offsets are int32

# A feature, as kernels see it. `column` is its first in the output; `wrap` is 0 or the modulus.
FEATURE = np.dtype(
    [(name, "i8") for name in ("number", "table", "column", "mean", "wrap", "padded", "padding_id")]
)

# What a batch's pooled vectors are given to, such as a model's dense part. It takes a matrix for
# each `Bags`, which is an array on the CPU and a torch tensor on a GPU, and returns an array.
Compute = Callable[[Sequence[Any]], Floats]


@dataclass(slots=True)  # A frozen one takes several times as long to make.
class Bags:
    """A batch's checked ids. Bag `row * F + feature` is `ids[offsets[bag]:offsets[bag + 1]]`."""

    layout: "FeatureLayout"
    rows: int
    ids: Int64s  # [N]
    tables: Int32s  # [N]: each id's table
    offsets: Int32s  # [rows * F + 1]
    regular: bool  # every bag has its feature's default size

    def per_row(self, marked: Array) -> Int32s:
        """Count the marked ids in each row, given bool [N]."""
        before = np.concatenate([[0], marked.cumsum()])
        features = len(self.layout.names)
        return np.diff(before[self.offsets[::features]]).astype(np.int32)


class FeatureLayout:
    """The features of one lookup: how its ids are arranged, and where the pooled vectors go."""

    def __init__(self, schema: Schema) -> None:
        self.names = [feature.name for feature in schema.features]
        self.features = np.zeros(len(self.names), FEATURE)
        self.width = 0
        defaults = []
        members: dict[tuple[int, RowType], list[int]] = {}
        for number, table_number in enumerate(schema.feature_tables):
            table = schema.tables[table_number]
            mean = schema.features[number].pooling == "mean"
            padding = (table.padding_id is not None, table.padding_id or 0)
            wrap = table.rows if table.modulo else 0
            self.features[number] = (number, table_number, self.width, mean, wrap, *padding)
            members.setdefault((table.width, table.dtype), []).append(number)
            defaults.append(np.broadcast_to(np.array(table.default, np.float32), table.width))
            self.width += table.width
        # Features of one width and row type are pooled by one launch.
        self.groups = {form: self.features[numbers] for form, numbers in members.items()}
        self.defaults = np.concatenate(defaults)  # float32 [width], laid out as an output row
        self.default_sizes = np.array([feature.bag for feature in schema.features], np.int64)
        self.ids_per_row = int(self.default_sizes.sum())
        self.one_hot = len(self.groups) == 1 and bool((self.default_sizes == 1).all())
        self._rewrites_ids = bool(self.features["wrap"].any() or self.features["padded"].any())
        # A number of rows, and the tables and offsets of so many regular ones. They are one value,
        # so that another thread never sees a mixture.
        self._regular = (0, np.empty(0, np.int32), np.zeros(1, np.int32))

    def bags(self, ids: ArrayLike, lengths: ArrayLike | None = None) -> Bags:
        """Check `ids` [B, L] and `lengths` [B, F], and return their bags.

        An error names the input, the row and the cause.
        """
        ids = as_ids(ids)
        if ids.ndim != 2:
            raise InputError(f"ids: expected shape [rows, ids per row], got {list(ids.shape)}")
        rows, columns = ids.shape
        if max(ids.size, rows * len(self.names)) > MAX_IDS:
            raise InputError(f"ids: {ids.size:,} in one call is over the limit of {MAX_IDS:,}")
        if lengths is not None:
            return self._ragged(ids, self._checked_lengths(lengths, rows))
        if columns != self.ids_per_row:
            raise InputError(
                f"ids: each row has {columns} ids, but without lengths this model takes "
                f"{self.ids_per_row}"
            )
        if self._rewrites_ids:
            rewritten = self._ragged(ids, np.tile(self.default_sizes, (rows, 1)))
            if len(rewritten.ids) < ids.size:
                return rewritten
            ids = rewritten.ids
        return self.regular(rows, ids.reshape(-1))

    def regular(self, rows: int, ids: Int64s) -> Bags:
        """Return bags of the default sizes, given flat ids that have been checked.

        Their `tables` and `offsets` are a prefix of arrays that all such batches share.
        """
        capacity, tables, offsets = self._regular
        if rows > capacity:
            capacity = max(rows, min(2 * capacity, MAX_IDS // max(1, self.ids_per_row)))
            tables = np.tile(
                self.features["table"].astype(np.int32).repeat(self.default_sizes), capacity
            )
            offsets = np.zeros(capacity * len(self.names) + 1, np.int32)
            offsets[1:] = np.tile(self.default_sizes, capacity).cumsum()
            self._regular = (capacity, tables, offsets)
        return Bags(
            self, rows, ids, tables[: len(ids)], offsets[: rows * len(self.names) + 1], True
        )

    def join(self, parts: Sequence[Bags]) -> Bags:
        """Return the rows of several requests as one batch, in order."""
        if len(parts) == 1:
            return parts[0]
        rows = sum(part.rows for part in parts)
        ids = np.concatenate([part.ids for part in parts])
        if all(part.regular for part in parts):
            return self.regular(rows, ids)
        offsets, start = [parts[0].offsets[:1]], 0
        for part in parts:
            offsets.append(part.offsets[1:] + np.int32(start))
            start += len(part.ids)
        tables = np.concatenate([part.tables for part in parts])
        return Bags(self, rows, ids, tables, np.concatenate(offsets), False)

    def _checked_lengths(self, lengths: ArrayLike, rows: int) -> Int64s:
        checked = as_integers(lengths, "lengths")
        if checked.shape != (rows, len(self.names)):
            raise InputError(
                f"lengths: expected shape {[rows, len(self.names)]} (rows, features), "
                f"got {list(checked.shape)}"
            )
        return checked

    def _ragged(self, ids: Int64s, lengths: Int64s) -> Bags:
        """Return bags of the sizes in `lengths`, with padding dropped and modulo ids wrapped."""
        flat, tables = np.empty(ids.size, np.int64), np.empty(ids.size, np.int32)
        offsets = np.empty(lengths.size + 1, np.int32)
        row = _flatten(self.features, ids, lengths, flat, tables, offsets)
        if row < len(ids):
            feature = int(lengths[row].argmin())
            if lengths[row, feature] < 0:
                raise InputError(
                    f"lengths: row {row} has the negative length {lengths[row, feature]} "
                    f"for feature {self.names[feature]!r}"
                )
            raise InputError(
                f"lengths: row {row} adds up to {sum(lengths[row].tolist())}, which exceeds "
                f"the {ids.shape[1]} ids in a row"
            )
        return Bags(self, len(ids), flat[: offsets[-1]], tables[: offsets[-1]], offsets, False)


@kernel
def _flatten(
    features: Array, ids: Int64s, lengths: Int64s, flat: Int64s, tables: Int32s, offsets: Int32s
) -> int:
    """Fill `flat`, `tables` and `offsets`.

    Returns the first row with bad lengths, or the number of rows if there is none.
    """
    total, bag = 0, 0
    offsets[0] = 0
    for row in range(len(ids)):
        column = 0
        for number, feature in enumerate(features):
            length = lengths[row, number]
            if length < 0 or length > ids.shape[1] - column:
                return row
            for j in range(column, column + length):
                key = ids[row, j]
                if feature.padded and key == feature.padding_id:
                    continue
                if feature.wrap:
                    key = np.int64(np.uint64(key) % np.uint64(feature.wrap))
                flat[total], tables[total] = key, feature.table
                total += 1
            column += length
            bag += 1
            offsets[bag] = total
    return len(ids)
