"""Each eviction strategy against a plain statement of its rule, on the CPU and the GPU."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from embedding_backend import InputError, open_tables
from embedding_backend.cache.counters import ADMISSIONS, CACHED_ROWS, EVICTIONS
from embedding_backend.cache.geometry import BIDS, WAYS
from embedding_backend.cache.policy import TABLE_SALT, slot_hash
from loadtests.fixtures.traces import zipf_ranks
from tests.support.devices import ON_GPU, open_on
from tests.support.models import Twin, random_table

ROWS, STEPS_PER_EPOCH = 1600, 3
ONE_SET = "1%"
FIVE = ("lru", "lfu", "epoch-lru", "epoch-lfu", "custom")
PRIORITIES = np.random.default_rng(0).integers(1, 1 << 32, ROWS, dtype=np.uint32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    data = replace(random_table("t", ROWS, 4), priorities=PRIORITIES)
    return Twin([data]).write(tmp_path_factory.mktemp("priorities"))


def cold(device, folder, size, **options):
    """With no warm start, so that the rule decides everything."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("embedding_backend.store.reader.LocalStore.heat", lambda *_: iter(()))
        return open_on(device, folder, size, steps_per_epoch=STEPS_PER_EPOCH, **options)


def cached(tables):
    return tables.lookup.hot_set().ids.tolist()


class OneSet:
    """HierarchicalKV's rules, except that a hit also updates the score."""

    def __init__(self, strategy):
        self.strategy, self.step, self.slots = strategy, 0, []

    def score(self, key, uses):
        epoch = self.step // STEPS_PER_EPOCH
        return {
            "lru": self.step,
            "lfu": uses,
            "epoch-lru": (epoch, self.step),
            "epoch-lfu": (epoch, uses),
            "custom": int(PRIORITIES[key]),
        }[self.strategy]

    def look_up(self, ids):
        batch = Counter(ids.tolist())
        for slot in self.slots:
            if slot["id"] in batch:
                slot["uses"] += batch.pop(slot["id"])
                slot["score"] = self.score(slot["id"], slot["uses"])
        rank = (lambda key: int(PRIORITIES[key])) if self.strategy == "custom" else batch.get
        for key in sorted(batch, key=rank, reverse=True)[:BIDS]:
            new = {"id": key, "uses": batch[key], "score": self.score(key, batch[key])}
            if len(self.slots) < WAYS:
                self.slots.append(new)
                continue
            lowest = min(self.slots, key=lambda slot: slot["score"])
            if self.strategy == "lfu" or new["score"] >= lowest["score"]:
                lowest.update(new)
        self.step += 1


@pytest.mark.parametrize("strategy", FIVE)
@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_one_set_follows_the_rule(folder, device, strategy):
    tables, rule = cold(device, folder, ONE_SET, eviction=strategy), OneSet(strategy)
    rng = np.random.default_rng(1)
    for _ in range(200 if device == "cpu" or ON_GPU else 8):
        ids = zipf_ranks(rng, 60, int(rng.integers(1, 40)), skew=0.7)
        tables.rows("t", ids)
        rule.look_up(ids)
        assert cached(tables) == [slot["id"] for slot in rule.slots]
    totals = tables.lookup.counters()[0]
    assert totals[CACHED_ROWS] == totals[ADMISSIONS] - totals[EVICTIONS] == WAYS
    assert totals[EVICTIONS] > 0


@pytest.mark.parametrize(
    ("strategy", "misses"),
    [("epoch-lfu", "zero-copy"), ("custom", "staged"), ("adaptive", "zero-copy")]
    + [(strategy, misses) for strategy in FIVE for misses in ("staged", "zero-copy") if ON_GPU],
)
def test_many_sets_hold_the_same_ids_on_both_devices(folder, strategy, misses):
    on_cpu = cold("cpu", folder, "10%", eviction=strategy)
    on_gpu = cold("gpu", folder, "10%", eviction=strategy, misses=misses)
    rng = np.random.default_rng(2)
    for _ in range(60 if ON_GPU else 5):
        ids = zipf_ranks(rng, ROWS + 50, 3000 if ON_GPU else 250, skew=0.8)
        np.testing.assert_array_equal(on_gpu.rows("t", ids), on_cpu.rows("t", ids))
    if strategy == "adaptive":  # ghosts may race on a GPU, so it need only do as well
        assert on_gpu.stats()["t"]["hits"] == pytest.approx(on_cpu.stats()["t"]["hits"], rel=0.02)
    else:
        assert cached(on_gpu) == cached(on_cpu)
        np.testing.assert_array_equal(on_gpu.lookup.counters(), on_cpu.lookup.counters())


def hit_rate(tables, ids):
    before = tables.stats()["t"]["hits"]
    for batch in ids.reshape(-1, 100):
        tables.rows("t", batch)
    return (tables.stats()["t"]["hits"] - before) / ids.size


def test_the_default_keeps_hot_rows_through_a_scan_and_lru_does_not(folder):
    hot, rates = np.arange(50), {}
    for strategy in ("adaptive", "lru"):
        tables = cold("cpu", folder, "10%", eviction=strategy)
        hit_rate(tables, np.tile(hot, 40))
        hit_rate(tables, np.arange(100, ROWS))
        rates[strategy] = hit_rate(tables, np.tile(hot, 2))
    assert rates == {"adaptive": 1, "lru": 0}


def test_the_default_follows_a_shift_in_traffic_and_lfu_does_not(folder):
    rates = {}
    for strategy in ("adaptive", "lfu"):
        tables = cold("cpu", folder, "10%", eviction=strategy)
        hit_rate(tables, np.tile(np.arange(400), 300))
        hit_rate(tables, np.tile(np.arange(500, 600), 20))
        rates[strategy] = hit_rate(tables, np.arange(500, 600))
    assert rates["adaptive"] > 0.95 > 0.3 > rates["lfu"]


def test_a_model_with_priorities_starts_with_its_highest_priority_rows(folder):
    assert set(cached(open_tables(folder, cache=ONE_SET))) == set(np.argsort(PRIORITIES)[-WAYS:])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eviction": "fifo"}, "eviction must be one of adaptive, lru"),
        ({"eviction": "custom"}, "converted with --score"),
        ({"steps_per_epoch": 0}, "steps_per_epoch must be"),
        ({"misses": "fast"}, "misses must be"),
        ({"host_cache": "lots"}, "host_cache must be bytes"),
    ],
)
def test_bad_options_are_named(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        open_tables(Twin([random_table("t", 10, 4)]).write(tmp_path), cache="50%", **options)


def test_ids_that_are_multiples_of_the_salt_hash_apart_in_each_table():
    ids = np.arange(100) * np.int64(TABLE_SALT)
    assert len({slot_hash(table, key) for table in range(26) for key in ids}) == 26 * 100
