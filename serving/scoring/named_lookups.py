"""From the outputs of an index graph to bags, and from their vectors to a graph's shapes."""

import numpy as np

from embedding_backend.bags import Bags, FeatureLayout
from embedding_backend.base.arrays import Floats, Int64s
from embedding_backend.store.schema import Feature, Schema
from serving.repository.named_info import NamedLookup


class PlannedLookup:
    """One `NamedLookup`, made ready for a version's tables."""

    def __init__(self, lookup: NamedLookup, schema: Schema, wrap_rows: dict[str, int]) -> None:
        self.index, self.vectors = lookup.index, lookup.vectors
        self._form, self._tail = lookup.form, lookup.tail
        bags = [columns for columns in lookup.columns for _ in range(columns.count)]
        features = [Feature(str(n), c.table, c.pooling, c.bag) for n, c in enumerate(bags)]
        self._layout = FeatureLayout(Schema(schema.tables, tuple(features)))
        self._wrap_rows = np.repeat([wrap_rows[c.table] for c in bags], [c.bag for c in bags])

    def bags(self, index: Int64s) -> Bags:
        if index.size and index.item(index.argmin()) < 0:  # For a few ids, `min` is far slower.
            counts_back = (index < 0) & (index >= -self._wrap_rows)
            index = np.where(counts_back, index + self._wrap_rows, index)
        if self._form == "columns":
            return self._layout.bags(index)
        if self._form == "rows":
            return self._layout.bags(index.reshape(-1, 1))
        count, length = np.prod(index.shape[:-1], dtype=int), index.shape[-1]
        return self._layout.bags(index.reshape(count, length), np.full((count, 1), length))

    def shaped(self, index: Int64s, pooled: Floats) -> Floats:
        """Give the pooled vectors of `bags(index)` the shape that the dense graph takes."""
        return pooled if self._form == "columns" else pooled.reshape(self.shape(index))

    def shape(self, index: Int64s) -> tuple[int, ...]:
        """Return the shape in which the dense graph takes an index's vectors."""
        if self._form == "columns":
            return len(index), self._layout.width
        return (index.shape if self._form == "rows" else index.shape[:-1]) + self._tail
