"""Sharing the parts of a batch among threads."""

import contextlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import TypeVar

T = TypeVar("T")


def run_together(parts: Sequence[Callable[[], T]], threads: int) -> list[T]:
    """Run the first part in this thread, and then any other that no helper has started by then."""
    if threads == 1:
        return [part() for part in parts]
    offers = [_offer(part, threads) for part in parts[1:]]
    results = [parts[0]()]
    results += [part() for part, offer in zip(parts[1:], offers, strict=True) if offer.cancel()]
    return results + [offer.result() for offer in offers if not offer.cancelled()]


def _offer(part: Callable[[], T], threads: int) -> Future[T]:
    """Queue a part for the helpers, which start it only if its future has not been cancelled.

    The future is our own, since a pool that cannot start a thread raises and yet keeps the work.
    """
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(part())
            except Exception as error:
                future.set_exception(error)

    with contextlib.suppress(RuntimeError):  # It also takes no work once the main thread has ended.
        _helpers(threads - 1).submit(run)
    return future


@cache
def _helpers(count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, "helper")


os.register_at_fork(after_in_child=_helpers.cache_clear)  # A child has none of their threads.
