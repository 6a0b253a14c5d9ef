"""Compiled kernels on a GPU, in one pipeline with the lookup: packed, shared and named calls."""

from collections import Counter

import numpy as np
import pytest

from embedding_backend import DeviceError, InputError, StoreError
from embedding_backend.gpu import pipeline
from embedding_backend.gpu.launches import Launches
from embedding_backend.gpu.packing import Packing
from embedding_backend.store.losses import LostRows
from serving import Engine
from serving.compiler.gpu import launches
from tests.support.batches import checked, score_together
from tests.support.deltas import append, random_edits
from tests.support.devices import ON_GPU, engine_on, gpu, replays_counted
from tests.support.dlrm import Dlrm, shared_call
from tests.support.shared_calls import infer_unrepeated
from tests.support.sharing import SHARES, model, publish
from tests.support.text_graphs import TABLE, publish_graph

CHUNK_ROWS = 16
# It has a lookup of each form, an input of bools, an output of integers, and one that depends
# only on `history`, which is shared.
NAMED = """
ranker (int64[b] user, int64[b, 3] history, int64[b, 2] tags, bool[b, 1] known, int32[b, 1] age)
    => (float[b] click, float[b, 3, 4] seen, int32[b, 1] decade, float[b, 1] taste) {
    one = Constant<value_ints = [1]>()
    ten = Constant<value = int32 {10}>()
    scale = Constant<value = float {0.001}>()
    users = Gather(table, user)
    items = Gather(table, history)
    tagged = Gather(table, tags)
    tag_sums = ReduceSum<keepdims = 0>(tagged, one)
    either = Where(known, users, tag_sums)
    wide = Unsqueeze(either, one)
    seen = Add(items, wide)
    flat = Flatten(seen)
    small = Mul(flat, scale)
    click = ReduceSum<keepdims = 0>(small, one)
    decade = Div(age, ten)
    joined = Flatten(items)
    weights = Constant<value = float[12, 1] {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1}>()
    taste = MatMul(joined, weights)
}
"""


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(pipeline, "CHUNK_ROWS", CHUNK_ROWS)


def compiled(folder, cache, **options):
    return engine_on("gpu", folder, cache, dense_executor="compiled", **{"warm_rows": 2} | options)


def looked_up(engine):
    return {n: s["hits"] + s["misses"] + s["unknown"] for n, s in engine.tables.stats().items()}


def named_request(rng, rows):
    return {
        "user": rng.integers(-100, 100, rows),
        "history": rng.integers(100, size=(rows, 3)),
        "tags": rng.integers(100, size=(rows, 2)),
        "known": rng.random((rows, 1)) < 0.5,
        "age": rng.integers(100, size=(rows, 1), dtype=np.int32),
    }


