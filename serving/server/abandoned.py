"""Skipping the requests whose callers have left, by cancelling or because their deadline passed.

Triton drops such requests from its queue, but not from the next batches, which it forms while one
runs. Asking about a request is a round trip to Triton's process, of about 40 µs, so it is done only
after a wait. Triton 2.51 notices that a caller has left over gRPC, but not over HTTP.
"""

import time
from collections.abc import Mapping
from typing import Any

import triton_python_backend_utils as pb_utils

from serving.server.responses import Answer, error_response
from serving.server.series import Family, instance_labels

WAIT_SECONDS = 0.02  # After a batch that took this long, the next one is checked.
# The check starts from the oldest request, and ends when this many in a row are still wanted.
WANTED_IN_A_ROW = 8


class AbandonedRequests:
    """The check for abandoned requests, of one model instance. `args` are Triton's."""

    def __init__(self, args: Mapping[str, str]) -> None:
        self._series = Family(
            "abandoned_requests_total",
            "Requests skipped because their callers had left",
            [instance_labels(args)],
        )
        self._total = 0
        self._check_next = False

    def skip_or_answer(self, requests: list[Any], answer: Answer) -> list[Any]:
        """Return a batch's responses, which are `answer`'s for the requests that are wanted."""
        abandoned = _abandoned(requests) if self._check_next else None
        started = time.monotonic()
        responses = self._skip(requests, abandoned, answer) if abandoned else answer(requests)
        self._check_next = bool(abandoned) or time.monotonic() - started > WAIT_SECONDS
        return responses

    def close(self) -> None:
        self._series.close()

    def _skip(self, requests: list[Any], abandoned: set[int], answer: Answer) -> list[Any]:
        self._total += len(abandoned)
        self._series.update([self._total])
        answers = iter(answer([r for place, r in enumerate(requests) if place not in abandoned]))
        code = pb_utils.TritonError.CANCELLED
        return [
            error_response("the caller has left", code) if place in abandoned else next(answers)
            for place in range(len(requests))
        ]


def _abandoned(requests: list[Any]) -> set[int]:
    """Return the places of the requests whose callers have left."""
    places, last = set(), -1
    for place, request in enumerate(requests):
        if place - last > WANTED_IN_A_ROW:
            break
        if request.is_cancelled():
            places.add(place)
            last = place
    return places
