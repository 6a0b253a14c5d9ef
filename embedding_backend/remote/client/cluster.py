"""A store's nodes, which of them has each hash slot, and commands that are routed by that.

A single server, or a proxy that hides a cluster, is treated as a cluster in which it has every
hash slot.

valkey-py makes each connection. Its cluster client is not used: fetches need this map as an array
anyway, and that client cannot be told to check a certificate's host name.
"""

import contextlib
import math
import random
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from embedding_backend.base.errors import Error, InputError, StoreError
from embedding_backend.remote.client.keys import CATALOG, HASH_SLOTS, hash_slot_of
from embedding_backend.remote.client.shards import as_slot_ranges
from embedding_backend.remote.client.url import PASSWORD, Address, StoreUrl

try:
    import valkey
except ImportError as missing:
    raise Error("a remote store needs the valkey extra: pip install '.[valkey]'") from missing

NO_NODE = -1  # in `Cluster.slot_nodes`, for a hash slot that no node serves
TOOL_SECONDS = 30  # for one command, when no request is waiting
MOST_REDIRECTS = 4
UNSERVED = "no node serves some of the cluster's hash slots"

Command = Sequence[bytes | str | int]
_Send = Callable[[int, Sequence[Command]], Any]  # to a node, after any ASKING that it needs

_AVOIDED_SECONDS = 10  # a node that failed is asked about the cluster last
_MOST_ASKED = 3  # in one refresh, since each may cost a timeout
_CONNECT_SECONDS = 5
_NO_CLUSTER = "cluster support disabled"
_PROBES = 64  # keys, in scattered hash slots, that a node must serve to be taken as the only one


class Refusal(StoreError):
    """A node answered with an error, which `reply` holds."""

    def __init__(self, message: str, reply: str) -> None:
        super().__init__(message)
        self.reply = reply


