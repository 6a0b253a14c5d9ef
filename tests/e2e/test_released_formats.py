"""What the last release stored must open, and give the scores that it gave then.

tests/embedding_backend/remote/test_format_1.py does the same for a Valkey store.
"""

import numpy as np
import pytest

from embedding_backend.store.manifest import check_files
from serving import Client, Engine
from serving.convert.pipeline import convert, read_source
from serving.convert.spec import Spec
from serving.updates.status import check_deltas
from tests.support.kept import KEPT
from tests.support.models import assert_same_bits
from tests.support.servers import serve


def assert_kept_scores(model):
    with np.load(KEPT / "expected.npz") as kept:
        scores = model.predict(kept["dense"], kept["ids"], kept["lengths"])
        np.testing.assert_allclose(scores, kept["scores"], atol=1e-5)


def assert_kept_shared_scores(model):
    with np.load(KEPT / "expected-sharing.npz") as kept:
        dense, ids = kept["dense"], kept["ids"]
        np.testing.assert_allclose(model.predict(dense, ids), kept["scores"], atol=1e-5)
        scores = model.predict(None, ids[:, 1:], shared_dense=dense[0], shared_ids=ids[0, :1])
        np.testing.assert_allclose(scores, kept["scores"], atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"cache": "20%", "eviction": "custom"}])
def test_the_kept_folder_loads_and_scores(options):
    check_files(KEPT / "model/1")
    engine = Engine.load(KEPT / "model", **options)
    assert engine.tables.delta == check_deltas(KEPT / "model/1") == 1
    with np.load(KEPT / "expected.npz") as kept:
        assert_same_bits(engine.tables.pool(kept["ids"], kept["lengths"]), kept["embeddings"])
    assert_kept_scores(engine)


def test_the_kept_graph_for_shared_calls_scores():
    check_files(KEPT / "sharing/1")
    assert_kept_shared_scores(Engine.load(KEPT / "sharing"))


def test_the_kept_hot_set_fills_the_cache():
    path = KEPT / "hot-set.npz"
    warm, cold = (
        Engine.load(KEPT / "model", cache="20%", eviction="lru", hot_set=given)
        for given in (path, None)
    )
    saved = set(np.load(path)["ids"])
    assert set(warm.tables.lookup.hot_set().ids) == saved != set(cold.tables.lookup.hot_set().ids)
    assert_kept_scores(warm)


def test_the_kept_checkpoint_converts_to_the_next_version_of_its_kept_model(tmp_path):
    (tmp_path / "m").mkdir()
    (tmp_path / "m/config.pbtxt").write_bytes((KEPT / "sharing/config.pbtxt").read_bytes())
    spec = Spec(shared_features=("user",), shared_dense=True)
    convert(read_source(KEPT / "checkpoint.safetensors"), spec, tmp_path, "m")
    assert_kept_shared_scores(Engine.load(tmp_path / "m"))


@pytest.mark.server
def test_triton_serves_the_kept_folders():
    with (
        serve(KEPT, "--device", "cpu") as server,
        Client(server.grpc, "model") as plain,
        Client(server.http, "sharing", "http") as sharing,
    ):
        assert_kept_scores(plain)
        assert_kept_shared_scores(sharing)
