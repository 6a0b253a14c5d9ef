import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import TensorProto

from embedding_backend import FormatError, InputError
from serving import Engine
from serving.convert.graph import Builder, matrix
from serving.convert.own_graph import OwnGraph
from serving.convert.pipeline import convert
from tests.support.batches import checked, score_together
from tests.support.dlrm import Dlrm


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    repository = tmp_path_factory.mktemp("repository")
    made = {transform: Dlrm(transform=transform) for transform in ("none", "log1p", "log3p")}
    return {name: (dlrm, dlrm.publish(repository, name).parent) for name, dlrm in made.items()}


@pytest.mark.parametrize("transform", ["none", "log1p", "log3p"])
@pytest.mark.parametrize("rows", [1, 300, 1100])
def test_scores_match_torch(models, transform, rows):
    dlrm, path = models[transform]
    dense, ids, lengths = dlrm.request(np.random.default_rng(0), rows, ragged=rows == 300)
    if transform != "none":
        dense[::3, 1] = np.nan
    scores = Engine.load(path).predict(dense, ids, lengths)
    assert (scores.dtype, scores.shape) == (np.float32, (rows, 1))
    np.testing.assert_allclose(scores, dlrm.scores(dense, ids, lengths), atol=1e-6)


def test_loading_counts_nothing_and_caches_nothing(models):
    stats = Engine.load(models["none"][1], cache="0.5%").tables.stats()
    assert {value for table in stats.values() for value in table.values()} == {0}


def test_joined_requests_get_their_own_rows_from_one_lookup(models, monkeypatch):
    dlrm, path = models["none"]
    engine, rng = Engine.load(path), np.random.default_rng(1)
    lookups, pool = [], engine.tables.lookup.pool
    monkeypatch.setattr(
        engine.tables.lookup, "pool", lambda *a, **k: lookups.append(1) or pool(*a, **k)
    )
    for ragged in ([False] * 3, [True, False, True]):
        requests = [dlrm.request(rng, 2 + n, ragged=kind) for n, kind in enumerate(ragged)]
        results = score_together(engine, [checked(engine, *request) for request in requests])
        for request, scores in zip(requests, results, strict=True):
            np.testing.assert_allclose(scores, dlrm.scores(*request), atol=1e-6)
    assert len(lookups) == 2


def test_threads_share_a_churning_cache_safely(models):
    dlrm, path = models["none"]
    engine = Engine.load(path, cache="1%", eviction="lru")
    requests = [dlrm.request(np.random.default_rng(seed), 200)[:2] for seed in range(8)]
    expected = [engine.predict(*request) for request in requests]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda request: engine.predict(*request), requests * 25))
    np.testing.assert_array_equal(results, expected * 25)


@pytest.mark.parametrize(
    ("transform", "value", "message"),
    [
        ("none", np.nan, "dense: row 2, column 1 is NaN"),
        ("log1p", np.inf, "dense: row 2, column 1 is infinite"),
        ("log1p", -1e300, "dense: row 2, column 1 is infinite"),
        ("log3p", -3, "dense: row 2, column 1 is -3.0, and the log3p"),
    ],
)
def test_bad_values_name_the_row_and_the_cause(models, transform, value, message):
    dlrm, path = models[transform]
    dense, ids, _ = dlrm.request(np.random.default_rng(0), 4)
    dense = dense.astype(np.float64)
    dense[2, 1] = value
    with pytest.raises(InputError, match=message):
        Engine.load(path).predict(dense, ids)


def test_a_row_that_overflows_the_model_fails_its_own_request_only(tmp_path):
    dlrm = Dlrm(cross_rank=4)
    engine = Engine.load(dlrm.publish(tmp_path, "cross"))
    dense, ids, _ = dlrm.request(np.random.default_rng(0), 2)
    huge = np.array([dense[0], [3e38, -3e38, 3e38]], np.float32)
    good, bad = score_together(engine, [checked(engine, d, ids, None) for d in (dense, huge)])
    np.testing.assert_allclose(good, dlrm.scores(dense, ids), atol=1e-6)
    assert "row 1 has no score" in str(bad)


def test_shapes_paths_and_empty_batches(models, tmp_path):
    dlrm, path = models["none"]
    dense, ids, _ = dlrm.request(np.random.default_rng(0), 4)
    engine = Engine.load(path / "1")
    assert engine.predict(dense[:0], ids[:0]).shape == (0, 1)
    with pytest.raises(InputError, match=r"dense: expected shape \[4, 3\]"):
        engine.predict(dense[:3], ids)
    with pytest.raises(InputError, match="is a repository; name one of its models"):
        Engine.load(path.parent)
    with pytest.raises(InputError, match="no such folder"):
        Engine.load(tmp_path / "absent")


def test_serving_on_a_cpu_imports_neither_torch_nor_the_client(models):
    script = (
        "import sys, serving\n"
        "serving.Engine.load(sys.argv[1], 'cpu', '10%').predict([[0, 0, 0]], [[1] * 7])\n"
        "print(sorted({'torch', 'triton', 'tritonclient'} & set(sys.modules)))"
    )
    command = [sys.executable, "-c", script, models["none"][1]]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "[]\n"


def test_a_row_that_the_graph_refuses_fails_its_own_request_only(tmp_path):
    dlrm, hourly = Dlrm(), np.linspace(0.1, 0.9, 24, dtype=np.float32)
    graph = Builder("own")
    hour = graph.op(
        "Cast", graph.op("Gather", "dense", np.array([0]), axis=1), to=TensorProto.INT64
    )
    graph.op("Gather", hourly, hour, output="score")
    own = OwnGraph(graph.model([matrix("dense", 3), matrix("embeddings", 32)]), "g", "probability")
    engine = Engine.load(convert(dlrm.source().with_graph(own), dlrm.spec, tmp_path, "m").folder)
    ids = dlrm.request(np.random.default_rng(0), 3)[1]
    hours = ([0, 5, 23], [1, 24, 2], [7, 7, 8])
    results = score_together(
        engine, [checked(engine, np.tile(h, (3, 1)).T, ids, None) for h in hours]
    )
    np.testing.assert_array_equal([results[0], results[2]], hourly[np.array(hours[::2]), None])
    assert "row 1 has no score" in str(results[1])


def test_a_graph_that_changed_in_place_is_refused(tmp_path):
    graph = Dlrm().publish(tmp_path, "m") / "dense.onnx"
    data = bytearray(graph.read_bytes())
    data[len(data) // 2] ^= 1
    graph.write_bytes(data)
    with pytest.raises(FormatError, match=r"dense\.onnx has changed since conversion"):
        Engine.load(tmp_path / "m")
