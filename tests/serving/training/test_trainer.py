"""Whole runs of the reference trainer."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from embedding_backend.base.errors import InputError
from serving.logs.criteo import Log, read_log
from serving.logs.layout import ID_COLUMNS
from serving.quality import auc, log_loss
from serving.training.checkpoint import save_checkpoint
from serving.training.synthetic import write_synthetic_log
from serving.training.trainer import train


def part(log, rows):
    return Log(log.labels[rows], log.dense[rows], log.ids[rows])


def held_out(log, offset=4):
    """Train on four rows in five; return the run and the fifth rows' labels and scores."""
    held = np.arange(len(log)) % 5 == offset
    trained = train(part(log, ~held))
    return trained, log.labels[held], trained.checkpoint.predict(log.dense[held], log.ids[held])


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    path = tmp_path_factory.mktemp("log") / "synthetic.tsv"
    write_synthetic_log(path, 50_000, seed=0)
    return read_log(path)


@pytest.fixture
def tiny(log):
    return part(log, slice(200))


def test_learns_the_synthetic_log_and_reports_a_fair_figure(log):
    trained, labels, scores = held_out(log)
    assert auc(labels, scores) > 0.75
    assert scores.mean() == pytest.approx(labels.mean(), abs=0.02)
    assert trained.measured_rows == 8000
    assert trained.auc == pytest.approx(auc(labels, scores), abs=0.025)
    assert trained.log_loss == pytest.approx(log_loss(labels, scores), abs=0.025)


@pytest.mark.parametrize("min_count", [1, 2, 5, 1000])
def test_admits_exactly_the_ids_that_occur_often_enough(tiny, min_count):
    trained = train(tiny, min_count=min_count)
    tables = trained.checkpoint.tables
    assert tuple(table.name for table in tables) == ID_COLUMNS
    for table, column in zip(tables, tiny.ids.T, strict=True):
        ids, counts = np.unique(column, return_counts=True)
        assert_array_equal(table.ids, ids[counts >= min_count])
        assert_array_equal(table.counts, counts[counts >= min_count])
        assert table.rows.shape == (len(table.ids), 16)
    assert trained.ids_seen == sum(len(set(column)) for column in tiny.ids.T)
    assert trained.ids_admitted == sum(len(table.ids) for table in tables)


def test_the_seed_fixes_the_file(tiny, tmp_path):
    for name, seed in [("a", 1), ("b", 1), ("c", 2)]:
        save_checkpoint(train(tiny, seed=seed).checkpoint, tmp_path / name)
    a, b, c = ((tmp_path / name).read_bytes() for name in "abc")
    assert a == b != c


@pytest.mark.parametrize(("rows", "label"), [(1, 0), (200, 0), (200, 1)])
def test_one_class_and_no_counts_still_train(log, rows, label):
    odd = Log(np.full(rows, label, "f"), np.full((rows, 13), np.nan, "f"), log.ids[:rows])
    trained = train(odd)
    assert np.isnan(trained.auc)
    assert (np.abs(trained.checkpoint.predict(odd.dense, odd.ids) - label) < 0.5).all()


def test_progress_counts_rows_to_the_end(tiny):
    calls = []
    train(part(tiny, slice(10)), on_progress=lambda *call: calls.append(call))
    assert calls == [(4, 10), (8, 10), (10, 10)]


def test_bad_arguments_are_refused(tiny):
    with pytest.raises(InputError, match="no label"):
        train(replace(tiny, labels=None))
    with pytest.raises(InputError, match="at least 1, not 0"):
        train(tiny, min_count=0)


@pytest.mark.parametrize("offset", [0, 4])
def test_held_out_auc_on_kaggle_rows(reference_data, offset):
    _, labels, scores = held_out(read_log(reference_data / "criteo/kaggle_labelled.tsv"), offset)
    assert auc(labels, scores) > 0.74


def test_rare_clicks_are_calibrated(reference_data):
    _, labels, scores = held_out(read_log(reference_data / "criteo/terabyte_labelled.tsv"))
    assert scores.mean() == pytest.approx(labels.mean(), abs=0.01)
    assert auc(labels, scores) > 0.6
