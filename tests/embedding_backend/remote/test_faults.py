"""Slow, lost and emptied nodes, as the engine meets them."""

import contextlib
import time

import numpy as np
import pytest
import valkey

from embedding_backend import StoreError, open_tables
from embedding_backend.remote.client import fetch, pipeline
from embedding_backend.remote.layout import catalog
from serving.convert.spec import Spec
from tests.support.batches import checked, score_together
from tests.support.devices import engine_on, open_on
from tests.support.dlrm import FEATURES, Dlrm, shared_call
from tests.support.models import Twin, assert_same_bits, random_table
from tests.support.servers import eventually
from tests.support.stores import PATIENT, connect, held_by, push, replica_of

pytestmark = pytest.mark.server


def answers(tables, data):
    try:
        assert_same_bits(tables.rows("t", data.ids), data.rows)
    except StoreError:
        return False
    return True


@pytest.fixture
def data():
    return random_table("t", 600, 8, hashed=True)


@pytest.fixture
def folder(data, tmp_path):
    return Twin([data]).write(tmp_path / "m/1")


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_an_emptied_store_is_never_unknown_ids_and_cached_rows_go_on(data, folder, server, device):
    push(folder, server.url)
    tables = open_on(device, folder, "50%", store=server.url, host_cache="60%", **PATIENT)
    tables.rows("t", data.ids[:20])
    before = tables.stats()
    server("FLUSHALL")
    with pytest.raises(StoreError, match="has lost rows of m/1"):
        tables.rows("t", data.ids[:100])
    assert tables.stats() == before
    assert_same_bits(tables.rows("t", data.ids[:20]), data.rows[:20])
    server.kill()
    assert_same_bits(tables.rows("t", data.ids[:20]), data.rows[:20])
    server.start()
    push(folder, server.url)
    eventually(lambda: answers(tables, data))


def test_a_direct_table_that_lacks_a_row_is_an_error(tmp_path, server):
    folder = Twin([random_table("t", 10, 8)]).write(tmp_path / "m/1")
    push(folder, server.url)
    server("HDEL", *server("KEYS", "*}00000000"), np.int64(3).tobytes())
    for host_cache in (0, None):  # fetched, and held whole
        with pytest.raises(StoreError, match="has lost rows"):
            open_tables(folder, store=server.url, host_cache=host_cache).rows("t", [3])


def test_a_version_pushed_again_under_another_plan_is_followed(data, folder, server, monkeypatch):
    push(folder, server.url)
    tables = open_tables(folder, store=server.url, host_cache=0)
    server("FLUSHALL")
    monkeypatch.setattr("embedding_backend.remote.layout.partitions.PARTITION_ROWS", 50)
    push(folder, server.url)
    assert not answers(tables, data)
    eventually(lambda: answers(tables, data))


def test_a_connection_that_was_closed_while_idle_fails_nothing_and_none_outlives_its_tables(
    data, folder, server
):
    push(folder, server.url)
    tables = open_tables(folder, store=server.url, host_cache=0, **PATIENT)
    assert server("CLIENT", "KILL", "TYPE", "normal")
    assert (tables.refresh(), tables.delta_fault) == (0, None)
    assert list(catalog.readers(connect(server.url)).values()) == [1]
    assert answers(tables, data)
    del tables
    eventually(lambda: not catalog.readers(connect(server.url)))


def test_a_slow_node_is_waited_for_once_and_the_others_go_on(data, folder, cluster, monkeypatch):
    push(folder, cluster.url)
    tables = open_tables(folder, store=cluster.url, host_cache=0, store_timeout_ms=300)
    slow = cluster.primaries[0]
    there, asked = held_by(slow, folder, cluster.url, 0, data.ids), []

    def counting(pipelines, buffer, timeout):
        asked.append(len(pipelines))
        pipeline.run_pipelines(pipelines, buffer, timeout)

    monkeypatch.setattr(fetch, "run_pipelines", counting)
    with slow.frozen():
        for _ in range(3):
            with pytest.raises(StoreError, match=f"{slow.port}: no answer within 300 ms"):
                tables.rows("t", data.ids)
        assert asked == [3, 2, 2]
        assert tables.store.fetch_totals.open_breakers() == 1
        assert_same_bits(tables.rows("t", data.ids[~there]), data.rows[~there])
    eventually(lambda: answers(tables, data))  # and the late reply is not taken for the next one
    assert_same_bits(tables.rows("t", data.ids[::-1]), data.rows[::-1])


