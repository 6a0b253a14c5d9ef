"""The sharding planner, which chooses the node that holds each of a table's partitions.

As in HugeCTR's, the hottest shard is split again and again, the shards are placed afresh, hottest
first, each on the least-loaded node that has room, and the best plan seen is kept; splitting every
table evenly is the first. Unlike there, a shard is a run of partitions whose loads were measured,
and is cut where its load is halved, so skew within a table counts too.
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
    """What one table asks of the store. A table with no partitions is not in the store."""

    loads: Array  # float64 [partitions]: the rows that a batch asks of each
    partition_bytes: int


class Shard(NamedTuple):
    """A run of one table's partitions, on one node. It is a tuple, and so a list in JSON."""

    table: int
    start: int  # counting from the table's first partition
    stop: int
    node: int = -1  # until it is placed


class NoRoom(InputError):
    """The nodes cannot hold the partitions, and would need `lacking` more bytes."""

    def __init__(self, lacking: int) -> None:
        super().__init__(f"the nodes lack {lacking:,} bytes")
        self.lacking = lacking


@dataclass(frozen=True)
class _Candidate:
    """A plan that fits, and what it is judged by."""

    shards: list[Shard]
    busiest: float  # the highest load on a node
    fullest: float  # the highest share of a node's room


def plan_shards(demands: Sequence[Demand], room: Sequence[int]) -> list[Shard]:
    """Place every partition in exactly one shard, so that the busiest node is least busy.

    `room` is each node's, in bytes. Raises NoRoom if no plan fits.
    """
    search = _Search(demands)
    needed = sum(len(demand.loads) * demand.partition_bytes for demand in demands)
    if needed > sum(room):
        raise NoRoom(needed - sum(room))
    fair_room = [min(free, math.ceil(SPARE * needed * free / max(1, sum(room)))) for free in room]
    plans = [split_evenly(demands, len(room))]
    lacking = needed
    for shards, limits in itertools.product(search.splittings(len(room)), (fair_room, room)):
        placed, left_over = search.place(shards, limits)
        if not left_over:
            plans.append(placed)
        lacking = min(lacking, left_over)
    candidates = []
    for plan in plans:
        loads, sizes = node_totals(demands, plan, len(room))
        if (sizes <= room).all():
            candidates.append(_Candidate(plan, loads.max(), (sizes / np.maximum(1, room)).max()))
    if not candidates:
        raise NoRoom(lacking)
    least = min(candidate.busiest for candidate in candidates)
    tied = [candidate for candidate in candidates if candidate.busiest <= least * (1 + TIE)]
    best = min(tied, key=lambda each: (each.fullest, len(each.shards), each.shards))
    return sorted(best.shards)


def split_evenly(demands: Sequence[Demand], nodes: int) -> list[Shard]:
    """Return the plan that spreads every table over every node.

    Tables start on different nodes, so that the remainders even out.
    """
    shards = []
    for table, demand in enumerate(demands):
        cuts = [len(demand.loads) * part // nodes for part in range(nodes + 1)]
        for part, (start, stop) in enumerate(itertools.pairwise(cuts)):
            if start < stop:
                shards.append(Shard(table, start, stop, (table + part) % nodes))
    return shards


def node_totals(
    demands: Sequence[Demand], shards: Sequence[Shard], nodes: int
) -> tuple[Array, Array]:
    """Return each node's load, and each node's bytes, under a plan."""
    loads, sizes = np.zeros(nodes), np.zeros(nodes, np.int64)
    for table, start, stop, node in shards:
        loads[node] += demands[table].loads[start:stop].sum()
        sizes[node] += (stop - start) * demands[table].partition_bytes
    return loads, sizes


class _Search:
    """The two steps of the search: splitting tables into shards, and placing those on nodes."""

    def __init__(self, demands: Sequence[Demand]) -> None:
        self._demands = demands
        self._cumulative_loads = [
            np.concatenate([[0], demand.loads.cumsum()]) for demand in demands
        ]

    def splittings(self, nodes: int) -> Iterator[list[Shard]]:
        """Yield ways to cut the tables: first whole tables, and then ever more shards."""
        whole = [Shard(n, 0, len(d.loads)) for n, d in enumerate(self._demands) if len(d.loads)]
        finest = FINEST_SHARE * sum(map(self._load, whole)) / nodes
        waiting = sorted(map(self._entry, whole))
        next_count = 0.0  # the number of shards at which the next splitting is given
        single: list[Shard] = []  # shards of one partition, which cannot be split
        while True:
            last = not waiting or -waiting[0][0] <= finest or nodes == 1
            if last or len(waiting) + len(single) >= next_count:
                yield single + [shard for *_, shard in waiting]
                next_count = GROWTH * (len(waiting) + len(single))
            if last:
                return
            shard = heapq.heappop(waiting)[-1]
            if shard.stop - shard.start == 1:
                single.append(shard)
                continue
            cumulative = self._cumulative_loads[shard.table]
            middle = int(
                cumulative.searchsorted((cumulative[shard.start] + cumulative[shard.stop]) / 2)
            )
            for half in _cut(shard, min(max(middle, shard.start + 1), shard.stop - 1)):
                heapq.heappush(waiting, self._entry(half))

    def place(self, shards: Sequence[Shard], room: Sequence[int]) -> tuple[list[Shard], int]:
        """Place shards, hottest first, halving any that no node has room for.

        Returns the shards that found a node, and the bytes that found none.
        """
        waiting = sorted(map(self._entry, shards))
        placed = []
        left_over = 0
        loads, free = np.zeros(len(room)), np.array(room, np.int64)
        while waiting:
            shard = heapq.heappop(waiting)[-1]
            size = self._bytes(shard)
            with_room = np.flatnonzero(free >= size)
            if len(with_room):  # Take the least loaded of them, and of equals the emptiest.
                node = int(with_room[np.lexsort((-free[with_room], loads[with_room]))[0]])
                loads[node] += self._load(shard)
                free[node] -= size
                placed.append(shard._replace(node=node))
            elif free.max() < self._demands[shard.table].partition_bytes:
                left_over += size
            else:
                for half in _cut(shard, (shard.start + shard.stop) // 2):
                    heapq.heappush(waiting, self._entry(half))
        return placed, left_over

    def _entry(self, shard: Shard) -> tuple[float, int, Shard]:
        """Return a shard's entry in a heap that gives the hottest first, and then the largest."""
        return -self._load(shard), -self._bytes(shard), shard

    def _load(self, shard: Shard) -> float:
        cumulative = self._cumulative_loads[shard.table]
        return float(cumulative[shard.stop] - cumulative[shard.start])

    def _bytes(self, shard: Shard) -> int:
        return (shard.stop - shard.start) * self._demands[shard.table].partition_bytes


def _cut(shard: Shard, at: int) -> tuple[Shard, Shard]:
    return shard._replace(stop=at), shard._replace(start=at)
