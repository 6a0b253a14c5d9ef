"""Endpoints that limit a command's arguments and refuse some commands, as managed services do."""

import itertools

import numpy as np
import pytest

from embedding_backend import InputError, StoreError, open_tables
from serving.cli import push as push_command
from serving.cli.pushed import drop, pushed
from serving.cli.update import update
from serving.updates.compact import compact
from tests.support import valkey
from tests.support.dlrm import Dlrm
from tests.support.models import Twin, assert_same_bits, random_table
from tests.support.servers import eventually
from tests.support.stores import PATIENT, connect, locate, push, replica_of
from tests.support.valkey_proxy import MOST_ARGUMENTS, proxy

pytestmark = pytest.mark.server

UNKNOWN = b"-ERR unknown command\r\n"
NOT_ALLOWED = b"-ERR command is not allowed\r\n"
DENIED = b"-NOPERM this user has no permissions to run the command\r\n"


def like_serverless(port):
    """One virtual node has every hash slot."""
    slots = b"*1\r\n*3\r\n:0\r\n:16383\r\n*2\r\n$9\r\n127.0.0.1\r\n:%d\r\n" % port
    refused = dict.fromkeys(("WAIT", "CONFIG", "CLIENT LIST", "KEYS"), UNKNOWN)
    return {"CLUSTER SLOTS": slots, "INFO MEMORY": b"$0\r\n\r\n", **refused}


ENDPOINTS = {
    "serverless": like_serverless,
    "hidden cluster": lambda _: dict.fromkeys(
        ("CLUSTER", "WAIT", "CONFIG", "CLIENT LIST"), NOT_ALLOWED
    ),
    "strict user": lambda _: dict.fromkeys(("CLUSTER", "INFO", "CONFIG", "CLIENT"), DENIED),
}


@pytest.fixture(scope="module")
def one_shard(tmp_path_factory):
    """A primary in cluster mode, so that it refuses commands across hash slots, and its replica."""
    with valkey.cluster(tmp_path_factory.mktemp("shard"), primaries=1) as started:
        yield started.nodes[0]


@pytest.fixture(params=ENDPOINTS)
def endpoint(request, one_shard):
    one_shard("FLUSHALL")
    with proxy(one_shard) as started:
        started.replies = ENDPOINTS[request.param](started.port)
        yield started


@pytest.fixture
def data():
    """A table that one server keeps in a single partition, which is too long for one command."""
    return random_table("t", 8100, 4, hashed=True)


@pytest.fixture
def folder(data, tmp_path):
    return Twin([data]).write(tmp_path / "repo/m/1")


def check(data, folder, url, host_cache=0):
    tables = open_tables(folder, store=url, host_cache=host_cache, **PATIENT)
    assert_same_bits(tables.rows("t", data.ids), data.rows)
    return tables


def test_rows_are_pushed_fetched_downloaded_and_mended(data, folder, endpoint, tmp_path, caplog):
    assert push(folder, endpoint.url).written == 8100
    assert caplog.text.count("does not say what its replicas have") == 1
    replica = replica_of(folder, tmp_path)
    assert check(data, replica, endpoint.url).store.fetch_totals.rows >= 8100
    check(data, replica, endpoint.url, host_cache="100%")
    (key,) = set(locate(folder, endpoint.url, 0, data.ids)[0])
    endpoint.node("HDEL", key, data.ids[5000].tobytes())
    assert [push(folder, endpoint.url).written for _ in range(2)] == [8100, 0]
    check(data, replica, endpoint.url)
    assert max(endpoint.lengths.values()) == endpoint.lengths["HMGET"] == MOST_ARGUMENTS


def test_a_model_is_updated_compacted_listed_and_dropped(endpoint, tmp_path, capsys):
    first = Dlrm().publish(tmp_path / "repo", "m")
    push_command.push(first, endpoint.url)
    tables = open_tables(replica_of(first, tmp_path), store=endpoint.url, **PATIENT)
    ids, rows = np.arange(9000), np.random.default_rng(0).random((9000, 8), np.float32)
    np.savez(tmp_path / "rows.npz", user=rows, ids=ids)
    update(first.parent, tmp_path / "rows.npz", store=endpoint.url)
    assert tables.refresh() == 1
    assert_same_bits(tables.rows("user", ids), rows)

    second = compact(first.parent).folder
    push_command.push(second, endpoint.url)
    tables = open_tables(replica_of(second, tmp_path), store=endpoint.url, host_cache=0, **PATIENT)
    assert_same_bits(tables.rows("user", ids), rows)
    capsys.readouterr()
    pushed(endpoint.url)
    assert capsys.readouterr().out.count("complete") == 2
    with pytest.raises(InputError, match="does not say who uses m/1; add --force"):
        drop("m/1", endpoint.url)
    for version in ("m/1", "m/2"):
        drop(version, endpoint.url, force=True)
    assert not endpoint.node("DBSIZE")
    assert max(endpoint.lengths.values()) <= MOST_ARGUMENTS


