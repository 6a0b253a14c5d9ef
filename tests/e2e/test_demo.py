"""The demo as a newcomer meets it, and the commands that it leads to."""

import json
import re
import shlex
import subprocess
import sys
import urllib.request
import zipfile
from pathlib import Path

import numpy as np
import pytest

from serving import Engine
from serving.logs.criteo import read_log
from serving.training.synthetic import write_synthetic_log
from tests.support.servers import ctrserve, serve

pytestmark = pytest.mark.server

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    write_synthetic_log(folder / "log.tsv", 3000, seed=5)
    return folder, ctrserve("demo", cwd=folder).stdout


def test_it_reports_a_model_that_learned_and_a_cache_that_hits(demo):
    printed = demo[1]
    assert "synthetic" in printed
    for protocol in ("HTTP", "gRPC"):
        assert float(re.search(rf"^{protocol} +([\d.]+) .* ms", printed, re.M)[1]) > 0.73
    assert 50 < float(re.search(r"hit rate ([\d.]+)%", printed)[1]) < 100


def test_its_curl_line_and_predict_work(demo):
    folder, printed = demo
    _, url, _, body = shlex.split(re.search(r"^  (curl .*)$", printed, re.M)[1])
    with serve(folder / "model_repo") as server:
        address = "http://" + url.replace("127.0.0.1:8000", server.http)
        with urllib.request.urlopen(address, body.encode()) as reply:
            assert f"scores {json.load(reply)['outputs'][0]['data'][0]:.4f}" in printed
        done = ctrserve("predict", folder / "log.tsv", "--model", "demo", "--url", server.http)
    log, (header, *scores) = read_log(folder / "log.tsv"), done.stdout.split()
    expected = Engine.load(folder / "model_repo/demo").predict(log.dense, log.ids)
    assert header == "score"
    np.testing.assert_allclose(np.array(scores, float), expected[:, 0], atol=1e-6)


def test_the_committed_config_is_the_one_it_writes(demo):
    path = "model_repo/demo/config.pbtxt"
    assert (demo[0] / path).read_text() == (ROOT / path).read_text()


def test_inspect_describes_it(demo):
    printed = ctrserve("inspect", demo[0] / "model_repo/demo").stdout
    assert re.search(r"dense +in +FP32 \[B, 13\] +transform: log1p", printed)
    assert re.search(r"C26 +hashed +[\d,]+ +16 +fp32", printed)


def test_plan_agrees_with_a_real_cache_and_draws_a_plot(demo):
    folder = demo[0]
    printed = ctrserve("plan", "model_repo/demo", "log.tsv", "--batch", "100", cwd=folder).stdout
    rates = dict(re.findall(r"^ *([\d.]+%) .* ([\d.]+)% +[\d.]+$", printed, re.M))
    assert rates["100%"] == "100.0"
    assert list(map(float, rates.values())) == sorted(map(float, rates.values()))

    tables = Engine.load(folder / "model_repo/demo", cache="10%").tables
    for number, ids in enumerate(read_log(folder / "log.tsv").ids.reshape(30, 100, 26)):
        if number == 10:
            before = tables.stats()
        tables.pool(ids)
    hits, misses = (
        sum(table[key] - before[name][key] for name, table in tables.stats().items())
        for key in ("hits", "misses")
    )
    assert rates["10%"] == f"{100 * hits / (hits + misses):.1f}"
    assert (folder / "plan.png").read_bytes().startswith(b"\x89PNG")


def test_the_wheel_holds_every_source_file(tmp_path):
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, ROOT]
    subprocess.run(command, check=True, capture_output=True)
    packages = ("embedding_backend", "serving", "loadtests")
    sources = {str(p.relative_to(ROOT)) for name in packages for p in (ROOT / name).rglob("*.py")}
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert sources <= set(wheel.namelist())
