"""One fetch: distinct ids to their rows, from every node at once, following the cluster's moves."""

import time
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from embedding_backend.arrays import Array, Int64s
from embedding_backend.store.remote import kernels
from embedding_backend.store.remote.cluster import MOST_REDIRECTS, NOBODY, Cluster
from embedding_backend.store.remote.exchange import Exchange, run
from embedding_backend.store.remote.keys import tags
from embedding_backend.store.remote.links import Links


@dataclass(frozen=True)
class Directory:
    """Where a version's buckets are, as the kernels need it."""

    routes: Array  # kernels.ROUTE [tables]
    prefix: Array  # uint8
    slots: Array  # uint16 [buckets]

    def request(self, buckets: Int64s, ids: Int64s, asking: Array) -> Array:
        commands = 1 + np.count_nonzero(buckets[1:] != buckets[:-1])
        most = commands * (kernels.COMMAND_BYTES + len(self.prefix)) + len(ids) * kernels.ID_BYTES
        out = np.empty(most, np.uint8)
        return out[: kernels.encode(self.prefix, tags(), self.slots, buckets, ids, asking, out)]


class Fetch:
    """Afterwards `outcomes` has one for each id, and `fault` says why some are UNANSWERED."""

    def __init__(
        self, directory: Directory, buckets: Int64s, ids: Int64s, sizes: Int64s, targets: Int64s
    ) -> None:
        self._directory, self._ids = directory, ids
        self._buckets, self._sizes, self._targets = buckets, sizes, targets
        self.outcomes = np.full(len(ids), kernels.UNANSWERED, np.int8)
        self.fault: str | None = None
        self._asking = np.zeros(len(ids), bool)
        self._redialled: set[int] = set()

    def run(self, cluster: Cluster, links: Links, timeout: float) -> None:
        """Nothing new is tried after `timeout` seconds, so a fault costs at most twice that."""
        self._cluster, self._links = cluster, links
        self._nodes = cluster.owners[self._directory.slots[self._buckets]]
        deadline, pending = time.monotonic() + timeout, np.arange(len(self._ids))
        for _ in range(MOST_REDIRECTS):
            again = self._ask(pending, deadline, timeout)
            if not again:
                break
            links.report_trouble()
            pending = np.concatenate(again)
            if time.monotonic() > deadline:
                break
        if again and not self.fault:
            self.fault = cluster.describe("its slots or connections are changing")

    def _ask(self, pending: Int64s, deadline: float, timeout: float) -> list[Int64s]:
        """Returns the ids that are worth another try, by their places."""
        pending = pending[np.argsort(self._nodes[pending] << 32 | self._buckets[pending])]
        nodes = self._nodes[pending]
        cuts = [0, *(np.flatnonzero(nodes[1:] != nodes[:-1]) + 1).tolist(), len(nodes)]
        parts = {int(nodes[a]): pending[a:b] for a, b in pairwise(cuts)}
        if parts.pop(NOBODY, None) is not None:
            self.fault = self._cluster.describe("no node serves some of the cluster's slots")
        for node in parts:
            self._links[node].dial()
        exchanges: dict[int, Exchange] = {}
        for node, own in parts.items():
            if link := self._links[node].wait(deadline):
                buckets = self._buckets[own]
                request = self._directory.request(buckets, self._ids[own], self._asking[own])
                rows = (self._sizes[own], self._targets[own])
                exchanges[node] = Exchange(link, request, buckets, *rows)
            else:
                self.fault = self._links[node].fault
        try:
            run(list(exchanges.values()), timeout)
        finally:  # even after Ctrl-C
            for node, exchange in exchanges.items():
                if not exchange.complete:
                    self._links[node].hang_up()
        return [again for n, e in exchanges.items() for again in self._settle(n, e, parts[n])]

    def _settle(self, node: int, exchange: Exchange, own: Int64s) -> list[Int64s]:
        link, again = self._links[node], []
        if exchange.broken and node not in self._redialled:  # it may only have been idle too long
            self._redialled.add(node)
            return [own]
        if exchange.fault:
            link.trip(exchange.fault)
            self.fault = self._cluster.describe(exchange.fault, node)
            return []
        link.succeeded()
        self.outcomes[own] = exchange.outcomes
        for refused, reply in exchange.refusals:
            if elsewhere := self._cluster.redirect(reply, node):
                self._nodes[own[refused]], self._asking[own[refused]] = elsewhere
                again.append(own[refused])
            else:
                self.fault = self._cluster.describe(reply, node)
        return again


def compile_kernels(directory: Directory) -> None:
    """So that no fetch's time runs out while numba works."""
    none = np.empty(0, np.int64)
    request = directory.request(none, none, np.empty(0, bool))
    kernels.decode(request, np.zeros(3, np.int64), none, none, none, np.empty(0, np.int8))
    kernels.buckets_of(directory.routes, np.empty(0, np.int32), none)
