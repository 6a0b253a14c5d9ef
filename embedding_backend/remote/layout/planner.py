"""The sharding planner: which node holds which of a table's buckets.

As in HugeCTR's, the hottest shard is split again and again, the shards are placed afresh, hottest
first, each on the least-loaded node that has room, and the best plan seen is kept; splitting every
table evenly is the first. Unlike there, a shard is a run of buckets whose loads were measured, and
is cut where its load is halved, so skew within a table counts too.
"""

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from embedding_backend.base.arrays import Array
from embedding_backend.base.errors import InputError

TIE = 0.01  # of plans whose busiest nodes are this close, the one with the evenest memory wins
FINEST_SHARE = 1 / 64  # of a node's mean load: a shard below it is not worth splitting
GROWTH = 1.1  # of the number of shards, between two placements
SPARE = 1.1  # plans are also tried in which no node takes over this much of its share of the bytes


@dataclass(frozen=True)
class Demand:
    """One table. With no buckets, it is not in the store."""

    loads: Array  # float64 [buckets]
    bucket_bytes: int


class Shard(NamedTuple):
    table: int
    start: int  # a bucket
    stop: int
    node: int = -1


class NoRoom(InputError):
    def __init__(self, lacking: int) -> None:
        super().__init__(f"the nodes lack {lacking:,} bytes")
        self.lacking = lacking


def plan_shards(demands: Sequence[Demand], room: Sequence[int]) -> list[Shard]:
    """`room` is each node's, in bytes. Every bucket is in exactly one of the shards."""
    search = _Search(demands)
    needed = sum(len(demand.loads) * demand.bucket_bytes for demand in demands)
    if needed > sum(room):
        raise NoRoom(needed - sum(room))
    modest = [min(own, math.ceil(SPARE * needed * own / max(1, sum(room)))) for own in room]
    plans, lacking = [split_evenly(demands, len(room))], needed
    for shards, limits in itertools.product(search.splittings(len(room)), (modest, room)):
        placed, left_over = search.place(shards, limits)
        plans += [placed] * (not left_over)
        lacking = min(lacking, left_over)
    scored = []
    for plan in plans:
        loads, sizes = node_totals(demands, plan, len(room))
        if (sizes <= room).all():
            scored.append((loads.max(), (sizes / np.maximum(1, room)).max(), plan))
    if not scored:
        raise NoRoom(lacking)
    least = min(load for load, _, _ in scored)
    close = [(full, len(plan), plan) for load, full, plan in scored if load <= least * (1 + TIE)]
    return sorted(min(close)[2])


def split_evenly(demands: Sequence[Demand], nodes: int) -> list[Shard]:
    """Every table over every node. Tables start on different ones, so that remainders even out."""
    shards = []
    for table, demand in enumerate(demands):
        cuts = [len(demand.loads) * part // nodes for part in range(nodes + 1)]
        for part, (start, stop) in enumerate(itertools.pairwise(cuts)):
            shards += [Shard(table, start, stop, (table + part) % nodes)] * (start < stop)
    return shards


def node_totals(
    demands: Sequence[Demand], shards: Sequence[Shard], nodes: int
) -> tuple[Array, Array]:
    """Each node's load, and its bytes."""
    loads, sizes = np.zeros(nodes), np.zeros(nodes, np.int64)
    for table, start, stop, node in shards:
        loads[node] += demands[table].loads[start:stop].sum()
        sizes[node] += (stop - start) * demands[table].bucket_bytes
    return loads, sizes


class _Search:
    def __init__(self, demands: Sequence[Demand]) -> None:
        self._demands = demands
        self._before = [np.concatenate([[0], demand.loads.cumsum()]) for demand in demands]

    def splittings(self, nodes: int) -> Iterator[list[Shard]]:
        """Whole tables, and then ever more shards."""
        whole = [Shard(n, 0, len(d.loads)) for n, d in enumerate(self._demands) if len(d.loads)]
        finest = FINEST_SHARE * sum(map(self._load, whole)) / nodes
        waiting, due = sorted(map(self._entry, whole)), 0.0
        single: list[Shard] = []  # buckets, which cannot be split
        while True:
            last = not waiting or -waiting[0][0] <= finest or nodes == 1
            if last or len(waiting) + len(single) >= due:
                yield single + [shard for *_, shard in waiting]
                due = GROWTH * (len(waiting) + len(single))
            if last:
                return
            shard = heapq.heappop(waiting)[-1]
            if shard.stop - shard.start == 1:
                single.append(shard)
                continue
            before = self._before[shard.table]
            middle = int(before.searchsorted((before[shard.start] + before[shard.stop]) / 2))
            for half in _cut(shard, min(max(middle, shard.start + 1), shard.stop - 1)):
                heapq.heappush(waiting, self._entry(half))

    def place(self, shards: Sequence[Shard], room: Sequence[int]) -> tuple[list[Shard], int]:
        """The shards that found a node, and the bytes that found none."""
        waiting, placed, left_over = sorted(map(self._entry, shards)), [], 0
        loads, free = np.zeros(len(room)), np.array(room, np.int64)
        while waiting:
            shard = heapq.heappop(waiting)[-1]
            size = self._bytes(shard)
            if len(roomy := np.flatnonzero(free >= size)):
                node = int(roomy[np.lexsort((-free[roomy], loads[roomy]))[0]])
                loads[node] += self._load(shard)
                free[node] -= size
                placed.append(shard._replace(node=node))
            elif free.max() < self._demands[shard.table].bucket_bytes:
                left_over += size
            else:
                for half in _cut(shard, (shard.start + shard.stop) // 2):
                    heapq.heappush(waiting, self._entry(half))
        return placed, left_over

    def _entry(self, shard: Shard) -> tuple[float, int, Shard]:
        return -self._load(shard), -self._bytes(shard), shard

    def _load(self, shard: Shard) -> float:
        before = self._before[shard.table]
        return float(before[shard.stop] - before[shard.start])

    def _bytes(self, shard: Shard) -> int:
        return (shard.stop - shard.start) * self._demands[shard.table].bucket_bytes


def _cut(shard: Shard, at: int) -> tuple[Shard, Shard]:
    return shard._replace(stop=at), shard._replace(start=at)
