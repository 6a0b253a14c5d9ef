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

_ERROR_LINE = re.compile(rb"-([^\r]*)\r.", re.DOTALL)
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_READ_OR_WRITE = select.POLLIN | select.POLLOUT


class RowsToFetch(NamedTuple):
    """The rows of one fetch from all nodes, ordered by node and then by partition.

    The fields are the last arguments of `resp.decode`, in its order.
    """

    partitions: Int64s
    sizes: Int64s
    targets: Int64s  # where each row goes as it arrives
    outcomes: Array  # int8


class NodePipeline:
    """One node's part of a fetch: the commands and replies for the rows from `start` to `stop`."""

    def __init__(
        self,
        connection: socket.socket,
        request: memoryview,
        rows: RowsToFetch,
        start: int,
        stop: int,
    ) -> None:
        self.connection = connection
        self.unsent = request
        self.start, self.stop = start, stop
        self.refusals: list[tuple[slice, str]] = []  # a run of ids, and the error that it got
        self.complete = False
        self.fault: str | None = None
        self.broken = False  # the fault is a closed connection, so a new one may do
        self.deadline = math.inf  # when it is given up
        self._rows = rows
        self._state = np.array((start, start, 0, stop))  # NEXT, RUN_END, INTACT, STOP
        self._cut_short = b""  # the start of a reply whose end has not come yet

    def advance(self, buffer: Array | None) -> None:
        """Send what can be sent without waiting. Given a buffer to work in, receive likewise."""
        try:
            while self.unsent and (count := self._send()):
                self.unsent = self.unsent[count:]
            while buffer is not None and not (self.complete or self.fault):
                self._receive(buffer)
        except _WOULD_BLOCK:
            pass
        except OSError as error:
            self.fault = error.strerror or str(error)
            self.broken = True

    def _send(self) -> int:
        try:
            return self.connection.send(self.unsent)
        except _WOULD_BLOCK:
            return 0

    def _receive(self, buffer: Array) -> None:
        """Read from the socket once, and decode the replies that have come in full."""
        view = buffer.data
        state = self._state
        kept = len(self._cut_short)
        count = self.connection.recv_into(view[kept:])
        if not count:
            raise ConnectionError("it closed the connection")
        view[:kept] = self._cut_short
        at, end = 0, kept + count
        while True:
            at, stopped = resp.decode(buffer[:end], at, state, *self._rows)
            if stopped != REFUSED:
                break
            line = _ERROR_LINE.match(view, at)
            assert line is not None
            self.refusals.append((slice(state[NEXT], state[RUN_END]), line[1].decode("latin-1")))
            at = line.end()
            state[NEXT] = state[RUN_END]
        self._cut_short = bytes(view[at:end])
        if stopped == GARBLED or end - at == len(view) or (stopped == DONE and at < end):
            self.fault = "its reply is not what was pushed; `ctrserve push` checks and mends that"
        self.complete = stopped == DONE and not self.fault


def run_pipelines(pipelines: Sequence[NodePipeline], buffer: Array, timeout: float) -> None:
    """Drive the pipelines until each is complete or has a fault.

    It is a fault for a node to be silent for `timeout` seconds, or to be far too slow.
    """
    poller = select.poll()
    waiting = {}
    for pipeline in pipelines:
        pipeline.advance(None)
        if not pipeline.fault:
            waiting[pipeline.connection.fileno()] = pipeline
    start = time.monotonic()
    due = start + timeout  # no pipeline's deadline comes sooner
    for descriptor, pipeline in waiting.items():
        pipeline.deadline = due
        poller.register(descriptor, _READ_OR_WRITE if pipeline.unsent else select.POLLIN)
    while waiting:
        # Read before the poll, so that a pause of this process does not count against a node.
        now = time.monotonic()
        ended = []
        for descriptor, _ in poller.poll(max(0, 1000 * (due - now))):
            pipeline = waiting[descriptor]
            pipeline.advance(buffer)
            if pipeline.complete or pipeline.fault:
                ended.append(descriptor)
                continue
            allowed = start + (pipeline.stop - pipeline.start) * SECONDS_PER_ROW
            pipeline.deadline = timeout + min(time.monotonic(), allowed)
            poller.modify(descriptor, _READ_OR_WRITE if pipeline.unsent else select.POLLIN)
        if now >= due:
            for descriptor, pipeline in waiting.items():
                if now >= pipeline.deadline and descriptor not in ended:
                    pipeline.fault = f"no answer within {1000 * timeout:g} ms"
                    ended.append(descriptor)
            due = min(pipeline.deadline for pipeline in waiting.values())
        for descriptor in ended:
            poller.unregister(descriptor)
            del waiting[descriptor]
