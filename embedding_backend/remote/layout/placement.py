"""A plan carried out: the slot, and so the key, of each bucket.

Slots are chosen once, among those that the planned node has at the time. Afterwards only slots
count, so the cluster may move them as it likes.
"""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from embedding_backend.base.arrays import Array, Int64s
from embedding_backend.remote.client.keys import StoredVersion, tags
from embedding_backend.remote.layout.planner import Shard

_GOLDEN = 0x9E3779B9  # its multiples spread evenly, so a moved range of slots takes its share


@dataclass(frozen=True)
class Placement:
    buckets: list[int]  # by table; 0 for one that is replicated into each server
    ranges: list[list[list[int]]]  # by node: each first and last slot
    shards: list[Shard]

    @cached_property
    def slots(self) -> Array:
        """uint16 [all buckets]."""
        own = [np.concatenate([np.arange(a, b + 1) for a, b in node]) for node in self.ranges]
        firsts = np.cumsum([0, *self.buckets])
        slots = np.zeros(firsts[-1], np.uint16)
        for table, start, stop, node in self.shards:
            numbers = firsts[table] + np.arange(start, stop)
            slots[numbers] = own[node][(numbers * _GOLDEN % (1 << 32) * len(own[node])) >> 32]
        return slots

    def prefix(self, version: StoredVersion) -> bytes:
        """It names the cut, so that a key holds the same rows under any plan that uses it."""
        cut = hashlib.sha256(",".join(map(str, self.buckets)).encode()).hexdigest()[:8]
        return version.key(f"{cut}:")

    def key(self, prefix: bytes, bucket: int) -> bytes:
        """`kernels.encode` spells keys the same way."""
        return b"%s{%s}%08x" % (prefix, tags()[self.slots[bucket]].tobytes(), bucket)


def slot_ranges(owners: Int64s, node: int) -> list[list[int]]:
    edges = np.flatnonzero(np.diff(owners == node, prepend=False, append=False)).reshape(-1, 2)
    return [[start, stop - 1] for start, stop in edges.tolist()]


def sentinel_value(bucket: int) -> bytes:
    """A bucket's own number, so that a reply cannot be taken for another bucket's."""
    return bucket.to_bytes(4, "little")
