"""URLs, and the kernels that speak RESP, beside libvalkey's own packer."""

import socket

import libvalkey
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from embedding_backend import InputError
from embedding_backend.remote.client import resp
from embedding_backend.remote.client.keys import SENTINEL, tags
from embedding_backend.remote.client.pipeline import NodePipeline, RowsToFetch
from embedding_backend.remote.client.url import PASSWORD, parse_url
from embedding_backend.remote.layout.placement import Placement, sentinel_value
from embedding_backend.remote.layout.planner import Shard


@pytest.mark.parametrize(
    ("text", "shown", "user", "password"),
    [
        ("valkey://db", "valkey://db:6379", None, None),
        (" REDIS://db:7000/2\n", "valkey://db:7000/2", None, None),
        ("valkey://:p%40ss@a:1,[::1]:2/", "valkey://a:1,[::1]:2", None, "p@ss"),
        ("rediss://me:p@/?#:ss@db:1", "valkeys://db:1", "me", "p@/?#:ss"),
        ("valkey://only@db:1", "valkey://db:1", None, "only"),
    ],
)
def test_urls(text, shown, user, password):
    url = parse_url(text)
    assert (str(url), url.username, url.password) == (shown, user, password)
    assert not password or password not in repr(url)


def test_the_password_may_come_from_the_environment(monkeypatch):
    monkeypatch.setenv(PASSWORD, "outside\n")
    assert (parse_url("valkey://me@db").username, parse_url("valkey://db").password) == (
        "me",
        "outside",
    )
    assert parse_url("valkey://:inside@db").password == "inside"


@pytest.mark.parametrize(
    "text",
    [
        "hunter2",
        "http://:hunter2@db",
        "valkey://:hunter2",
        "valkey://me:hunter2",
        "",
        "valkey://:hunter2@db:0",
        "valkey://:hunter2@db:65536",
        "valkey://:hunter2@db/x",
        "valkey://db?password=hunter2",
        "valkeys://db?password=hunter2",
        "valkeys://db?hunter2",
        "valkeys://db?ssl_ca_certs=hunter2",
        "valkeys://db?ssl_check_hostname=hunter2",
    ],
)
def test_a_bad_url_is_refused_without_being_repeated(text):
    with pytest.raises(InputError, match="URL") as refusal:
        parse_url(text)
    assert "hunter2" not in str(refusal.value)


def test_requests_are_what_libvalkey_would_send():
    placement = Placement([70_000], [[[0, 16383]]], [Shard(0, 0, 70_000, 0)])
    runs = {0: 1, 9: 7, 255: 997, 69_999: 2}
    partitions = np.repeat(list(runs), list(runs.values()))
    ids = np.random.default_rng(0).integers(-(1 << 63), (1 << 63) - 1, len(partitions))
    expected = b""
    for partition in runs:
        fields = ids[partitions == partition].view("V8").tolist()
        if partition == 9:
            expected += libvalkey.pack_command((b"ASKING",))
        expected += libvalkey.pack_command(
            (b"HMGET", placement.key(b"p:", partition), SENTINEL, *fields)
        )
    nodes = np.where(partitions < 255, 4, 7)
    prefix = np.frombuffer(b"p:", np.uint8)
    request, parts = resp.encode(
        prefix, tags(), placement.hash_slots, nodes, partitions, ids, partitions == 9
    )
    assert request.tobytes() == expected
    middle = expected.index(b"*1000\r\n")
    assert parts.tolist() == [[4, 0, 8, 0, middle], [7, 8, len(ids), middle, len(expected)]]


@pytest.mark.parametrize(
    ("by_node", "runs"),
    [
        ([3996], [3996]),
        ([3997], [3996, 1]),
        ([7992], [3996, 3996]),
        ([3996, 4000, 5], [3996, 3996, 4, 5]),
        ([10, 3996], [10, 3996]),
    ],
)
def test_a_partitions_ids_are_split_at_the_argument_limit_and_between_nodes(by_node, runs):
    nodes = np.arange(len(by_node)).repeat(by_node)
    ids, zeros = np.arange(len(nodes)), np.zeros(len(nodes), np.int64)
    prefix, hash_slots = np.frombuffer(b"p:", np.uint8), np.zeros(1, np.uint16)
    request, parts = resp.encode(prefix, tags(), hash_slots, nodes, zeros, ids, zeros != 0)
    reader = libvalkey.Reader()
    reader.feed(request.tobytes())
    commands = [reader.gets() for _ in runs]
    assert not reader.has_data()
    assert [(command[2], len(command) - 3) for command in commands] == [(SENTINEL, n) for n in runs]
    assert b"".join(b"".join(command[3:]) for command in commands) == ids.tobytes()
    assert (parts[:, 2] - parts[:, 1]).tolist() == by_node


