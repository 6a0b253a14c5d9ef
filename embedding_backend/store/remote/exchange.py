"""Pipelines to several nodes at once, on sockets that do not block, within a bounded wait."""

import contextlib
import re
import select
import socket
import ssl
import time
from collections.abc import Sequence

import numpy as np

from embedding_backend.arrays import Array, Int64s
from embedding_backend.store.remote import kernels
from embedding_backend.store.remote.kernels import GARBLED, NEXT, REFUSED, RUN_END

SECONDS_PER_ROW = 1e-4  # a node that sends fewer than 10,000 rows a second is too slow
BUFFER_BYTES = 256 << 10  # several of the longest row

_LINE = re.compile(rb"-([^\r]*)\r.", re.DOTALL)
_NOT_NOW = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Exchange:
    """One node's part of a fetch. Each row goes to its target as it arrives."""

    def __init__(
        self, link: socket.socket, request: Array, buckets: Int64s, sizes: Int64s, targets: Int64s
    ) -> None:
        self.link, self.unsent = link, request.data
        self.outcomes = np.full(len(buckets), kernels.UNANSWERED, np.int8)
        self.refusals: list[tuple[slice, str]] = []  # a run of ids, and the error that it got
        self.fault: str | None = None
        self.broken = False  # the fault is a closed connection, so a new one may do
        self._state = np.zeros(3, np.int64)
        self._wanted = (buckets, sizes, targets, self.outcomes)
        self._buffer, self._filled = np.empty(BUFFER_BYTES, np.uint8), 0

    @property
    def complete(self) -> bool:
        return bool(self._state[NEXT] == len(self.outcomes))

    def advance(self, *, read: bool = True) -> None:
        """Send and receive whatever needs no waiting."""
        try:
            with contextlib.suppress(*_NOT_NOW):
                while self.unsent:
                    self.unsent = self.unsent[self.link.send(self.unsent) :]
            with contextlib.suppress(*_NOT_NOW):
                while read and not (self.complete or self.fault):
                    self._receive()
        except OSError as error:
            self.fault, self.broken = error.strerror or str(error), True

    def _receive(self) -> None:
        if not (count := self.link.recv_into(self._buffer.data[self._filled :])):
            raise ConnectionError("it closed the connection")
        data, state = self._buffer[: self._filled + count], self._state
        while True:
            used, stopped = kernels.decode(data, state, *self._wanted)
            data = data[used:]
            if stopped != REFUSED:
                break
            line = _LINE.match(data.data)
            assert line is not None
            self.refusals.append((slice(state[NEXT], state[RUN_END]), line[1].decode("latin-1")))
            data, state[NEXT] = data[line.end() :], state[RUN_END]
        if stopped == GARBLED or len(data) == BUFFER_BYTES or (len(data) and self.complete):
            self.fault = "its reply is not what was pushed; `ctrserve push` checks and mends that"
        self._buffer[: len(data)], self._filled = data, len(data)


def run(exchanges: Sequence[Exchange], timeout: float) -> None:
    """Until each is complete or has a fault: silent for `timeout` seconds, or far too slow."""
    poller, waiting = select.poll(), {}
    for exchange in exchanges:
        exchange.advance(read=False)
        if not exchange.fault:
            waiting[exchange.link.fileno()] = exchange
    start = time.monotonic()
    heard = dict.fromkeys(waiting, start)

    def limit(descriptor: int) -> float:
        allowed = start + len(waiting[descriptor].outcomes) * SECONDS_PER_ROW
        return timeout + min(heard[descriptor], allowed)

    while waiting:
        for descriptor, exchange in waiting.items():
            poller.register(descriptor, select.POLLIN | select.POLLOUT * bool(exchange.unsent))
        # Read before the poll, so that a pause of this process is not blamed on a node.
        now = time.monotonic()
        for descriptor, _ in poller.poll(max(0, 1000 * (min(map(limit, waiting)) - now))):
            waiting[descriptor].advance()
            heard[descriptor] = time.monotonic()
        for descriptor, exchange in list(waiting.items()):
            if not (exchange.complete or exchange.fault) and now >= limit(descriptor):
                exchange.fault = f"no answer within {1000 * timeout:g} ms"
            if exchange.complete or exchange.fault:
                poller.unregister(descriptor)
                del waiting[descriptor]
