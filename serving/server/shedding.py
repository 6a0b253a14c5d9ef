"""Under lasting overload, refuses the oldest requests so that the others stay on time.

Triton's own queue limits cannot be the default. With any of them set, its batcher is not woken
when a batch ends, so a request that came during the batch waits for the next request, or 0.5 s.

Instead, an instance that has been busy for a while reads the queue's length from the metrics
page. What it could not answer within QUEUE_SECONDS at its present rate is refused, unscored.
The launcher mixes this class into each version's own.
"""

import contextlib
import json
import math
import os
import time
from http.client import HTTPConnection, HTTPException
from typing import Any

import triton_python_backend_utils as pb_utils

from serving.protocol.environment import METRICS_ADDRESS
from serving.protocol.settings import QUEUE_SECONDS, instance_count
from serving.server.series import Family

LOOK_SECONDS = 0.2  # of work between two looks at the queue
IDLE_SECONDS = 0.1  # a pause this long shows that the queue was empty

_REFUSAL = f"overloaded: over {QUEUE_SECONDS} s of work is queued; try again shortly"


class Shedding:
    def initialize(self, args: dict[str, str]) -> None:
        model: Any = super()  # the version's own class, which is known only once it is mixed in
        self._model = model
        self._model.initialize(args)
        self._peers = instance_count(json.loads(args["model_config"]))
        own = {"model": args["model_name"], "version": args["model_version"]}
        self._queue_labels = [f'{label}="{value}"' for label, value in own.items()]
        own["pid"] = str(os.getpid())
        self._shed = Family("shed_requests_total", "Requests refused for overload", [own])
        self._shed_total = 0
        self._ended = -math.inf
        self._excess, self._was_over, self._rate = 0, False, 0.0
        self._looked, self._answered = 0.0, 0

    def execute(self, requests: list[Any]) -> list[Any]:
        now = time.monotonic()
        if now - self._ended > IDLE_SECONDS:
            self._excess, self._was_over, self._looked, self._answered = 0, False, now, 0
        elif now - self._looked > LOOK_SECONDS:
            self._look(now)
        responses = self._refuse(min(self._excess, len(requests))) if self._excess else []
        if kept := requests[len(responses) :]:
            self._answered += len(kept)
            responses += self._model.execute(kept)
        self._ended = time.monotonic()
        return responses

    def finalize(self) -> None:
        self._shed.close()
        self._model.finalize()

    def _look(self, now: float) -> None:
        self._rate = self._answered / (now - self._looked) or self._rate
        self._looked, self._answered = now, 0
        excess = int(self._queued() / self._peers - self._rate * QUEUE_SECONDS)
        # Twice in a row, since one slow batch understates the rate and a burst passes by itself.
        self._excess = excess if excess > 0 and self._was_over else 0
        self._was_over = excess > 0

    def _refuse(self, count: int) -> list[Any]:
        self._excess -= count
        self._shed_total += count
        self._shed.update([self._shed_total])
        # An error for each: one that is shared between responses crashes Triton.
        code = pb_utils.TritonError.UNAVAILABLE
        errors = (pb_utils.TritonError(_REFUSAL, code) for _ in range(count))
        return [pb_utils.InferenceResponse([], error) for error in errors]

    def _queued(self) -> float:
        """Requests behind the batch in hand; 0 if the page cannot be read."""
        link = HTTPConnection(os.environ[METRICS_ADDRESS], timeout=1)
        with contextlib.closing(link), contextlib.suppress(OSError, HTTPException):
            link.request("GET", "/metrics")
            for line in link.getresponse().read().decode(errors="replace").splitlines():
                if line.startswith("nv_inference_pending_request_count") and all(
                    label in line for label in self._queue_labels
                ):
                    return float(line.rpartition(" ")[2])
        return 0
