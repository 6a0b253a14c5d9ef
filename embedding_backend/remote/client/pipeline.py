"""Pipelines to several nodes at once, on sockets that do not block, within a bounded wait.

A batch may ask a hundred nodes for a few rows each, so a node must cost little: it has no arrays
of its own, and a wake-up touches only the nodes that caused it.
"""

import math
import re
import select
import socket
import ssl
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from embedding_backend.base.arrays import Array, Int64s
from embedding_backend.remote.client import resp
from embedding_backend.remote.client.resp import DONE, GARBLED, NEXT, REFUSED, RUN_END

SECONDS_PER_ROW = 1e-4  # a node that sends fewer than 10,000 rows a second is too slow
BUFFER_BYTES = 256 << 10  # several of the longest row

_LINE = re.compile(rb"-([^\r]*)\r.", re.DOTALL)
_NOT_NOW = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Wanted(NamedTuple):
    """The ids of all nodes, by node and then by bucket."""

    buckets: Int64s
    sizes: Int64s
    targets: Int64s  # where each row goes as it arrives
    outcomes: Array  # int8


class Exchange:
    """One node's part of a fetch: the ids from `start` to `stop`."""

    def __init__(
        self, link: socket.socket, request: memoryview, wanted: Wanted, start: int, stop: int
    ) -> None:
        self.link, self.unsent, self.start, self.stop = link, request, start, stop
        self.refusals: list[tuple[slice, str]] = []  # a run of ids, and the error that it got
        self.complete = False
        self.fault: str | None = None
        self.broken = False  # the fault is a closed connection, so a new one may do
        self.limit = math.inf  # when it is given up
        self._wanted, self._state = wanted, np.array((start, start, 0, stop))
        self._cut_short = b""

    def advance(self, buffer: Array | None) -> None:
        """Send whatever needs no waiting; and with a buffer to work in, receive likewise."""
        try:
            while self.unsent and (count := self._send()):
                self.unsent = self.unsent[count:]
            while buffer is not None and not (self.complete or self.fault):
                self._receive(buffer)
        except _NOT_NOW:
            pass
        except OSError as error:
            self.fault, self.broken = error.strerror or str(error), True

    def _send(self) -> int:
        try:
            return self.link.send(self.unsent)
        except _NOT_NOW:
            return 0

    def _receive(self, buffer: Array) -> None:
        view, kept, state = buffer.data, len(self._cut_short), self._state
        if not (count := self.link.recv_into(view[kept:])):
            raise ConnectionError("it closed the connection")
        view[:kept], at, end = self._cut_short, 0, kept + count
        while True:
            at, stopped = resp.decode(buffer[:end], at, state, *self._wanted)
            if stopped != REFUSED:
                break
            line = _LINE.match(view, at)
            assert line is not None
            self.refusals.append((slice(state[NEXT], state[RUN_END]), line[1].decode("latin-1")))
            at, state[NEXT] = line.end(), state[RUN_END]
        self._cut_short = bytes(view[at:end])
        if stopped == GARBLED or end - at == len(view) or (stopped == DONE and at < end):
            self.fault = "its reply is not what was pushed; `ctrserve push` checks and mends that"
        self.complete = stopped == DONE and not self.fault


def run(exchanges: Sequence[Exchange], buffer: Array, timeout: float) -> None:
    """Until each is complete or has a fault: silent for `timeout` seconds, or far too slow."""
    poller, waiting = select.poll(), {}
    for exchange in exchanges:
        exchange.advance(None)
        if not exchange.fault:
            waiting[exchange.link.fileno()] = exchange
    start = time.monotonic()
    due = start + timeout  # no exchange's limit comes sooner
    for descriptor, exchange in waiting.items():
        exchange.limit = due
        poller.register(descriptor, select.POLLIN | select.POLLOUT * bool(exchange.unsent))
    while waiting:
        # Read before the poll, so that a pause of this process is not blamed on a node.
        now, ended = time.monotonic(), []
        for descriptor, _ in poller.poll(max(0, 1000 * (due - now))):
            exchange = waiting[descriptor]
            exchange.advance(buffer)
            if exchange.complete or exchange.fault:
                ended.append(descriptor)
                continue
            allowed = start + (exchange.stop - exchange.start) * SECONDS_PER_ROW
            exchange.limit = timeout + min(time.monotonic(), allowed)
            poller.modify(descriptor, select.POLLIN | select.POLLOUT * bool(exchange.unsent))
        if now >= due:
            for descriptor, exchange in waiting.items():
                if now >= exchange.limit and descriptor not in ended:
                    exchange.fault = f"no answer within {1000 * timeout:g} ms"
                    ended.append(descriptor)
            due = min(exchange.limit for exchange in waiting.values())
        for descriptor in ended:
            poller.unregister(descriptor)
            del waiting[descriptor]
