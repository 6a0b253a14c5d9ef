"""What is particular to a GPU: the checks at load, the dense part's bindings, and races."""

import numpy as np
import onnxruntime
import pytest

from embedding_backend import DeviceError, open_tables
from embedding_backend.gpu.device import Gpu
from embedding_backend.store.schema import Table
from loadtests.fixtures.models import write_tables
from loadtests.fixtures.traces import raw_ids, zipf_rows
from serving import Engine
from serving.convert.describe import describe
from serving.convert.pipeline import write_version
from serving.protocol.options import DENSE_MODES
from serving.repository.layout import model_info
from serving.scoring.dense import run_on_host
from serving.scoring.gpu_executor import GpuExecutor
from serving.scoring.load_checks import FP16_TOLERANCE, TOLERANCE
from serving.scoring.onnx_cpu import CPU_PROVIDER, OnnxCpuExecutor, open_session
from serving.scoring.onnx_cuda import OnnxCudaExecutor
from serving.scoring.onnx_edits import load_graph, use_fp16_products
from tests.support.devices import HAS_PROVIDER, ON_GPU, needs_gpu, open_on
from tests.support.dlrm import Dlrm
from tests.support.models import assert_same_bits


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    dlrm, folder = Dlrm(transform="log1p"), tmp_path_factory.mktemp("dlrm")
    write_version(folder, dlrm.source(), *describe(dlrm.source(), dlrm.spec))
    return dlrm, folder


@pytest.fixture(scope="module")
def tables(model):
    return open_on("gpu", model[1], "5%", check_at_load=True)


def engine_with(tables, part):
    info = model_info(tables.store.folder, tables.store.manifest)
    engine = Engine(tables, info)
    engine.scorer.executor = part
    return engine


def assert_scores(engine, dlrm, tolerance=1e-5):
    rng = np.random.default_rng(0)
    for rows in (3, 4, 3, 40, 1, 3):  # padded sizes repeat, and the buffers move once
        request = dlrm.request(rng, rows, ragged=rows == 4)
        np.testing.assert_allclose(engine.predict(*request), dlrm.scores(*request), atol=tolerance)


@pytest.mark.skipif(ON_GPU, reason="the CPU provider stands in only for the interpreter")
@pytest.mark.parametrize("mode", DENSE_MODES[:2])
def test_onnx_runtime_reads_the_pooled_vectors_in_place(model, tables, mode):
    session = open_session(model[1] / "dense.onnx", 1, [CPU_PROVIDER])
    assert_scores(engine_with(tables, OnnxCudaExecutor(session, tables.gpu, mode)), model[0])


@pytest.mark.skipif(ON_GPU, reason="the CPU provider stands in only for the interpreter")
def test_a_run_that_has_waited_does_not_wait_again(model, tables, monkeypatch):
    monkeypatch.setattr(onnxruntime.IOBinding, "synchronize_outputs", None)
    session = open_session(model[1] / "dense.onnx", 1, [CPU_PROVIDER])
    engine = engine_with(tables, OnnxCudaExecutor(session, tables.gpu, "synchronised"))
    request = model[0].request(np.random.default_rng(0), 1)
    np.testing.assert_allclose(engine.predict(*request), model[0].scores(*request), atol=1e-5)


@needs_gpu
@pytest.mark.skipif(not HAS_PROVIDER, reason="needs onnxruntime-gpu")
@pytest.mark.parametrize("fp16", [False, True])
@pytest.mark.parametrize("mode", DENSE_MODES)
def test_the_cuda_provider(model, mode, fp16):
    engine = Engine.load(model[1], "cuda", "5%", dense_mode=mode, dense_fp16=fp16)
    assert_scores(engine, model[0], FP16_TOLERANCE if fp16 else 1e-5)


@needs_gpu
@pytest.mark.skipif(HAS_PROVIDER, reason="needs an ONNX Runtime without the CUDA provider")
def test_without_the_cuda_provider_there_is_no_silent_fallback(model):
    with pytest.raises(DeviceError, match="no CUDA provider"):
        Engine.load(model[1], "cuda")


def test_fp16_products_stay_close_even_for_counts_beyond_fp16(model):
    dlrm, folder = model
    dense, ids, _ = dlrm.request(np.random.default_rng(0), 50)
    dense[:, 0] = 1e6
    graph = load_graph(folder / "dense.onnx")
    assert use_fp16_products(graph)
    session = open_session(graph.SerializeToString(), 1, [CPU_PROVIDER])
    scores = session.run(None, {"dense": dense, "embeddings": dlrm.twin.pool(ids)})[0]
    np.testing.assert_allclose(scores, dlrm.scores(dense, ids), atol=FP16_TOLERANCE)


@pytest.mark.parametrize("lost", ["fill", "search"])
def test_a_lookup_that_goes_wrong_is_refused_at_load(model, monkeypatch, lost):
    launch = Gpu.launch

    def faulty(self, kernel, grid, **arguments):
        if kernel.fn.__name__ != lost:
            launch(self, kernel, grid, **arguments)

    monkeypatch.setattr(Gpu, "launch", faulty)
    with pytest.raises(DeviceError, match="failed the check at load"):
        open_on("gpu", model[1], "5%", misses="zero-copy", check_at_load=True)


def test_a_dense_part_that_returns_stale_scores_is_refused_at_load(model, tables, monkeypatch):
    monkeypatch.setattr("serving.scoring.load_checks._GPU_SAMPLES", ((4, False), (4, False)))
    dense, seen = OnnxCpuExecutor(model[1] / "dense.onnx", 1), []

    class Stale(GpuExecutor):
        def launch(self, rows, inputs, scores):
            if not seen:
                on_host = (inputs[name].cpu().numpy() for name in ("dense", "embeddings"))
                seen.append(run_on_host(dense, *on_host))
            scores.copy_(scores.new_tensor(seen[0]))

    with pytest.raises(DeviceError, match="failed the check at load"):
        engine_with(tables, Stale(tables.gpu)).checks.compare_with(dense, TOLERANCE)


@needs_gpu
@pytest.mark.parametrize("misses", ["zero-copy", "staged"])
@pytest.mark.parametrize(
    ("cache", "eviction"), [("0.01%", "lru"), ("5%", "adaptive"), ("5%", "lru")]
)
def test_large_churning_batches_never_race(tmp_path, misses, cache, eviction):
    folder = write_tables(tmp_path, [Table(f"t{n}", 32, True, 100_000) for n in range(4)])
    on_gpu = open_tables(folder, "cuda", cache, misses=misses, eviction=eviction)
    on_cpu, rng = open_tables(folder), np.random.default_rng(0)
    for _ in range(60):
        ids = raw_ids(zipf_rows(rng, 110_000, (int(rng.integers(1, 30_000)), 4)))
        assert np.array_equal(on_gpu.pool(ids), on_cpu.pool(ids))
    assert_same_bits(on_gpu.pool(ids), on_cpu.pool(ids))
    hot = on_gpu.lookup.hot_set()
    assert len(set(zip(hot.tables.tolist(), hot.ids.tolist(), strict=True))) == len(hot.ids)
    assert sum(table["cached_rows"] for table in on_gpu.stats().values()) == len(hot.ids)
