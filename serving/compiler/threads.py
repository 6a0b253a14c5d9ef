"""Sharing the parts of a batch among threads."""

import contextlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache


def run_together(parts: Sequence[Callable[[], bool]], threads: int) -> list[bool]:
    """Run the first part in this thread, and then any other that no helper has started by then."""
    offered: dict[int, Future[bool]] = {}
    with contextlib.suppress(RuntimeError):  # Helpers take no work once the main thread has ended.
        for number in range(1, len(parts)):
            offered[number] = _helpers(threads - 1).submit(parts[number])
    own = [part() for n, part in enumerate(parts) if n not in offered or offered[n].cancel()]
    return own + [future.result() for future in offered.values() if not future.cancelled()]


@cache
def _helpers(count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, "dense")


os.register_at_fork(after_in_child=_helpers.cache_clear)  # A child has none of their threads.
