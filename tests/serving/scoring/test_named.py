"""A named model's lookups go through the same tiers as any other's, on either device."""

import json

import numpy as np
import pytest

from embedding_backend import FormatError, InputError
from embedding_backend.base.errors import StoreError
from embedding_backend.store.delta_file import Changes
from embedding_backend.store.history import History
from embedding_backend.store.losses import LostRows
from embedding_backend.store.manifest import read_manifest
from serving import Engine
from serving.scoring import named_scorer
from tests.support.devices import engine_on
from tests.support.dlrm import Dlrm
from tests.support.ranker import Ranker
from tests.support.text_graphs import TABLE, publish_graph


@pytest.fixture
def ranker(tmp_path):
    return Ranker(tmp_path)


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_the_cache_is_invisible_and_deltas_and_unknown_ids_apply(ranker, device):
    engine, request = engine_on(device, ranker.version, "10%"), ranker.request(6)
    first = engine.infer(request)
    ranker.check(first, request)
    np.testing.assert_array_equal(engine.infer(request)["delta"], first["delta"])
    stats = engine.tables.stats()
    assert stats["item_table"]["hits"] + stats["item_table"]["misses"] == 2 * 18

    # -1 goes on counting back from the 300 rows that the table had, although it gains the id 300.
    history, rows = History(ranker.version, engine.tables.schema), np.full((2, 4), 2, np.float32)
    rows[1] = 3
    changes = Changes(np.array([299, 300]), rows.view(np.uint8), np.empty(0, np.int64))
    history.append(history.start, {engine.tables.names.index("user_table"): changes})
    assert engine.tables.refresh() == 1
    users = np.array([-1, 299, 300, 301, -301, 1 << 62])
    outputs = engine.infer(request | {"user": users, "history": np.zeros((6, 1), np.int32)})
    expected = np.outer([2, 2, 3, 0, 0, 0], ranker.weights["item_table"][0])
    np.testing.assert_allclose(outputs["delta"], expected, rtol=1e-6)
    assert engine.tables.stats()["user_table"]["unknown"] == 3
    assert not engine.infer(ranker.request(2, length=0))["delta"].any()


def test_a_batch_joins_equal_lengths_in_one_lookup_and_a_bad_request_fails_alone(
    ranker, monkeypatch
):
    engine, calls = Engine.load(ranker.version), []
    pool_many = engine.tables.pool_many
    monkeypatch.setattr(
        engine.tables, "pool_many", lambda *a, **k: calls.append(1) or pool_many(*a, **k)
    )
    requests = [ranker.request(rows, length) for rows, length in [(2, 3), (1, 5), (4, 3), (3, 5)]]
    for result, request in zip(engine.named.score(requests).results, requests, strict=True):
        ranker.check(result.outputs, request)
    assert len(calls) == 2

    requests[2]["hour"][3] = 24
    good, _, bad, _ = engine.named.score(requests).results
    ranker.check(good.outputs, requests[0])
    assert isinstance(bad, InputError)
    assert str(bad).startswith("hour: row 3 has no score")


def test_tiles_give_the_same_outputs_and_name_the_same_row(ranker, monkeypatch):
    monkeypatch.setattr(named_scorer, "TILE_BYTES", 64)
    engine, request = Engine.load(ranker.version), ranker.request(101)
    assert len(engine.named._tiles(request)) == 6
    ranker.check(engine.infer(request), request)
    request["hour"][77] = -25
    with pytest.raises(InputError, match="hour: row 77 has"):
        engine.infer(request)


def test_only_a_named_model_is_format_2_and_a_newer_format_is_refused(ranker, tmp_path):
    packed = read_manifest(Dlrm().publish(tmp_path, "packed"))
    assert (packed.format_version, read_manifest(ranker.version).format_version) == (1, 2)
    assert "named" not in packed.model
    manifest = ranker.version / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 3}))
    with pytest.raises(
        FormatError, match="format version 3, and this ctrserve reads up to version 2"
    ):
        Engine.load(ranker.version)


def test_bytes_in_any_memory_order_are_read_as_text(tmp_path):
    graph = """g (string[b, 2] words) => (float[b, 2, 4] rows, string[b, 2] same) {
        ids = Cast<to = 7>(words)
        rows = Gather(table, ids)
        same = Identity(words)
    }"""
    engine = Engine.load(publish_graph(graph, tmp_path / "repo"))
    outputs = engine.infer({"words": np.array([[b"1", b"2"], [b"3", b"4"]]).T})
    assert outputs["same"].tolist() == [["1", "3"], ["2", "4"]]
    np.testing.assert_array_equal(outputs["rows"], TABLE[[[1, 3], [2, 4]]])
    with pytest.raises(InputError, match=r"words: row 0, column 1 is .*not UTF-8 text"):
        engine.infer({"words": [["1", "\udcff"]]})


