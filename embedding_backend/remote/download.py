"""Downloading a whole table from the store, for a cache that is large enough to hold it."""

import numpy as np

from embedding_backend.base.errors import StoreError
from embedding_backend.native.memory import aligned_empty
from embedding_backend.remote.client.cluster import Cluster
from embedding_backend.remote.client.keys import SENTINEL
from embedding_backend.remote.layout.catalog import Record
from embedding_backend.remote.layout.partitions import partition_ids, partition_routes
from embedding_backend.remote.layout.placement import sentinel_value
from embedding_backend.store.base import WholeTable
from embedding_backend.store.index import index_in_memory
from embedding_backend.store.schema import Schema


def download(cluster: Cluster, record: Record, schema: Schema, number: int) -> WholeTable:
    """Read every partition of a table. Raises StoreError if any row is missing or damaged."""
    table = schema.tables[number]
    placement = record.placement
    prefix = placement.prefix(record.version)
    routes = partition_routes(schema, placement.partition_counts)
    first = int(routes["first"][number])
    rows = aligned_empty(table.rows * table.row_bytes, np.uint8).reshape(table.rows, -1)
    ids = np.empty(table.rows if table.hashed else 0, np.int64)
    count = 0
    cause = record.version.lost("rows")
    for partition in range(first, first + placement.partition_counts[number]):
        fields = cluster.fields(placement.key(prefix, partition))
        intact = fields.pop(SENTINEL, None) == sentinel_value(partition)
        sized = {*map(len, fields)} <= {8} and {*map(len, fields.values())} <= {table.row_bytes}
        if not (intact and sized and count + len(fields) <= table.rows):
            raise StoreError(cluster.describe(cause))
        found_ids = np.frombuffer(b"".join(fields), np.int64)
        values = np.frombuffer(b"".join(fields.values()), np.uint8).reshape(-1, table.row_bytes)
        if table.hashed:
            ids[count : count + len(found_ids)] = found_ids
            rows[count : count + len(found_ids)] = values
        else:
            expected = partition_ids(routes, number, table.rows, None, partition - first)
            if not np.array_equal(np.sort(found_ids), expected):
                raise StoreError(cluster.describe(cause))
            rows[found_ids] = values
        count += len(found_ids)
    if count != table.rows:
        raise StoreError(cluster.describe(cause))
    return WholeTable(rows, index_in_memory(ids) if table.hashed else None)
