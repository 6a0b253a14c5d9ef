"""The chart's own commands and probes, run against a real server."""

import contextlib
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from embedding_backend.formats.source import SourceTable
from embedding_backend.store.delta_file import Changes
from embedding_backend.store.history import History
from embedding_backend.store.manifest import read_manifest
from embedding_backend.store.schema import Feature
from loadtests.fixtures.models import random_weights
from serving import Client, ServerError
from serving.convert.pipeline import convert
from serving.convert.source import Source
from serving.convert.spec import Spec
from serving.protocol.status import served_versions
from serving.supervisor.ports import free_ports
from serving.supervisor.server import INTERRUPT_SECONDS
from tests.helm.chart import CHART, IMAGE, helm, render
from tests.helm.pods import Release
from tests.support.certificates import tls_files
from tests.support.dlrm import Dlrm
from tests.support.faulty import fault, make_faulty
from tests.support.models import random_table
from tests.support.servers import ctrserve, eventually, port_flags

pytestmark = pytest.mark.server

STALL_SECONDS = 3
MODEL = Dlrm()
REQUEST = MODEL.request(np.random.default_rng(0), 4)


@pytest.fixture(scope="module")
def volume(tmp_path_factory):
    """repo/ads is a DLRM behind a gate, and repo/demo has the Criteo shape."""
    folder = tmp_path_factory.mktemp("volume")
    make_faulty(MODEL.publish(folder / "repo", "ads"), folder)
    data = random_table("all", 50, 4)
    weights = random_weights((13, 4), 26, (1,))
    source = Source("Criteo's shape", (SourceTable(data.table, [data.chunk()]),), weights)
    features = tuple(Feature(f"C{number}", "all") for number in range(26))
    convert(source, Spec("log1p", features=features), folder / "repo", "demo")
    return folder


@contextlib.contextmanager
def held_request(release, gate):
    """A request that stays inside the backend until the block ends, and is then answered."""
    (gate / "reached").unlink(missing_ok=True)
    (gate / "shut").touch()
    with Client(release.address("grpc"), "ads") as client, ThreadPoolExecutor() as pool:
        try:
            reply = pool.submit(client.predict, *REQUEST)
            eventually((gate / "reached").exists)
            yield
        finally:
            (gate / "shut").unlink()
        np.testing.assert_allclose(reply.result(), MODEL.scores(*REQUEST), atol=1e-5)


def descendants(release, name):
    found = psutil.Process(release.process.pid).children(True)
    return [p for p in found if name in p.name() and p.status() != psutil.STATUS_ZOMBIE]


def post(url, body):
    with urllib.request.urlopen(url, body.encode(), timeout=60) as reply:
        return json.load(reply)


