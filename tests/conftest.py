import collections
import gc
import os
from pathlib import Path

import pytest

import serving  # noqa: F401  (It turns off ONNX Runtime's telemetry, before any import of that.)
from embedding_backend.base.devices import choose_device
from tests.support.running import RUNNING_LOGS

# Triton reads this when it is first imported.
if choose_device("auto") == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"
gc.set_threshold(20_000, 20, 20)  # A worker holds every library, which makes each scan slow.

# Each takes over a minute, so one that started late would leave the other workers idle.
SLOWEST_FILES = (
    "embedding_backend/test_contract.py",
    "e2e/test_remote_store.py",
    "e2e/test_precompiled.py",
    "helm/test_cluster.py",
    "serving/supervisor/test_versions.py",
    "e2e/test_demo.py",
    "helm/test_pod.py",
    "loadtests/test_locust.py",
    "e2e/test_real_data.py",
    "serving/supervisor/test_containment.py",
    "loadtests/test_commands.py",
    "e2e/test_predict.py",
    "e2e/test_named_reference.py",
)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Run the slowest files first, then those that start servers, and then the longest."""
    places = {Path(__file__).parent / name: place for place, name in enumerate(SLOWEST_FILES)}
    sizes = collections.Counter(item.path for item in items)
    with_servers = {item.path for item in items if item.get_closest_marker("server")}

    def rank(item):
        path = item.path
        return places.get(path, len(places)), path not in with_servers, -sizes[path], path

    items.sort(key=rank)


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
