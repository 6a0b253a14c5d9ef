"""The partitions that tables are cut into. Each is one Valkey hash, which follows from the id.

Partitions are small, so that one transaction writes a whole partition together with its sentinel: a
partition is then either complete or absent, whatever is interrupted, evicted or lost in a failover.
It also lets the cluster move one without a long pause.
"""

import math
from collections.abc import Sequence

import numpy as np

from embedding_backend.base.arrays import Array, Int32s, Int64s, ceil_divide
from embedding_backend.cache.geometry import whole_bytes
from embedding_backend.cache.size import Size
from embedding_backend.native.hashing import mix, spread
from embedding_backend.native.jit import kernel
from embedding_backend.store import index
from embedding_backend.store.schema import Schema, Table

PARTITION_ROWS, PARTITION_BYTES = 8192, 2 << 20  # on average, at most
PARTITIONS_PER_NODE = 8  # of a smaller table, so that the planner can split it
REPLICATED_SHARE, REPLICATED_BYTES = 0.01, 256 << 20  # by default, the lesser of the two

# How a table is partitioned, as kernels see it. Partitions are numbered across all tables.
PARTITION_ROUTE = np.dtype(
    [
        ("first", "i8"),  # the number of its first partition
        ("partitions", "i8"),  # 0 if this process holds the table itself
        ("hashed", "i8"),
        ("filter_at", "i8"),
        ("filter_words", "i8"),  # 0 if this process has no filter for it
    ]
)

_ENTRY_BYTES = 44  # Valkey 9's, around a value: the id, pointers and the hash table's share
_KEY_BYTES = 256
_EMBEDDED_BYTES = 100  # a longer value is allocated by itself, and rounded up


def choose_partition_counts(schema: Schema, nodes: int, replicate: Size | None = None) -> list[int]:
    """Return how many partitions each table is cut into.

    The smallest tables get 0, as many as fit in `replicate`: every server holds those itself.
    """
    sizes = list(map(whole_bytes, schema.tables))
    if replicate is None:
        budget = min(REPLICATED_BYTES, REPLICATED_SHARE * sum(sizes))
    else:
        budget = float(replicate.bytes if replicate.share is None else replicate.share * sum(sizes))
    counts = [0] * len(sizes)
    for number in sorted(range(len(sizes)), key=sizes.__getitem__):
        table = schema.tables[number]
        budget -= sizes[number]
        if budget < 0:
            most_rows = min(PARTITION_ROWS, PARTITION_BYTES // table.row_bytes)
            fewest = min(table.rows, PARTITIONS_PER_NODE * nodes if nodes > 1 else 1)
            counts[number] = max(fewest, ceil_divide(table.rows, most_rows))
    return counts


def stored_row_bytes(row_bytes: int) -> int:
    """Estimate how much of a node's memory one row takes."""
    if row_bytes <= _EMBEDDED_BYTES:
        return row_bytes + _ENTRY_BYTES
    with_header = row_bytes + 6
    # jemalloc has four sizes between two powers of two.
    step = 1 << ((with_header - 1).bit_length() - 3)
    return ceil_divide(with_header, step) * step + _ENTRY_BYTES


def partition_bytes(table: Table, partitions: int) -> int:
    """Estimate how much of a node's memory one of a table's partitions takes."""
    return (
        math.ceil(table.rows * stored_row_bytes(table.row_bytes) / max(1, partitions)) + _KEY_BYTES
    )


def partition_routes(schema: Schema, counts: Sequence[int]) -> Array:
    """Return PARTITION_ROUTE [tables], with no filters, given each table's partition count."""
    routes = np.zeros(len(counts), PARTITION_ROUTE)
    routes["partitions"] = counts
    routes["first"] = np.cumsum(counts) - counts
    routes["hashed"] = [table.hashed for table in schema.tables]
    return routes


def partition_ids(routes: Array, table: int, rows: int, buckets: Array | None, n: int) -> Int64s:
    """Return the ids in partition `n` of a table, counting from the table's first.

    `buckets` is the table's index if it is hashed, and None if it is direct.
    """
    partitions = int(routes["partitions"][table])
    if buckets is None:
        return np.arange(n, rows, partitions)
    # Partitions and buckets both rise with the hash, so these ids lie in one stretch of the index,
    # or have spilled just past it.
    size = len(buckets)
    start = size * n // partitions
    stop = size * (n + 1) // partitions + 2  # Hashes have 32 bits, so both edges are rounded.
    while stop - start < size and buckets["fill"][(stop - 1) % size] == index.SPILLED:
        stop += 1
    stretch = np.arange(start, min(stop, start + size))
    ids, _ = index.entries(buckets.take(stretch, mode="wrap"))
    partition_of_id = partitions_of(routes, np.full(len(ids), table, np.int32), ids)
    chosen: Int64s = ids[partition_of_id == int(routes["first"][table]) + n]
    return chosen


@kernel
def partitions_of(routes: Array, tables: Int32s, ids: Int64s) -> Int64s:
    """Return each id's partition.

    Its table must have partitions, and an id of a direct table must be in the table's range.
    """
    found = np.empty(len(ids), np.int64)
    for i in range(len(ids)):
        route = routes[tables[i]]
        if route.hashed:
            found[i] = route.first + spread(mix(ids[i]), route.partitions)
        else:
            found[i] = route.first + ids[i] % route.partitions
    return found
