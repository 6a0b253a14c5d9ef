import os
from pathlib import Path

import pytest

import serving  # noqa: F401  (It turns off ONNX Runtime's telemetry, before any import of that.)
from embedding_backend.base.devices import choose_device
from tests.support.running import RUNNING_LOGS

# Triton reads this when it is first imported.
if choose_device("auto") == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session")
def reference_data():
    folder = os.environ.get("CTRSERVE_REFERENCE_DATA")
    if not folder:
        pytest.skip("CTRSERVE_REFERENCE_DATA does not name the folder of real logs and checkpoints")
    return Path(folder)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Add to a failure the logs of the servers that are running, which may outlive the test."""
    report = yield
    if report.failed:
        report.sections += [("Log of a running server", log.read_text()) for log in RUNNING_LOGS]
    return report
