"""Deltas on every device and tier: no stale row, no mixed state, and exact counters."""

import shutil
import threading
from collections import Counter

import numpy as np
import pytest

from embedding_backend.base import resources
from tests.support.deltas import Edit, append, covering, random_edits
from tests.support.devices import ON_GPU, needs_gpu, open_on
from tests.support.models import Twin, assert_same_bits, random_table

CONFIGURATIONS = [
    ("cpu", "memory", 0),
    ("cpu", "memory", "30%"),
    ("cpu", "memory", "100%"),
    ("cpu", "disk+host", "3%"),
    ("gpu", "zero-copy", "30%"),
    ("gpu", "staged", 0),
]
if ON_GPU:
    CONFIGURATIONS += [
        ("gpu", "zero-copy", "100%"),
        ("gpu", "disk+host", "3%"),
        ("gpu", "staged", "30%"),
    ]


def check(tables, twin, request):
    """Returns the hits and the misses."""
    before = tables.stats()
    assert_same_bits(tables.pool(*request), twin.pool(*request))
    expected = Counter(
        (feature.table, twin.row(feature.table, key) is None)
        for _, feature, bag in twin.bags(*request)
        for key in bag
    )
    total = Counter()
    for name, after in tables.stats().items():
        change = {key: after[key] - before[name][key] for key in after}
        assert change["unknown"] == expected[name, True]
        assert change["hits"] + change["misses"] == expected[name, False]
        total.update(change)
    return total["hits"], total["misses"]


@pytest.mark.parametrize(("device", "tier", "size"), CONFIGURATIONS)
def test_no_tier_serves_a_stale_row(mixed, tmp_path, monkeypatch, device, tier, size):
    base, folder = mixed[0], shutil.copytree(mixed[1], tmp_path / "1")
    options = {"misses": tier} if tier in ("staged", "zero-copy") else {}
    if tier == "disk+host":
        monkeypatch.setattr(resources, "memory_limit", lambda: 40_000)
        options["host_cache"] = "12%"
    tables, twin, rng = open_on(device, folder, size, **options), base, np.random.default_rng(0)
    quick = device == "cpu" or ON_GPU
    deltas = [random_edits(base, rng) for _ in range(6 if quick else 2)]
    del deltas[1]["half"]  # a table that a delta leaves alone keeps the earlier changes
    request = covering(base, *deltas)
    check(tables, twin, request)  # every tier now holds rows that are about to change
    for number, edits in enumerate(deltas, 1):
        twin = append(folder, twin, edits)
        assert tables.refresh() == number
        hits, misses = check(tables, twin, request)
        assert (hits > 0) == (size != 0)
        assert not (size == "100%" and misses)
        if quick:
            check(tables, twin, twin.request(rng, 40, ragged=number % 2 == 0))
    bags = tables.layout.bags(*request)
    assert_same_bits(tables.reference(bags), twin.pool(*request))
    if quick:
        reopened = open_on(device, folder, size, **options)
        assert (reopened.delta, reopened.delta_fault) == (len(deltas), None)
        check(reopened, twin, request)


def test_whole_tables_on_a_gpu_take_the_deltas_present_at_load(tmp_path):
    twin = Twin([random_table("a", 30, 4, hashed=True), random_table("b", 30, 4)])
    folder, edits = twin.write(tmp_path), random_edits(twin, np.random.default_rng(0))
    twin = append(folder, twin, edits)
    assert check(open_on("gpu", folder, "100%"), twin, covering(twin, edits))[1] == 0


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=needs_gpu)])
def test_a_batch_sees_all_of_a_delta_or_none_of_it(tmp_path, device):
    rows, width = (20_000, 128) if device == "gpu" else (2000, 8)  # on a GPU, several pieces
    twin = Twin([random_table("a", rows, width, hashed=True), random_table("b", rows, width)])
    folder = twin.write(tmp_path)

    def publish(value):
        filled, none = np.full((rows, width), value, np.float32), np.empty(0, np.int64)
        append(folder, twin, {n: Edit(data.ids, filled, none) for n, data in twin.tables.items()})

    publish(1)
    tables, seen, done = open_on(device, folder, "10%"), set(), threading.Event()
    ids = np.stack([data.ids for data in twin.tables.values()], axis=1)

    def publisher():
        try:
            for value in range(2, 13):
                publish(value)
                tables.refresh()
        finally:
            done.set()

    thread, rng = threading.Thread(target=publisher), np.random.default_rng(0)
    thread.start()
    while not done.wait(0.0005) or tables.delta not in seen:
        # Sizes vary, so that a GPU records graphs while rows are being uploaded.
        bags = tables.layout.bags(rng.choice(ids, int(2 ** rng.uniform(0, 11))))
        result = tables.run([bags])
        assert (result.output == result.delta).all()
        seen.add(result.delta)
    thread.join()
    assert 12 in seen
