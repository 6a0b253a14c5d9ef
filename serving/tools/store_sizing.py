"""Planning where a version's rows go in a store, and what each node then has to carry."""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from rich.filesize import decimal

from embedding_backend.base.arrays import Array, Int64s, ceil_divide
from embedding_backend.base.errors import InputError
from embedding_backend.cache.geometry import choose_geometry
from embedding_backend.cache.size import Size
from embedding_backend.remote.client.cluster import NO_NODE, UNSERVED, Cluster, Refusal
from embedding_backend.remote.client.keys import HASH_SLOTS, version_of
from embedding_backend.remote.layout import catalog
from embedding_backend.remote.layout.partitions import choose_partition_counts, partition_bytes
from embedding_backend.remote.layout.placement import Placement, hash_slot_ranges
from embedding_backend.remote.layout.planner import Demand, NoRoom, plan_shards
from embedding_backend.remote.layout.sidecars import sidecar_bytes
from embedding_backend.remote.load_estimate import expected_loads, replayed_loads
from embedding_backend.store.reader import LocalStore
from serving.logs.for_version import named_info
from serving.logs.ids import IdFormat
from serving.tools.replay import read_batches

log = logging.getLogger(__name__)

USABLE_SHARE = 0.8  # of a node's memory: the rest is for deltas, buffers and fragmentation
_COVERAGE = "cluster-require-full-coverage"
_UNLIMITED = 1 << 50


@dataclass(frozen=True)
class Nodes:
    """A store's primaries, real or hypothetical."""

    names: list[str]
    room: list[int] | None  # bytes that each has for the version
    slot_nodes: Int64s  # [HASH_SLOTS]: each hash slot's node, as a place in those lists


@dataclass(frozen=True)
class ExpectedTraffic:
    """What the load on a store is measured from."""

    log: Path | None
    batch: int
    cache: Size  # in front of the store
    id_format: IdFormat | None = None  # of the log

    def basis(self, store: LocalStore) -> str:
        """Say what the loads are estimated from, for the heading of a printed plan."""
        if self.log is not None:
            return f"by the traffic in {self.log}"
        counted = any(table.counts is not None for table in store.tables)
        basis = "by its training counts" if counted else "taking a table's rows as equally hot"
        if named_info(store.folder) is not None:  # Only a log tells how long its sequences are.
            basis += ", as if each row read one id from each table"
        return basis

    def demands(self, store: LocalStore, partition_counts: Sequence[int]) -> list[Demand]:
        """Return each table's loads and size, when it is cut into so many partitions."""
        cache = choose_geometry(store.schema, self.cache)
        if self.log is None:
            loads = expected_loads(store, partition_counts, cache, self.batch)
        else:
            batches = read_batches(self.log, store.folder, self.batch, self.id_format)
            loads = replayed_loads(store, partition_counts, cache, [b.bags for b in batches])
        sizes = map(partition_bytes, store.schema.tables, partition_counts)
        return list(map(Demand, loads, sizes))


@dataclass(frozen=True)
class NodeLoads:
    """What each node has to carry under a placement. Every field has an entry for each node."""

    loads: Array  # rows asked for by one batch
    bytes: Array
    tables: list[int]  # how many have rows there


def hypothetical_nodes(count: int, memory: int | None) -> Nodes:
    """Return `count` nodes that share the hash slots evenly, each with `memory` if it is given."""
    names = [str(number + 1) for number in range(count)]
    return Nodes(
        names,
        None if memory is None else [memory] * count,
        np.arange(HASH_SLOTS) * count // HASH_SLOTS,
    )


def cluster_nodes(cluster: Cluster, memory: int | None) -> Nodes:
    """Return a store's primaries, and warn of settings that would make requests fail.

    Each has `memory` bytes of room if that is given, and otherwise what it has free.
    """
    if (cluster.slot_nodes == NO_NODE).any():
        raise InputError(cluster.describe(UNSERVED))
    primaries = cluster.primaries
    room = []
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
        limit = limit or int(info.get("total_system_memory", 0))
        if not limit and memory is None:
            cause = "it does not say how much memory it has, so room is assumed; see --node-memory"
            log.warning("warning: %s", cluster.describe(cause, node))
        free = max(0, int(USABLE_SHARE * (limit or _UNLIMITED)) - int(info.get("used_memory", 0)))
        room.append(free if memory is None else memory)
    return Nodes(
        [str(cluster.addresses[node]) for node in primaries], room, places[cluster.slot_nodes]
    )


def plan_version(
    store: LocalStore, nodes: Nodes, traffic: ExpectedTraffic, replicate: Size | None
) -> tuple[catalog.Record, NodeLoads]:
    """Plan a version's shards. Returns the record to push, and what each node will carry."""
    count = len(nodes.names)
    partition_counts = choose_partition_counts(store.schema, count, replicate)
    demands = traffic.demands(store, partition_counts)
    sidecars = sidecar_bytes(store, partition_counts)
    needed = sidecars + sum(len(demand.loads) * demand.partition_bytes for demand in demands)
    room = nodes.room or [needed] * count
    try:
        if needed > sum(room):
            raise NoRoom(needed - sum(room))
        # Each node keeps a part of the sidecars' size free, in proportion to its room.
        for_rows = [free - ceil_divide(sidecars * free, max(1, sum(room))) for free in room]
        shards = plan_shards(demands, for_rows)
    except NoRoom as error:
        raise InputError(
            f"{store.folder} does not fit: it needs {decimal(needed)} in the store, {count} "
            f"node(s) have room for {decimal(sum(room))}, and {decimal(error.lacking)} is lacking. "
            "Add nodes or memory, drop an old version, or convert with a smaller --dtype"
        ) from error
    placement = Placement(
        partition_counts, [hash_slot_ranges(nodes.slot_nodes, n) for n in range(count)], shards
    )
    rows = sum(table.rows for table in store.schema.tables)
    record = catalog.Record(
        version_of(store.folder), placement, rows, needed, complete=False, files={}
    )
    return record, node_loads(store, placement, demands, nodes)


def node_loads(
    store: LocalStore, placement: Placement, demands: Sequence[Demand], nodes: Nodes
) -> NodeLoads:
    """Add up each node's load and bytes, by the hash slots that it has now.

    So after a resharding, this describes the cluster as it is and not as it was planned.
    """
    count = len(nodes.names)
    node_of_partition = nodes.slot_nodes[placement.hash_slots]
    sizes = np.repeat([demand.partition_bytes for demand in demands], placement.partition_counts)
    tables = np.arange(len(demands)).repeat(placement.partition_counts)
    sidecar_total = sidecar_bytes(store, placement.partition_counts)
    sidecars = sidecar_total * np.bincount(nodes.slot_nodes) / HASH_SLOTS  # spread by hash slot
    return NodeLoads(
        np.bincount(node_of_partition, np.concatenate([demand.loads for demand in demands]), count),
        (np.bincount(node_of_partition, sizes, count) + sidecars).astype(np.int64),
        [len(np.unique(tables[node_of_partition == node])) for node in range(count)],
    )
