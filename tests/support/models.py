"""Small random models, with a plain NumPy twin of the lookup."""

from dataclasses import dataclass, replace

import numpy as np

from embedding_backend.store import codecs
from embedding_backend.store.schema import Feature, Table
from embedding_backend.store.writer import Chunk, seal, write_table

EXTREME_IDS = [0, -1, 1, -(1 << 63), (1 << 63) - 1, 1 << 32]


@dataclass(frozen=True)
class Data:
    """A table and its contents."""

    table: Table
    ids: np.ndarray
    rows: np.ndarray
    counts: np.ndarray | None = None
    priorities: np.ndarray | None = None

    def chunk(self):
        return Chunk(
            self.rows, self.ids if self.table.hashed else None, self.counts, self.priorities
        )


def random_table(name, rows, width, *, hashed=False, seed=0, **settings):
    rng = np.random.default_rng([seed, *name.encode()])
    ids = np.arange(rows)
    if hashed:
        ids = rng.integers(-(1 << 63), (1 << 63) - 1, rows)
        ids[: len(EXTREME_IDS)] = EXTREME_IDS[:rows]
    values = (0.3 * rng.standard_normal((rows, width))).astype(np.float32)
    return Data(Table(name, width, hashed, rows, **settings), ids, values)


class Twin:
    """What a lookup must return, one id at a time."""

    def __init__(self, tables, features=None):
        self.tables = {data.table.name: data for data in tables}
        self.features = tuple(features or [Feature(name, name) for name in self.tables])
        self._rows = {}
        for name, data in self.tables.items():
            dtype = data.table.dtype
            stored = codecs.decode(dtype, codecs.encode(dtype, data.rows), data.table.width)
            self._rows[name] = dict(zip(data.ids.tolist(), stored, strict=True))

    def write(self, folder):
        """A version folder with no dense part."""
        written = [
            write_table(folder, number, replace(data.table, rows=0), [data.chunk()])
            for number, data in enumerate(self.tables.values())
        ]
        seal(folder, written, self.features, {})
        return folder

    def row(self, name, key):
        """An id's row, or None if it is unknown."""
        table = self.tables[name].table
        if table.modulo and table.rows:
            key = key % (1 << 64) % table.rows
        return self._rows[name].get(key)

    def bags(self, ids, lengths=None):
        """(row, feature, ids) for every bag, without padding ids."""
        for number, row in enumerate(np.asarray(ids).tolist()):
            sizes = [f.bag for f in self.features] if lengths is None else lengths[number]
            for feature, size in zip(self.features, sizes, strict=True):
                bag, row = row[:size], row[size:]
                padding = self.tables[feature.table].table.padding_id
                yield number, feature, [key for key in bag if key != padding]

    def pool(self, ids, lengths=None):
        pooled = [[] for _ in ids]
        for number, feature, bag in self.bags(ids, lengths):
            table = self.tables[feature.table].table
            default = np.broadcast_to(np.array(table.default, np.float32), table.width)
            total = np.zeros(table.width, np.float32)
            for place, key in enumerate(bag):
                row = self.row(feature.table, key)
                row = default if row is None else row
                total = total + row if place else row
            if feature.pooling == "mean" and bag:
                total = total / np.float32(len(bag))
            pooled[number].append(total)
        return np.array([np.concatenate(parts) for parts in pooled])

    def request(self, rng, rows, *, ragged=False, unknown=0.15, longest=5):
        """Skewed ids, some of them unknown, and their lengths if ragged."""
        lengths = np.tile([feature.bag for feature in self.features], (rows, 1))
        if ragged:
            lengths = rng.integers(0, longest + 1, lengths.shape)
        shape = (rows, lengths.sum(axis=1).max() + 2 * ragged)
        ids = rng.integers(-(1 << 63), (1 << 63) - 1, shape)
        for row in range(rows):
            table_names = np.repeat([feature.table for feature in self.features], lengths[row])
            for column, name in enumerate(table_names):
                known = self.tables[name].ids
                if len(known) and rng.random() >= unknown:
                    ids[row, column] = known[int(len(known) * rng.random() ** 3)]
        return ids, lengths.astype(np.int32) if ragged else None


def assert_same_bits(actual, expected):
    assert actual.dtype == np.float32
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(actual.view(np.uint32), expected.view(np.uint32))
