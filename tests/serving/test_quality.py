"""AUC and log loss."""

import math
import tracemalloc

import numpy as np
import pytest

from embedding_backend.base.errors import InputError
from serving import quality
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


@pytest.mark.parametrize("kind", ["spread", "narrow", "sorted", "tied"])
def test_running_figures_are_close_in_bounded_memory(monkeypatch, kind):
    monkeypatch.setattr(quality, "MOST_SCORES", 2048)
    rng = np.random.default_rng(0)
    chances = np.sort(rng.random(200_000)) if kind == "sorted" else rng.random(200_000)
    labels = rng.random(len(chances)) < chances
    scores = {
        "narrow": 0.5 + chances * 1e-9,
        "tied": np.where(rng.random(len(chances)) < 0.5, chances.round(1), chances),
    }.get(kind, chances)
    running = quality.RunningQuality()
    tracemalloc.start()
    for start in range(0, len(scores), 500):
        running.add(labels[start : start + 500], scores[start : start + 500])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < scores.nbytes / 2
    assert running.auc == pytest.approx(auc(labels, scores), abs=1e-4)
    assert running.log_loss == pytest.approx(log_loss(labels, scores))


@pytest.mark.parametrize(
    ("labels", "scores"),
    [
        ([0, 1, 1, 0], [0.2, 0.2, 0.9, 0.7]),
        ([1, 1], [0, 1]),
        ([0, 1], [0, np.nan]),
        ([], []),
    ],
)
def test_running_figures_are_exact_for_few_scores(labels, scores):
    running = quality.RunningQuality()
    running.add(labels[:1], scores[:1])
    running.add(labels[1:], scores[1:])
    expected = [auc(labels, scores), log_loss(labels, scores)]
    np.testing.assert_allclose([running.auc, running.log_loss], expected, rtol=1e-12)
