"""A whole table out of the store, for a cache that is large enough to hold it."""

import numpy as np

from embedding_backend.base.errors import StoreError
from embedding_backend.native.memory import aligned_empty
from embedding_backend.remote.client.cluster import Cluster
from embedding_backend.remote.client.keys import SENTINEL
from embedding_backend.remote.layout.catalog import Record
from embedding_backend.remote.layout.partitions import bucket_ids, routes
from embedding_backend.remote.layout.placement import sentinel_value
from embedding_backend.store.base import WholeTable
from embedding_backend.store.index import index_in_memory
from embedding_backend.store.schema import Schema


def download(cluster: Cluster, record: Record, schema: Schema, number: int) -> WholeTable:
    table, placement = schema.tables[number], record.placement
    prefix, cut = placement.prefix(record.version), routes(schema, placement.buckets)
    first = int(cut["first"][number])
    rows = aligned_empty(table.rows * table.row_bytes, np.uint8).reshape(table.rows, -1)
    ids, count = np.empty(table.rows * table.hashed, np.int64), 0
    cause = record.version.lost("rows")
    for bucket in range(first, first + placement.buckets[number]):
        fields = cluster.fields(placement.key(prefix, bucket))
        intact = fields.pop(SENTINEL, None) == sentinel_value(bucket)
        sized = {*map(len, fields)} <= {8} and {*map(len, fields.values())} <= {table.row_bytes}
        if not (intact and sized and count + len(fields) <= table.rows):
            raise StoreError(cluster.describe(cause))
        own = np.frombuffer(b"".join(fields), np.int64)
        values = np.frombuffer(b"".join(fields.values()), np.uint8).reshape(-1, table.row_bytes)
        if table.hashed:
            ids[count : count + len(own)], rows[count : count + len(own)] = own, values
        elif np.array_equal(
            np.sort(own), bucket_ids(cut, number, table.rows, None, bucket - first)
        ):
            rows[own] = values
        else:
            raise StoreError(cluster.describe(cause))
        count += len(own)
    if count != table.rows:
        raise StoreError(cluster.describe(cause))
    return WholeTable(rows, index_in_memory(ids) if table.hashed else None)
