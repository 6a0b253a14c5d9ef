"""The generated click log."""

import numpy as np

from serving.logs.criteo import read_log
from serving.training.synthetic import write_synthetic_log


def test_the_seed_fixes_the_bytes(tmp_path):
    for name, seed in [("a", 1), ("b", 1), ("c", 2)]:
        write_synthetic_log(tmp_path / name, 50, seed)
    a, b, c = ((tmp_path / name).read_bytes() for name in "abc")
    assert a == b != c


def test_ids_are_skewed_and_some_fields_empty(tmp_path):
    write_synthetic_log(tmp_path / "log.tsv", 5000, seed=0)
    log = read_log(tmp_path / "log.tsv")
    assert len(log) == 5000
    assert 0.2 < log.labels.mean() < 0.35
    assert 0.03 < np.isnan(log.dense).mean() < 0.15
    assert 0.03 < (log.ids == 0).mean() < 0.15
    counts = np.sort(np.unique(log.ids[:, 24], return_counts=True)[1])
    assert len(counts) > 1000
    assert counts[-10:].sum() > len(log) / 4
