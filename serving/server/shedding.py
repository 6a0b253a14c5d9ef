"""Load shedding: under lasting overload, the oldest requests are refused so the rest stay on time.

Triton's own queue limits cannot be the default. With any of them set, its batcher is not woken
when a batch ends, so a request that came during the batch waits for the next request, or 0.5 s.

Instead, an instance that has been busy for a while reads the queue's length from the metrics
page, which is the only place where Triton shows it to a Python model. What the instance could not
answer within QUEUE_SECONDS at its present rate is refused, unscored.
"""

import contextlib
import math
import os
import time
from collections.abc import Callable, Mapping
from typing import Any

import triton_python_backend_utils as pb_utils

from embedding_backend.base.errors import Error
from serving.protocol.environment import METRICS_ADDRESS
from serving.protocol.metrics_page import Scraper
from serving.protocol.settings import instance_count
from serving.server.series import Family, instance_labels

QUEUE_SECONDS = 1  # of queued work that is allowed
CHECK_SECONDS = 0.2  # of work between two checks of the queue
IDLE_SECONDS = 0.1  # A pause this long shows that the queue was empty.

_QUEUE_LENGTH = "nv_inference_pending_request_count"
_REFUSAL = f"overloaded: over {QUEUE_SECONDS} s of work is queued; try again shortly"


class Shedder:
    """The load shedding of one model instance. `args` are Triton's."""

    def __init__(self, args: Mapping[str, str], instances: int, metrics_address: str) -> None:
        self._instances, self._metrics_address = instances, metrics_address
        self._queue_labels = {"model": args["model_name"], "version": args["model_version"]}
        self._series = Family(
            "shed_requests_total", "Requests refused for overload", [instance_labels(args)]
        )
        self._shed_total = 0
        self._last_batch_ended = -math.inf
        self._last_check = 0.0
        self._answered_since_check = 0
        self._requests_per_second = 0.0
        self._was_overloaded = False  # at the last check
        self._to_refuse = 0

    def answer_or_refuse(
        self, requests: list[Any], answer: Callable[[list[Any]], list[Any]]
    ) -> list[Any]:
        """Return a batch's responses: refusals for its oldest requests, if due, then `answer`'s."""
        now = time.monotonic()
        if now - self._last_batch_ended > IDLE_SECONDS:
            self._to_refuse, self._was_overloaded = 0, False
            self._last_check, self._answered_since_check = now, 0
        elif now - self._last_check > CHECK_SECONDS:
            self._check_queue(now)
        responses = self._refuse(min(self._to_refuse, len(requests))) if self._to_refuse else []
        if kept := requests[len(responses) :]:
            self._answered_since_check += len(kept)
            responses += answer(kept)
        self._last_batch_ended = time.monotonic()
        return responses

    def close(self) -> None:
        self._series.close()

    def _check_queue(self, now: float) -> None:
        if self._answered_since_check:
            self._requests_per_second = self._answered_since_check / (now - self._last_check)
        self._last_check, self._answered_since_check = now, 0
        own_share = self._queue_length() / self._instances
        excess = int(own_share - self._requests_per_second * QUEUE_SECONDS)
        # Twice in a row, since one slow batch understates the rate and a burst passes by itself.
        self._to_refuse = excess if excess > 0 and self._was_overloaded else 0
        self._was_overloaded = excess > 0

    def _refuse(self, count: int) -> list[Any]:
        self._to_refuse -= count
        self._shed_total += count
        self._series.update([self._shed_total])
        # Each has an error of its own, since one that is shared between responses crashes Triton.
        code = pb_utils.TritonError.UNAVAILABLE
        errors = (pb_utils.TritonError(_REFUSAL, code) for _ in range(count))
        return [pb_utils.InferenceResponse([], error) for error in errors]

    def _queue_length(self) -> float:
        """The number of requests behind the batch in hand, or 0 if the page cannot be read."""
        with (
            contextlib.suppress(Error, ValueError),  # The parser raises the latter.
            contextlib.closing(Scraper(self._metrics_address, timeout=1)) as scraper,
        ):
            for sample in scraper.samples(_QUEUE_LENGTH):
                if self._queue_labels.items() <= sample.labels.items():
                    return sample.value
        return 0


def open_shedder(args: Mapping[str, str], config: dict[str, Any]) -> Shedder | None:
    """Return a shedder, unless the config has a queue policy or no supervisor runs this Triton."""
    address = os.environ.get(METRICS_ADDRESS)
    if not address or "default_queue_policy" in config.get("dynamic_batching", {}):
        return None
    return Shedder(args, instance_count(config), address)
