"""Sizes, budgets, whole tables, the filter, the host tier and warm starts."""

import logging
from dataclasses import replace

import numpy as np
import pytest

from embedding_backend import InputError, open_tables
from embedding_backend.base import resources
from embedding_backend.cache.counters import HITS
from embedding_backend.cache.geometry import POLICY_BYTES_PER_SET, WAYS, choose_geometry
from embedding_backend.cache.size import parse_size
from embedding_backend.gpu.common import DISTINCT
from embedding_backend.store.schema import Feature, Schema, Table
from loadtests.fixtures.traces import zipf_ranks
from tests.support.devices import ON_GPU, open_on
from tests.support.models import Twin, assert_same_bits, random_table


@pytest.mark.parametrize(
    ("text", "size"),
    [("2GiB", 2 << 30), ("1.5 MB", 1_500_000), ("512Mi", 512 << 20), ("64", 64), (0, 0), (9, 9)],
)
def test_sizes_in_bytes(text, size):
    assert parse_size(text, "cache").bytes == size


@pytest.mark.parametrize(
    "text", ["101%", "-1", "1.5", "", "ten", "1e9", "2 XB", 0.1, True, "1,5GB"]
)
def test_bad_sizes_are_refused(text):
    with pytest.raises(InputError, match="cache must be bytes"):
        parse_size(text, "cache")


def test_policy_state_is_under_32_bytes_a_row():
    assert POLICY_BYTES_PER_SET / WAYS < 32


def test_small_tables_are_whole_and_the_rest_share_sets_by_form():
    forms = [(10, 8), (50_000, 8), (40_000, 8), (9_990, 16)]
    tables = tuple(Table(f"t{n}", width, False, rows) for n, (rows, width) in enumerate(forms))
    geometry = choose_geometry(Schema(tables, (Feature("f", "t0"),)), parse_size("1%", "cache"))
    assert geometry.whole == (0,)
    assert [(group.tables, group.slots) for group in geometry.groups] == [
        ((1, 2), 660),
        ((3,), 330),
    ]


@pytest.mark.parametrize("budget", [8_000, 20_000, 40_000])
@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_a_byte_budget_covers_every_array_and_is_mostly_used(mixed, device, budget):
    lookup = open_on(device, mixed[1], budget).lookup
    if device == "cpu":
        arrays = [*lookup.source.memory, *lookup.source.slots]
    else:
        arrays = [*lookup.cache.memory, *lookup.cache.rows, *lookup.cache.directory]
    assert 0.7 * budget < sum(array.nbytes for array in arrays) <= lookup.cache_bytes <= budget


def test_the_filter_stops_most_unknown_ids_on_the_device_and_no_known_one(tmp_path):
    data = random_table("t", 20_000 if ON_GPU else 1500, 1, hashed=True)
    tables = open_on("gpu", Twin([data]).write(tmp_path), "1%", misses="staged")
    assert_same_bits(tables.rows("t", data.ids), data.rows)
    tables.rows("t", np.arange(10, 2010))
    assert tables.stats()["t"]["unknown"] == 2000
    assert int(tables.lookup.workspace.header[DISTINCT.value]) < 0.05 * 2000  # went to the host


def test_zero_copy_misses_beyond_the_fetch_buffer_are_still_exact(tmp_path, monkeypatch):
    monkeypatch.setattr("embedding_backend.gpu.launches.FETCH_BUFFER_BYTES", 10 * 32)
    data = random_table("t", 200, 8)
    tables = open_on("gpu", Twin([data]).write(tmp_path), "50%", misses="zero-copy")
    for _ in range(2):
        assert_same_bits(tables.rows("t", data.ids), data.rows)
    assert tables.stats()["t"]["hits"] > 10


def test_a_pinned_copy_over_the_host_budget_gives_way_to_staging_and_says_so(mixed, caplog):
    tables = open_on("gpu", mixed[1], "3%", misses="zero-copy", host_cache="20KiB")
    assert "misses: staged, because a pinned copy" in caplog.text
    host = tables.lookup.staged.source
    assert 0 < host.geometry.bytes <= 20 << 10
    tables.rows("user", mixed[0].tables["user"].ids[:120])
    tables.rows("user", mixed[0].tables["user"].ids[:120])
    assert host.totals[0, HITS] > 20


