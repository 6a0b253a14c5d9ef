"""The connections that fetches use, each behind a circuit breaker.

Only other threads connect, resolve names or ask about the cluster, so none of that can hold a
batch for longer than it chooses to wait. While a node's breaker is open, no batch waits for it.
"""

import contextlib
import logging
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from embedding_backend.base.errors import StoreError
from embedding_backend.remote.client.cluster import Cluster

log = logging.getLogger(__name__)

# A breaker stays open for a pause, which doubles until a fetch succeeds, and then until the node
# answers on a new connection.
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.25, 4.0
HEALTHY_SECONDS, TROUBLED_SECONDS = 2.0, 0.2  # between refreshes of the cluster's map


class NodeConnection:
    """The connection that fetches use to one node, behind a circuit breaker."""

    def __init__(self, cluster: Cluster, node: int) -> None:
        self._cluster, self._node = cluster, node
        self.fault: str | None = None  # why the breaker is open
        self._connection: Any = None
        self._pause = FIRST_PAUSE_SECONDS
        self._paused_until = 0.0
        self._lock = threading.RLock()
        self._connecting = threading.Thread()

    def start_connecting(self) -> None:
        """Start connecting in another thread, unless that is needless or the pause is not over."""
        if self._connection is not None:
            return
        with self._lock:
            idle = self._connection is None and not self._connecting.is_alive()
            if idle and time.monotonic() >= self._paused_until:
                self._connecting = threading.Thread(
                    target=self._connect, name="connect", daemon=True
                )
                self._connecting.start()

    def wait(self, deadline: float) -> socket.socket | None:
        """Wait until `deadline` for the connection, after `start_connecting`.

        Returns its socket, which does not block, or None if the breaker is open.
        """
        if self._connection is None and self.fault is None:
            self._connecting.join(max(0, deadline - time.monotonic()))
        with self._lock:
            if self._connection is None and self.fault is None:
                self._open_breaker(self._cluster.describe("no connection in time", self._node))
            return None if self._connection is None else self._connection._sock

    def succeeded(self) -> None:
        self._pause = FIRST_PAUSE_SECONDS

    def reset(self) -> None:
        """Close the breaker of a node that has no hash slots, in case it gets some again."""
        with self._lock:
            self.fault = None
            self._pause = FIRST_PAUSE_SECONDS
            self._paused_until = 0.0

    def trip(self, cause: str) -> None:
        """Disconnect after a failed fetch, and open the breaker for a pause."""
        with self._lock:
            self.disconnect()
            self._open_breaker(self._cluster.describe(cause, self._node))
            self._paused_until = time.monotonic() + self._pause
            self._pause = min(2 * self._pause, LONGEST_PAUSE_SECONDS)

    def disconnect(self) -> None:
        """Close the connection. After a fault it cannot be reused, since replies may still come."""
        with self._lock:
            if self._connection is not None:
                self._connection.disconnect()
            self._connection = None

    def _open_breaker(self, fault: str) -> None:
        if self.fault is None:
            log.warning("warning: %s; what needs it fails at once until it is back", fault)
        self.fault = fault

    def _connect(self) -> None:
        try:
            connection = self._cluster.connect(self._node)
        except StoreError as error:
            with self._lock:
                self._open_breaker(str(error))
            return
        connection._sock.setblocking(False)
        with self._lock:
            self._connection = connection
            self.fault = None


class PrimaryConnections:
    """A connection to each primary, by node, kept in step with the cluster until `close`."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._connections: dict[int, NodeConnection] = {}
        self._closing, self._troubled = threading.Event(), threading.Event()
        self._connect_all()
        deadline = time.monotonic() + cluster.seconds
        for node in cluster.primaries:
            self[node].wait(deadline)

    def __getitem__(self, node: int) -> NodeConnection:
        if node not in self._connections:
            self._connections.setdefault(node, NodeConnection(self._cluster, node))
        return self._connections[node]

    @property
    def open_breakers(self) -> list[int]:
        """The primaries whose breakers are open."""
        return [node for node in self._cluster.primaries if self[node].fault]

    def start(self, after_trouble: Callable[[], None]) -> None:
        """Start the thread that follows the cluster. It calls `after_trouble` after each report."""
        threading.Thread(
            target=self._monitor, args=[after_trouble], name="store", daemon=True
        ).start()

    def report_trouble(self) -> None:
        """Have that thread refresh the cluster's map soon, since a fetch did not go smoothly."""
        self._troubled.set()

    def close(self) -> None:
        self._closing.set()
        for connection in list(self._connections.values()):
            connection.disconnect()

    def _connect_all(self) -> None:
        primaries = self._cluster.primaries
        for node in primaries:
            self[node].start_connecting()
        for node in set(self._connections) - set(primaries):
            self[node].reset()

    def _monitor(self, after_trouble: Callable[[], None]) -> None:
        down: list[int] = []
        while not self._closing.wait(TROUBLED_SECONDS):
            was_down, down = down, self.open_breakers
            if was_down and not down:
                log.info("%s", self._cluster.describe("every primary answers again"))
            troubled = self._troubled.wait(0 if down else HEALTHY_SECONDS)
            self._troubled.clear()
            if self._closing.is_set():
                return
            try:
                with contextlib.suppress(StoreError):  # the breakers tell of that
                    self._cluster.refresh(avoid=self.open_breakers)
                self._connect_all()
                if troubled:
                    with contextlib.suppress(StoreError):
                        after_trouble()
            except Exception:  # without this thread, a failover would never be followed
                log.exception("the store's nodes were not followed")
