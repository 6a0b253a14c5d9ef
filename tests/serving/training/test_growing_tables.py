"""Tables that admit ids by their counts."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from serving.training.growing_tables import GrowingTables


def tables_for(ids, min_count):
    return GrowingTables(np.int64(ids), 2, min_count, np.random.default_rng(0))


def test_an_id_seen_five_times_in_a_batch_counts_five():
    tables = tables_for([[7]] * 5 + [[8]] * 4, min_count=5)
    tables.count(np.arange(9))
    (table,) = tables.export(["a"])
    assert (table.ids.tolist(), table.counts.tolist()) == ([7], [5])


def test_an_id_reads_zeros_and_is_not_trained_until_admitted():
    # The second feature has the same id once, and must not share the first's count.
    tables = tables_for([[0, 0], [0, 1]], min_count=2)
    first, second = np.array([0]), np.array([1])
    tables.count(first)
    tables.update(first, np.ones((1, 4), np.float32), rate=1)
    assert not tables.lookup(first).any()
    tables.count(second)
    assert (tables.lookup(first) != 0).tolist() == [[True, True, False, False]]
    assert np.abs(tables.lookup(first)).max() <= 0.01


def test_adagrad_sums_an_ids_gradients_and_leaves_other_rows():
    tables = tables_for([[5], [6], [5]], min_count=1)
    everything = np.arange(3)
    tables.count(everything)
    before = tables.lookup(everything)
    for _ in range(2):
        tables.update(np.array([0, 2]), np.float32([[1, 1], [2, 3]]), rate=0.5)
    step = 0.5 * np.array([3, 4]) * (12.51**-0.5 + 25.01**-0.5)
    assert_allclose(before - tables.lookup(everything), [step, [0, 0], step], rtol=1e-6)


def test_growth_keeps_earlier_rows():
    tables = tables_for(np.arange(100)[:, None], min_count=1)
    rows = []
    for batch in np.arange(100)[:, None]:
        tables.count(batch)
        rows.append(tables.lookup(batch)[0])
    assert_array_equal(tables.export(["a"])[0].rows, rows)
