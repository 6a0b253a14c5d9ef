"""What can be checked of the image without building it. test_pod.py runs its entry point."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.helm.chart import PVC, ROOT, dockerfile, pod_spec, render


def test_hadolint_has_no_complaint():
    hadolint = Path(sys.executable).parent / "hadolint"
    done = subprocess.run([hadolint, ROOT / "Dockerfile"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_build_context_holds_what_the_package_is_built_from():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    allowed = {line[1:] for line in lines if line.startswith("!")}
    assert allowed == {"pyproject.toml", "locks", project["project"]["readme"], *packages}


def test_the_base_images_python_path_is_cleared_before_python_runs():
    text = (ROOT / "Dockerfile").read_text()
    assert text.index("\nENV PYTHONPATH=\n") < text.index("\nRUN ")


@pytest.mark.server
def test_every_container_can_write_where_the_image_keeps_its_files():
    variables = dict(line.split("=", 1) for line in dockerfile("ENV"))
    written = ("HOME", "TMPDIR", "NUMBA_CACHE_DIR", "TRITON_CACHE_DIR", "CTRSERVE_STATUS_DIR")
    extras = {
        "models": {"s3": {"url": "s3://bucket"}},
        "loadTest": {"enabled": True, "model": "ads", "mountModels": True},
    }
    objects = render(PVC | extras)
    for kind in ("Deployment", "Job", "Pod"):
        spec = pod_spec(objects, kind)
        user = spec["securityContext"]
        assert dockerfile("USER") == [f"{user['runAsUser']}:{user['runAsGroup']}"]
        for container in spec.get("initContainers", []) + spec["containers"]:
            assert container["securityContext"]["readOnlyRootFilesystem"]
            mounts = [m["mountPath"] for m in container["volumeMounts"] if not m.get("readOnly")]
            for name in written:
                assert any(Path(variables[name]).is_relative_to(mount) for mount in mounts)


def test_a_command_that_needs_torch_says_so_where_there_is_none(tmp_path):
    script = "import sys; sys.modules['torch'] = None; from serving.cli.main import main; main()"
    command = [sys.executable, "-c", script, "demo", "--out", tmp_path / "repo"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.startswith("error: this command needs torch")
