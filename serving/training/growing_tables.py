"""Embedding tables that gain a row whenever an id passes the count filter.

Each distinct (feature, id) of the log is numbered once, up front: its *key*. A key costs a
counter and a row number, and only an admitted key costs a row. All features share one array of
rows, so a batch is one gather and one update. Row 0 stays zero and stands for "not admitted".
"""

from collections.abc import Sequence

import numpy as np

from embedding_backend.base.arrays import Floats, Int64s
from serving.training.checkpoint import TrainedTable

_INITIAL_SCALE = 0.01  # new rows are uniform within plus or minus this
_ADAGRAD_START = 1e-2  # of a row's sum of squared gradients; damps its first steps


class GrowingTables:
    """The tables for one log's `ids` [n, F]. Methods take `batch` [B], row numbers in that log."""

    def __init__(
        self, ids: Int64s, width: int, min_count: int, random: np.random.Generator
    ) -> None:
        self._min_count = min_count
        self._random = random
        self._keys = np.empty_like(ids)
        self._ids: list[Int64s] = []  # per feature, in key order
        self.seen = 0  # distinct ids, over all features
        for feature, column in enumerate(ids.T):
            distinct, index = np.unique(column, return_inverse=True)
            self._keys[:, feature] = self.seen + index
            self._ids.append(distinct)
            self.seen += len(distinct)
        self.admitted = 0
        self._counts = np.zeros(self.seen, np.int64)
        self._row_of = np.zeros(self.seen, np.int64)
        self._rows = np.zeros((1, width), np.float32)
        self._squares = np.zeros(1, np.float32)

    def count(self, batch: Int64s) -> None:
        """Count every occurrence, and admit the ids that reach the minimum."""
        keys, occurrences = np.unique(self._keys[batch], return_counts=True)
        self._counts[keys] += occurrences
        new = keys[(self._counts[keys] >= self._min_count) & (self._row_of[keys] == 0)]
        rows = np.arange(len(new)) + self.admitted + 1
        self.admitted += len(new)
        if self.admitted >= len(self._rows):
            # Doubling keeps the copying proportional to the final size.
            extra = 2 * self.admitted - len(self._rows)
            self._rows = np.pad(self._rows, ((0, extra), (0, 0)))
            self._squares = np.pad(self._squares, (0, extra))
        self._row_of[new] = rows
        shape = (len(new), self._rows.shape[1])
        self._rows[rows] = self._random.uniform(-_INITIAL_SCALE, _INITIAL_SCALE, shape)

    def lookup(self, batch: Int64s) -> Floats:
        """Return embeddings [B, F * W], with zeros for the ids not admitted."""
        rows: Floats = self._rows[self._row_of[self._keys[batch]]]
        return rows.reshape(len(batch), -1)

    def update(self, batch: Int64s, gradients: Floats, rate: float) -> None:
        """Take one row-wise Adagrad step, from the gradients [B, F * W] of `lookup(batch)`."""
        occurrences = self._row_of[self._keys[batch]].ravel()
        order = np.argsort(occurrences, kind="stable")
        order = order[occurrences[order] > 0]
        rows, starts = np.unique(occurrences[order], return_index=True)
        summed = np.add.reduceat(gradients.reshape(len(occurrences), -1)[order], starts)
        self._squares[rows] += np.square(summed).mean(axis=1)
        self._rows[rows] -= rate * summed / np.sqrt(self._squares[rows, None] + _ADAGRAD_START)

    def export(self, names: Sequence[str]) -> tuple[TrainedTable, ...]:
        """Return a table for each feature, with its admitted ids in ascending order."""
        tables = []
        start = 0
        for name, ids in zip(names, self._ids, strict=True):
            kept = np.flatnonzero(self._row_of[start : start + len(ids)])
            keys = start + kept
            rows = self._rows[self._row_of[keys]]
            tables.append(TrainedTable(name, ids[kept], rows, self._counts[keys]))
            start += len(ids)
        return tuple(tables)
