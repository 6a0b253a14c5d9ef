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
CALM_SECONDS, TROUBLED_SECONDS = 2.0, 0.2  # between looks at the cluster


class Link:
    def __init__(self, cluster: Cluster, node: int) -> None:
        self._cluster, self._node = cluster, node
        self.fault: str | None = None  # why the breaker is open
        self._connection: Any = None
        self._pause, self._paused_until = FIRST_PAUSE_SECONDS, 0.0
        self._lock, self._dialling = threading.RLock(), threading.Thread()

    def dial(self) -> None:
        """Start connecting, if that is needed and due."""
        if self._connection is not None:
            return
        with self._lock:
            idle = self._connection is None and not self._dialling.is_alive()
            if idle and time.monotonic() >= self._paused_until:
                self._dialling = threading.Thread(target=self._connect, name="dial", daemon=True)
                self._dialling.start()

    def wait(self, deadline: float) -> socket.socket | None:
        """After `dial`: the socket, which does not block, or None if the breaker is open."""
        if self._connection is None and self.fault is None:
            self._dialling.join(max(0, deadline - time.monotonic()))
        with self._lock:
            if self._connection is None and self.fault is None:
                self._open(self._cluster.describe("no connection in time", self._node))
            return self._connection and self._connection._sock  # type: ignore[no-any-return]

    def succeeded(self) -> None:
        self._pause = FIRST_PAUSE_SECONDS

    def forget(self) -> None:
        """For a node that has no slots now: if it gets some again, it starts afresh."""
        with self._lock:
            self.fault, self._pause, self._paused_until = None, FIRST_PAUSE_SECONDS, 0.0

    def trip(self, cause: str) -> None:
        with self._lock:
            self.hang_up()
            self._open(self._cluster.describe(cause, self._node))
            self._paused_until = time.monotonic() + self._pause
            self._pause = min(2 * self._pause, LONGEST_PAUSE_SECONDS)

    def hang_up(self) -> None:
        """Replies may be on their way, so a connection is never used again after a fault."""
        with self._lock:
            if self._connection is not None:
                self._connection.disconnect()
            self._connection = None

    def _open(self, fault: str) -> None:
        if self.fault is None:
            log.warning("warning: %s; what needs it fails at once until it is back", fault)
        self.fault = fault

    def _connect(self) -> None:
        try:
            connection = self._cluster.connect(self._node)
        except StoreError as error:
            with self._lock:
                self._open(str(error))
            return
        connection._sock.setblocking(False)
        with self._lock:
            self._connection, self.fault = connection, None


class Links:
    """A link to each primary, kept in step with the cluster until `close`."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._links: dict[int, Link] = {}
        self._closing, self._troubled = threading.Event(), threading.Event()
        self._dial_all()
        deadline = time.monotonic() + cluster.seconds
        for node in cluster.primaries:
            self[node].wait(deadline)

    def __getitem__(self, node: int) -> Link:
        if node not in self._links:
            self._links.setdefault(node, Link(self._cluster, node))
        return self._links[node]

    @property
    def open_breakers(self) -> list[int]:
        return [node for node in self._cluster.primaries if self[node].fault]

    def start(self, after_trouble: Callable[[], None]) -> None:
        threading.Thread(target=self._keep, args=[after_trouble], name="store", daemon=True).start()

    def report_trouble(self) -> None:
        self._troubled.set()

    def close(self) -> None:
        self._closing.set()
        for link in list(self._links.values()):
            link.hang_up()

    def _dial_all(self) -> None:
        primaries = self._cluster.primaries
        for node in primaries:
            self[node].dial()
        for node in set(self._links) - set(primaries):
            self[node].forget()

    def _keep(self, after_trouble: Callable[[], None]) -> None:
        down: list[int] = []
        while not self._closing.wait(TROUBLED_SECONDS):
            was_down, down = down, self.open_breakers
            if was_down and not down:
                log.info("%s", self._cluster.describe("every primary answers again"))
            troubled = self._troubled.wait(0 if down else CALM_SECONDS)
            self._troubled.clear()
            if self._closing.is_set():
                return
            try:
                with contextlib.suppress(StoreError):  # the breakers tell of that
                    self._cluster.refresh(avoid=self.open_breakers)
                self._dial_all()
                if troubled:
                    with contextlib.suppress(StoreError):
                        after_trouble()
            except Exception:  # without this thread, a failover would never be followed
                log.exception("the store's nodes were not followed")