def bulk(value):
    return b"$-1\r\n" if value is None else b"$%d\r\n%s\r\n" % (len(value), value)


def receive(reply, partitions, cuts=()):
    """A pipeline for rows of 4 bytes that has been sent `reply` in pieces, and what it got."""
    rows, count = np.zeros(len(partitions), "V4"), len(partitions)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.setblocking(False)
        targets, outcomes = rows.ctypes.data + 4 * np.arange(count), np.zeros(count, np.int8)
        wanted = RowsToFetch(np.array(partitions), np.full(count, 4), targets, outcomes)
        pipeline = NodePipeline(ours, memoryview(b""), wanted, 0, count)
        for piece in np.split(np.frombuffer(reply, np.uint8), sorted(cuts)):
            theirs.sendall(piece)
            pipeline.advance(np.empty(64, np.uint8))
    return pipeline, list(zip(outcomes, rows.tolist(), strict=True))


ROWS = st.none() | st.sampled_from([b"\r\n\r\n", b"$-1\r", b"*2\r\n", b"abcd"])
RUNS = st.tuples(
    st.sampled_from(["whole", "asked", "emptied", "another's", "refused"]),
    st.lists(ROWS, min_size=1, max_size=12),
)


@settings(max_examples=150, deadline=None)
@given(st.lists(RUNS, min_size=1, max_size=5), st.lists(st.integers(0, 300), max_size=40))
def test_replies_are_read_right_wherever_they_are_cut(runs, cuts):
    reply, partitions, expected = b"", [], []
    for partition, (kind, rows) in enumerate(runs):
        partitions += [partition] * len(rows)
        if kind == "refused":
            reply += b"-MOVED 12 127.0.0.1:1\r\n"
            expected += [(resp.UNANSWERED, bytes(4))] * len(rows)
            continue
        sentinel = {"emptied": None, "another's": sentinel_value(99)}.get(
            kind, sentinel_value(partition)
        )
        if kind == "asked":
            reply += b"+OK\r\n"
        reply += b"*%d\r\n" % (len(rows) + 1)
        reply += b"".join(map(bulk, [sentinel, *rows]))
        if kind in ("whole", "asked"):
            expected += [(resp.FOUND, row) if row else (resp.ABSENT, bytes(4)) for row in rows]
        else:
            expected += [(resp.EMPTIED, bytes(4))] * len(rows)
    pipeline, rows = receive(reply, partitions, cuts)
    assert (pipeline.complete, pipeline.fault) == (True, None)
    assert rows == expected
    refusals = [(partitions[run][0], len(partitions[run]), text) for run, text in pipeline.refusals]
    assert refusals == [
        (n, len(own), "MOVED 12 127.0.0.1:1")
        for n, (kind, own) in enumerate(runs)
        if kind == "refused"
    ]


def test_a_node_reads_only_its_own_run_of_a_partition_that_the_next_node_has_too():
    rows, outcomes, state = np.zeros(3, "V4"), np.zeros(3, np.int8), np.array([0, 0, 0, 1])
    reply = np.frombuffer(b"*2\r\n" + bulk(sentinel_value(0)) + bulk(b"abcd"), np.uint8).copy()
    wanted = np.zeros(3, np.int64), np.full(3, 4), rows.ctypes.data + 4 * np.arange(3), outcomes
    assert resp.decode(reply, 0, state, *wanted) == (len(reply), resp.DONE)
    assert outcomes.tolist() == [resp.FOUND, resp.UNANSWERED, resp.UNANSWERED]


@pytest.mark.parametrize(
    "reply",
    [
        b"*2\r\n" + bulk(bytes(4)) + bulk(b"too long"),
        b"*2\r\n" + bulk(bytes(4)) + b":4\r\n",
        b"*2\r\n" + bulk(bytes(4)) + b"$99999999999999999999999\r\n",
        b"*2\r\n" + bulk(b"x") + bulk(b"abcd"),
        b"*3\r\n" + bulk(bytes(4)) + bulk(b"abcd") * 2,
        b"HTTP/1.1 400 Bad Request\r\n",
    ],
)
def test_a_reply_of_another_shape_gives_no_row(reply):
    pipeline, rows = receive(reply, [0])
    assert "not what was pushed" in pipeline.fault
    assert rows == [(resp.UNANSWERED, bytes(4))]
