"""One contract for every device, strategy, tier and size: the cache is invisible."""

import hashlib
import itertools
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest

from embedding_backend.base import resources
from embedding_backend.cache.strategies import STRATEGIES
from tests.support.devices import ON_GPU, open_on
from tests.support.models import EXTREME_IDS, assert_same_bits

# A few slots a group, about one set, several sets, and a byte budget.
SIZES = ("0.3%", "3%", "30%", "24KiB")
TIERS = {
    "cpu": ("memory", "disk", "disk+host"),
    "gpu": ("zero-copy", "staged", "disk+host"),
}


def configurations():
    yield from itertools.product(["cpu"], STRATEGIES, TIERS["cpu"], SIZES)
    yield from itertools.product(["cpu"], ["adaptive"], TIERS["cpu"][:2], [0])
    yield "cpu", "adaptive", "memory", "100%"
    # Pairwise: each strategy and each size meets every tier.
    for turn, tier in enumerate(TIERS["gpu"]):
        for number, strategy in enumerate(STRATEGIES):
            yield "gpu", strategy, tier, SIZES[(number + turn) % 4]
    yield "gpu", "adaptive", "zero-copy", "100%"
    yield from itertools.product(["gpu"], ["adaptive"], TIERS["gpu"][:2], [0])


@dataclass
class Subject:
    tables: object
    twin: object
    folder: object
    size: object
    scale: int  # the interpreter gets smaller batches

    def check(self, ids, lengths=None):
        """Exact vectors, and counters that account for every occurrence."""
        before = self.tables.stats()
        assert_same_bits(self.tables.pool(ids, lengths), self.twin.pool(ids, lengths))
        expected = Counter(
            (feature.table, self.twin.row(feature.table, key) is None)
            for _, feature, bag in self.twin.bags(ids, lengths)
            for key in bag
        )
        for name, after in self.tables.stats().items():
            change = {key: after[key] - before[name][key] for key in after}
            assert change["unknown"] == expected[name, True]
            assert change["hits"] + change["misses"] == expected[name, False]
            assert 0 <= after["cached_rows"] <= len(self.twin.tables[name].ids)

    def check_rows(self, name, ids):
        expected = np.array([self.twin.row(name, key) for key in ids.tolist()])
        assert_same_bits(self.tables.rows(name, ids), expected)

    def cached(self):
        hot = self.tables.lookup.hot_set()
        held = [] if hot is None else list(zip(hot.tables.tolist(), hot.ids.tolist(), strict=True))
        assert len(set(held)) == len(held), "an id holds two slots"
        return held


@pytest.fixture(scope="module", params=configurations(), ids=lambda c: "-".join(map(str, c)))
def subject(request, mixed):
    device, strategy, tier, size = request.param
    twin, folder = mixed
    options = {"eviction": strategy, "steps_per_epoch": 3}
    with pytest.MonkeyPatch.context() as patch:
        if tier.startswith("disk"):
            patch.setattr(resources, "memory_limit", lambda: 40_000)
            options["host_cache"] = "12%" if tier == "disk+host" else 0
            options["cuda_graphs"] = False
        elif device == "gpu":
            options["misses"] = tier
        tables = open_on(device, folder, size, **options)
    assert tables.store.on_disk == tier.startswith("disk")
    if device == "gpu" and size != "100%":
        assert (tables.lookup.staged is None) == (tier == "zero-copy")
    return Subject(tables, twin, folder, size, 4 if device == "cpu" or ON_GPU else 1)


def test_traffic_never_changes_a_vector(subject):
    rng = np.random.default_rng(1)
    requests = [
        subject.twin.request(rng, int(rng.integers(1, 10 * subject.scale)), ragged=turn % 2 == 1)
        for turn in range(2 * subject.scale)
    ]
    for request in requests + requests[:2]:
        subject.check(*request)
    stats = subject.tables.stats().values()
    hits, misses = (sum(table[key] for table in stats) for key in ("hits", "misses"))
    assert (hits > 0) == (subject.size != 0)
    assert (misses > 0) == (subject.size != "100%")


def test_a_batch_larger_than_the_cache_with_duplicates_contending_for_every_set(subject):
    known = subject.twin.tables["user"].ids[: 150 * subject.scale]
    ids = np.random.default_rng(2).permutation(np.concatenate([known, known[:30].repeat(3)]))
    subject.check_rows("user", ids)
    subject.check_rows("user", ids[:100])


def test_extreme_negative_and_strided_ids(subject):
    ids = np.array(EXTREME_IDS + [-2, 499, 500, 1 << 31] + [n << 32 for n in range(2)])
    subject.check(np.tile(ids, (11, 2))[:, ::2].T[:, :11])  # strided in memory too


def test_a_flood_of_unknown_ids_changes_no_row_and_no_file(subject):
    def files():
        paths = sorted(path for path in subject.folder.rglob("*") if path.is_file())
        return [(path, hashlib.sha256(path.read_bytes()).digest()) for path in paths]

    rng = np.random.default_rng(3)
    before, cached, written = subject.tables.stats()["user"], subject.cached(), files()
    flood = rng.integers(1 << 40, 1 << 62, 20 * subject.scale**3).repeat(6)
    for _ in range(2):
        assert (subject.tables.rows("user", flood) == 0.25).all()
    assert subject.tables.stats()["user"] == {
        **before,
        "unknown": before["unknown"] + 2 * len(flood),
    }
    assert subject.cached() == cached
    assert files() == written
    subject.check(*subject.twin.request(rng, 5))
