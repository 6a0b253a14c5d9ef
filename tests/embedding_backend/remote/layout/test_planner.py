"""The planner and the cut into partitions, with no server."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from embedding_backend.bags import FeatureLayout
from embedding_backend.cache.geometry import choose_geometry
from embedding_backend.cache.size import parse_size
from embedding_backend.remote.client.keys import HASH_SLOTS, hash_slot_of, tags
from embedding_backend.remote.layout import planner
from embedding_backend.remote.layout.partitions import (
    choose_partition_counts,
    partition_ids,
    partition_routes,
    partitions_of,
)
from embedding_backend.remote.layout.placement import Placement, hash_slot_ranges
from embedding_backend.remote.layout.planner import Demand, NoRoom, node_totals, plan_shards
from embedding_backend.remote.load_estimate import expected_loads, replayed_loads
from embedding_backend.store.reader import LocalStore
from loadtests.bench.placement import contenders, mlperf_schema
from loadtests.fixtures.traces import zipf_ranks
from tests.support.models import Data, Twin, random_table

LOADS = st.lists(st.sampled_from([0, 0, 0.001, 1, 1, 3, 500]), max_size=40)
DEMANDS = st.lists(
    st.builds(lambda loads, size: Demand(np.array(loads, float), size), LOADS, st.integers(1, 50)),
    min_size=1,
    max_size=7,
)


@settings(max_examples=200, deadline=None)
@given(DEMANDS, st.lists(st.floats(0, 1), min_size=1, max_size=8), st.floats(0.5, 4))
def test_every_partition_is_placed_once_within_the_room_there_is(demands, shares, plenty):
    needed, nodes = sum(len(d.loads) * d.partition_bytes for d in demands), len(shares)
    room = [int(needed * plenty * share / max(1e-9, sum(shares))) for share in shares]
    try:
        shards = plan_shards(demands, room)
    except NoRoom as error:
        # Only the scraps that no partition fits in may go unused.
        assert sum(room) < needed + nodes * max(d.partition_bytes for d in demands)
        assert max(1, needed - sum(room)) <= error.lacking <= needed  # noqa: PT017
        return
    for table, demand in enumerate(demands):
        held = [n for s in shards if s.table == table for n in range(s.start, s.stop)]
        assert sorted(held) == list(range(len(demand.loads)))
    loads, sizes = node_totals(demands, shards, nodes)
    assert (sizes <= room).all()
    even_loads, even_sizes = node_totals(demands, planner.split_evenly(demands, nodes), nodes)
    if (even_sizes <= room).all():
        assert loads.max() <= even_loads.max() * (1 + planner.TIE) + 1e-9

    # Each partition's key then lies in a hash slot of the planned node, however scattered they are.
    slot_nodes = np.arange(HASH_SLOTS) // 1000 % nodes
    ranges = [hash_slot_ranges(slot_nodes, node) for node in range(nodes)]
    placement = Placement([len(demand.loads) for demand in demands], ranges, shards)
    for table, start, stop, node in shards:
        first = sum(placement.partition_counts[:table])
        for partition in (first + start, first + stop - 1):
            assert slot_nodes[hash_slot_of(placement.key(b"ctrserve:", partition))] == node


@pytest.mark.parametrize("rows", [1, 6, 37, 3000])
@pytest.mark.parametrize("hashed", [False, True])
def test_every_row_is_in_the_one_partition_that_its_id_gives(tmp_path, rows, hashed):
    data = random_table("t", rows, 1, hashed=hashed)
    store = LocalStore(Twin([data]).write(tmp_path))
    for partitions in {1, min(rows, 5), min(rows, 64), rows}:
        routes, index = partition_routes(store.schema, [partitions]), store.tables[0].index
        parts = [partition_ids(routes, 0, rows, index, n) for n in range(partitions)]
        ids = np.concatenate(parts)
        assert sorted(ids) == sorted(data.ids)
        own = np.arange(partitions).repeat(list(map(len, parts)))
        assert (partitions_of(routes, np.zeros(rows, np.int32), ids) == own).all()


def test_skew_within_a_table_is_evened_out():
    demands = [Demand(1 / np.arange(10, 74) ** 2, 1)]
    even = node_totals(demands, planner.split_evenly(demands, 4), 4)[0]
    planned = node_totals(demands, plan_shards(demands, [64] * 4), 4)[0]
    assert even.max() > 2 * even.mean()
    assert planned.max() < 1.05 * planned.mean()


@pytest.mark.parametrize("nodes", [3, 8])
def test_on_mlperf_the_busiest_node_is_at_the_mean_and_well_below_round_robins(nodes):
    busiest = {name: loads.max() for name, (loads, _) in contenders(nodes).items()}
    mean = contenders(nodes)["planner"][0].mean()
    assert busiest["planner"] <= 1.01 * min(mean, busiest["even split"])
    assert busiest["planner"] < 0.6 * busiest["round-robin"]


def test_only_the_smallest_tables_are_replicated():
    schema = mlperf_schema()
    for budget, largest in ((None, 39060), ("1MiB", 976), ("0", 0), ("100%", 40_000_000)):
        counts = choose_partition_counts(schema, 3, parse_size(budget, "replicate"))
        assert [n == 0 for n in counts] == [table.rows <= largest for table in schema.tables]


def test_the_tags_are_those_of_format_1():
    assert [hash_slot_of(b"a{%s}b" % tag.tobytes()) for tag in tags()] == list(range(HASH_SLOTS))
    assert tags()[hash_slot_of(b"aaaa")].tobytes() == b"aaaa"
    assert hash_slot_of(b"123456789") == 0x31C3  # the cluster specification's example


@pytest.mark.parametrize("cache", ["0", "5%"])
def test_counts_predict_the_load_that_a_log_measures(tmp_path, cache):
    rng, rows = np.random.default_rng(0), 20_000
    tables = []
    for name, skew in (("hot", 1.3), ("flat", 0.6)):
        data = random_table(name, rows, 1, hashed=name == "hot")
        counts = np.bincount(zipf_ranks(rng, rows, 1_000_000, skew), minlength=rows)
        tables.append((Data(data.table, data.ids, data.rows, counts), skew))
    store = LocalStore(Twin([data for data, _ in tables]).write(tmp_path))
    ids = np.stack([d.ids[zipf_ranks(rng, rows, 256 * 150, skew)] for d, skew in tables], 1)
    batches = list(map(FeatureLayout(store.schema).bags, np.split(ids, 150)))
    geometry = choose_geometry(store.schema, parse_size(cache, "cache"))
    measured = replayed_loads(store, [4, 4], geometry, batches)
    np.testing.assert_allclose(expected_loads(store, [4, 4], geometry, 256), measured, rtol=0.2)
    assert measured[0].sum() < 0.45 * measured[1].sum() < 0.45 * 256  # repeats count once
