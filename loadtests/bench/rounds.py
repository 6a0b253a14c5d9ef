"""Interleaved rounds, so that a noisy machine slows every contender alike."""

import platform
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Seconds = NDArray[np.float64]  # one value a round


def interleave(
    contenders: Mapping[str, Callable[[int], object]],
    batches: int,
    rounds: int,
    finish: Callable[[], object] = lambda: None,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, Seconds]:
    """Time the contenders in turn, and return each one's seconds per call in every round.

    In a round, each contender is called with the same `batches` batch numbers, which no other round
    uses. The first round warms up and is dropped. `finish` waits for a device.
    """
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(rounds + 1):
        names = list(contenders)
        if turn % 2:
            names.reverse()
        for name in names:
            start = clock()
            for batch in range(turn * batches, (turn + 1) * batches):
                contenders[name](batch)
            finish()
            seconds[name].append((clock() - start) / batches)
    return {name: np.array(values[1:]) for name, values in seconds.items()}


def ratio(ours: Seconds, peer: Seconds) -> str:
    """Format how many times faster ours is, round by round: the median, and the quartiles."""
    low, middle, high = np.percentile(peer / ours, [25, 50, 75])
    return f"{middle:.2f}x ({low:.2f}-{high:.2f})"


def rate(count: float, seconds: Seconds) -> str:
    """Format the median rate a second, of `count` things a call."""
    per_second = count / float(np.median(seconds))
    return f"{per_second / 1e6:,.1f} M" if per_second >= 1e6 else f"{per_second / 1e3:,.1f} k"


def print_markdown(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table row by row, as results arrive."""
    print(f"\n| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def processor() -> str:
    """Describe this machine's processor and its number of cores."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{names[0] if names else platform.machine()}, {len(names)} cores"
