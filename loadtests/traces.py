"""Seeded streams of ids."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from embedding_backend.base.arrays import Int64s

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


def drift(ranks: Int64s, ids: int, period: int, rng: np.random.Generator) -> Int64s:
    """Every `period` lookups, a random half of the ranks move to ids never seen before."""
    trace, id_of_rank = ranks.copy(), np.arange(ids)
    for turn, start in enumerate(range(0, len(ranks), period), 1):
        trace[start : start + period] = id_of_rank[ranks[start : start + period]]
        moved = np.flatnonzero(rng.random(ids) < 0.5)
        id_of_rank[moved] = moved + turn * ids
    return trace


def scan(ranks: Int64s, ids: int, run: int) -> Int64s:
    """Every third run of lookups is replaced by new ids in sequence, each used once."""
    trace = ranks.copy()
    scanned = np.flatnonzero(np.arange(len(ranks)) // run % 3 == 2)
    trace[scanned] = ids + np.arange(len(scanned))
    return trace
