"""Open-loop load on the soak's model, in which every reply is checked and timed."""

import functools
import threading
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import tritonclient.grpc as triton

from loadtests.soak.model import DISTINCT_REQUESTS, NAME, ModelState, SoakModel
from serving.protocol import access, packed

RATE = 50  # requests a second, of steady load
TOLERANCE = 1e-5
TIMEOUT_SECONDS = 30


@dataclass(frozen=True, slots=True)
class TimedReply:
    """How one request ended, and how long after it was due."""

    due: float
    seconds: float
    outcome: str  # right, wrong, refused or failed


class CheckedLoad:
    """A gRPC client that compares each reply with the scores of the state that the reply names."""

    def __init__(self, url: str, model: SoakModel, name: str = NAME) -> None:
        self.replies: list[TimedReply] = []
        self.first_seen: dict[ModelState, float] = {}
        self.url, self._model, self._name = url, model, name
        self._client = triton.InferenceServerClient(url)
        key = access.read_key(access.API_KEY)
        self._headers = access.key_headers(access.API_HEADER, key, "grpc")
        self._inputs = [
            [
                triton.InferInput(packed.DENSE, dense.shape, "FP32").set_data_from_numpy(dense),
                triton.InferInput(packed.IDS, ids.shape, "INT64").set_data_from_numpy(ids),
            ]
            for dense, ids in zip(model.dense, model.ids, strict=True)
        ]

    def run(
        self, rate: float, seconds: float, stop: threading.Event | None = None
    ) -> list[TimedReply]:
        """Send at `rate`, and return the replies once all have come."""
        first = len(self.replies)
        start = time.monotonic()
        sent = 0
        stop = stop or threading.Event()
        while sent < rate * seconds and not stop.wait(start + sent / rate - time.monotonic()):
            self._send(sent % DISTINCT_REQUESTS, start + sent / rate)
            sent += 1
        while len(self.replies) < first + sent:
            time.sleep(0.01)
        return self.replies[first:]

    def close(self) -> None:
        self._client.close()

    def _send(self, number: int, due: float) -> None:
        self._client.async_infer(
            self._name,
            self._inputs[number],
            functools.partial(self._receive, number, due),
            client_timeout=TIMEOUT_SECONDS,
            headers=self._headers,
        )

    def _receive(self, number: int, due: float, result: Any, error: Any) -> None:
        seconds = time.monotonic() - due
        if error is not None:
            outcome = "refused" if error.status() == "StatusCode.UNAVAILABLE" else "failed"
        else:
            version = int(result.get_response().model_version)
            state = (version, int(result.as_numpy(packed.DELTA)[0, 0]))
            self.first_seen.setdefault(state, due + seconds)
            known = self._model.scores.get(state)
            right = (
                known and np.abs(result.as_numpy(packed.SCORE) - known[number]).max() <= TOLERANCE
            )
            outcome = "right" if right else "wrong"
        self.replies.append(TimedReply(due, seconds, outcome))


def summary(replies: list[TimedReply]) -> str:
    """Format the number of replies and their latencies."""
    if not replies:
        return "no request"
    p50, p99, most = np.percentile([reply.seconds * 1e3 for reply in replies], [50, 99, 100])
    return f"{len(replies):6,} requests, p50 {p50:6.1f} ms, p99 {p99:6.1f} ms, max {most:6.1f} ms"
