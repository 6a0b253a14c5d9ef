"""Pushing, on a single server and a cluster, and what a replica then finds."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from embedding_backend import FormatError, InputError, StoreError, open_tables
from embedding_backend.base import resources
from embedding_backend.cache.size import Size
from embedding_backend.remote.client.keys import CATALOG, version_of
from embedding_backend.remote.client.url import PASSWORD
from embedding_backend.remote.layout import catalog
from embedding_backend.remote.layout.partitions import stored_row_bytes
from embedding_backend.store.reader import LocalStore
from embedding_backend.store.schema import Feature
from loadtests.fixtures.traces import zipf_ranks
from serving.tools.store_sizing import ExpectedTraffic, cluster_nodes, plan_version
from tests.support import valkey
from tests.support.models import Twin, assert_same_bits, random_table
from tests.support.stores import PATIENT, connect, locate, push, replica_of

pytestmark = pytest.mark.server


def check(twin, folder, url, **options):
    tables = open_tables(folder, store=url, **{"host_cache": 0, **PATIENT, **options})
    for name, data in twin.tables.items():
        assert_same_bits(tables.rows(name, data.ids), data.rows)
    return tables


@pytest.fixture
def twin():
    return Twin([random_table("a", 20_000, 8, hashed=True), random_table("b", 9000, 4)])


@pytest.fixture
def folder(twin, tmp_path):
    return twin.write(tmp_path / "repo/m/1")


def test_an_interrupted_push_is_not_served_and_the_next_one_resumes(twin, folder, server):
    def interrupt(step, done, _total):
        if step == "Pushing rows" and done > 10_000:
            raise KeyboardInterrupt

    with pytest.raises(StoreError, match="does not have m/1; run `ctrserve push`"):
        check(twin, folder, server.url)
    with pytest.raises(KeyboardInterrupt):
        push(folder, server.url, report=interrupt)
    with pytest.raises(StoreError, match="has not finished m/1"):
        check(twin, folder, server.url)
    done = push(folder, server.url)
    assert done.kept > 10_000 < done.written == 29_000 - done.kept
    check(twin, folder, server.url)
    assert push(folder, server.url).written == 0


def test_a_push_mends_what_was_lost_and_unless_it_is_quick_what_was_changed(twin, folder, server):
    push(folder, server.url)
    ids = twin.tables["a"].ids
    keys = locate(folder, server.url, 0, ids)[0]
    other = next(n for n, key in enumerate(keys) if key != keys[0])
    server("DEL", keys[0], *server("KEYS", "*:file:*")[:1])
    server("HSET", keys[other], ids[other].tobytes(), bytes(32))
    assert push(folder, server.url, quick=True).written == keys.count(keys[0])
    assert push(folder, server.url).written == keys.count(keys[other])
    check(twin, folder, server.url)


def test_a_damaged_folder_is_not_pushed(folder, server):
    with (folder / "tables/1.rows").open("r+b") as file:
        file.write(b"\xff")
    with pytest.raises(FormatError, match=r"1\.rows: the checksum differs"):
        push(folder, server.url)
    assert not server("DBSIZE")


def test_a_full_store_says_so_and_shows_no_version(twin, folder, server):
    store, cluster = LocalStore(folder), connect(server.url)
    traffic = ExpectedTraffic(None, 256, Size())
    record = plan_version(store, cluster_nodes(cluster, None), traffic, None)[0]
    server("CONFIG", "SET", "maxmemory", server.client.info("memory")["used_memory"] + 900_000)
    with pytest.raises(InputError, match=r"needs 2\.\d MB .* and 1\.\d MB is lacking"):
        push(folder, server.url)
    catalog.claim(cluster, record)  # as if the memory had gone after planning
    with pytest.raises(StoreError, match="out of memory"):
        push(folder, server.url)
    with pytest.raises(StoreError, match="has not finished"):
        check(twin, folder, server.url)
    server("CONFIG", "SET", "maxmemory", 1)
    catalog.drop(cluster, record.version)
    assert not server("DBSIZE")


def test_versions_and_models_do_not_collide_and_a_drop_takes_only_its_own(twin, folder, cluster):
    second = Twin([replace(data, rows=data.rows + 1) for data in twin.tables.values()])
    same_name = second.write(folder.parents[2] / "elsewhere/m/1")
    same_files = shutil.copytree(folder, folder.with_name("2"))
    cluster.primary_for(valkey.hash_slot("theirs"))("SET", "theirs", 1)
    for each in (folder, same_name, same_files):
        push(each, cluster.url)
    check(twin, folder, cluster.url)
    check(second, same_name, cluster.url)
    link = connect(cluster.url)
    for record in catalog.records(link):
        if record.version != version_of(same_files):
            catalog.drop(link, record.version)
    check(twin, same_files, cluster.url)
    kept = (CATALOG, b"theirs", version_of(same_files).key(""))
    left = [key for node in cluster.primaries for key in node("KEYS", "*")]
    assert b"theirs" in left
    assert all(key.startswith(kept) for key in left)


def test_an_emptied_node_gets_back_only_its_own_rows_even_if_it_had_the_record(
    twin, folder, cluster
):
    push(folder, cluster.url)
    sizes = [node("DBSIZE") for node in cluster.primaries]
    cluster.primary_for(valkey.hash_slot(CATALOG))("FLUSHALL")
    (stranded,) = catalog.records(connect(cluster.url))
    assert (str(stranded.version), stranded.complete) == ("m/1", False)
    with pytest.MonkeyPatch.context() as patch:  # a new plan would cut the tables otherwise
        patch.setattr("embedding_backend.remote.layout.partitions.PARTITIONS_PER_NODE", 5)
        assert 0 < push(folder, cluster.url, quick=True).written < 12_000
    assert [node("DBSIZE") for node in cluster.primaries] == sizes
    check(twin, folder, cluster.url)


def test_a_cluster_that_one_lost_shard_would_stop_gets_a_warning(cluster, caplog):
    for value in ("yes", "no"):
        for node in cluster.nodes:
            node("CONFIG", "SET", "cluster-require-full-coverage", value)
        cluster_nodes(connect(cluster.url), None)
        assert caplog.text.count("set cluster-require-full-coverage no") == 1


def test_two_pushes_at_once_both_finish(twin, folder, cluster):
    with ThreadPoolExecutor(2) as pool:
        done = list(pool.map(partial(push, folder, cluster.url), ("0", "50%")))
    assert done[0].written + done[0].kept == done[1].written + done[1].kept  # under one plan
    check(twin, folder, cluster.url)


def test_a_record_of_a_newer_format_is_refused_by_name(twin, folder, server):
    server("HSET", CATALOG, version_of(folder).id, '{"format_version": 2}')
    with pytest.raises(FormatError, match="format version 2"):
        check(twin, folder, server.url)


@pytest.mark.parametrize(
    ("old", "new", "named"), [(b'"files"', b'"other"', "files"), (b"true", b'"yes"', "complete")]
)
def test_a_damaged_record_is_refused_with_the_field_named(twin, folder, server, old, new, named):
    push(folder, server.url)
    field = version_of(folder).id
    server("HSET", CATALOG, field, server("HGET", CATALOG, field).replace(old, new))
    with pytest.raises(FormatError, match=f"a record in ctrserve:versions is damaged.*{named}"):
        check(twin, folder, server.url)


def test_a_batch_is_one_fetch_of_distinct_ids_and_the_filter_stops_unknown_ones(
    twin, folder, server, tmp_path, monkeypatch
):
    push(folder, server.url)
    tables = check(twin, replica_of(folder, tmp_path), server.url)
    traffic, known = tables.store.fetch_totals, twin.tables["a"].ids[:100].repeat(5)
    before = replace(traffic)
    tables.pool(np.stack([known, np.arange(500) % 50], 1))
    assert (traffic.fetches - before.fetches, traffic.rows - before.rows) == (1, 150)
    before, unknown = replace(traffic), np.arange(10_000, 20_000)
    assert not tables.pool(np.stack([unknown, unknown], 1)).any()
    assert 0 < traffic.rows - before.rows < 200

    monkeypatch.setattr(resources, "memory_available", lambda: 1000)  # too little for a filter
    tables = check(twin, folder, server.url)
    assert not tables.rows("a", unknown).any()
    assert tables.store.fetch_totals.rows == 29_000 + len(unknown)


def test_caches_start_warm_and_replicated_tables_are_never_fetched(tmp_path, server):
    data = random_table("t", 5000, 8, hashed=True)
    counts = np.arange(5000)[::-1]
    twin = Twin(
        [replace(data, counts=counts, priorities=counts), random_table("tiny", 9, 8, hashed=True)]
    )
    folder = twin.write(tmp_path / "m/1")
    push(folder, server.url)
    options = {"store": server.url, "host_cache": 0, **PATIENT}
    tables = open_tables(replica_of(folder, tmp_path), cache="20%", **options)
    uncached = open_tables(folder, **options)
    which = np.zeros(3, np.int32), np.array([data.ids[0], data.ids[17], 12345])
    assert tables.store.priorities(*which).tolist() == [4999, 4982, 0]
    server.kill()
    assert_same_bits(tables.rows("t", data.ids[:200]), data.rows[:200])
    assert_same_bits(uncached.rows("tiny", twin.tables["tiny"].ids), twin.tables["tiny"].rows)


def test_lookups_stay_right_during_and_after_a_resharding(twin, folder, cluster):
    push(folder, cluster.url)
    tables, data = check(twin, folder, cluster.url), twin.tables["a"]
    slots = np.unique(locate(folder, cluster.url, 0, data.ids)[1]).tolist()
    slots += [valkey.hash_slot(CATALOG), valkey.hash_slot(version_of(folder).id)]
    primaries = cluster.primaries
    homes = [cluster.primary_for(slot) for slot in slots]
    targets = [primaries[primaries.index(home) - 1] for home in homes]
    for finish in [cluster.start_moving(*move) for move in zip(slots, targets, strict=True)]:
        assert_same_bits(tables.rows("a", data.ids[:400]), data.rows[:400])  # by ASK, and by MOVED
        finish()
    assert (tables.refresh(), tables.delta_fault) == (0, None)
    cluster.settle()
    check(twin, folder, cluster.url)
    assert push(folder, cluster.url).written == 0


def test_each_nodes_measured_load_and_memory_agree_with_the_plan(tmp_path, cluster):
    """One node has little room, so the plan is far from even."""
    rng, rows, skews = np.random.default_rng(0), 40_000, {"a": 1.1, "b": 0.5, "c": 0.9}
    tables = []
    for name, skew in skews.items():
        counts = np.bincount(zipf_ranks(rng, rows, 500_000, skew), minlength=rows)
        tables.append(replace(random_table(name, rows, 64, hashed=name != "b"), counts=counts))
    folder = Twin(tables, [Feature(name, name) for name in skews]).write(tmp_path / "m/1")
    link = connect(cluster.url)
    nodes = replace(cluster_nodes(link, None), room=[4_000_000, 30_000_000, 30_000_000])
    record, plan = plan_version(LocalStore(folder), nodes, ExpectedTraffic(None, 256, Size()), None)
    by_name = {f"127.0.0.1:{node.port}": node for node in cluster.nodes}
    primaries = [by_name[name] for name in nodes.names]

    catalog.claim(link, record)
    push(folder, cluster.url)
    used = [
        sum(node("MEMORY USAGE", key, "SAMPLES", 0) or 0 for key in node("KEYS", "*"))
        for node in primaries
    ]
    np.testing.assert_allclose(used, plan.bytes, rtol=0.1)
    assert stored_row_bytes(256) == 364

    served = open_tables(folder, store=cluster.url, host_cache=0, **PATIENT)
    for node in primaries:
        node("CONFIG", "RESETSTAT")
    for _ in range(100):
        ranks = (zipf_ranks(rng, rows, 256, skew) for skew in skews.values())
        served.pool(np.stack([d.ids[r] for d, r in zip(tables, ranks, strict=True)], 1))
    sent = np.array([node.client.info("stats")["total_net_output_bytes"] for node in primaries])
    assert plan.loads.min() < 0.75 * plan.loads.max()
    np.testing.assert_allclose(sent / 100 / (256 + len("$256\r\n\r\n")), plan.loads, rtol=0.1)


def test_tls_and_passwords_on_a_cluster(twin, folder, tmp_path, monkeypatch, caplog):
    caplog.set_level("DEBUG")
    with valkey.cluster(tmp_path / "tls", "hunter2", tls=True, replicas=False) as cluster:
        push(folder, cluster.url)
        check(twin, folder, cluster.url)
        anonymous, said = cluster.url.replace(":hunter2@", ""), []
        for url, cause in (
            (anonymous, "needs a password"),
            (cluster.url.replace("hunter2", "hunter22"), "refused the login"),
            (cluster.url.partition("?")[0], "certificate verify failed"),
            (cluster.url.replace("127.0.0.1", "localhost"), "Hostname mismatch"),
            (cluster.url.partition("?")[0].replace("valkeys", "valkey"), "needs valkeys://"),
        ):
            with pytest.raises(StoreError, match=cause) as refusal:
                check(twin, folder, url)
            said.append(str(refusal.value))
        assert "hunter2" not in " ".join([*said, caplog.text])

        monkeypatch.setenv(PASSWORD, "reader's")
        for node in cluster.nodes:
            node("CONFIG", "SET", "tls-auth-clients", "yes")
            rights = ("~ctrserve:*", "+@read", "+@connection", "+cluster|slots")
            node("ACL", "SETUSER", "reader", "on", ">reader's", *rights)
        own = cluster.nodes[0].certificates
        reader = anonymous.replace("//", "//reader@")
        with pytest.raises(StoreError):
            check(twin, folder, reader)
        for node in cluster.nodes:
            more = ("+@write", "+info", "+client|list")
            node("ACL", "SETUSER", "writer", "on", ">reader's", *rights, *more)
        writer = f"{reader}&ssl_certfile={own}/tls.crt&ssl_keyfile={own}/tls.key"
        push(shutil.copytree(folder, folder.with_name("2")), writer.replace("reader@", "writer@"))
        check(twin, folder, f"{reader}&ssl_certfile={own}/tls.crt&ssl_keyfile={own}/tls.key")
