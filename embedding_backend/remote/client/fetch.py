"""A fetch: distinct ids to their rows, from every node at once, following the cluster's moves."""

import time
from dataclasses import dataclass

import numpy as np

from embedding_backend.base.arrays import Array, Int64s
from embedding_backend.remote.client import resp
from embedding_backend.remote.client.breakers import Links
from embedding_backend.remote.client.cluster import MOST_REDIRECTS, NOBODY, UNSERVED, Cluster
from embedding_backend.remote.client.keys import tags
from embedding_backend.remote.client.pipeline import BUFFER_BYTES, Exchange, Wanted, run


@dataclass(frozen=True)
class Directory:
    """Where a version's buckets are, as the kernels need it."""

    routes: Array  # kernels.ROUTE [tables]
    prefix: Array  # uint8
    slots: Array  # uint16 [buckets]


class Fetcher:
    """One fetch at a time. Nothing new is tried after `timeout`, so a fault costs twice that."""

    def __init__(self, cluster: Cluster, links: Links, timeout: float) -> None:
        self._cluster, self._links, self._timeout = cluster, links, timeout
        self._buffer = np.empty(BUFFER_BYTES, np.uint8)
        self.fault: str | None = None  # why the last fetch left some ids UNANSWERED

    def fetch(
        self, directory: Directory, buckets: Int64s, ids: Int64s, sizes: Int64s, targets: Int64s
    ) -> Array:
        """Copy each row to its target. Returns each id's outcome."""
        outcomes = np.zeros(len(ids), np.int8)
        nodes, asking = self._cluster.owners[directory.slots[buckets]], np.zeros(len(ids), bool)
        pending, redialled = np.arange(len(ids)), set[int]()
        deadline, self.fault = time.monotonic() + self._timeout, None
        for _ in range(MOST_REDIRECTS):
            order = pending[np.argsort((nodes << 32 | buckets)[pending])]
            wanted = Wanted(buckets[order], sizes[order], targets[order], outcomes[order])
            request, parts = resp.encode(
                *(directory.prefix, tags(), directory.slots),
                *(nodes[order], wanted.buckets, ids[order], asking[order]),
            )
            exchanges = self._exchange(request.data, parts.tolist(), wanted, deadline)
            again = []
            for node, exchange in exchanges.items():
                if exchange.fault:
                    # Nothing that came with a fault is trusted.
                    wanted.outcomes[exchange.start : exchange.stop] = resp.UNANSWERED
                if exchange.broken and node not in redialled:  # it may only have been idle too long
                    redialled.add(node)
                    again.append(order[exchange.start : exchange.stop])
                    continue
                self._judge(node, exchange)
                for refused, reply in exchange.refusals:
                    if elsewhere := self._cluster.redirect(reply, node):
                        nodes[order[refused]], asking[order[refused]] = elsewhere
                        again.append(order[refused])
                    else:
                        self.fault = self._cluster.describe(reply, node)
            outcomes[order] = wanted.outcomes
            if not again:
                return outcomes
            self._links.report_trouble()
            pending = np.concatenate(again)
            if time.monotonic() > deadline:
                break
        self.fault = self.fault or self._cluster.describe("its slots or connections are changing")
        return outcomes

    def compile(self, directory: Directory) -> None:
        """So that no fetch's time runs out while numba works."""
        none = np.empty(0, np.int64)
        outcomes = self.fetch(directory, none, none, none, none)
        resp.decode(self._buffer[:0], 0, np.zeros(4, np.int64), none, none, none, outcomes)

    def _exchange(
        self, request: memoryview, parts: list[list[int]], wanted: Wanted, deadline: float
    ) -> dict[int, Exchange]:
        if parts and parts[0][0] == NOBODY:
            self.fault = self._cluster.describe(UNSERVED)
            del parts[0]
        links = [self._links[part[0]] for part in parts]
        for link in links:
            link.dial()
        exchanges: dict[int, Exchange] = {}
        for link, (node, start, stop, first_byte, end_byte) in zip(links, parts, strict=True):
            if socket := link.wait(deadline):
                own = request[first_byte:end_byte]
                exchanges[node] = Exchange(socket, own, wanted, start, stop)
            else:
                self.fault = link.fault or self._cluster.describe("no connection in time", node)
        try:
            run(list(exchanges.values()), self._buffer, self._timeout)
        finally:  # even after Ctrl-C
            for node, exchange in exchanges.items():
                if not exchange.complete:
                    self._links[node].hang_up()
        return exchanges

    def _judge(self, node: int, exchange: Exchange) -> None:
        if exchange.fault:
            self._links[node].trip(exchange.fault)
            self.fault = self._cluster.describe(exchange.fault, node)
        else:
            self._links[node].succeeded()
