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


def _paired(labels: ArrayLike, scores: ArrayLike) -> tuple[Array, Array]:
    clicked = np.ravel(labels) > 0
    values = np.ravel(scores).astype(np.float64)
    if clicked.size != values.size:
        raise InputError(f"there are {clicked.size} labels but {values.size} scores")
    return clicked, values
