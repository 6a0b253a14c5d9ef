"""Made-up requests over a model's own ids, for warming up and for checks."""

import numpy as np

from embedding_backend.base.arrays import Int32s, Int64s
from embedding_backend.store import codecs
from embedding_backend.store.base import BaseStore
from embedding_backend.store.delta_file import Changes
from embedding_backend.store.overlay import Overlay
from embedding_backend.store.schema import Schema

UNKNOWN_SHARE = 0.1


def known_ids(store: BaseStore, table: int, count: int, rng: np.random.Generator) -> Int64s:
    """Draw `count` of a table's ids, with repeats. An empty table gives zeros."""
    ids = store.sample_ids(table, rng)
    return rng.choice(ids, count) if len(ids) else np.zeros(count, np.int64)


def sample_request(
    store: BaseStore, rows: int, seed: int, *, ragged: bool
) -> tuple[Int64s, Int32s | None]:
    """Make up a request's `ids` and `lengths`, with some ids that are unknown.

    If it is ragged, some bags are empty and some long. Otherwise `lengths` is None.
    """
    rng = np.random.default_rng(seed)
    lengths = np.tile(np.array([f.bag for f in store.schema.features], np.int32), (rows, 1))
    if ragged:
        lengths = rng.integers(0, 4, lengths.shape, dtype=np.int32)
    totals = lengths.sum(axis=1)
    table_of_id = np.tile(store.schema.feature_tables, rows).repeat(lengths.ravel())
    flat = rng.integers(-(1 << 63), (1 << 63) - 1, len(table_of_id))
    known = rng.random(len(table_of_id)) >= UNKNOWN_SHARE
    for table in range(len(store.schema.tables)):
        chosen = known & (table_of_id == table)
        flat[chosen] = known_ids(store, table, int(chosen.sum()), rng)
    ids = np.zeros((rows, totals.max()), np.int64)
    ids[np.arange(ids.shape[1]) < totals[:, None]] = flat
    return ids, lengths if ragged else None


def sample_overlay(schema: Schema, tables: Int32s, ids: Int64s) -> Overlay:
    """Make up an overlay that gives a third of these ids a new row, and deletes another third."""
    rng = np.random.default_rng(0)
    delta = {}
    for number in np.unique(tables).tolist():
        table = schema.tables[number]
        distinct = np.unique(ids[tables == number])
        changed, deleted = distinct[::3], distinct[1::3]
        rows = rng.standard_normal((len(changed), table.width), np.float32)
        delta[number] = Changes(changed, codecs.encode(table.dtype, rows), deleted)
    return Overlay(schema).updated([delta])
