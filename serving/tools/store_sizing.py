"""Planning where a version's rows go in a store, and what each node then has to carry."""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from rich.filesize import decimal

from embedding_backend.base.arrays import Array, Int64s
from embedding_backend.base.errors import InputError
from embedding_backend.cache.geometry import choose_geometry
from embedding_backend.cache.size import Size
from embedding_backend.remote.client.cluster import NOBODY, UNSERVED, Cluster, Refusal
from embedding_backend.remote.client.keys import SLOTS, version_of
from embedding_backend.remote.layout import catalog
from embedding_backend.remote.layout.partitions import bucket_bytes, bucket_counts
from embedding_backend.remote.layout.placement import Placement, slot_ranges
from embedding_backend.remote.layout.planner import Demand, NoRoom, plan_shards
from embedding_backend.remote.layout.sidecars import extra_bytes
from embedding_backend.remote.load_estimate import expected_loads, replayed_loads
from embedding_backend.store.reader import LocalStore
from serving.logs.for_version import read_bags

log = logging.getLogger(__name__)

USABLE_SHARE = 0.8  # of a node's memory: the rest is for deltas, buffers and fragmentation
_COVERAGE = "cluster-require-full-coverage"
_UNLIMITED = 1 << 50


@dataclass(frozen=True)
class Nodes:
    """A store's primaries, real or imagined."""

    names: list[str]
    room: list[int] | None  # bytes that each has for the version
    owners: Int64s  # [SLOTS]: a place in those two lists


@dataclass(frozen=True)
class ExpectedTraffic:
    """What the load on a store is measured from."""

    log: Path | None
    batch: int
    cache: Size  # in front of the store

    def basis(self, store: LocalStore) -> str:
        if self.log is not None:
            return f"by the traffic in {self.log}"
        counted = any(table.counts is not None for table in store.tables)
        return "by its training counts" if counted else "taking a table's rows as equally hot"

    def demands(self, store: LocalStore, counts: Sequence[int]) -> list[Demand]:
        cache = choose_geometry(store.schema, self.cache)
        if self.log is None:
            loads = expected_loads(store, counts, cache, self.batch)
        else:
            batches = read_bags(self.log, store.folder, self.batch)
            loads = replayed_loads(store, counts, cache, batches)
        sizes = map(bucket_bytes, store.schema.tables, counts)
        return list(map(Demand, loads, sizes))


@dataclass(frozen=True)
class NodeLoads:
    """By node."""

    loads: Array  # rows asked for by one batch
    bytes: Array
    tables: list[int]  # how many have rows there


def hypothetical_nodes(count: int, memory: int | None) -> Nodes:
    names = [str(number + 1) for number in range(count)]
    return Nodes(
        names, None if memory is None else [memory] * count, np.arange(SLOTS) * count // SLOTS
    )


def cluster_nodes(cluster: Cluster, memory: int | None) -> Nodes:
    if (cluster.owners == NOBODY).any():
        raise InputError(cluster.describe(UNSERVED))
    primaries, room = cluster.primaries, []
    places = np.zeros(max(primaries) + 1, np.int64)
    places[primaries] = range(len(primaries))
    with contextlib.suppress(Refusal):  # managed services hide their settings
        (coverage,) = cluster.ask(primaries[0], ("CONFIG", "GET", _COVERAGE))
        if len(primaries) > 1 and coverage[1:] == [b"yes"]:
            cause = f"while one shard is lost, every node will refuse; set {_COVERAGE} no"
            log.warning("warning: %s", cluster.describe(cause))
    for node in primaries:
        info = cluster.info(node, "memory")
        limit = int(info.get("maxmemory", 0))
        if limit and info.get("maxmemory_policy", "").startswith("allkeys"):
            cause = "it may evict rows, and requests then fail; set maxmemory-policy noeviction"
            log.warning("warning: %s", cluster.describe(cause, node))
        limit = limit or int(info.get("total_system_memory", 0)) or _UNLIMITED
        free = max(0, int(USABLE_SHARE * limit) - int(info.get("used_memory", 0)))
        room.append(free if memory is None else memory)
    return Nodes([str(cluster.addresses[node]) for node in primaries], room, places[cluster.owners])


def plan_version(
    store: LocalStore, nodes: Nodes, traffic: ExpectedTraffic, replicate: Size | None
) -> tuple[catalog.Record, NodeLoads]:
    count = len(nodes.names)
    counts = bucket_counts(store.schema, count, replicate)
    demands, extra = traffic.demands(store, counts), extra_bytes(store, counts)
    needed = extra + sum(len(demand.loads) * demand.bucket_bytes for demand in demands)
    room = nodes.room or [needed] * count
    try:
        if needed > sum(room):
            raise NoRoom(needed - sum(room))
        shards = plan_shards(demands, [own - -(-extra * own // max(1, sum(room))) for own in room])
    except NoRoom as error:
        raise InputError(
            f"{store.folder} does not fit: it needs {decimal(needed)} in the store, {count} "
            f"node(s) have room for {decimal(sum(room))}, and {decimal(error.lacking)} is lacking. "
            "Add nodes or memory, drop an old version, or convert with a smaller --dtype"
        ) from error
    placement = Placement(counts, [slot_ranges(nodes.owners, n) for n in range(count)], shards)
    rows = sum(table.rows for table in store.schema.tables)
    record = catalog.Record(version_of(store.folder), placement, rows, needed)
    return record, burden(store, placement, demands, nodes)


def burden(
    store: LocalStore, placement: Placement, demands: Sequence[Demand], nodes: Nodes
) -> NodeLoads:
    """By the nodes' present slots, so it follows a resharding."""
    count, holders = len(nodes.names), nodes.owners[placement.slots]
    sizes = np.repeat([demand.bucket_bytes for demand in demands], placement.buckets)
    tables = np.arange(len(demands)).repeat(placement.buckets)
    spread = extra_bytes(store, placement.buckets) * np.bincount(nodes.owners) / SLOTS
    return NodeLoads(
        np.bincount(holders, np.concatenate([demand.loads for demand in demands]), count),
        (np.bincount(holders, sizes, count) + spread).astype(np.int64),
        [len(np.unique(tables[holders == node])) for node in range(count)],
    )
