"""A named model's lookups go through the same tiers as any other's, on either device."""

import json

import numpy as np
import pytest

from embedding_backend import FormatError, InputError
from embedding_backend.store.delta_file import Changes
from embedding_backend.store.history import History
from embedding_backend.store.manifest import read_manifest
from serving import Engine
from serving.protocol.options import EngineOptions
from serving.repository.layout import model_info
from serving.scoring import named_scorer
from serving.scoring.named_loading import load_named
from tests.support.devices import open_on
from tests.support.dlrm import Dlrm
from tests.support.ranker import Ranker


@pytest.fixture
def ranker(tmp_path):
    return Ranker(tmp_path)


def engine_on(device, ranker, cache):
    tables = open_on(device, ranker.version, cache)
    info = model_info(ranker.version, tables.store.manifest)
    return Engine(
        tables, info, None, named=load_named(ranker.version, tables, info.named, EngineOptions())
    )


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_the_cache_is_invisible_and_deltas_and_unknown_ids_apply(ranker, device):
    engine, request = engine_on(device, ranker, "10%"), ranker.request(6)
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
