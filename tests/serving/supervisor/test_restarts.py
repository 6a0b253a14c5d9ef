"""The supervisor brings Triton back, gives up in the end, and leaves nothing behind."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from serving import Client
from serving.protocol import heartbeat
from serving.supervisor.process import TritonProcess
from tests.support.dlrm import Dlrm
from tests.support.servers import eventually, serve

pytestmark = pytest.mark.server

MODEL = Dlrm()
REQUEST = MODEL.request(np.random.default_rng(0), 4)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return MODEL.publish(tmp_path_factory.mktemp("supervised") / "repo", "ads").parents[1]


def traces(server):
    """Return the supervisor's child processes, and their shared memory."""
    children = psutil.Process(server.process.pid).children(recursive=True)
    mapped = {Path(m.path) for child in children for m in child.memory_maps()}
    regions = [path for path in mapped if path.parent == Path("/dev/shm")]
    assert regions
    return children, regions


def running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def are_gone(children, regions):
    return not any(map(running, children)) and not any(path.exists() for path in regions)


def test_each_fault_of_tritons_is_survived_until_there_are_too_many(repository):
    @contextlib.contextmanager
    def survived(cause):
        before, restarts = traces(server), server.log.read_text().count("serving again")
        yield server.backends()[0].parent()
        server.wait_for(cause)
        server.wait_for("serving again", restarts + 1)
        assert are_gone(*before)
        np.testing.assert_allclose(client.predict(*REQUEST), MODEL.scores(*REQUEST), atol=1e-5)
        assert server.metric("model_up", "ads") == 1

    variables = os.environ | {"CTRSERVE_STALL_SECONDS": "4"}
    with (
        serve(repository, env=variables) as server,
        Client(server.grpc, "ads", retries=10) as client,
    ):
        with survived("Triton has ended (signal 9)") as triton:
            triton.kill()
        with survived("Triton does not answer on its HTTP port") as triton:
            triton.rlimit(psutil.RLIMIT_NOFILE, (3, 3))  # as if its descriptors had leaked

        before = traces(server)
        hidden = repository.rename(repository.with_name("hidden"))  # so that no restart can succeed
        try:
            server.backends()[0].parent().kill()
            assert server.process.wait(120) == 1
        finally:
            hidden.rename(repository)
        last = server.log.read_text().splitlines()[-1]
        assert last.startswith("error: gave up after 5 failures in a row. The last: ")
        assert "repo" in last
        assert are_gone(*before)


def test_a_killed_supervisor_leaves_nothing_and_a_killed_container_is_cleared_up(
    repository, tmp_path
):
    variables = os.environ | {"TMPDIR": str(tmp_path)}
    with serve(repository, env=variables) as server:
        children, stale = traces(server)
        server.process.send_signal(signal.SIGSTOP)
        for child in children:
            child.suspend()
        for process in (*children, server.process):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        server.process.wait()
    (folder,) = tmp_path.glob("ctrserve-*")
    assert all(path.exists() for path in stale)

    with serve(repository, env=variables) as server:
        assert not any(path.exists() for path in (folder, *stale))
        before = traces(server)
        server.backends()[0].suspend()  # it cannot end by itself
        server.process.kill()
        eventually(lambda: are_gone(*before) and not list(tmp_path.glob("ctrserve-*")))


def test_a_freeze_is_timed_from_when_it_is_first_seen(tmp_path, monkeypatch):
    monkeypatch.setattr(heartbeat, "IDLE_SILENCE_SECONDS", 0.1)
    before = set(psutil.Process().children())
    process = TritonProcess(["sleep", "600"], dict(os.environ), tmp_path, [])
    try:
        (child,) = (c for c in set(psutil.Process().children()) - before if c.name() == "sleep")
        for _ in range(2):
            time.sleep(0.2)  # Nobody looks while models load, or while the machine is paused.
            child.suspend()
            eventually(lambda: child.status() == psutil.STATUS_STOPPED)
            assert process.faults() == []
            assert "has been frozen" in eventually(process.faults)[0]
            child.resume()
            eventually(lambda: not process.faults())
    finally:
        process.kill()


def test_a_silent_process_that_is_computing_has_as_long_as_a_batch(tmp_path, monkeypatch):
    code = f"""
import itertools, pathlib
from serving.protocol.heartbeat import Heartbeat
with Heartbeat(pathlib.Path({str(tmp_path)!r}), "busy", 1):
    sum(itertools.repeat(0))  # never lets go of the GIL
"""
    monkeypatch.setattr(heartbeat, "IDLE_SILENCE_SECONDS", 0.3)
    with subprocess.Popen([sys.executable, "-c", code]) as process:
        try:
            eventually(lambda: "has been frozen" in str(heartbeat.faults(tmp_path, 1)))
            assert heartbeat.faults(tmp_path, 3600) == []
            process.send_signal(signal.SIGSTOP)
            eventually(lambda: heartbeat.faults(tmp_path, 3600))
        finally:
            process.kill()


def test_only_a_run_of_failed_batches_is_a_fault(tmp_path):
    def batches(*outcomes):
        for outcome in outcomes:
            with contextlib.suppress(ValueError), beating:
                int(outcome)

    with contextlib.closing(heartbeat.Heartbeat(tmp_path, "it", 1)) as beating:
        batches("a", "b", "1", "c", "d", "2", "e", "f", "g", "h")
        (said,) = eventually(lambda: heartbeat.faults(tmp_path))
    assert said.fault.startswith("has failed: ValueError")
    assert said.fault.endswith("'g'")