def test_tables_larger_than_memory_get_a_host_cache_ten_times_the_first(tmp_path, monkeypatch):
    folder = Twin([random_table("t", 50_000, 8)]).write(tmp_path)
    assert open_tables(folder).lookup.cache_bytes == 0
    monkeypatch.setattr(resources, "memory_limit", lambda: 1_000_000)
    monkeypatch.setattr(resources, "memory_available", lambda: 800_000)
    assert open_tables(folder).lookup.cache_bytes == pytest.approx(400_000, rel=0.01)
    below = open_tables(folder, cache=20_000).lookup.source._source
    assert below.geometry.bytes == pytest.approx(200_000, rel=0.02)
    with pytest.raises(InputError, match="this process may use 1,000,000"):
        open_tables(folder, cache="100%")


@pytest.mark.parametrize(
    "files",
    [
        {"own": "0::/pod\n", "pod/cpu.max": "150000 100000", "pod/memory.max": "5000",
         "pod/memory.stat": "anon 1000\nfile 9\nshmem 500", "memory.max": "max"},
        {"own": "2:cpu,cpuacct:/pod\n1:memory:/pod\n", "cpu,cpuacct/cpu.cfs_quota_us": "100000",
         "cpu,cpuacct/cpu.cfs_period_us": "100000", "memory/pod/memory.limit_in_bytes": "5000",
         "memory/pod/memory.stat": "total_rss 1500"},
    ],
)  # fmt: skip
def test_a_containers_limits_are_read(tmp_path, monkeypatch, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "OWN_CGROUPS", tmp_path / "own")
    assert resources.cpu_limit() == 1
    assert (resources.memory_limit(), resources.memory_available()) == (5000, 3500)


class TestWarmStart:
    ROWS = 100_000

    @pytest.fixture
    def data(self):
        return random_table("t", self.ROWS, 1, hashed=True)

    def hit_rate(self, tables, data, batches, seed):
        before = tables.stats()["t"]["hits"]
        for ranks in zipf_ranks(np.random.default_rng(seed), self.ROWS, (batches, 128)):
            assert_same_bits(tables.rows("t", data.ids[ranks]), data.rows[ranks])
        return (tables.stats()["t"]["hits"] - before) / (batches * 128)

    def test_the_first_100_batches_are_within_3_points_of_steady(self, tmp_path, data):
        plain = Twin([data]).write(tmp_path / "plain")
        first = open_tables(plain, cache="10%")
        cold = self.hit_rate(first, data, 100, seed=1)
        self.hit_rate(first, data, 2500, seed=2)
        steady = self.hit_rate(first, data, 500, seed=3)
        first.save_hot_set(tmp_path / "hot.npz")
        assert cold < steady - 0.1

        saved = open_tables(plain, cache="10%", hot_set=tmp_path / "hot.npz")
        assert self.hit_rate(saved, data, 100, seed=1) > steady - 0.03
        seen = zipf_ranks(np.random.default_rng(4), self.ROWS, 500_000)
        counted = replace(data, counts=np.bincount(seen, minlength=self.ROWS))
        trained = open_tables(Twin([counted]).write(tmp_path / "counted"), cache="10%")
        assert self.hit_rate(trained, data, 100, seed=1) > steady - 0.03

    @pytest.mark.parametrize("device", ["cpu", "gpu"])
    def test_a_hot_set_from_another_version_brings_ids_and_never_rows(self, tmp_path, device):
        old = random_table("t", 400, 8, hashed=True)
        before = open_on(device, Twin([old]).write(tmp_path / "1"), "20%")
        before.rows("t", old.ids[:20])
        before.save_hot_set(tmp_path / "hot.npz")

        new = replace(old, ids=old.ids[5:], rows=old.rows[5:] + 1)
        folder = Twin([random_table("added", 400, 8), new]).write(tmp_path / "2")
        after = open_on(device, folder, "20%", hot_set=tmp_path / "hot.npz")
        assert_same_bits(after.rows("t", new.ids[:15]), new.rows[:15])
        assert after.stats()["t"] == {"hits": 15, "misses": 0, "unknown": 0, "cached_rows": 15}

    @pytest.mark.parametrize("keep", [0, 10, 200, -10])
    def test_a_damaged_hot_set_is_logged_and_ignored(self, tmp_path, caplog, keep):
        folder, path = Twin([random_table("t", 400, 8)]).write(tmp_path), tmp_path / "hot.npz"
        tables = open_tables(folder, cache="10%")
        tables.rows("t", [1, 2, 3])
        tables.save_hot_set(path)
        path.write_bytes(path.read_bytes()[:keep])
        with caplog.at_level(logging.WARNING):
            assert open_tables(folder, cache="10%", hot_set=path).stats()["t"]["cached_rows"] == 0
        assert "cannot be used" in caplog.text
