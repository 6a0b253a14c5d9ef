"""Which executor runs a version's graphs: the default, the option, and the check at load."""

from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

from embedding_backend import InputError
from serving import Engine
from serving.cli.main import app
from serving.compiler.program import Program
from serving.convert.pipeline import convert
from serving.convert.source import Source
from serving.scoring import choices
from tests.support.dlrm import Dlrm, hourly_graph, shared_call
from tests.support.ranker import Ranker
from tests.support.servers import serve
from tests.support.text_graphs import TABLE, publish_graph

COMPILED = "runs in compiled kernels, with AVX"
NAMED = """
small (int64[b, 1] ids, float[b, 1] scale) => (float[b, 4] y) {
    size = Constant<value_int = 100>()
    wrapped = Mod(ids, size)
    found = Gather(table, wrapped)
    rows = Flatten(found)
    y = Mul(rows, scale)
}
"""
rng = np.random.default_rng(0)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder, dlrm = tmp_path_factory.mktemp("choices"), Dlrm()
    dlrm.publish(folder, "dlrm")
    source = Source("own", dlrm.source().tables).with_graph(hourly_graph())
    convert(source, dlrm.spec, folder, "hourly")
    return folder


def test_a_dlrm_is_compiled_unless_the_option_says_otherwise(repository):
    dlrm = Dlrm()
    request = dlrm.request(rng, 40, ragged=True)
    for wanted, note in (("auto", COMPILED), ("compiled", COMPILED), ("onnxruntime", "says so")):
        engine = Engine.load(repository / "dlrm", dense_executor=wanted)
        assert [note in text for text in engine.executor_notes] == [True]
        np.testing.assert_allclose(engine.predict(*request), dlrm.scores(*request), atol=1e-6)


def test_any_other_graph_runs_in_onnx_runtime_or_is_refused_with_the_reason(repository):
    (note,) = Engine.load(repository / "hourly").executor_notes
    assert note.startswith("dense.onnx runs in ONNX Runtime, since its Gather 'own_gather_2' has")
    with pytest.raises(InputError, match=r"dense_executor is compiled, but .* since its Gather"):
        Engine.load(repository / "hourly", dense_executor="compiled")


def test_a_processor_without_avx2_uses_onnx_runtime(repository, monkeypatch):
    monkeypatch.setattr(choices, "host_targets", tuple)
    assert "lacks AVX2" in Engine.load(repository / "dlrm").executor_notes[0]


def test_inspect_says_what_would_run(repository):
    output = " ".join(CliRunner().invoke(app, ["inspect", str(repository)]).output.split())
    assert f"dense.onnx {COMPILED}" in output
    assert "dense.onnx runs in ONNX Runtime, since its Gather" in output


@pytest.mark.server
def test_the_log_says_what_runs(repository):
    with serve(repository, "--device", "cpu") as server:
        log = server.log.read_text()
    assert f"dlrm: version 1: dense.onnx {COMPILED}" in log
    assert "hourly: version 1: dense.onnx runs in ONNX Runtime, since its Gather" in log


@pytest.fixture
def miscompiled(monkeypatch):
    run = Program.run

    def run_wrongly(self, values):
        return {n: a + 1 for n, a in run(self, values).items()}

    monkeypatch.setattr(Program, "run", run_wrongly)


@pytest.mark.usefixtures("miscompiled")
def test_a_packed_graph_that_fails_its_check_is_not_used(tmp_path, caplog):
    dlrm = Dlrm()
    dlrm.spec = replace(dlrm.spec, shared_features=("user",), shared_dense=True)
    engine = Engine.load(dlrm.publish(tmp_path, "m"))
    assert ["differ from ONNX Runtime's" in note for note in engine.executor_notes] == [True, True]
    assert "dense_shared.onnx is not compiled" in caplog.text
    whole, own, shared = shared_call(dlrm, rng, 9)
    for scores in (engine.predict(*whole), engine.predict(*own, **shared)):
        np.testing.assert_allclose(scores, dlrm.scores(*whole), atol=1e-6)
    with pytest.raises(InputError, match="differ from ONNX Runtime's"):
        Engine.load(tmp_path / "m", dense_executor="compiled")


def assert_right(engine):
    ids = np.array([[3], [-1], [2**40]])
    outputs = engine.infer({"ids": ids, "scale": np.float32([[1], [2], [3]])})
    np.testing.assert_array_equal(outputs["y"], TABLE[ids[:, 0] % 100] * [[1], [2], [3]])


def test_both_graphs_of_a_named_model_are_compiled(tmp_path):
    engine = Engine.load(publish_graph(NAMED, tmp_path / "repo"), dense_executor="compiled")
    assert [COMPILED in note for note in engine.executor_notes] == [True, True]
    assert_right(engine)


def test_a_named_model_with_an_open_length_runs_in_onnx_runtime(tmp_path):
    notes = Engine.load(Ranker(tmp_path).version).executor_notes
    assert notes[0].startswith(
        "index.onnx runs in ONNX Runtime, since its input history has a size"
    )


@pytest.mark.usefixtures("miscompiled")
def test_a_named_graph_that_fails_its_check_is_not_used(tmp_path):
    engine = Engine.load(publish_graph(NAMED, tmp_path / "repo"))
    assert ["is not ONNX Runtime's" in note for note in engine.executor_notes] == [True, True]
    assert_right(engine)
