"""Fetching distinct ids' rows from every node at once, and following the cluster's redirects."""

import time
from dataclasses import dataclass

import numpy as np

from embedding_backend.base.arrays import Array, Int64s
from embedding_backend.remote.client import resp
from embedding_backend.remote.client.breakers import PrimaryConnections
from embedding_backend.remote.client.cluster import MOST_REDIRECTS, NO_NODE, UNSERVED, Cluster
from embedding_backend.remote.client.keys import tags
from embedding_backend.remote.client.pipeline import (
    BUFFER_BYTES,
    NodePipeline,
    RowsToFetch,
    run_pipelines,
)


@dataclass(frozen=True)
class PartitionMap:
    """Where a version's partitions are, in the form that kernels read."""

    routes: Array  # layout.partitions.PARTITION_ROUTE [tables]
    prefix: Array  # uint8: what every partition's key starts with
    hash_slots: Array  # uint16 [partitions]


class Fetcher:
    """Fetches rows from a store, for one caller at a time.

    Nothing new is tried after `timeout` seconds, so a fault costs at most twice that.
    """

    def __init__(self, cluster: Cluster, connections: PrimaryConnections, timeout: float) -> None:
        self._cluster = cluster
        self._connections = connections
        self._timeout = timeout
        self._buffer = np.empty(BUFFER_BYTES, np.uint8)
        self.fault: str | None = None  # why the last fetch left some ids UNANSWERED

    def fetch(
        self,
        partition_map: PartitionMap,
        partitions: Int64s,
        ids: Int64s,
        sizes: Int64s,
        targets: Int64s,
    ) -> Array:
        """Copy each id's row to its target address. Returns each id's outcome, such as FOUND."""
        outcomes = np.zeros(len(ids), np.int8)
        nodes = self._cluster.slot_nodes[partition_map.hash_slots[partitions]]
        asking = np.zeros(len(ids), bool)
        pending = np.arange(len(ids))
        reconnected: set[int] = set()
        deadline = time.monotonic() + self._timeout
        self.fault = None
        for _ in range(MOST_REDIRECTS):
            order = pending[np.argsort((nodes << 32 | partitions)[pending])]
            rows = RowsToFetch(partitions[order], sizes[order], targets[order], outcomes[order])
            request, parts = resp.encode(
                partition_map.prefix,
                tags(),
                partition_map.hash_slots,
                nodes[order],
                rows.partitions,
                ids[order],
                asking[order],
            )
            pipelines = self._run_pipelines(request.data, parts.tolist(), rows, deadline)
            again = []
            for node, pipeline in pipelines.items():
                if pipeline.fault:
                    # Nothing that came with a fault is trusted.
                    rows.outcomes[pipeline.start : pipeline.stop] = resp.UNANSWERED
                # A closed connection may only have been idle too long, so it gets one more try.
                if pipeline.broken and node not in reconnected:
                    reconnected.add(node)
                    again.append(order[pipeline.start : pipeline.stop])
                    continue
                self._update_breaker(node, pipeline)
                for refused, reply in pipeline.refusals:
                    if elsewhere := self._cluster.redirect(reply, node):
                        nodes[order[refused]], asking[order[refused]] = elsewhere
                        again.append(order[refused])
                    else:
                        self.fault = self._cluster.describe(reply, node)
            outcomes[order] = rows.outcomes
            if not again:
                return outcomes
            self._connections.report_trouble()
            pending = np.concatenate(again)
            if time.monotonic() > deadline:
                break
        self.fault = self.fault or self._cluster.describe(
            "its hash slots or connections are changing"
        )
        return outcomes

    def compile(self, partition_map: PartitionMap) -> None:
        """Run the kernels on no ids, so that no real fetch times out while numba compiles them."""
        none = np.empty(0, np.int64)
        outcomes = self.fetch(partition_map, none, none, none, none)
        resp.decode(self._buffer[:0], 0, np.zeros(4, np.int64), none, none, none, outcomes)

    def _run_pipelines(
        self, request: memoryview, parts: list[list[int]], rows: RowsToFetch, deadline: float
    ) -> dict[int, NodePipeline]:
        """Send each reachable node its part of the request. Returns the pipelines by node."""
        if parts and parts[0][0] == NO_NODE:
            self.fault = self._cluster.describe(UNSERVED)
            del parts[0]
        connections = [self._connections[part[0]] for part in parts]
        for connection in connections:
            connection.start_connecting()
        pipelines: dict[int, NodePipeline] = {}
        for connection, (node, start, stop, first_byte, end_byte) in zip(
            connections, parts, strict=True
        ):
            if socket := connection.wait(deadline):
                commands = request[first_byte:end_byte]
                pipelines[node] = NodePipeline(socket, commands, rows, start, stop)
            else:
                self.fault = connection.fault or self._cluster.describe(
                    "no connection in time", node
                )
        try:
            run_pipelines(list(pipelines.values()), self._buffer, self._timeout)
        finally:  # even after Ctrl-C
            for node, pipeline in pipelines.items():
                if not pipeline.complete:
                    self._connections[node].disconnect()
        return pipelines

    def _update_breaker(self, node: int, pipeline: NodePipeline) -> None:
        if pipeline.fault:
            self._connections[node].trip(pipeline.fault)
            self.fault = self._cluster.describe(pipeline.fault, node)
        else:
            self._connections[node].succeeded()
