"""ONNX Runtime's telemetry is off, however a process of ours comes to import it."""

import os
import subprocess
import sys

import pytest

from tests.helm.chart import ROOT, dockerfile
from tests.support.kept import KEPT

SWITCH = "ORT_DISABLE_TELEMETRY"
# This ends the process before an import with telemetry on, so that a failure reports nothing.
GUARD = f"""
import os, sys

def guard(event, arguments):
    if event == "import" and arguments[0].startswith("onnxruntime"):
        if os.environ.get("{SWITCH}") != "1":
            os._exit(3)

sys.addaudithook(guard)
"""


def run(script, home):
    """Run a script with nothing in its environment that could turn telemetry off for it."""
    variables = {"PATH": os.environ["PATH"], "HOME": str(home), "PYTHONPATH": str(ROOT)}
    return subprocess.run([sys.executable, "-c", GUARD + script], env=variables).returncode


@pytest.mark.parametrize(
    "script",
    [
        f"import serving; serving.Engine.load({str(KEPT / 'model')!r})",
        "import loadtests, onnxruntime",
    ],
    ids=["serving", "loadtests"],
)
def test_it_is_off_before_the_import_and_no_device_id_is_written(script, tmp_path):
    assert run(script, tmp_path) == 0
    assert list(tmp_path.iterdir()) == []


def test_the_guard_stops_a_bare_import(tmp_path):
    assert run("import onnxruntime", tmp_path) == 3


def test_it_is_off_for_any_python_in_the_image():
    assert f"{SWITCH}=1" in dockerfile("ENV")
