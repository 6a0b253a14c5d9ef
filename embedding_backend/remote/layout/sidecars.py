"""What a server needs of a table besides its rows, worked out once and stored as files.

| kind | holds |
| rows, index | a replicated table's own files |
| filter | a hashed table's Bloom filter |
| sample | some ids of a hashed table, for warming up and for the checks at load |
| counts, scores | the hottest ids with those values, for warm starts and custom eviction |
"""

from collections.abc import Iterator, Sequence

import numpy as np

from embedding_backend.base.arrays import Array
from embedding_backend.cache.geometry import filter_bytes, whole_bytes
from embedding_backend.cache.warm import hottest
from embedding_backend.store.base import BaseStore
from embedding_backend.store.manifest import COUNTS, PRIORITIES, table_file

HOT_ROWS = 1 << 20  # of a table
HEAT = np.dtype([("id", "<i8"), ("heat", "<u4")])  # in the order of the ids
HEAT_KINDS = (COUNTS, PRIORITIES)


def extras(store: BaseStore, buckets: Sequence[int]) -> Iterator[tuple[str, Array]]:
    """By name."""
    for number, table in enumerate(store.schema.tables):
        if not buckets[number]:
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


def extra_bytes(store: BaseStore, buckets: Sequence[int]) -> int:
    """About how much `extras` gives."""
    return sum(
        whole_bytes(table) * (not buckets[number])
        + filter_bytes(table) * table.hashed
        + sum(store.has(number, k) for k in HEAT_KINDS) * min(table.rows, HOT_ROWS) * HEAT.itemsize
        for number, table in enumerate(store.schema.tables)
    )


def _hottest_rows(store: BaseStore, table: int, kind: str) -> Array:
    hot = hottest(store, [table], kind, HOT_ROWS)
    order, rows = hot.ids.argsort(), np.empty(len(hot.ids), HEAT)
    rows["id"], rows["heat"] = hot.ids[order], hot.heat[order]
    return rows
