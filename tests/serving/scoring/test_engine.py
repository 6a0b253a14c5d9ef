"""What is particular to the engine. tests/e2e/test_request_contract.py has what callers share."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from embedding_backend import DeviceError, FormatError, InputError
from serving import Engine
from serving.convert.pipeline import convert
from serving.scoring.dense import is_out_of_memory
from serving.scoring.onnx_cpu import OnnxCpuExecutor, failure_on_values
from tests.support.batches import checked, score_together
from tests.support.dlrm import HOURLY, Dlrm, hourly_graph

IN_NODE = "Non-zero status code returned while running Gather node. Name:'g' Status Message:"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    dlrm = Dlrm()
    return dlrm, dlrm.publish(tmp_path_factory.mktemp("repository"), "m").parent


def test_loading_counts_nothing_and_caches_nothing(model):
    stats = Engine.load(model[1], cache="0.5%").tables.stats()
    assert {value for table in stats.values() for value in table.values()} == {0}


def test_joined_requests_get_their_own_rows_from_one_lookup(model, monkeypatch):
    dlrm, path = model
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


def test_threads_share_a_churning_cache_safely(model):
    dlrm, path = model
    engine = Engine.load(path, cache="1%", eviction="lru")
    requests = [dlrm.request(np.random.default_rng(seed), 200)[:2] for seed in range(8)]
    expected = [engine.predict(*request) for request in requests]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda request: engine.predict(*request), requests * 25))
    np.testing.assert_array_equal(results, expected * 25)


def test_a_row_that_overflows_the_model_fails_its_own_request_only(tmp_path):
    dlrm = Dlrm(cross_rank=4)
    engine = Engine.load(dlrm.publish(tmp_path, "cross"))
    dense, ids, _ = dlrm.request(np.random.default_rng(0), 2)
    huge = np.array([dense[0], [3e38, -3e38, 3e38]], np.float32)
    good, bad = score_together(engine, [checked(engine, d, ids, None) for d in (dense, huge)])
    np.testing.assert_allclose(good, dlrm.scores(dense, ids), atol=1e-6)
    assert "row 1 has no score" in str(bad)


def test_paths_and_empty_batches(model, tmp_path):
    dlrm, path = model
    dense, ids, _ = dlrm.request(np.random.default_rng(0), 4)
    engine = Engine.load(path / "1")
    assert engine.predict(dense[:0], ids[:0]).shape == (0, 1)
    with pytest.raises(InputError, match="is a repository; name one of its models"):
        Engine.load(path.parent)
    with pytest.raises(InputError, match="no such folder"):
        Engine.load(tmp_path / "absent")


def test_serving_on_a_cpu_imports_neither_torch_nor_the_client(model):
    script = (
        "import sys, serving\n"
        "serving.Engine.load(sys.argv[1], 'cpu', '10%').predict([[0, 0, 0]], [[1] * 7])\n"
        "print(sorted({'torch', 'triton', 'tritonclient'} & set(sys.modules)))"
    )
    command = [sys.executable, "-c", script, model[1]]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "[]\n"


@pytest.mark.parametrize("operator", ["Gather", "GatherElements"])  # They raise different errors.
def test_a_row_that_the_graph_refuses_fails_its_own_request_only(tmp_path, operator):
    dlrm, own = Dlrm(), hourly_graph(operator)
    engine = Engine.load(convert(dlrm.source().with_graph(own), dlrm.spec, tmp_path, "m").folder)
    ids = dlrm.request(np.random.default_rng(0), 3)[1]
    hours = ([0, 5, 23], [1, 24, 2], [7, 7, 8], [3, 3, -25], [9, 1, 1])
    results = score_together(
        engine, [checked(engine, np.tile(h, (3, 1)).T, ids, None) for h in hours]
    )
    np.testing.assert_array_equal(results[::2], HOURLY[np.array(hours[::2]), None])
    for result, row in zip(results[1::2], (1, 2), strict=True):
        assert isinstance(result, InputError)
        assert f"row {row} has no score, because the model fails on it: {operator}" in str(result)
    counted = [
        table[kind]
        for table in engine.tables.stats().values()
        for kind in ("hits", "misses", "unknown")
    ]
    assert sum(counted) == len(hours) * ids.size


@pytest.mark.parametrize(
    ("message", "out_of_memory", "on_values"),
    [
        ("CUDA out of memory. Tried to allocate 2.00 GiB", True, False),
        (f"{IN_NODE} Failed to allocate memory for requested buffer of size 64", True, False),
        (f"{IN_NODE} CUBLAS failure 3: CUBLAS_STATUS_ALLOC_FAILED", True, False),
        (f"{IN_NODE} CUDA failure 700: an illegal memory access was encountered", False, False),
        (f"{IN_NODE} indices element out of data bounds, idx=24", False, True),
    ],
)
def test_a_request_is_not_blamed_for_memory_or_the_device(message, out_of_memory, on_values):
    assert is_out_of_memory(RuntimeError(message)) == out_of_memory
    assert (failure_on_values(RuntimeError(message)) is not None) == on_values


def test_a_graph_that_changed_in_place_is_refused(tmp_path):
    graph = Dlrm().publish(tmp_path, "m") / "dense.onnx"
    data = bytearray(graph.read_bytes())
    data[len(data) // 2] ^= 1
    graph.write_bytes(data)
    with pytest.raises(FormatError, match=r"dense\.onnx has changed since conversion"):
        Engine.load(tmp_path / "m")


@pytest.mark.parametrize("dense_fp16", [False, True])
def test_any_other_executor_must_match_the_reference(model, monkeypatch, dense_fp16):
    class Biased(OnnxCpuExecutor):
        def run(self, rows, inputs, vectors):
            return super().run(rows, inputs, vectors) + np.float32(1e-3)

    monkeypatch.setattr("serving.scoring.engine.open_executor", lambda graph, *_: Biased(graph, 1))
    with pytest.raises(DeviceError, match="dense executor failed the check at load"):
        Engine.load(model[1], dense_fp16=dense_fp16)
