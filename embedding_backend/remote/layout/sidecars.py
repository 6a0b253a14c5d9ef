"""Sidecars: what a server needs of a table besides its rows, made once and stored as files.

| kind | holds |
| rows, index | a replicated table's own files |
| filter | a hashed table's Bloom filter |
| sample | some ids of a hashed table, for warming up and for the checks at load |
| counts, scores | the hottest ids with their counts or priorities, for warm starts and eviction |
"""

from collections.abc import Iterator, Sequence

import numpy as np

from embedding_backend.base.arrays import Array, Int32s, Int64s
from embedding_backend.cache.geometry import filter_bytes, whole_bytes
from embedding_backend.cache.warm import hottest
from embedding_backend.native.jit import kernel
from embedding_backend.store.base import BaseStore
from embedding_backend.store.manifest import COUNTS, PRIORITIES, table_file

HOT_ROWS = 1 << 20  # of a table
HEAT = np.dtype([("id", "<i8"), ("heat", "<u4")])  # in the order of the ids
HEAT_KINDS = (COUNTS, PRIORITIES)


def sidecars(store: BaseStore, partition_counts: Sequence[int]) -> Iterator[tuple[str, Array]]:
    """Yield the name and the contents of each of a version's sidecars."""
    for number, table in enumerate(store.schema.tables):
        if not partition_counts[number]:
            whole = store.whole(number)
            yield table_file(number, "rows"), whole.rows
            if whole.index is not None:
                yield table_file(number, "index"), whole.index
        if table.hashed:
            yield table_file(number, "filter"), store.filter(number)
            yield table_file(number, "sample"), store.sample_ids(number, np.random.default_rng(0))
        for kind in HEAT_KINDS:
            if store.has(number, kind):
                yield table_file(number, kind), _hottest_rows(store, number, kind)


def sidecar_bytes(store: BaseStore, partition_counts: Sequence[int]) -> int:
    """Estimate the total size of a version's sidecars."""
    total = 0
    for number, table in enumerate(store.schema.tables):
        if not partition_counts[number]:
            total += whole_bytes(table)
        if table.hashed:
            total += filter_bytes(table)
        for kind in HEAT_KINDS:
            if store.has(number, kind):
                total += min(table.rows, HOT_ROWS) * HEAT.itemsize
    return total


def _hottest_rows(store: BaseStore, table: int, kind: str) -> Array:
    hot = hottest(store, [table], kind, HOT_ROWS)
    order = hot.ids.argsort()
    rows = np.empty(len(hot.ids), HEAT)
    rows["id"], rows["heat"] = hot.ids[order], hot.heat[order]
    return rows


@kernel
def find_priorities(
    starts: Int64s, sorted_ids: Int64s, priorities: Array, tables: Int32s, ids: Int64s
) -> Int64s:
    """Return each id's priority from the sidecars, or 0 if they do not list it.

    Table t's ids are `sorted_ids[starts[t]:starts[t + 1]]`, and `priorities` is in the same order.
    """
    found = np.zeros(len(ids), np.int64)
    for i in range(len(ids)):
        start, stop = starts[tables[i]], starts[tables[i] + 1]
        place = start + np.searchsorted(sorted_ids[start:stop], ids[i])
        if place < stop and sorted_ids[place] == ids[i]:
            found[i] = priorities[place]
    return found
