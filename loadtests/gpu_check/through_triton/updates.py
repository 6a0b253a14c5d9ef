"""A delta and a version swap under load, in which no request may fail or be tried again."""

import contextlib
import itertools
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from embedding_backend.base.arrays import Array
from embedding_backend.base.errors import Error
from loadtests.gpu_check.through_triton.comparison import require_same_scores
from loadtests.gpu_check.through_triton.models import DLRM, Models
from loadtests.soak.model import ModelState
from serving.client import TIMEOUT_SECONDS
from serving.connection import Connection
from serving.protocol.named import Tensors
from serving.protocol.packed import DELTA, SCORE
from serving.protocol.settings import Settings
from serving.scoring.load_checks import TOLERANCE

CALLERS, PAUSE_SECONDS = 2, 0.01
ROWS = (16, 64, 100, 256)
REPLIES_PER_STATE = 20  # at least
SWAP_SECONDS = 120


@dataclass(frozen=True)
class StatedReply:
    """The scores of one of the requests, and the state that the server said they came from."""

    request: int
    state: ModelState
    scores: Array


def check_updates(models: Models, settings: Settings) -> str:
    """Raise unless every reply is the CPU's for the state that it names, and describe them."""
    requests = [models.request(DLRM, rows, seed) for seed, rows in enumerate(ROWS)]
    steps = {(1, 0): lambda: None, (1, 1): models.add_delta, (2, 0): models.add_version}
    expected: dict[ModelState, list[Array]] = {}
    replies: list[StatedReply] = []
    stop = threading.Event()
    with ThreadPoolExecutor(CALLERS) as pool:
        callers = [
            pool.submit(_keep_calling, settings, requests, replies, stop) for _ in range(CALLERS)
        ]
        try:
            for state, publish in steps.items():
                publish()
                reference = models.reference(DLRM)
                expected[state] = [reference.infer(request)[SCORE] for request in requests]
                _wait_for(state, replies, callers)
        finally:
            stop.set()
    for caller in callers:
        caller.result()
    return judge(replies, expected)


def judge(replies: Sequence[StatedReply], expected: Mapping[ModelState, Sequence[Array]]) -> str:
    """Compare the replies with the CPU's scores for each request in each state."""
    for one, other in itertools.combinations(expected.values(), 2):
        if any(np.abs(a - b).max() < 10 * TOLERANCE for a, b in zip(one, other, strict=True)):
            raise Error("two states score a request alike, so a stale reply would pass")
    if unknown := {reply.state for reply in replies} - expected.keys():
        raise Error(f"replies name versions and deltas that do not exist: {sorted(unknown)}")
    closeness = require_same_scores((r.scores, expected[r.state][r.request]) for r in replies)
    counts = ", ".join(
        f"{sum(reply.state == state for reply in replies):,} from {_words(state)}"
        for state in expected
    )
    return f"no request failed; replies: {counts}; {closeness}"


def _keep_calling(
    settings: Settings,
    requests: Sequence[Tensors],
    replies: list[StatedReply],
    stop: threading.Event,
) -> None:
    """Send the requests in turn, until `stop` is set or one fails."""
    url = settings.address(settings.grpc_port)
    connection = Connection(
        url, DLRM, "grpc", timeout=TIMEOUT_SECONDS, retries=0, api_key=None, tls_ca=None
    )
    with contextlib.closing(connection):
        for number in itertools.cycle(range(len(requests))):
            if stop.wait(PAUSE_SECONDS):
                return
            reply = connection.infer(requests[number], [SCORE, DELTA], {}, None)
            scores, deltas = reply.outputs
            replies.append(StatedReply(number, (reply.version, int(deltas[0, 0])), scores))


def _wait_for(
    state: ModelState, replies: Sequence[StatedReply], callers: Sequence[Future[None]]
) -> None:
    """Wait until a state has given enough replies. A caller's failure is raised at once."""
    deadline = time.monotonic() + SWAP_SECONDS
    while sum(reply.state == state for reply in replies) < REPLIES_PER_STATE:
        for caller in filter(Future.done, callers):
            caller.result()
        if time.monotonic() > deadline:
            raise Error(f"{_words(state)} was not served within {SWAP_SECONDS} s")
        time.sleep(0.1)


def _words(state: ModelState) -> str:
    version, delta = state
    return f"version {version} at delta {delta}"
