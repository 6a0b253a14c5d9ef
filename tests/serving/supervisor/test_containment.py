"""A model's faults stay with that model: another beside it loses no request."""

import contextlib
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from serving import Client, ServerError
from serving.convert.pipeline import convert
from serving.protocol.metrics_page import samples
from serving.supervisor.server import DRAIN_SECONDS
from tests.support.dlrm import HOURLY, Dlrm, hourly_graph
from tests.support.faulty import fault, make_faulty
from tests.support.servers import eventually, serve

pytestmark = pytest.mark.server

MODEL = Dlrm()
REQUEST = MODEL.request(np.random.default_rng(0), 4)
SCORES = MODEL.scores(*REQUEST)


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    """In repo, `ads` misbehaves at will, and `steady` never does."""
    folder = tmp_path_factory.mktemp("containment")
    make_faulty(MODEL.publish(folder / "repo", "ads"), folder)
    MODEL.publish(folder / "repo", "steady")
    return folder


@pytest.fixture
def repository(gate, tmp_path):
    return shutil.copytree(gate / "repo", tmp_path / "repo")


@contextlib.contextmanager
def serve_with_probe(repository, *flags):
    """Yield a server, and a function that says why its readiness probe fails, if it does."""
    variables = os.environ | {"CTRSERVE_STATUS_DIR": str(repository.with_name("status"))}

    def probe():
        command = [sys.executable, "-m", "serving.deploy.probe", "ready", f"--http={server.http}"]
        return subprocess.run(command, env=variables, capture_output=True, text=True).stderr

    with serve(repository, *flags, env=variables) as server:
        yield server, probe


@contextlib.contextmanager
def undisturbed(server):
    """Call `steady` over both protocols throughout the block, and fail if any call does."""
    finished = threading.Event()

    def call(protocol):
        with Client(server.url(protocol), "steady", protocol, retries=0) as client:
            while not finished.wait(0.01):
                np.testing.assert_allclose(client.predict(*REQUEST), SCORES, atol=1e-5)

    backends = server.backends("steady")
    with ThreadPoolExecutor() as pool:
        callers = [pool.submit(call, protocol) for protocol in ("http", "grpc")]
        try:
            yield
        finally:
            finished.set()
    for caller in callers:
        caller.result()
    assert server.backends("steady") == backends


def test_requests_that_fail_the_graph_fail_alone_and_are_no_fault(repository):
    convert(MODEL.source().with_graph(hourly_graph("GatherElements")), MODEL.spec, repository, "h")

    def ask(hour):
        try:
            return client.predict([[hour, 0, 0]], REQUEST[1][:1]).item()
        except ServerError as error:
            return error.status

    hours = [99] * 40 + [number % 30 for number in range(200)]
    with (
        serve(repository) as server,
        undisturbed(server),
        Client(server.grpc, "h", retries=0) as client,
        ThreadPoolExecutor(8) as pool,
    ):
        replies = list(pool.map(ask, hours))
        assert replies == [HOURLY[hour] if hour < 24 else "INVALID_ARGUMENT" for hour in hours]
        assert server.metric("model_faults_total", "h") == 0
        assert "warning" not in server.log.read_text()


def test_each_fault_of_a_backend_reloads_its_own_model_only(gate, repository):
    @contextlib.contextmanager
    def survived(cause):
        before, faults = server.backends("ads"), server.metric("model_faults_total", "ads")
        yield before[0]
        server.wait_for(cause)
        server.wait_for("serving again: model ads", faults + 1)
        np.testing.assert_allclose(client.predict(*REQUEST), SCORES, atol=1e-5)
        eventually(lambda: not set(before) & set(server.backends()))
        series = [s for s in samples(server.scrape(), "ctrserve_delta{") if "ads" in str(s.labels)]
        assert {int(s.labels["pid"]) for s in series} == {b.pid for b in server.backends("ads")}

    with serve(repository, "--instances=2") as server:
        with undisturbed(server), Client(server.grpc, "ads", retries=20) as client:
            with survived("has died") as backend:
                backend.kill()
                for _ in range(4):  # The client waits for the model to come back.
                    np.testing.assert_allclose(client.predict(*REQUEST), SCORES, atol=1e-5)
            with survived("has been frozen") as backend:
                backend.suspend()
            with (
                survived("has failed: RuntimeError: CUDA error: an illegal memory access"),
                fault(gate, "raise", "CUDA error: an illegal memory access"),
                pytest.raises(ServerError, match="illegal memory access"),
            ):
                client.predict(*REQUEST)
        assert "restarting" not in server.log.read_text()
        server.process.terminate()  # The backends that Triton has lost do not hold up the stop.
        assert server.process.wait(DRAIN_SECONDS) == 0