class Cluster:
    """A client of a Valkey cluster or a single server.

    Threads may share it, and each has its own connections. Nodes are numbered as they are met:
    `addresses` only grows, and `slot_nodes` holds the number of each hash slot's primary.
    """

    def __init__(
        self, url: StoreUrl, seconds: float = TOOL_SECONDS, name: str = "ctrserve"
    ) -> None:
        self.url = url
        self.seconds = seconds  # the timeout of one command
        self._name = name
        self.addresses: list[Address] = []
        self.slot_nodes = np.full(HASH_SLOTS, NO_NODE, np.int64)
        self._members: set[int] = set()  # replicas too
        self._failed_at: dict[int, float] = {}
        self._single = False
        self._refuses_slots = False  # whether the map comes from CLUSTER SHARDS
        self._per_thread = threading.local()  # its connections, by node
        self._opened: weakref.WeakSet[Any] = weakref.WeakSet()  # every thread's connections
        self._numbering = threading.Lock()
        self.refresh()

    @property
    def primaries(self) -> list[int]:
        """The numbers of the primaries, in the order of their first hash slots."""
        nodes, firsts = np.unique(self.slot_nodes, return_index=True)
        return [node for node in nodes[firsts.argsort()].tolist() if node != NO_NODE]

    def describe(self, cause: str, node: int = NO_NODE) -> str:
        """Make a message that names the store, and the node, and that holds no password."""
        if self.url.password:  # a server that does not know a command repeats its arguments
            cause = cause.replace(f"'{self.url.password}'", "[password]")
        where = "" if node == NO_NODE or self._single else f", node {self.addresses[node]}"
        return f"the store {self.url}{where}: {cause}"

    def refresh(self, avoid: Collection[int] = ()) -> None:
        """Learn each hash slot's primary from any node that answers, asking `avoid` last."""
        if self._single:
            return None
        known = list(self._members | {self._number(seed) for seed in self.url.seeds})
        random.shuffle(known)  # so that a node which is cut off from the others is not always asked
        since = time.monotonic() - _AVOIDED_SECONDS
        known.sort(key=lambda node: node in avoid or self._failed_at.get(node, -math.inf) > since)
        faults = []
        if self._members:  # Until the cluster is known, every seed is tried.
            known = known[:_MOST_ASKED]
        for node in known:
            try:
                return self._learn_from(node)
            except StoreError as fault:
                faults.append(fault)
        raise faults[0]

    def redirect(self, reply: str, origin: int) -> tuple[int, bool] | None:
        """Follow a MOVED or ASK error from the node `origin`; any other error gives None.

        Returns the node to go to, and whether ASKING must be sent there first.
        """
        kind, _, rest = reply.partition(" ")
        if kind not in ("MOVED", "ASK"):
            return None
        hash_slot, _, target = rest.partition(" ")
        host, _, port = target.rpartition(":")
        node = self._announced_node(host, int(port), origin)
        if kind == "MOVED":
            self.slot_nodes[int(hash_slot)] = node
        return node, kind == "ASK"

    def call(self, *command: bytes | str | int) -> Any:
        """Run a command whose second word is its one key. It may be sent twice."""
        return self._route(command, lambda node, asking: self.ask(node, *asking, command)[-1])

    def call_atomically(self, commands: Sequence[Command]) -> bool:
        """Run commands that have the same key as one transaction, which may be sent twice.

        Returns False, having run none of them, if the node refuses transactions.
        """

        def send(node: int, asking: Sequence[Command]) -> bool:
            # Each step waits for the one before. In one pipeline, a refused MULTI would leave the
            # commands to run singly, and a command that a proxy refused would just be left out.
            if asking:
                self.ask(node, *asking)
            try:
                self.ask(node, ("MULTI",))
            except Refusal:
                return False
            try:
                self.ask(node, *commands)
            except Refusal:
                self.ask(node, ("DISCARD",))
                raise
            self.ask(node, ("EXEC",))
            return True

        return bool(self._route(commands[0], send))

    def call_each(self, commands: Sequence[Command]) -> list[Any]:
        """Run commands as `call` does, in one pipeline for each node.

        Requests and replies should be small.
        """
        replies: list[Any] = [None] * len(commands)
        keys = [command[1] for command in commands]
        nodes = self.slot_nodes[[hash_slot_of(key) for key in keys if isinstance(key, bytes)]]
        for node in np.unique(nodes).tolist():
            positions = np.flatnonzero(nodes == node).tolist()
            try:
                answers = self.ask(node, *(commands[n] for n in positions))
            except StoreError:
                answers = [self.call(*commands[n]) for n in positions]
            for n, answer in zip(positions, answers, strict=True):
                replies[n] = answer
        return replies

    def fields(self, key: bytes) -> dict[bytes, bytes]:
        """Return all the fields and values of a hash."""
        flat = self.call("HGETALL", key)
        return dict(zip(flat[::2], flat[1::2], strict=True))

    def ask(self, node: int, *commands: Command) -> list[Any]:
        """Send commands to one node, with no redirection, and return its replies."""
        if node == NO_NODE:
            raise StoreError(self.describe(UNSERVED))
        connections = vars(self._per_thread)
        replies = []
        connection = connections.pop(str(node), None) or self.connect(node)
        with self._as_store_errors(node):
            connection.send_packed_command(connection.pack_commands(commands))
            for _ in commands:
                try:
                    replies.append(connection.read_response())
                except valkey.ResponseError as error:  # the later replies must still be read
                    replies.append(error)
            connections[str(node)] = connection  # after any other fault, the next is a new one
            if errors := [reply for reply in replies if isinstance(reply, Exception)]:
                raise errors[0]
        return replies

    def info(self, node: int, section: str) -> dict[str, str]:
        """Return one section of a node's INFO, which is empty if the node keeps it to itself."""
        try:
            lines = self.ask(node, ("INFO", section))[0].decode(errors="replace").splitlines()
        except Refusal:
            return {}
        return dict(line.split(":", 1) for line in lines if ":" in line)

    def connect(self, node: int) -> Any:
        """Return a new connection to a node, on which it has already answered."""
        url, address = self.url, self.addresses[node]
        settings: dict[str, Any] = {
            "host": address.host,
            "port": address.port,
            "db": url.database,
            "username": url.username,
            "password": url.password,
            "lib_name": None,
            "socket_timeout": self.seconds,
            "socket_connect_timeout": min(self.seconds, _CONNECT_SECONDS),
            "socket_keepalive": True,
            "lib_version": None,
        }
        kind: Any = valkey.Connection if url.tls is None else valkey.SSLConnection
        connection = kind(**settings, **(url.tls or {}))
        self._opened.add(connection)
        with self._as_store_errors(node):
            connection.send_command("CLIENT", "SETNAME", self._name)
            with contextlib.suppress(valkey.ResponseError):  # a user may be denied that
                connection.read_response()
        return connection

    def close(self) -> None:
        """End every connection now, rather than when it is collected. None may be in use."""
        for connection in list(self._opened):
            connection.disconnect()

    def _route(self, command: Command, send: _Send) -> Any:
        """Call `send` for the node that has a command's key, and once more after a fault."""
        assert isinstance(command[1], bytes)
        hash_slot = hash_slot_of(command[1])
        try:
            return self._follow_redirects(hash_slot, send)
        except StoreError as fault:  # a closed connection, a failover, or a node that has left
            if isinstance(fault, Refusal) and not fault.reply.startswith("CLUSTERDOWN"):
                raise
            self.refresh()
            return self._follow_redirects(hash_slot, send)

    def _follow_redirects(self, hash_slot: int, send: _Send) -> Any:
        node = int(self.slot_nodes[hash_slot])
        asking = False
        for _ in range(MOST_REDIRECTS):
            try:
                return send(node, [("ASKING",)] if asking else [])
            except Refusal as refusal:
                if not (elsewhere := self.redirect(refusal.reply, node)):
                    raise
                node, asking = elsewhere
        raise StoreError(self.describe(f"its nodes do not agree on who has hash slot {hash_slot}"))

    def _learn_from(self, node: int) -> None:
        """Replace the map of hash slots by this node's, or find that it is a single server."""
        try:
            ranges = self._slot_ranges(node)
        except Refusal as refusal:
            if self._members:
                raise
            if _NO_CLUSTER not in refusal.reply:
                self._check_serves_all(node)
            if len(set(self.url.seeds)) > 1:
                raise InputError(
                    self.describe("it is not part of a cluster, so name only one server", node)
                ) from None
            self._single = True
            self.slot_nodes = np.full(HASH_SLOTS, node, np.int64)
            return
        if not ranges:
            raise StoreError(self.describe("the cluster has no hash slots assigned yet", node))
        slot_nodes = np.full(HASH_SLOTS, NO_NODE, np.int64)
        members = set()
        for low, high, *holders in ranges:  # The primary comes first, and then its replicas.
            numbers = [
                self._announced_node((host or b"").decode(), port, node)
                for host, port, *_ in holders
            ]
            slot_nodes[low : high + 1] = numbers[0]
            members.update(numbers)
        self.slot_nodes, self._members = slot_nodes, members

    def _slot_ranges(self, node: int) -> Any:
        """Return a node's reply to CLUSTER SLOTS, or the same from CLUSTER SHARDS if it refuses."""
        if not self._refuses_slots:
            try:
                return self.ask(node, ("CLUSTER", "SLOTS"))[0]
            except Refusal as refusal:
                if self._members or _NO_CLUSTER in refusal.reply:
                    raise
        (shards,) = self.ask(node, ("CLUSTER", "SHARDS"))
        self._refuses_slots = True
        return as_slot_ranges(shards, tls=self.url.tls is not None)

    def _check_serves_all(self, node: int) -> None:
        """Refuse a node that gives no map of hash slots, and yet has only some of them."""
        try:
            self.ask(node, *(("EXISTS", b"%s:%d" % (CATALOG, n)) for n in range(_PROBES)))
        except Refusal as refusal:
            if not refusal.reply.startswith("MOVED"):
                raise
            cause = (
                "it is one node of a cluster, but refuses both CLUSTER SLOTS and CLUSTER SHARDS, "
                "which list the others; give its user +cluster|slots"
            )
            raise StoreError(self.describe(cause, node)) from None

    def _announced_node(self, host: str, port: int, origin: int) -> int:
        """Return the number of a node that `origin` named.

        A node that does not know its own address gives no host.
        """
        return self._number(Address(host.strip("[]?") or self.addresses[origin].host, port))

    def _number(self, address: Address) -> int:
        """Return a node's number, giving it the next one if it is new."""
        with self._numbering:
            if address not in self.addresses:
                self.addresses.append(address)
            return self.addresses.index(address)

    @contextlib.contextmanager
    def _as_store_errors(self, node: int) -> Iterator[None]:
        """Turn valkey-py's errors into a `Refusal` or a `StoreError` that names the node."""
        try:
            yield
        except valkey.ResponseError as error:
            cause = str(error)
            if isinstance(error, valkey.OutOfMemoryError):
                cause = "it is out of memory (maxmemory)"
            raise Refusal(self.describe(cause, node), str(error)) from None
        except (valkey.ValkeyError, OSError, UnicodeError) as error:
            self._failed_at[node] = time.monotonic()
            raise StoreError(self.describe(self._cause(error), node)) from None

    def _cause(self, error: Exception) -> str:
        """Word a connection's failure, with a hint if a password or TLS may be the reason."""
        if isinstance(error, valkey.AuthenticationError):
            if not self.url.password:
                return f"it needs a password; put it in the URL or in {PASSWORD}"
            return f"it refused the login: {error}"
        cause = "no answer in time" if isinstance(error, valkey.TimeoutError) else str(error)
        if self.slot_nodes.max() == NO_NODE:  # it has never answered
            if self.url.tls is None and "reading" in cause:
                return f"{cause} (a server with TLS needs valkeys://)"
            if self.url.tls is not None and isinstance(error, valkey.TimeoutError):
                return f"{cause} (a server without TLS needs valkey://)"
        return cause.rstrip(".")
