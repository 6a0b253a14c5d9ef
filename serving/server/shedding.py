"""Load shedding: under lasting overload, the oldest requests are refused so the rest stay on time.

Triton's own queue limits cannot be the default. With any of them set, its batcher is not woken
when a batch ends, so a request that came during the batch waits for the next request, or 0.5 s.

Instead, a thread of a busy instance reads the queue's length from the metrics page, which is the
only place where Triton shows it to a Python model. A queue of up to QUEUE_SECONDS is served, since
a burst, or a fixed number of callers, does not make it grow further. A longer one starts shedding.

A refusal waits in the same queue as an answer, so it is quick only if that queue is short. While
shedding, each batch therefore scores only TURN_SECONDS of its newest requests, and refuses the
rest. Shedding ends when nothing more is refused. Callers that retry at once could keep it going
for ever, so it also ends after as long again as the overload has lasted, and starts again if the
queue grows back.
"""

import contextlib
import math
import os
import threading
import time
from collections.abc import Mapping
from typing import Any

import triton_python_backend_utils as pb_utils

from embedding_backend.base.errors import Error
from serving.protocol.environment import METRICS_ADDRESS
from serving.protocol.metrics_page import Scraper
from serving.protocol.settings import instance_count
from serving.server.responses import Answer, error_response
from serving.server.series import Family, instance_labels

QUEUE_SECONDS = 1  # of queued work that is allowed
TURN_SECONDS = 0.03  # of work in each batch, while shedding
CHECK_SECONDS = 0.2  # between two checks of the queue
CALM_SECONDS = 0.5  # Shedding ends when nothing has been refused for this long.
SHORTEST_SHEDDING_SECONDS, LONGEST_SHEDDING_SECONDS = 5, 60
SAME_OVERLOAD_SECONDS = 5  # Shedding that starts again this soon belongs to the same overload.

_BUSY_SHARE = 0.1  # An instance that scores for less of its time has no queue to check.
_QUEUE_LENGTH = "nv_inference_pending_request_count"
_REFUSAL = "overloaded: requests come faster than they can be scored; try again shortly"


class Shedder:
    """The load shedding of one model instance. `args` are Triton's."""

    def __init__(self, args: Mapping[str, str], instances: int, metrics_address: str) -> None:
        self._instances, self._metrics_address = instances, metrics_address
        self._queue_labels = {"model": args["model_name"], "version": args["model_version"]}
        self._series = Family(
            "shed_requests_total", "Requests refused for overload", [instance_labels(args)]
        )
        # The batches write these.
        self._received = self._shed_total = 0  # requests
        self._scored = (0, 0.0)  # requests so far, and the seconds that they took
        self._last_refusal = -math.inf
        # The thread writes these.
        self._turn: int | None = None  # the requests that a batch may score, while shedding
        self._backlog_end = (
            0  # Requests are refused, whatever their batch, until so many have come.
        )
        self._was_long = False  # whether the queue was too long at the last check
        self._overload_began = self._shedding_ends = -math.inf
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._watch_queue, name="shedding", daemon=True)
        self._thread.start()

    def answer_or_refuse(self, requests: list[Any], answer: Answer) -> list[Any]:
        """Return a batch's responses: refusals for its oldest requests, if due, then `answer`'s."""
        turn = self._turn
        responses = [] if turn is None else self._refuse_oldest(len(requests), turn)
        self._received += len(requests)
        if kept := requests[len(responses) :]:
            started = time.monotonic()
            responses += answer(kept)
            count, seconds = self._scored
            self._scored = (count + len(kept), seconds + time.monotonic() - started)
        return responses

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        self._series.close()

    def _refuse_oldest(self, requests: int, turn: int) -> list[Any]:
        count = max(0, requests - turn, min(self._backlog_end - self._received, requests))
        if count:
            self._shed_total += count
            self._series.update([self._shed_total])
            self._last_refusal = time.monotonic()
        return [error_response(_REFUSAL, pb_utils.TritonError.UNAVAILABLE) for _ in range(count)]

    def _watch_queue(self) -> None:
        before, last_check = self._scored, time.monotonic()
        while not self._closing.wait(CHECK_SECONDS):
            scored, now = self._scored, time.monotonic()
            if scored != before:  # Otherwise nothing came, or a long batch is still running.
                self._judge_load(scored[0] - before[0], scored[1] - before[1], now - last_check)
                before, last_check = scored, now
            if self._turn is None:
                continue
            if now > min(self._shedding_ends, self._last_refusal + CALM_SECONDS):
                self._turn, self._shedding_ends = None, now
            else:
                self._backlog_end = self._received + self._queue_share() - 2 * self._turn

    def _judge_load(self, requests: int, scoring_seconds: float, elapsed: float) -> None:
        """Start shedding if it is due, given what was scored since the last check."""
        if self._turn is None:
            is_busy = scoring_seconds > _BUSY_SHARE * elapsed
            is_long = is_busy and self._queue_share() > QUEUE_SECONDS * requests / elapsed
            # Twice in a row, since one slow batch understates the rate, and a burst passes.
            is_due, self._was_long = is_long and self._was_long, is_long
            if not is_due:
                return
            self._begin_shedding()
        self._turn = max(1, round(TURN_SECONDS * requests / scoring_seconds))

    def _begin_shedding(self) -> None:
        now = time.monotonic()
        if now > self._shedding_ends + SAME_OVERLOAD_SECONDS:
            self._overload_began = now
        lasted = max(SHORTEST_SHEDDING_SECONDS, now - self._overload_began)
        self._shedding_ends = now + min(lasted, LONGEST_SHEDDING_SECONDS)
        self._last_refusal, self._was_long = now, False

    def _queue_share(self) -> int:
        """This instance's share of the requests that wait, or 0 if the page cannot be read."""
        with (
            contextlib.suppress(Error, ValueError),  # The parser raises the latter.
            contextlib.closing(Scraper(self._metrics_address, timeout=1)) as scraper,
        ):
            for sample in scraper.samples(_QUEUE_LENGTH):
                if self._queue_labels.items() <= sample.labels.items():
                    return int(sample.value) // self._instances
        return 0


def open_shedder(args: Mapping[str, str], config: dict[str, Any]) -> Shedder | None:
    """Return a shedder, unless the config has a queue policy or no supervisor runs this Triton."""
    address = os.environ.get(METRICS_ADDRESS)
    if not address or "default_queue_policy" in config.get("dynamic_batching", {}):
        return None
    return Shedder(args, instance_count(config), address)
