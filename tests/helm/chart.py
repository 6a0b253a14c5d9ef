"""The chart as real Helm renders it."""

import functools
import json
import subprocess
from pathlib import Path

import yaml

from tests.support.tools import TOOLS, conda_bin

ROOT = Path(__file__).resolve().parents[2]
CHART = ROOT / "helm"
IMAGE = {"image": {"repository": "registry.example/ctrserve"}}
PVC = IMAGE | {"models": {"pvc": {"claimName": "models"}}}
STORE = {
    "url": "valkeys://valkey-0.example:6379,valkey-1.example:6379",
    "passwordSecret": "valkey",
    "tlsSecret": "valkey-tls",
    "clientCertificate": True,
}


def helm(*arguments, values=None, kubeconfig="/dev/null", major=4, check=True):
    """Run Helm, with none of the developer's own clusters, plugins or settings."""
    program = conda_bin({3: "kubernetes-helm=3", 4: "kubernetes-helm=4.2"}[major]) / "helm"
    done = subprocess.run(
        [program, *map(str, arguments), *([] if values is None else ["--values=-"])],
        input=json.dumps(values),
        env={"HOME": str(TOOLS / "home"), "KUBECONFIG": str(kubeconfig)},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def render(values, release="ads", major=4):
    """Render the chart, and return its objects by (kind, name)."""
    text = helm("template", release, CHART, values=values, major=major).stdout
    objects = filter(None, yaml.safe_load_all(text))
    return {(item["kind"], item["metadata"]["name"]): item for item in objects}


def only(objects, kind):
    (found,) = (item for key, item in objects.items() if key[0] == kind)
    return found


def pod_spec(objects, kind="Deployment"):
    spec = only(objects, kind)["spec"]
    return spec if kind == "Pod" else spec["template"]["spec"]


@functools.cache
def dockerfile(instruction):
    """Return the text after each use of an instruction in the Dockerfile."""
    lines = (ROOT / "Dockerfile").read_text().splitlines()
    return [line.split(" ", 1)[1] for line in lines if line.startswith(f"{instruction} ")]
