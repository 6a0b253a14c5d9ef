"""Measures of how well scores predict clicks.

Labels are 0 or 1, and both labels and scores are [n] or [n, 1].
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from embedding_backend.base.arrays import Array
from embedding_backend.base.errors import InputError

# A float32 sigmoid rounds to exactly 0 or 1, where the loss would be infinite.
_SMALLEST_PROBABILITY = 1e-7
MOST_SCORES = 1 << 17  # that `RunningQuality` keeps apart


def auc(labels: ArrayLike, scores: ArrayLike) -> float:
    """Compute the chance that a click outscores a non-click, with ties counting half.

    It is NaN if the labels are all of one class, or if a score is NaN.
    """
    clicked, values = _paired(labels, scores)
    clicks, others = np.sort(values[clicked]), np.sort(values[~clicked])
    if not clicks.size or not others.size or np.isnan(values).any():
        return math.nan
    below = np.searchsorted(others, clicks, side="left")
    below_or_tied = np.searchsorted(others, clicks, side="right")
    return float((below + below_or_tied).mean() / (2 * others.size))


def log_loss(labels: ArrayLike, scores: ArrayLike) -> float:
    """Compute the mean cross-entropy of click probabilities, in nats. It is NaN with no rows."""
    clicked, values = _paired(labels, scores)
    if not values.size:
        return math.nan
    likelihood = np.where(clicked, values, 1 - values)
    return float(-np.log(np.maximum(likelihood, _SMALLEST_PROBABILITY)).mean())


class RunningQuality:
    """The AUC and the log loss of scores that arrive in parts, in memory that does not grow.

    It counts the clicks and the non-clicks at each distinct score, which is exact. Beyond
    MOST_SCORES of those, it merges rare neighbours, which moves the AUC by about 1e-6 or less.
    """

    def __init__(self) -> None:
        self.rows = 0
        self.are_probabilities = True
        self._has_nan = False
        self._total_loss = 0.0
        self._scores: Array = np.empty(0)  # distinct and rising
        self._counts: Array = np.empty((0, 2), np.int64)  # of non-clicks and clicks, for each score
        self._waiting: list[tuple[Array, Array]] = []
        self._counted_rows = 0

    def add(self, labels: ArrayLike, scores: ArrayLike) -> None:
        clicked, values = _paired(labels, scores)
        if not values.size:
            return
        self.rows += values.size
        self.are_probabilities &= bool(((values >= 0) & (values <= 1)).all())
        self._has_nan |= bool(np.isnan(values).any())
        self._total_loss += log_loss(clicked, values) * values.size
        self._waiting.append((values, np.stack([~clicked, clicked], axis=1)))
        if self.rows - self._counted_rows >= MOST_SCORES // 2:
            self._count()

    @property
    def log_loss(self) -> float:
        return self._total_loss / self.rows if self.rows else math.nan

    @property
    def auc(self) -> float:
        self._count()
        others, clicks = self._counts.T.astype(np.float64)
        if not clicks.any() or not others.any() or self._has_nan:
            return math.nan
        wins = (clicks * (others.cumsum() - others / 2)).sum()
        return float(wins / (clicks.sum() * others.sum()))

    def _count(self) -> None:
        """Add the waiting rows to the counts."""
        if not self._waiting:
            return
        parts = [(self._scores, self._counts), *self._waiting]
        scores, counts = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
        self._waiting, self._counted_rows = [], self.rows
        order = np.argsort(scores, kind="stable")
        scores, starts = np.unique(scores[order], return_index=True)
        counts = np.add.reduceat(counts[order], starts)
        if len(scores) > MOST_SCORES:
            # A score that reaches the next quantile stays apart, so a frequent one always does.
            quantiles = counts.sum(axis=1).cumsum() // (1 + 2 * self.rows // MOST_SCORES)
            apart = np.diff(quantiles, prepend=-1) > 0
            starts = np.flatnonzero(apart | np.roll(apart, 1))
            middles = (starts + np.append(starts[1:], len(scores))) // 2
            scores, counts = scores[middles], np.add.reduceat(counts, starts)
        self._scores, self._counts = scores, counts


def _paired(labels: ArrayLike, scores: ArrayLike) -> tuple[Array, Array]:
    clicked = np.ravel(labels) > 0
    values = np.ravel(scores).astype(np.float64)
    if clicked.size != values.size:
        raise InputError(f"there are {clicked.size} labels but {values.size} scores")
    return clicked, values