class TestModelsOnAVolume:
    VALUES = IMAGE | {
        "models": {"pvc": {"claimName": "models", "subPath": "repo"}},
        "cache": "10%",
        "resources": {"requests": {"cpu": "1500m"}},
        "probes": {"stallSeconds": STALL_SECONDS},
        "grpcConnectionSeconds": 1,
        "loadTest": {
            "enabled": True,
            "model": "ads",
            "p99Ms": 10_000,
            "mountModels": True,
            "extraArgs": ["--seconds=1", "--warm-up=0", "--start-rate=10", "--max-rate=10"],
        },
    }

    @pytest.fixture(scope="class")
    @classmethod
    def release(cls, volume, tmp_path_factory):
        folder = tmp_path_factory.mktemp("pods")
        with Release(render(cls.VALUES), folder, {"models": volume}).serving() as running:
            yield running

    def test_the_tritonserver_on_path_serves_with_the_charts_settings(self, release):
        assert release.tritonserver.with_suffix(".ran").exists()
        with urllib.request.urlopen(f"http://{release.address('http')}/v2/models/ads/config") as r:
            given = {key: item["string_value"] for key, item in json.load(r)["parameters"].items()}
        assert {"cache": "10%", "threads": "1"}.items() <= given.items()
        with Client(release.address("http"), "ads", "http") as client:
            np.testing.assert_allclose(client.predict(*REQUEST), MODEL.scores(*REQUEST), atol=1e-5)

    def test_helm_test_scores_each_model_and_prints_a_request_that_works(self, release):
        done = release.run("Pod")
        assert done.returncode == 0, done.stderr
        assert re.findall(r"^(\w+) version 1: score 0\.", done.stdout, re.M) == ["ads", "demo"]
        _, url, _, body = shlex.split(done.stdout.splitlines()[1])
        (score,) = (out["data"][0] for out in post(url, body)["outputs"] if out["name"] == "score")
        row = (np.array(tensor["data"]) for tensor in json.loads(body)["inputs"])
        assert score == pytest.approx(MODEL.scores(*row).item(), abs=1e-5)

    def test_the_request_in_the_notes_works(self, release):
        notes = helm("install", "ads", CHART, "--dry-run=client", values=self.VALUES).stdout
        _, url, _, body = shlex.split(notes[notes.rindex("curl ") :])[:4]
        reply = post(url.replace("127.0.0.1:8000", release.address("http")), body)
        assert any(output["name"] == "score" for output in reply["outputs"])

    def test_grpc_clients_are_made_to_reconnect_and_lose_no_call(self, release):
        (triton,) = descendants(release, "tritonserver")
        seen = set()

        def connections():
            client.predict(*REQUEST)
            links = triton.net_connections("tcp")
            seen.update(c.raddr for c in links if c.raddr and c.laddr.port == release.ports["grpc"])
            return len(seen) > 2

        with Client(release.address("grpc"), "ads") as client:
            eventually(connections)

    def test_an_overloaded_server_stays_live_and_ready(self, release, volume):
        """The backend is never idle, for longer than one batch may last."""
        finished = threading.Event()

        def flood():
            with Client(release.address("grpc"), "ads") as client:
                while not finished.is_set():
                    client.predict(*REQUEST)

        (volume / "slow").touch()
        with ThreadPoolExecutor(16) as pool:
            floods = [pool.submit(flood) for _ in range(16)]
            try:
                end = time.monotonic() + STALL_SECONDS + 1
                while time.monotonic() < end:
                    assert release.probe("liveness") is None
                    assert release.probe("readiness") is None
            finally:
                finished.set()
                (volume / "slow").unlink()
        for done in floods:
            done.result()

    def test_a_stuck_batch_and_a_stopped_triton_are_mended_within_the_pod(self, release, volume):
        def restarts():
            return release.log.read_text().count("serving again")

        client = Client(release.address("grpc"), "ads", retries=0)
        with client, fault(volume, "shut"), pytest.raises(ServerError):
            client.predict(*REQUEST)
        eventually(lambda: restarts() == 1, 120)
        assert "has been stuck in one batch" in release.log.read_text()
        (triton,) = descendants(release, "tritonserver")
        triton.suspend()
        assert release.probe("readiness")
        eventually(lambda: restarts() == 2, 120)
        assert "Triton has been frozen" in release.log.read_text()
        assert release.probe("readiness") is None

    def test_liveness_fails_only_for_what_the_supervisor_has_not_noticed(self, release):
        served = release.volume("Deployment", "tmp") / "status/models.json"
        restarts = release.log.read_text().count("serving again")
        supervisor = psutil.Process(release.process.pid)
        supervisor.suspend()
        try:
            descendants(release, "triton_python")[-1].kill()
            assert "has died" in eventually(lambda: release.probe("liveness"))
            assert "has died" in release.probe("readiness")
            hidden = served.rename(served.with_name("hidden"))  # as while Triton restarts
            assert release.probe("liveness") is None
            assert "restarting" in release.probe("readiness")
            hidden.rename(served)
        finally:
            supervisor.resume()
        eventually(lambda: release.log.read_text().count("serving again") > restarts, 120)
        assert release.probe("readiness") is None

    def test_readiness_asks_for_each_served_model(self, release):
        served = release.volume("Deployment", "tmp") / "status/models.json"
        eventually(lambda: served_versions(served.parent) == {"ads": [1], "demo": [1]})
        before = served.read_text()
        served.write_text('{"ads": [1], "unloaded": [1]}')
        try:
            assert "/v2/models/unloaded/ready" in release.probe("readiness")
            assert release.probe("liveness") is None
        finally:
            served.write_text(before)


