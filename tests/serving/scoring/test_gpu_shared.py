"""Shared calls on a GPU: one lookup of the shared ids, and the scores of sending every row."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from embedding_backend import DeviceError
from serving.convert.graph import Builder, matrix
from serving.protocol.options import DENSE_MODES
from serving.scoring.gpu_executor import GpuExecutor
from serving.scoring.load_checks import FP16_TOLERANCE
from serving.scoring.onnx_cpu import CPU_PROVIDER, open_session
from serving.scoring.onnx_edits import use_fp16_products
from tests.support.batches import checked, score_together
from tests.support.deltas import append, random_edits
from tests.support.devices import ON_GPU, engine_on
from tests.support.dlrm import shared_call
from tests.support.kept import KEPT
from tests.support.sharing import SHARES, model, publish

KINDS = ["dot", "cat", "cross", "own graph"]
if ON_GPU:
    CASES = list(itertools.product(KINDS, SHARES, DENSE_MODES))
else:  # The interpreter is slow, and only CUDA's provider tells `graph` from `stream`.
    CASES = list(zip(KINDS, SHARES, ["stream", "synchronised", "graph", "stream"], strict=True))
# The rows of each call in each batch. Either padded size changes without the other, both repeat,
# and the fifth batch moves the lookup's buffers.
BATCHES = [(1, 1, 1, 1), (3,), (1, 2), (2, 0, 1), (40, 1), (4,)]


def assert_batch(engine, dlrm, rng, sizes, tolerance=1e-5):
    calls = [shared_call(dlrm, rng, max(1, rows), ragged=rows == 2) for rows in sizes]
    requests = [
        checked(engine, *(None if array is None else array[:rows] for array in own), shared)
        for rows, (_, own, shared) in zip(sizes, calls, strict=True)
    ]
    for scores, rows, call in zip(score_together(engine, requests), sizes, calls, strict=True):
        np.testing.assert_allclose(scores, dlrm.scores(*call[0])[:rows], atol=tolerance)


@pytest.fixture
def dlrm():
    return model("dot", *SHARES[0])


@pytest.mark.parametrize(("kind", "shares", "mode"), CASES)
def test_batches_of_any_size_score_as_their_rows_do(tmp_path, kind, shares, mode):
    dlrm, rng = model(kind, *shares), np.random.default_rng(0)
    cache = "5%" if ON_GPU else "100%"
    engine = engine_on("gpu", publish(dlrm, kind, tmp_path), cache, dense_mode=mode)
    for sizes in BATCHES * (4 if ON_GPU else 1):  # ONNX Runtime replays only from the third run.
        assert_batch(engine, dlrm, rng, sizes)


@pytest.mark.parametrize("mode", DENSE_MODES if ON_GPU else ["stream"])
def test_in_fp16(tmp_path, dlrm, mode):
    folder = publish(dlrm, "dot", tmp_path)
    engine = engine_on("gpu", folder, "100%", dense_mode=mode, dense_fp16=True)
    assert_batch(engine, dlrm, np.random.default_rng(0), (3, 2), FP16_TOLERANCE)


def test_fp16_spares_a_product_of_broadcast_counts():
    graph = Builder()
    counts = graph.op("Gather", "dense", "owners", axis=0)
    scaled = graph.op("MatMul", counts, np.full((1, 1), 1e-6, np.float32))
    graph.op("MatMul", scaled, np.full((1, 1), 0.5, np.float32), output="score")
    owners = onnx.helper.make_tensor_value_info("owners", TensorProto.INT64, ["batch"])
    edited = graph.model([matrix("dense", 1, "requests"), owners])
    assert use_fp16_products(edited) == 1
    session = open_session(edited.SerializeToString(), 1, [CPU_PROVIDER])
    feed = {"dense": np.full((1, 1), 1e6, np.float32), "owners": np.zeros(2, np.int64)}
    np.testing.assert_allclose(session.run(None, feed)[0], 0.5, atol=FP16_TOLERANCE)


@pytest.mark.parametrize("misses", ["zero-copy", "staged"])
def test_shared_ids_are_looked_up_once_and_see_a_delta(tmp_path, dlrm, misses):
    folder, rng = publish(dlrm, "dot", tmp_path), np.random.default_rng(0)
    engine = engine_on("gpu", folder, "5%", misses=misses)
    assert_batch(engine, dlrm, rng, (5,))
    stats = engine.tables.stats().items()
    looked_up = {name: s["hits"] + s["misses"] + s["unknown"] for name, s in stats}
    assert looked_up == {"user": 1, "item": 5 + 3, "tags": 10}

    edits = random_edits(dlrm.twin, rng)
    dlrm.twin = append(folder, dlrm.twin, edits)
    assert engine.tables.refresh() == 1
    user, item, tag = (edits[name].ids[0] for name in ("user", "item", "tags"))
    dense = np.ones((1, 3), np.float32)
    shared = {"shared_dense": dense[0], "shared_ids": [user, item, item, item]}
    batch = engine.scorer.score([checked(engine, None, [[item, tag, tag]], None, shared)])
    assert batch.deltas == [1]
    expected = dlrm.scores(dense, np.array([[user, item, item, item, item, tag, tag]]))
    np.testing.assert_allclose(batch.results[0], expected, atol=1e-5)


def test_a_model_of_format_1_passes_the_checks_at_load_and_looks_its_user_up_once():
    engine = engine_on("gpu", KEPT / "sharing", "100%", check_at_load=True)
    with np.load(KEPT / "expected-sharing.npz") as kept:
        dense, ids = kept["dense"], kept["ids"]
        scores = engine.predict(None, ids[:, 1:], shared_dense=dense[0], shared_ids=ids[0, :1])
        np.testing.assert_allclose(scores, kept["scores"], atol=1e-5)
    user = engine.tables.stats()["user"]
    assert user["hits"] + user["misses"] + user["unknown"] == 1


def test_an_executor_that_keeps_an_earlier_batchs_requests_is_refused_at_load(monkeypatch):
    monkeypatch.setattr("serving.scoring.load_checks._GPU_SAMPLES", ((1, False),))
    run, first = GpuExecutor.run, {}

    def stale(self, rows, inputs, vectors):
        if "shared" in vectors:
            shared = vectors["shared"]
            vectors = vectors | {"shared": first.setdefault(shared.shape, shared.clone())}
        return run(self, rows, inputs, vectors)

    monkeypatch.setattr(GpuExecutor, "run", stale)
    with pytest.raises(DeviceError, match="failed the check at load"):
        engine_on("gpu", KEPT / "sharing", "100%", check_at_load=True)