def test_ids_are_counted_once_beside_a_request_that_the_index_graph_fails_on(tmp_path):
    graph = """g (int64[b, 2] ids, int64[b, 1] choice) => (float[b, 1, 4] rows) {
        chosen = GatherElements<axis = 1>(ids, choice)
        rows = Gather(table, chosen)
    }"""
    engine = Engine.load(publish_graph(graph, tmp_path / "repo"))
    requests = [{"ids": np.array([[1, 500]]), "choice": np.array([[n]])} for n in (1, 9)]
    good, bad = engine.named.score(requests).results
    assert not good.outputs["rows"].any()
    assert str(bad).startswith("choice: row 0 has no score")
    assert engine.tables.stats()["table"]["unknown"] == 1


def test_a_batch_whose_tiles_differ_in_shape_is_scored_whole(tmp_path, monkeypatch):
    # Conversion's made-up ids are small, so it does not see that a large one widens the output.
    graph = """g (int64[b] ids) => (float[b, w] some) {
        one = Constant<value_ints = [1]>()
        zero = Constant<value_ints = [0]>()
        large = Constant<value_ints = [90]>()
        largest = ReduceMax(ids)
        more = Div(largest, large)
        width = Add(more, one)
        rows = Gather(table, ids)
        some = Slice(rows, zero, width, one)
    }"""
    monkeypatch.setattr(named_scorer, "TILE_BYTES", 64)
    engine, ids = Engine.load(publish_graph(graph, tmp_path / "repo")), np.arange(100)
    assert len(engine.named._tiles({"ids": ids})) > 1
    np.testing.assert_array_equal(engine.infer({"ids": ids})["some"], TABLE[:, :2])
    assert engine.tables.stats()["table"]["misses"] == 100


@pytest.mark.parametrize(("order", "expected"), [("0, 1", [0, 1]), ("1, 0", [1, 1])])
def test_a_lost_id_counts_for_its_own_row_however_the_index_is_laid_out(
    tmp_path, monkeypatch, order, expected
):
    graph = f"""g (int64[b, l] history) => (float[b, l, 4] rows) {{
        ids = Transpose<perm = [{order}]>(history)
        found = Gather(table, ids)
        rows = Transpose<perm = [{order}, 2]>(found)
    }}"""
    engine = Engine.load(publish_graph(graph, tmp_path / "repo"))
    pool_many = engine.tables.lookup.pool_many

    def losing_id_7(batch, **options):
        LostRows("the store is down", np.zeros(1, np.int32), np.array([7])).report()
        return pool_many(batch, **options)

    monkeypatch.setattr(engine.tables.lookup, "pool_many", losing_id_7)
    request = {"history": np.array([[1, 2], [7, 3]])}
    (reply,) = engine.named.score([request], default_lost_rows=True).results
    assert reply.lost_ids.tolist() == expected
    assert isinstance(engine.named.score([request]).results[0], StoreError)


def test_a_graph_with_a_float16_input_is_batched(tmp_path):
    graph = """g (int64[b] ids, float16[b] half) => (float[b, 4] rows, float16[b] same) {
        rows = Gather(table, ids)
        same = Identity(half)
    }"""
    assert Engine.load(publish_graph(graph, tmp_path / "repo")).named.signature.batched


def test_a_graph_that_loses_the_axis_of_one_row_scores_it_alone_and_joined(tmp_path):
    graph = """g (int64[b, 1] ids) => (float[b, 4] rows) {
        flat = Squeeze(ids)
        rows = Gather(table, flat)
    }"""
    engine = Engine.load(publish_graph(graph, tmp_path / "repo"))
    assert engine.named.info.needs_two_rows
    requests = [{"ids": np.array([[number]])} for number in (5, -1)]
    np.testing.assert_array_equal(engine.infer(requests[0])["rows"], TABLE[[5]], strict=True)
    joined = [reply.outputs["rows"] for reply in engine.named.score(requests).results]
    np.testing.assert_array_equal(joined, TABLE[[[5], [-1]]], strict=True)
    assert engine.named.id_counts(requests[0]).tolist() == [[1, 0]]
