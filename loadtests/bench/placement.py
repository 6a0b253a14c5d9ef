"""The planner beside round-robin and even splitting, on MLPerf's tables. No server is needed.

These tables have no skew within them, so on equal nodes the planner can only tie an even split.
"""

import itertools
from collections.abc import Iterator
from functools import cache

import numpy as np

from embedding_backend.base.arrays import Array
from embedding_backend.remote.layout.partitions import choose_partition_counts, partition_bytes
from embedding_backend.remote.layout.planner import (
    Demand,
    Shard,
    node_totals,
    plan_shards,
    split_evenly,
)
from embedding_backend.store.schema import Feature, Schema, Table
from loadtests.bench.rounds import print_markdown
from loadtests.fixtures.models import MLPERF_BAGS, MLPERF_ROWS

WIDTH = 128
ROOM, SMALL_ROOM = 128 * 10**9, 10 * 10**9  # bytes on a node


def mlperf_schema() -> Schema:
    tables = tuple(Table(f"t{n}", WIDTH, False, rows) for n, rows in enumerate(MLPERF_ROWS))
    pairs = zip(tables, MLPERF_BAGS, strict=True)
    return Schema(tables, tuple(Feature(t.name, t.name, bag=bag) for t, bag in pairs))


@cache
def contenders(nodes: int, first_room: int = ROOM) -> dict[str, tuple[Array, Array]]:
    """Return, for each way of placing, the nodes' lookups for one request row and their bytes.

    All of them replicate the same tables. The first node has `first_room` bytes.
    """
    schema = mlperf_schema()
    counts = choose_partition_counts(schema, nodes)
    demands = [
        Demand(np.full(count, bag / max(1, count)), partition_bytes(table, count))
        for table, bag, count in zip(schema.tables, MLPERF_BAGS, counts, strict=True)
    ]
    sharded = [number for number, count in enumerate(counts) if count]
    plans = {
        "round-robin": [Shard(t, 0, counts[t], turn % nodes) for turn, t in enumerate(sharded)],
        "even split": split_evenly(demands, nodes),
        "planner": plan_shards(demands, [first_room] + [ROOM] * (nodes - 1)),
    }
    return {name: node_totals(demands, shards, nodes) for name, shards in plans.items()}


def _rows() -> Iterator[tuple[object, ...]]:
    for first_room, nodes in itertools.product((ROOM, SMALL_ROOM), (3, 8)):
        label = f"{nodes}" if first_room == ROOM else f"{nodes}, one with {SMALL_ROOM / 1e9:g} GB"
        for name, (loads, sizes) in contenders(nodes, first_room).items():
            if sizes[0] > first_room:
                yield label, name, "does not fit", "", ""
            else:
                busiest = (f"{loads.max():.1f}", f"{loads.max() / loads.mean():.2f}")
                yield label, name, *busiest, f"{sizes.max() / 1e9:.1f} GB"


def main() -> None:
    busiest = ("busiest node: lookups a row", "times the mean")
    print_markdown(("nodes", "placement", *busiest, "fullest node"), _rows())


if __name__ == "__main__":
    main()
