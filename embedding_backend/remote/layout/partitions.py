"""How tables are cut into buckets. A bucket is one hash in the store, and follows from the id.

Buckets are small, so that one command writes a whole bucket together with its sentinel: a bucket
is then either complete or absent, whatever is interrupted, evicted or lost in a failover. It also
lets the cluster move one without a long pause.
"""

import math
from collections.abc import Sequence

import numpy as np

from embedding_backend.base.arrays import Array, Int64s
from embedding_backend.cache.geometry import whole_bytes
from embedding_backend.cache.size import Size
from embedding_backend.remote.client.resp import PARTITION_ROUTE, buckets_of
from embedding_backend.store import index
from embedding_backend.store.schema import Schema, Table

BUCKET_ROWS, BUCKET_BYTES = 8192, 2 << 20  # on average, at most
BUCKETS_PER_NODE = 8  # of a smaller table, so that the planner can split it
REPLICATED_SHARE, REPLICATED_BYTES = 0.01, 256 << 20  # by default, the lesser of the two

_ENTRY_BYTES = 44  # Valkey 9's, around a value: the id, pointers and the hash table's share
_KEY_BYTES = 256
_EMBEDDED_BYTES = 100  # a longer value is allocated by itself, and rounded up


def bucket_counts(schema: Schema, nodes: int, replicate: Size | None = None) -> list[int]:
    """By table. The smallest get 0, as far as `replicate` goes: every server holds those itself."""
    sizes = list(map(whole_bytes, schema.tables))
    if replicate is None:
        budget = min(REPLICATED_BYTES, REPLICATED_SHARE * sum(sizes))
    else:
        budget = float(replicate.bytes if replicate.share is None else replicate.share * sum(sizes))
    counts = [0] * len(sizes)
    for number in sorted(range(len(sizes)), key=sizes.__getitem__):
        table, budget = schema.tables[number], budget - sizes[number]
        if budget < 0:
            most_rows = min(BUCKET_ROWS, BUCKET_BYTES // table.row_bytes)
            fewest = min(table.rows, BUCKETS_PER_NODE * nodes if nodes > 1 else 1)
            counts[number] = max(fewest, -(-table.rows // most_rows))
    return counts


def stored_row_bytes(row_bytes: int) -> int:
    """What a row takes of a node's memory. jemalloc has four sizes between two powers of two."""
    if row_bytes <= _EMBEDDED_BYTES:
        return row_bytes + _ENTRY_BYTES
    with_header = row_bytes + 6
    step = 1 << (with_header - 1).bit_length() - 3
    return with_header + -with_header % step + _ENTRY_BYTES


def bucket_bytes(table: Table, buckets: int) -> int:
    return math.ceil(table.rows * stored_row_bytes(table.row_bytes) / max(1, buckets)) + _KEY_BYTES


def routes(schema: Schema, counts: Sequence[int]) -> Array:
    """kernels.ROUTE [tables], with no filters. Buckets are numbered across all tables."""
    found = np.zeros(len(counts), PARTITION_ROUTE)
    found["buckets"], found["first"] = counts, np.cumsum(counts) - counts
    found["hashed"] = [table.hashed for table in schema.tables]
    return found


def bucket_ids(all_routes: Array, table: int, rows: int, places: Array | None, n: int) -> Int64s:
    """The ids in a table's bucket number `n`, given its index if it is hashed."""
    buckets, first = (int(all_routes[name][table]) for name in ("buckets", "first"))
    if places is None:
        return np.arange(n, rows, buckets)
    # Both kinds of bucket rise with the hash, so these ids lie in one stretch of the index, or
    # have spilled just past it.
    start, stop = (len(places) * edge // buckets for edge in (n, n + 1))
    stop += 2  # hashes have 32 bits, so both kinds of edge are rounded
    while stop - start < len(places) and places["fill"][(stop - 1) % len(places)] == index.SPILLED:
        stop += 1
    stretch = np.arange(start, min(stop, start + len(places)))
    ids = index.entries(places.take(stretch, mode="wrap"))[0]
    own: Int64s = ids[buckets_of(all_routes, np.full(len(ids), table, np.int32), ids) == first + n]
    return own