def assert_named(outputs, request):
    either = np.where(request["known"], TABLE[request["user"]], TABLE[request["tags"]].sum(axis=1))
    seen = TABLE[request["history"]] + either[:, None]
    np.testing.assert_array_equal(outputs["seen"], seen, strict=True)
    np.testing.assert_allclose(outputs["click"], seen.sum(axis=(1, 2)) / 1000, 1e-5)
    np.testing.assert_array_equal(outputs["decade"], request["age"] // 10, strict=True)
    taste = TABLE[request["history"]].sum(axis=(1, 2))[:, None]
    np.testing.assert_allclose(outputs["taste"], np.broadcast_to(taste, (len(seen), 1)), 1e-6)


@pytest.mark.parametrize("misses", ["zero-copy", "staged"])
def test_batches_of_any_size_are_scored_and_counted_and_see_a_delta(tmp_path, misses):
    dlrm, rng, expected = Dlrm(transform="log1p"), np.random.default_rng(0), Counter()
    folder = dlrm.publish(tmp_path, "m")
    engine = compiled(folder, "5%", misses=misses)
    # Padded sizes repeat with other rows, and with ragged bags. They also come back after others.
    batches = [(9, False), (5, False), (5, True), (5, False), (18, False), (17, False), (5, False)]
    for turn, (rows, ragged) in enumerate(batches * (4 if ON_GPU else 1)):
        if turn == 4:
            dlrm.twin = append(folder, dlrm.twin, random_edits(dlrm.twin, rng))
            assert engine.tables.refresh() == 1
        request = dlrm.request(rng, rows, ragged=ragged)
        np.testing.assert_allclose(engine.predict(*request), dlrm.scores(*request), atol=2e-6)
        for _, feature, bag in dlrm.twin.bags(*request[1:]):
            expected[feature.table] += len(bag)
    assert looked_up(engine) == expected
    hot = engine.tables.lookup.hot_set()
    assert len(set(zip(hot.tables.tolist(), hot.ids.tolist(), strict=True))) == len(hot.ids)


def test_a_request_in_chunks_is_one_graph_and_a_dry_run_of_it_changes_nothing(tmp_path):
    dlrm = Dlrm()
    request = dlrm.request(np.random.default_rng(0), CHUNK_ROWS + 1)
    with replays_counted() as counts:
        engine = compiled(dlrm.publish(tmp_path, "m"), "5%")
        before = engine.tables.lookup.counters()
        (dry,) = engine.scorer.score([checked(engine, *request)], dry_run=True).results
        np.testing.assert_array_equal(engine.tables.lookup.counters(), before)
        counts.clear()
        np.testing.assert_array_equal(engine.predict(*request), dry)
    assert counts == {"replays": 2}  # The other is the upkeep, which the reply does not wait for.


def test_a_failure_between_chunks_counts_as_a_fault_of_the_device(tmp_path, monkeypatch):
    def fail(*_):
        raise MemoryError

    dlrm = Dlrm()
    engine = compiled(dlrm.publish(tmp_path, "m"), "5%")
    monkeypatch.setattr(Launches, "upkeep", fail)
    with pytest.raises(DeviceError, match="while rows were admitted"):
        engine.predict(*dlrm.request(np.random.default_rng(0), CHUNK_ROWS + 1))


@pytest.mark.parametrize(
    ("kind", "shares", "cache"),
    list(zip(["dot", "cat", "cross", "own graph"], SHARES, ["5%", *["100%"] * 3], strict=True)),
)
def test_shared_calls_score_as_their_rows_do(tmp_path, kind, shares, cache):
    dlrm, rng = model(kind, *shares), np.random.default_rng(0)
    engine = compiled(publish(dlrm, kind, tmp_path), cache)
    for sizes in [(2, 15, 3), (19,)] * (4 if ON_GPU else 1):
        calls = [shared_call(dlrm, rng, rows, ragged=rows == 2) for rows in sizes]
        requests = [checked(engine, *own, shared) for _, own, shared in calls]
        users_before = looked_up(engine)["user"]
        for scores, (whole, *_) in zip(score_together(engine, requests), calls, strict=True):
            np.testing.assert_allclose(scores, dlrm.scores(*whole), atol=2e-6)
    assert looked_up(engine)["user"] - users_before == (1 if "user" in shares[0] else 19)


@pytest.fixture(scope="module")
def named(tmp_path_factory):
    return publish_graph(NAMED, tmp_path_factory.mktemp("named") / "repo", shared=["history"])


@pytest.mark.parametrize("misses", ["zero-copy", "staged"])
def test_a_named_model_and_its_shared_calls(named, monkeypatch, misses):
    engine, rng, rows = compiled(named, "20%", misses=misses), np.random.default_rng(0), 19
    monkeypatch.setattr(engine.tables, "pool_many", None)  # No vector may come to the host.
    assert "with tf32x3 on the GPU" in engine.executor_notes[1]
    request, call = named_request(rng, rows), named_request(rng, rows)
    first = engine.infer(request)
    call["history"] = call["history"][:1]
    assert_named(infer_unrepeated(engine, call), call)
    assert_named(first, request)  # The later call has left it alone.
    assert looked_up(engine) == {"table": rows * (1 + 3 + 2) + rows * (1 + 2) + 3}


def test_a_shared_sequence_has_room_for_one_row(tmp_path):
    graph = """g (int64[b, 40] history, float[b, 1, 1] scale) => (float[b, 40, 4] y) {
        found = Gather(table, history)
        y = Mul(found, scale)
    }"""
    engine = compiled(publish_graph(graph, tmp_path / "repo", shared=["history"]), "100%")
    call = {"history": np.arange(40)[None], "scale": np.float32([[[1]], [[2]]])}
    np.testing.assert_array_equal(infer_unrepeated(engine, call)["y"], TABLE[:40] * call["scale"])
    prepared = engine.named._shared.rows.pipeline._pipeline._prepared
    assert {sizes.requests for sizes in prepared} == {1}


def test_a_gpu_that_would_multiply_in_another_precision_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(type(gpu()), "capability", (7, 5))
    with pytest.raises(DeviceError, match="no tensor cores for TF32"):
        compiled(Dlrm().publish(tmp_path, "m"), "100%")


def test_a_graph_whose_lookups_do_not_have_the_requests_rows_is_refused(tmp_path):
    graph = """g (int64[b, 3] ids) => (float[b, 12] y) {
        flat = Constant<value_ints = [-1]>()
        wide = Constant<value_ints = [-1, 12]>()
        each = Reshape(ids, flat)
        found = Gather(table, each)
        y = Reshape(found, wide)
    }"""
    with pytest.raises(InputError, match=r"dense_executor is compiled, but dense\.onnx cannot be"):
        compiled(publish_graph(graph, tmp_path / "repo"), "100%")


def test_lost_rows_fail_a_named_request_or_count_for_their_own_rows(named, monkeypatch):
    engine = compiled(named, 0, misses="staged")
    source = engine.tables.lookup.staged.source
    locate = source.locate

    def losing_id_7(tables, ids):
        LostRows("the store is down", np.zeros(1, np.int32), np.array([7])).report()
        return np.where(ids == 7, 0, locate(tables, ids))

    monkeypatch.setattr(source, "locate", losing_id_7)
    request = {
        name: np.ones_like(a) for name, a in named_request(np.random.default_rng(0), 3).items()
    }
    request["history"][1, :2] = request["user"][2] = 7
    assert isinstance(engine.named.score([request]).results[0], StoreError)
    (reply,) = engine.named.score([request], default_lost_rows=True).results
    assert reply.lost_ids.tolist() == [0, 2, 1]
    call = request | {"history": request["history"][1:2]}
    (reply,) = engine.named.score([call], default_lost_rows=True).results
    assert reply.lost_ids.tolist() == [2, 2, 3]


def test_kernels_never_read_vectors_that_lack_the_requests_rows(named):
    engine = compiled(named, "100%")
    stage, request = engine.named._whole.rows, named_request(np.random.default_rng(0), 4)
    indices = stage.indices(request)
    assert stage.for_pipeline(4, request, indices)
    for place, index in enumerate(indices):
        fewer = [*indices[:place], index[:3], *indices[place + 1 :]]
        assert stage.for_pipeline(4, request, fewer) is None


@pytest.mark.parametrize("signature", ["packed", "named"])
def test_a_fault_that_only_large_batches_meet_is_refused_at_load(
    tmp_path, named, monkeypatch, signature
):
    monkeypatch.setattr("serving.scoring.load_checks._GPU_SAMPLES", ((3, False),))
    monkeypatch.setattr("serving.scoring.load_checks._GPU_ROUNDS", 1)
    monkeypatch.setattr("serving.scoring.load_checks._DRAWN_FROM_ROWS", 5)
    monkeypatch.setattr("serving.scoring.named_loading._WARM_ROWS", (3,))
    monkeypatch.setattr("serving.scoring.gpu_warm_up._sizes", lambda most: [most])
    folder = named if signature == "named" else Dlrm().publish(tmp_path, "m")
    compiled(folder, "100%", check_at_load=True, warm_rows=20)
    unpack = Packing.unpack
    monkeypatch.setattr(
        Packing,
        "unpack",
        lambda self, rows: {
            n: a[:: -1 if rows == 20 else 1] for n, a in unpack(self, rows).items()
        },
    )
    with pytest.raises(DeviceError, match="failed the check at load"):
        compiled(folder, "100%", check_at_load=True, warm_rows=20)


@pytest.mark.parametrize("option", [{"dense_fp16": True}, {"dense_mode": "graph"}])
def test_an_idle_precision_or_mode_is_refused_before_tables_load(tmp_path, monkeypatch, option):
    folder = Dlrm().publish(tmp_path, "m")
    monkeypatch.setattr("serving.scoring.engine.choose_device", lambda _: "cuda:0")
    monkeypatch.setattr("serving.scoring.engine.open_with_options", lambda *_: pytest.fail("late"))
    with pytest.raises(InputError, match="are for ONNX Runtime"):
        Engine.load(folder, "cuda", dense_executor="compiled", **option)


def test_a_gpu_compiles_nothing_unless_it_is_asked_to(tmp_path):
    (note,) = engine_on("gpu", Dlrm().publish(tmp_path, "m"), "100%").executor_notes
    assert "ONNX Runtime, since a GPU compiles only with dense_executor=compiled" in note


@pytest.mark.skipif(not ON_GPU, reason="needs a CUDA GPU")
@pytest.mark.parametrize("cache", ["0.5%", "20%"])
def test_large_churning_batches_never_race(tmp_path, monkeypatch, cache):
    monkeypatch.setattr(pipeline, "CHUNK_ROWS", launches.FEWEST_ROWS_FOR_LARGE_TILES)
    folder, rng = Dlrm(transform="log1p").publish(tmp_path, "m"), np.random.default_rng(0)
    on_gpu, on_cpu = compiled(folder, cache, warm_rows=8192), Engine.load(folder)
    for seed in range(60):
        rows = int(rng.integers(1, 8193))
        ids, lengths = on_cpu.tables.sample_request(rows, seed, ragged=seed % 3 == 0)
        request = (rng.random((rows, 3)), ids, lengths)
        np.testing.assert_allclose(on_gpu.predict(*request), on_cpu.predict(*request), atol=2e-6)
