"""Seeded streams of ids."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from embedding_backend.arrays import Int64s

ZIPF = 1.05


def zipf_ranks(
    rng: np.random.Generator, ids: int, shape: int | tuple[int, ...], skew: float = ZIPF
) -> Int64s:
    """Ranks from 0 to ids - 1; rank r has a chance proportional to (r + 1) ** -skew."""
    return np.searchsorted(_cumulative(ids, skew), rng.random(shape))


def zipf_rows(rng: np.random.Generator, rows: int, shape: tuple[int, ...]) -> Int64s:
    """Zipf-distributed row numbers, with the hot rows scattered over the table."""
    return np.random.default_rng(rows).permutation(rows)[zipf_ranks(rng, rows, shape)]


def raw_ids(numbers: Int64s) -> Int64s:
    """Distinct numbers to distinct ids that use all 64 bits."""
    return numbers * np.int64(0x2545F4914F6CDD1D)


@cache
def _cumulative(ids: int, skew: float) -> NDArray[np.float64]:
    weights = np.cumsum(np.arange(1, ids + 1, dtype=np.float64) ** -skew)
    cumulative: NDArray[np.float64] = weights / weights[-1]
    return cumulative
