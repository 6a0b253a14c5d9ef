"""AUC and log loss."""

import math

import numpy as np
import pytest

from embedding_backend.base.errors import InputError
from serving.quality import auc, log_loss


def test_auc_of_known_rankings():
    assert auc([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8]) == 0.75
    assert auc([0, 1], [0.9, 0.1]) == 0
    assert auc([0, 1, 0, 1], [0.5] * 4) == 0.5


def test_auc_with_ties_equals_a_count_over_all_pairs():
    random = np.random.default_rng(0)
    labels, scores = random.integers(0, 2, 300), random.integers(0, 8, 300)
    signs = np.sign(scores[labels == 1, None] - scores[labels == 0])
    assert auc(labels, scores[:, None]) == pytest.approx((signs.mean() + 1) / 2)


@pytest.mark.parametrize(
    ("labels", "scores"), [([1, 1], [0.2, 0.3]), ([0], [0.2]), ([], []), ([0, 1], [0.1, math.nan])]
)
def test_auc_is_nan_where_undefined(labels, scores):
    assert math.isnan(auc(labels, scores))


def test_log_loss_takes_a_column_of_scores():
    assert log_loss([1, 0], [[0.8], [0.4]]) == pytest.approx(-math.log(0.8 * 0.6) / 2)


def test_log_loss_of_a_certain_mistake_is_finite():
    assert log_loss([1, 0], np.float32([0, 1])) == pytest.approx(-math.log(1e-7))


@pytest.mark.parametrize("measure", [auc, log_loss])
def test_unequal_lengths_are_refused(measure):
    with pytest.raises(InputError, match="2 labels but 1 scores"):
        measure([0, 1], [0.5])