def test_a_version_whose_reload_is_killed_gets_another_try(gate, repository):
    MODEL.publish(repository, "ads")
    shutil.rmtree(repository / "ads/1")
    (repository / "ads/2").rename(repository / "ads/1")
    shutil.copytree(gate / "repo/ads/1", repository / "ads/2")
    with serve_with_probe(repository) as (server, probe), undisturbed(server):
        with fault(gate, "shut load"):
            server.backends("ads/2")[0].kill()
            eventually((gate / "reached").exists, 120)
            assert not server.is_ready("ads")
            assert [server.metric("model_up", name) for name in ("ads", "steady")] == [0, 1]
            assert probe() == ""  # The pod goes on serving its other model.

            server.backends("ads/2")[0].kill()
            server.wait_for("serving again: model ads serves version 1")
            assert server.is_ready("ads")
            assert server.metric("version_passed_over", "ads") == 1
        server.wait_for("model ads serves version 2")
        eventually(lambda: server.metric("version_passed_over", "ads") == 0)
        assert server.metric("model_up", "ads") == 1


def test_bad_models_do_not_stop_the_start_but_fail_the_probe(repository):
    graph = (repository / "ads/1/dense.onnx").rename(repository.with_name("dense.onnx"))
    config = shutil.copytree(repository / "steady", repository / "typo") / "config.pbtxt"
    with config.open("a") as file:  # Only a load finds this out.
        file.write('parameters { key: "cahce" value { string_value: "0" } }\n')
    with serve_with_probe(repository) as (server, probe), undisturbed(server):
        log = server.log.read_text()
        assert "dense.onnx is missing; model ads is not served" in log
        assert "did not load: a model has no parameter 'cahce'" in log
        assert "Ready: steady (version 1)\n" in log
        assert [server.is_ready(name) for name in ("ads", "steady", "typo")] == [False, True, False]
        assert 'ctrserve_model_up{model="ads"} 0.0' in server.scrape()
        assert "has not been able to load ads, typo" in probe()

        graph.rename(repository / "ads/1/dense.onnx")
        server.wait_for("model ads serves version 1")
        eventually(lambda: "has not been able to load typo" in probe())
        shutil.rmtree(repository / "typo")
        eventually(lambda: probe() == "")


def test_configs_that_only_triton_refuses_do_not_stop_the_start(repository):
    with (repository / "ads/config.pbtxt").open("a") as file:
        file.write('name: "copied"\n')
    ensemble = """
        platform: "ensemble"
        input { name: "ids" data_type: TYPE_INT64 dims: [1, 1] }
        output { name: "score" data_type: TYPE_FP32 dims: [1, 1] }
        ensemble_scheduling { step {
            model_name: "ads" model_version: -1
            input_map { key: "ids" value: "ids" } output_map { key: "score" value: "score" }
        } }"""
    for name, config in (("foreign", "bakend: 3"), ("on ads", ensemble)):
        (repository / name / "1").mkdir(parents=True)
        (repository / name / "config.pbtxt").write_text(config)
    with serve(repository) as server:
        log = server.log.read_text()
        assert "Ready: steady (version 1)\n" in log
        assert "model ads did not load: unexpected directory name 'ads' for model 'copied'" in log
        assert "model foreign did not load: failed to read text proto" in log
        assert "model on ads did not load: it contains models that are not available" in log

        shutil.copy(repository / "steady/config.pbtxt", repository / "ads")
        server.wait_for("model ads serves version 1")
