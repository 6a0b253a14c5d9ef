"""A real Prometheus and promtool: those on PATH, else Debian's, unpacked into .tools/."""

import contextlib
import fcntl
import json
import re
import shutil
import subprocess
import tempfile
import urllib.parse
import urllib.request
from pathlib import Path

import pytest

from serving.supervisor.ports import free_ports
from tests.support.servers import eventually

ROOT = Path(__file__).resolve().parents[2]
ALERTS = ROOT / "helm/files/alerts.yaml"
DASHBOARD = ROOT / "helm/files/dashboard.json"
DOCS = ROOT / "docs/monitoring.md"
STORE = "ctrserve_store_"  # begins the metrics that only a model with a remote store has

_UNPACKED = ROOT / ".tools/prometheus"

# The supervisor adds these to Triton's page.
SUPERVISORS = ("ctrserve_model_up", "ctrserve_model_faults_total", "ctrserve_version_passed_over")


def documented_metrics(*, store):
    """Return the metrics that the docs list: either the remote store's, or all the others."""
    names = re.findall(r"^\| `(ctrserve_\w+)`", DOCS.read_text(), re.MULTILINE)
    return {name for name in names if name.startswith(STORE) == store}


def program(name):
    """Return the path of `prometheus` or `promtool`, which are fetched if need be."""
    if found := shutil.which(name):
        return found
    if not shutil.which("apt-get"):
        pytest.skip(f"{name} is not on PATH, and there is no apt-get to fetch it")
    _UNPACKED.parent.mkdir(exist_ok=True)
    with _UNPACKED.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not _UNPACKED.exists():
            _fetch()
    return str(_UNPACKED / "usr/bin" / name)


def _fetch():
    """Unpack Debian's packages. With its own lists, apt needs no root and changes nothing else."""
    with tempfile.TemporaryDirectory(dir=_UNPACKED.parent) as name:
        scratch = Path(name)
        (scratch / "lists/partial").mkdir(parents=True)
        apt = ["apt-get", "-q", f"-oDir::State::Lists={scratch}/lists", f"-oDir::Cache={scratch}"]
        subprocess.run([*apt, "update"], check=True)
        for package in ("prometheus", "promtool"):  # one package until Debian 12, then two
            if not (scratch / "root/usr/bin" / package).exists():
                subprocess.run([*apt, "download", package], cwd=scratch, check=True)
                (archive,) = scratch.glob(f"{package}_*.deb")
                subprocess.run(["dpkg", "-x", archive, scratch / "root"], check=True)
        (scratch / "root").rename(_UNPACKED)


@contextlib.contextmanager
def scraping(target, folder):
    """Run Prometheus with the shipped rules on HOST:PORT's metrics; yield a caller of its API."""
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(ALERTS)],
        "scrape_configs": [{"job_name": "ctr", "static_configs": [{"targets": [target]}]}],
    }
    (folder / "config.yml").write_text(json.dumps(config))
    executable = program("prometheus")
    address = f"127.0.0.1:{free_ports(1)[0]}"
    command = [
        executable,
        f"--config.file={folder}/config.yml",
        f"--storage.tsdb.path={folder}/data",
        f"--web.listen-address={address}",
    ]

    def api(path, **parameters):
        url = f"http://{address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        with urllib.request.urlopen(url, timeout=30) as reply:
            return json.load(reply)["data"]

    def ready():
        assert process.poll() is None, "Prometheus stopped"
        with contextlib.suppress(OSError):
            return api("query", query="1")

    with subprocess.Popen(command) as process:
        try:
            eventually(ready, 120)
            yield api
        finally:
            process.kill()
