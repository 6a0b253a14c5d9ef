"""Steady callers of a Service, with `Client`'s default retries, whose every reply is checked."""

import collections
import threading
import time
from dataclasses import dataclass, field

import numpy as np

from embedding_backend.base.errors import Error
from loadtests.cluster import model
from serving.client import Client, ServerError

PAUSE_SECONDS = 0.02  # after each request of a caller
SETTLE_SECONDS = 300
# So many new connections in a row must agree. Each goes to either of two pods, by chance.
_AGREEING_CONNECTIONS = 40
_SHAPE = (8, 4)  # of a request's ids


@dataclass
class Tally:
    requests: int = 0
    failed: int = 0
    wrong: int = 0
    causes: collections.Counter[str] = field(default_factory=collections.Counter)

    def __str__(self) -> str:
        counts = f"of {self.requests} requests, {self.failed} failed and {self.wrong} were wrong"
        return "; ".join([counts, *(f"{count} x {cause}" for cause, count in self.causes.items())])


class Callers:
    """Four callers that keep their connections, and one that opens a new one for each request.

    A reply is wrong unless it has exactly the scores of a checkpoint that may be served.
    """

    def __init__(self, http: str, grpc: str, checkpoint: int) -> None:
        self._urls = {"http": http, "grpc": grpc}
        self._allowed: tuple[int, ...] = (checkpoint,)  # the newest last
        self._agreeing = 0
        self._tally, self._lock, self._stopping = Tally(), threading.Lock(), threading.Event()
        kinds = [("grpc", True), ("grpc", True), ("http", True), ("http", True), ("http", False)]
        self._threads = [
            threading.Thread(target=self._keep_calling, args=(seed, *kind), daemon=True)
            for seed, kind in enumerate(kinds)
        ]
        for thread in self._threads:
            thread.start()

    def allow(self, checkpoint: int) -> None:
        """Accept another checkpoint's scores too, until `settle`."""
        with self._lock:
            self._allowed, self._agreeing = (*self._allowed, checkpoint), 0

    def settle(self) -> None:
        """Wait until every pod gives the newest checkpoint's scores, and then accept only those."""
        deadline = time.monotonic() + SETTLE_SECONDS
        with self._lock:
            self._agreeing = 0
        while self._agreeing < _AGREEING_CONNECTIONS:
            if not all(thread.is_alive() for thread in self._threads):
                raise Error("a caller has ended, for the reason above, so its losses go uncounted")
            if time.monotonic() > deadline:
                raise Error(
                    f"not every pod gave the newest scores within {SETTLE_SECONDS} s: "
                    f"{self.take_tally()}"
                )
            time.sleep(PAUSE_SECONDS)
        self._allowed = self._allowed[-1:]

    def take_tally(self) -> Tally:
        """Return what has happened since the last call."""
        with self._lock:
            tally, self._tally = self._tally, Tally()
        return tally

    def stop(self) -> None:
        self._stopping.set()
        for thread in self._threads:
            thread.join()

    def _keep_calling(self, seed: int, protocol: str, keeps_connection: bool) -> None:
        rng = np.random.default_rng(seed)
        while not self._stopping.is_set():
            with Client(self._urls[protocol], model.NAME, protocol) as client:
                while not self._stopping.wait(PAUSE_SECONDS):
                    checkpoint = self._call(client, protocol, rng)
                    if not keeps_connection:
                        with self._lock:
                            is_newest = checkpoint == self._allowed[-1]
                            self._agreeing = self._agreeing + 1 if is_newest else 0
                        break

    def _call(self, client: Client, protocol: str, rng: np.random.Generator) -> int | None:
        """Send one request, count it, and return the checkpoint whose scores it got."""
        ids, before = rng.integers(model.ROWS, size=_SHAPE), self._allowed
        checkpoint, failure = None, ""
        try:
            got = client.infer({"ids": ids})["score"]
        except Exception as error:  # Whatever a caller would see counts, and the thread goes on.
            kind = error.status if isinstance(error, ServerError) else type(error).__name__
            failure = f"{protocol} {kind}: {error}"
        else:
            matching = (
                c for c in before + self._allowed if np.array_equal(got, model.scores(c, ids))
            )
            checkpoint = next(matching, None)
        with self._lock:
            self._tally.requests += 1
            if failure:
                self._tally.failed += 1
                self._tally.causes[failure] += 1
            elif checkpoint is None:
                self._tally.wrong += 1
        return checkpoint