def test_unknown_memory_gets_a_warning(folder, server, caplog):
    with proxy(server, {"INFO MEMORY": UNKNOWN}) as endpoint:
        push(folder, endpoint.url)
    assert "does not say how much memory it has" in caplog.text
    assert "replicas" not in caplog.text


@pytest.mark.parametrize("fault", ["refused", "closed"])
def test_a_partition_whose_write_fails_halfway_is_absent(data, folder, server, fault):
    counts = itertools.count(1)

    def fail_every_third_write(command):
        if command[0] == b"HSET" and next(counts) % 3 == 0:
            if fault == "closed":
                raise ConnectionError
            return b"-ERR throttled\r\n"
        return None

    with proxy(server) as endpoint:
        endpoint.before = fail_every_third_write
        with pytest.raises(StoreError, match=r"throttled|closed"):
            push(folder, endpoint.url)
        assert not server("KEYS", "*}00000000")
        endpoint.before = lambda _: None
        assert push(folder, endpoint.url).written == 8100
        check(data, folder, endpoint.url)


def test_no_reader_sees_part_of_a_partition(folder, server):
    sizes = set()
    with proxy(server) as endpoint:
        endpoint.before = lambda _: sizes.update(
            server("HLEN", key) for key in server("KEYS", "*}00000000")
        )
        push(folder, endpoint.url)
    assert sizes == {8101}


def test_a_partition_that_is_lost_between_two_commands_of_a_fetch_is_not_unknown_ids(
    data, folder, server
):
    push(folder, server.url)
    (key,) = server("KEYS", "*}00000000")
    counts = itertools.count(1)

    def lose_it(command):
        if command[0] == b"HMGET" and next(counts) == 2:
            server("DEL", key)

    with proxy(server) as endpoint:
        tables = check(data, folder, endpoint.url)
        endpoint.before = lose_it
        with pytest.raises(StoreError, match="has lost rows"):
            tables.rows("t", data.ids)


def test_a_user_without_transactions_needs_them_only_where_commands_are_limited(
    data, folder, server
):
    rights = ("+@read", "+@connection", "+cluster|slots", "+@write", "+info", "+client|list")
    server("ACL", "SETUSER", "writer", "on", ">word", "~ctrserve:*", *rights)
    with proxy(server) as endpoint, pytest.raises(StoreError, match=r"too many.*\+@transaction"):
        push(folder, endpoint.url.replace("//", "//writer:word@"))
    assert not server("KEYS", "*}00000000")
    push(folder, server.url.replace("//", "//writer:word@"))
    check(data, folder, server.url)


def test_long_commands_follow_hash_slots_that_move(data, folder, cluster, monkeypatch):
    monkeypatch.setattr("embedding_backend.remote.layout.partitions.PARTITIONS_PER_NODE", 0)
    push(folder, cluster.url)
    tables = check(data, folder, cluster.url)
    (key,), (slot,) = map(set, locate(folder, cluster.url, 0, data.ids))
    source = cluster.primary_for(slot)
    target = next(node for node in cluster.primaries if node is not source)
    source("DEL", key)
    finish = cluster.start_moving(int(slot), target)
    assert push(folder, cluster.url).written == 8100  # by ASK
    assert_same_bits(tables.rows("t", data.ids), data.rows)
    finish()
    assert target("HLEN", key) == 8101
    assert_same_bits(tables.rows("t", data.ids), data.rows)  # by MOVED


def test_a_cluster_that_refuses_cluster_slots_is_mapped_and_followed(data, folder, cluster):
    for node in cluster.nodes:
        node("ACL", "SETUSER", "limited", "on", ">word", "~*", "+@all", "-cluster|slots")
    url = f"valkey://limited:word@{cluster.url.rpartition('@')[2]}"

    def ports(link):
        return np.array([address.port for address in link.addresses])[link.slot_nodes]

    def answers():
        try:
            assert_same_bits(tables.rows("t", data.ids), data.rows)
        except StoreError:
            return False
        return True

    assert np.array_equal(ports(connect(url)), ports(connect(cluster.url)))
    push(folder, url)
    tables = check(data, folder, url)
    cluster.primaries[0].kill()
    assert not answers()
    eventually(answers, 60)


def test_one_node_of_a_cluster_that_gives_no_map_is_refused(cluster):
    with (
        proxy(cluster.primaries[0], {"CLUSTER": NOT_ALLOWED}) as endpoint,
        pytest.raises(StoreError, match="refuses both CLUSTER SLOTS and CLUSTER SHARDS"),
    ):
        connect(endpoint.url)
