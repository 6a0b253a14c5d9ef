"""A plan's placement: the hash slot, and so the key, of each partition.

Hash slots are chosen once, among those that the planned node has at the time. Afterwards only the
hash slots count, so the cluster may move them as it likes.
"""

import hashlib
from functools import cached_property

import msgspec
import numpy as np

from embedding_backend.base.arrays import Array, Int64s
from embedding_backend.remote.client.keys import StoredVersion, tags
from embedding_backend.remote.layout.planner import Shard

_GOLDEN = 0x9E3779B9  # its multiples spread evenly, so a moved range of hash slots takes its share


class Placement(msgspec.Struct, frozen=True, dict=True):  # `dict` is for the cached property.
    """A plan's shards, and the hash slots that each node had when it was made.

    It is stored as JSON within the version's record.
    """

    # By table; 0 for one that is replicated into each server.
    partition_counts: list[int] = msgspec.field(name="buckets")
    ranges: list[list[list[int]]]  # by node: the first and last hash slot of each of its ranges
    shards: list[Shard]

    @cached_property
    def hash_slots(self) -> Array:
        """The hash slot of each partition of every table, as uint16."""
        by_node = [
            np.concatenate([np.arange(first, last + 1) for first, last in ranges])
            for ranges in self.ranges
        ]
        first_partitions = np.cumsum([0, *self.partition_counts])
        hash_slots = np.zeros(first_partitions[-1], np.uint16)
        for shard in self.shards:
            partitions = first_partitions[shard.table] + np.arange(shard.start, shard.stop)
            choices = by_node[shard.node]
            scattered = (partitions * _GOLDEN) % (1 << 32)
            hash_slots[partitions] = choices[(scattered * len(choices)) >> 32]
        return hash_slots

    def prefix(self, version: StoredVersion) -> bytes:
        """Return what the key of every partition starts with.

        It has a digest of the partition counts, so a key holds the same rows under any plan that
        uses it.
        """
        counts = ",".join(map(str, self.partition_counts))
        digest = hashlib.sha256(counts.encode()).hexdigest()[:8]
        return version.key(f"{digest}:")

    def key(self, prefix: bytes, partition: int) -> bytes:
        """Return a partition's key. `resp.encode` must write the same bytes."""
        return b"%s{%s}%08x" % (prefix, tags()[self.hash_slots[partition]].tobytes(), partition)


def hash_slot_ranges(slot_nodes: Int64s, node: int) -> list[list[int]]:
    """Return the first and last hash slot of each range that a node has."""
    edges = np.flatnonzero(np.diff(slot_nodes == node, prepend=False, append=False)).reshape(-1, 2)
    return [[start, stop - 1] for start, stop in edges.tolist()]


def sentinel_value(partition: int) -> bytes:
    """Return what a partition's sentinel holds.

    It is the partition's own number, so that a reply cannot be taken for another partition's.
    """
    return partition.to_bytes(4, "little")
