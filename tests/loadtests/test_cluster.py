"""The cluster check's callers, on a local server. The check itself needs a cluster with a node."""

import subprocess
import sys

import pytest

from embedding_backend.base.errors import Error
from loadtests.cluster.callers import Callers
from loadtests.cluster.model import Repository
from tests.support.servers import eventually, serve


@pytest.mark.server
def test_callers_count_replies_that_are_wrong_or_fail(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise ModuleNotFoundError(name='torch')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))  # As in the CPU image, there is no torch.
    repository = Repository(tmp_path / "repo", "", "")
    repository.add_version(1)
    with serve(tmp_path / "repo", "--device=cpu") as server:
        callers = Callers(server.http, server.grpc, 1)
        try:
            callers.settle()
            tally = callers.take_tally()
            assert (tally.requests >= 40, tally.failed, tally.wrong) == (True, 0, 0)
            repository.add_delta(2)  # The callers have not been told.
            eventually(lambda: callers.take_tally().wrong)
            server.process.terminate()
            causes = eventually(lambda: callers.take_tally().causes)
            assert all("UNAVAILABLE" in cause for cause in causes)
            monkeypatch.setattr("loadtests.cluster.callers.SETTLE_SECONDS", 2)
            with pytest.raises(Error, match=r"not every pod.* \d+ x \w+ UNAVAILABLE"):
                callers.settle()
        finally:
            callers.stop()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_caller_that_ends_fails_the_check(monkeypatch):
    monkeypatch.setattr("loadtests.cluster.callers.SETTLE_SECONDS", 10)
    callers = Callers("no address", "no address", 1)
    with pytest.raises(Error, match="a caller has ended"):
        callers.settle()
    callers.stop()


def test_the_check_needs_no_package_and_asks_for_a_tagged_image():
    command = [
        sys.executable,
        "-S",
        "-m",
        "loadtests.cluster",
        "--image",
        "localhost:5000/ctrserve",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr.split()[-1]) == (1, "IMAGE=REPOSITORY:TAG")
