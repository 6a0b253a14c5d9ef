"""How a named model's shared calls meet the tables."""

import numpy as np
import pytest

from embedding_backend import FormatError
from embedding_backend.store.delta_file import Changes
from embedding_backend.store.history import History
from embedding_backend.store.losses import LostRows
from embedding_backend.store.manifest import read_manifest
from serving import Engine
from serving.scoring import named_scorer
from serving.scoring.named_graphs import GraphFailure
from serving.updates.compact import compact
from tests.support.devices import engine_on
from tests.support.ranker import SHARED, Ranker
from tests.support.shared_calls import infer_unrepeated


@pytest.fixture
def ranker(tmp_path):
    return Ranker(tmp_path, SHARED)


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_shared_ids_are_looked_up_once_however_many_tiles_there_are(ranker, monkeypatch, device):
    monkeypatch.setattr(named_scorer, "TILE_BYTES", 16)
    engine = engine_on(device, ranker.version, "10%")
    tables, scorer = engine.tables, engine.named
    call = ranker.shared_call(100, 7)
    assert (len(scorer._tiles(call)) > 1) == (device == "cpu")
    ranker.check(infer_unrepeated(engine, call), call)
    looked_up = {name: s["hits"] + s["misses"] for name, s in tables.stats().items()}
    assert looked_up == {"user_table": 100, "item_table": 7}
    assert sorted(scorer.id_counts(call).sum(axis=1)) == [7, 100]


def test_a_delta_and_a_compaction_reach_both_stages(ranker):
    call = ranker.shared_call(5) | {"history": np.int32([[1, 2]]), "user": np.arange(5)}
    schema = read_manifest(ranker.version).schema
    rows = np.full((5, 4), 2, np.float32).view(np.uint8)
    changes = Changes(np.arange(5), rows, np.empty(0, np.int64))
    history = History(ranker.version, schema)
    history.append(history.start, {0: changes, 1: changes})
    for _ in range(2):
        engine = Engine.load(ranker.version.parent)
        assert infer_unrepeated(engine, call)["delta"].tolist() == [[2 * (2 + 2)] * 4] * 5
        compact(ranker.version.parent)
    assert (ranker.version.parent / "2").exists()


def test_a_lost_shared_id_counts_for_every_row_and_an_own_one_for_its_row(ranker, monkeypatch):
    engine = Engine.load(ranker.version, device="cpu")
    pool_many = engine.tables.lookup.pool_many

    def losing_id_7(batch, **options):
        LostRows("the store is down", np.arange(2, dtype=np.int32), np.array([7, 7])).report()
        return pool_many(batch, **options)

    monkeypatch.setattr(engine.tables.lookup, "pool_many", losing_id_7)
    call = ranker.shared_call(3) | {"history": np.int32([[7, 1, 7]]), "user": np.array([1, 7, 2])}
    (reply,) = engine.named.score([call], default_lost_rows=True).results
    assert reply.lost_ids.tolist() == [2, 3, 2]


def test_the_whole_graph_scores_a_call_that_only_its_stages_fail_on(ranker, monkeypatch, caplog):
    def fail(_):
        raise GraphFailure("Reshape: no such shape")

    engine, call = Engine.load(ranker.version, device="cpu"), ranker.shared_call(3)
    monkeypatch.setattr(engine.named._shared.rows.dense, "run", fail)
    ranker.check(engine.infer(call), call)
    assert "scored the slow way" in caplog.text


def test_a_changed_graph_of_a_stage_is_refused_at_load(ranker):
    path = ranker.version / "once_dense.onnx"
    path.write_bytes(path.read_bytes()[:-1] + b"\x7f")
    with pytest.raises(FormatError, match=r"once_dense\.onnx has changed"):
        Engine.load(ranker.version)