def test_a_planned_handover_and_the_way_back_after_a_fault_fail_nothing(data, folder, cluster):
    push(folder, cluster.url)
    tables = open_tables(folder, store=cluster.url, host_cache=0, **PATIENT)
    first = cluster.primaries[0]
    (port,) = [v["port"] for v in first.client.info("replication").values() if isinstance(v, dict)]
    second = next(node for node in cluster.nodes if node.port == port)
    first.kill()
    assert not answers(tables, data)
    second("CLUSTER", "FAILOVER", "TAKEOVER")
    eventually(lambda: answers(tables, data))
    cluster.settle()

    def handed_back():
        assert answers(tables, data)
        if not first.is_primary:  # asked each time, since the cluster may turn an election down
            with contextlib.suppress(valkey.ResponseError):  # it has just won
                first("CLUSTER", "FAILOVER")
        time.sleep(0.1)
        return not second.is_primary

    eventually(handed_back)
    assert answers(tables, data)


class TestOneBatch:
    """The partition of some of the `user` ids is gone."""

    @pytest.fixture(params=["cpu", "gpu"])
    def outage(self, request, tmp_path, server, monkeypatch):
        monkeypatch.setattr("embedding_backend.remote.layout.partitions.PARTITION_ROWS", 200)
        dlrm = Dlrm()
        dlrm.spec = Spec("none", features=FEATURES, shared_features=("user",), shared_dense=True)
        folder = dlrm.publish(tmp_path / "repo", "m")
        push(folder, server.url)
        replica = replica_of(folder, tmp_path)
        engine = engine_on(request.param, replica, 0, store=server.url, host_cache=0, **PATIENT)
        (key,) = server("KEYS", "*}00000000")
        gone = np.frombuffer(b"".join(f for f in server("HKEYS", key) if len(f) == 8), np.int64)
        server("DEL", key)
        rng = np.random.default_rng(0)
        calls = [shared_call(dlrm, rng, 3) for _ in range(60)]
        lacking = [bool(np.isin(plain[1][0, 0], gone)) for plain, _, _ in calls]
        assert 0 < sum(lacking) < 30
        return dlrm, engine, calls, lacking, gone

    @pytest.mark.parametrize("shared", [False, True])
    def test_only_the_requests_that_need_it_fail(self, outage, shared):
        dlrm, engine, calls, lacking, _ = outage
        requests = [
            checked(engine, *own, once) if shared else checked(engine, *plain[:2], None)
            for plain, own, once in calls
        ]
        for result, (plain, _, _), lacks in zip(
            score_together(engine, requests), calls, lacking, strict=True
        ):
            if lacks:
                assert isinstance(result, StoreError)
                assert "ids: row 0 cannot be looked up now, since the store" in str(result)
            else:
                np.testing.assert_allclose(result, dlrm.scores(*plain), atol=1e-5)
        with pytest.raises(StoreError):
            engine.predict(*calls[lacking.index(True)][0])

    def test_defaults_are_flagged_and_counted_and_not_as_unknown(self, outage):
        dlrm, engine, calls, lacking, gone = outage
        requests = [checked(engine, *own, once) for _, own, once in calls]
        batch = engine.scorer.score(requests, default_lost_rows=True)
        results, flags = batch.results, batch.lost_ids
        unknown = 0
        for result, own, (plain, _, _), lacks in zip(results, flags, calls, lacking, strict=True):
            dense, ids, _ = plain
            unknown += 3 * (dlrm.twin.row("user", int(ids[0, 0])) is None)
            ids[np.isin(ids, gone) & (np.arange(ids.shape[1]) == 0)] = 12345
            np.testing.assert_allclose(result, dlrm.scores(dense, ids), atol=1e-5)
            assert own.tolist() == [lacks] * 3
        assert engine.tables.defaulted.tolist() == [3 * sum(lacking), 0, 0]
        user = engine.tables.stats()["user"]
        assert (user["unknown"], user["misses"]) == (unknown, 180 - unknown)