def test_a_pod_follows_s3_and_then_drains(bucket, volume, tmp_path):
    bucket.upload(volume / "repo/ads", "team $(a)/ads")
    s3 = {"url": f"{bucket.url}/team $(a)", "endpoint": bucket.endpoint, "secretName": "keys"}
    values = IMAGE | {"models": {"s3": s3 | {"pollSeconds": 1}}}
    release = Release(render(values), tmp_path, secrets={"keys": bucket.keys})
    assert "loading" in release.probe("readiness")
    release.initialize("Deployment")
    status = release.volume("Deployment", "tmp") / "status"

    def serves(models):
        return eventually(lambda: served_versions(status) == models, 120)

    with release.sidecar(), release.serving():
        source = shutil.copytree(volume / "repo/ads/1", tmp_path / "source/2")
        history = History(source, read_manifest(source).schema)
        nothing = np.empty(0, np.int64)
        deletion = Changes(nothing, np.empty((0, 32), np.uint8), np.array([12345]))
        bucket.upload(source, "team $(a)/ads/2")
        bucket.upload(volume / "repo/demo", "team $(a)/demo")
        serves({"ads": [2], "demo": [1]})
        history.append(history.start, {0: deletion})
        bucket.upload(history.folder, "team $(a)/ads/2/deltas")
        bucket.filesystem.rm(f"{bucket.url}/team $(a)/demo", recursive=True)
        eventually(lambda: "ads: delta 1 is applied" in release.log.read_text(), 120)
        serves({"ads": [2]})
        assert release.probe("readiness") is None

        with held_request(release, volume):
            release.process.terminate()
            eventually(lambda: release.probe("readiness"))
            with pytest.raises(subprocess.TimeoutExpired):  # longer than Ctrl-C would wait
                release.process.wait(INTERRUPT_SECONDS + 0.5)
        assert release.process.wait(60) == 0
    assert list(status.iterdir()) == []


def test_helm_test_and_the_load_test_job_use_the_key_and_tls(volume, tmp_path):
    access = {"access": {"apiKeySecret": "key", "tlsSecret": "tls"}, "probes": {}}
    secrets = {"key": {"api-key": "from-a-secret"}, "tls": tls_files()}
    objects = render(TestModelsOnAVolume.VALUES | access)
    with Release(objects, tmp_path, {"models": volume}, secrets).serving() as release:
        stranger = Client(release.address("http"), "ads", "http")
        with stranger, pytest.raises(ServerError, match="API key"):
            stranger.predict(*REQUEST)
        assert "(TLS)" in release.log.read_text()
        done = release.run("Pod")
        assert done.returncode == 0, done.stderr
        assert "from-a-secret" not in done.stdout
        done = release.run("Job")
        assert done.returncode in (0, 3), done.stdout + done.stderr  # 3: this machine was busy
        assert list(release.volume("Job", "reports").glob("*/*.png"))
        assert [path.name for path in release.volume("Job", "tls").iterdir()] == ["ca.crt"]


def test_a_gpu_pod_that_finds_no_gpu_exits_and_says_so(volume, tmp_path):
    values = IMAGE | {
        "models": {"pvc": {"claimName": "models"}},
        "device": "cuda",
        "cache": "20GiB",
        "hostCache": "4GiB",
        "extraEnv": [{"name": "CUDA_VISIBLE_DEVICES", "value": ""}],
    }
    done = Release(render(values), tmp_path, {"models": volume / "repo"}).run("Deployment")
    assert done.returncode == 1
    assert done.stderr == "error: device cuda was asked for, but no CUDA GPU was found\n"


def test_helm_test_fails_when_nothing_answers():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        command = ["-m", "serving.deploy.smoke", f"--http={address}", f"--grpc={address}"]
        done = subprocess.run([sys.executable, *command], capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.startswith(f"error: no answer from {address}")


def test_a_bad_variable_is_named(volume):
    variables = os.environ | {"CTRSERVE_START_SECONDS": "soon"}
    done = ctrserve(
        "serve", volume / "repo", *port_flags(free_ports(3)), env=variables, check=False
    )
    assert "CTRSERVE_START_SECONDS must be a whole number" in done.stderr


def test_probes_import_nothing_heavy():
    code = (
        "import sys, serving.deploy.probe; sys.exit(bool({'numpy', 'msgspec'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
