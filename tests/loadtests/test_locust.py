"""Real locust against a real server. Locust patches sockets, so it runs in child processes."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import loadtests
from serving.protocol.metrics_page import samples
from serving.supervisor.ports import free_ports
from tests.support.dlrm import Dlrm
from tests.support.servers import eventually, serve

pytestmark = pytest.mark.server

LOCUST = [
    sys.executable,
    "-m",
    "locust",
    "-f",
    str(Path(loadtests.__file__).parent / "locustfile.py"),
]
GENEROUS = "--p99-ms=60000"  # no machine is so busy as to miss this

# A model with ctrserve's tensors. A request of 2 rows takes 0.1 s; one of 3 is answered rightly
# only the first time.
FAULTY = """
import time
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    seen = False

    def execute(self, requests):
        return [self.answer(len(request.inputs()[0].as_numpy())) for request in requests]

    def answer(self, rows):
        if rows == 2:
            time.sleep(0.1)
        score = np.nan if rows == 3 and self.seen else 0.5
        self.seen |= rows == 3
        scores = pb_utils.Tensor("score", np.full((rows, 1), score, np.float32))
        return pb_utils.InferenceResponse([scores])
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    Dlrm().publish(folder, "m")
    (folder / "faulty/1").mkdir(parents=True)
    (folder / "faulty/1/model.py").write_text(FAULTY)
    shutil.copy(folder / "m/config.pbtxt", folder / "faulty")
    return folder


@pytest.fixture(scope="module")
def server(repository):
    with serve(repository, "--cache=10%", "--threads=1", "--device=cpu") as running:
        yield running


def run(*command):
    """Return a command's status and output. The pipe closes only once every worker has gone too."""
    done = subprocess.run(
        [*map(str, command)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
    )
    assert "Traceback" not in done.stdout, done.stdout
    return done.returncode, done.stdout


def capacity(*flags):
    return run(sys.executable, "-m", "loadtests.capacity", "--warm-up=0", *flags)


def answered(server):
    wanted = {"model": "m", "outcome": "answered"}.items()
    return sum(s.value for s in samples(server.scrape()) if wanted <= s.labels.items())


def test_a_master_on_loopback_shares_a_ramp_between_workers(server):
    before, (port,) = answered(server), free_ports(1)
    flags = ["--master", f"--master-bind-port={port}", "--expect-workers=2", "--headless", "--json"]
    flags += [f"--host={server.grpc}", "--model=m", "--protocol=grpc", "--rows=1", GENEROUS]
    flags += ["--shape=ramp", "--rate=80", "--seconds=1"]
    quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
    worker = [*LOCUST, "--worker", f"--master-port={port}"]
    processes = [subprocess.Popen(c, **quiet) for c in ([*LOCUST, *flags], worker, worker)]
    try:
        master = psutil.Process(processes[0].pid)
        listening = eventually(
            lambda: [c.laddr for c in master.net_connections() if c.status == "LISTEN"], 120
        )
        assert [address.ip.removeprefix("::ffff:") for address in listening] == ["127.0.0.1"]
        for process in processes:
            process.communicate(timeout=300)
            assert process.returncode == 0
    finally:
        for process in processes:
            process.kill()
    eventually(lambda: answered(server) == before + 40 + 2)  # and each worker's trial request


def test_capacity_reports_a_rate_and_the_hit_rate(server, repository, tmp_path):
    status, output = capacity(
        f"--url={server.http}",
        "--protocol=http",
        "--model=m",
        GENEROUS,
        f"--out={tmp_path}",
        f"--metrics={server.metrics}",
        f"--repository={repository}",
        "--unknown=0.2",
        "--start-rate=20",
        "--max-rate=40",
        "--seconds=0.5",
        "--drift=0.1",
    )
    assert status == 0, output
    assert "at 40 requests/s" in output
    report = json.loads((tmp_path / "report.json").read_text())
    assert [(s["verdict"], s["answered"]) for s in report["steps"]] == [("held", 10), ("held", 20)]
    assert 0 < report["steps"][-1]["hit_rate"] < 1
    assert report["steps"][-1]["unknown_share"] == pytest.approx(0.2, abs=0.02)
    assert (tmp_path / "capacity.png").read_bytes().startswith(b"\x89PNG")
    assert "capacity.png" in (tmp_path / "report.html").read_text()


def test_a_slow_server_misses_the_target_by_its_whole_backlog(server):
    status, output = run(
        *LOCUST,
        "--headless",
        f"--host={server.http}",
        "--protocol=http",
        "--model=faulty",
        "--rows=2",
        "--rate=100",
        "--seconds=0.2",
        "--p99-ms=1500",
    )
    # 20 requests due within 0.2 s take 2 s. A closed loop would have seen 0.1 s for each.
    assert status == 1, output
    assert float(re.search(r"missed: p99 ([\d,.]+) ms", output)[1].replace(",", "")) >= 1800


def test_wrong_replies_fail_the_search(server, tmp_path):
    status, output = capacity(
        f"--url={server.grpc}",
        "--model=faulty",
        "--rows=3",
        GENEROUS,
        f"--out={tmp_path}",
        "--seconds=0.2",
    )
    assert status == 1, output
    assert "10 of 10 requests failed, most often: score holds NaN" in output


def test_a_generator_that_cannot_keep_its_rate_says_so(server):
    status, output = run(
        *LOCUST,
        "--headless",
        f"--host={server.grpc}",
        "--model=m",
        "--rows=1",
        "--shape=spike",
        "--rate=1000000",
        "--seconds=0.3",
        "--p99-ms=100",
    )
    assert status == 3, output
    assert "the generator could not keep its rate" in output


def test_a_model_that_is_not_there_is_an_error(server, tmp_path):
    flags = (f"--url={server.http}", "--protocol=http", GENEROUS, f"--out={tmp_path}")
    status, output = capacity(*flags, "--model=absent")
    assert status == 2
    assert re.fullmatch(r"error: .*unknown model.*absent.*\n", output)


def test_the_generator_does_not_import_torch():
    script = "import sys, loadtests.capacity, loadtests.locustfile; print('torch' in sys.modules)"
    assert run(sys.executable, "-c", script) == (0, "False\n")
