"""Named models pushed to real Valkey, copied from real S3, served, and called by every tool."""

import csv
import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from typer.testing import CliRunner

from serving import Client
from serving.cli.main import app
from serving.deploy import smoke
from serving.deploy.mirror import Mirror
from tests.support import small_graphs as graphs
from tests.support import valkey
from tests.support.s3 import bucket, s3_endpoint
from tests.support.servers import eventually, serve
from tests.support.stores import without_rows

__all__ = ["bucket", "s3_endpoint"]

pytestmark = pytest.mark.server

ROWS = graphs.lookalike_rows(30)


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A server with no cache and no rows of its own, which serves default vectors in an outage."""
    root = tmp_path_factory.mktemp("site")
    repo, log = root / "repo", graphs.write_lookalike_log(root / "log.csv", ROWS)
    graphs.LOOKALIKE.publish(repo, "m")
    graphs.FLAT.publish(repo, "flat")
    graphs.TEXT_AND_HALVES.publish(repo, "text")
    (root / "flat.csv").write_text("values,ends\n4 5 6 7,0 3\n8,0\n")
    (root / "text.csv").write_text('town,price\nZürich,0.5\nNA,1\n"it\'s, [here]",2\n,0\n')
    with valkey.single(root / "valkey") as node:
        run("push", repo / "m", "--store", node.url, "--log", log, "--replicate=0")
        run("push", repo, "--store", node.url, "--replicate=0")
        flags = ("--host-cache=0", "--threads=1", "--on-outage=default")
        flags += ("--store", node.url, "--set=store_timeout_ms=2000")
        with serve(without_rows(repo, root / "replica"), *flags) as server:
            yield SimpleNamespace(**locals())


def predict(site, model, log):
    out = site.root / "scores.csv"
    printed = run("predict", log, "--model", model, "--url", site.server.http, "--out", out)
    with out.open() as file:
        return printed, list(csv.DictReader(file))


def test_predict_writes_every_output_in_the_logs_order(site):
    printed, lines = predict(site, "m", site.log)
    assert f"0 of {sum(row['ids'].size + 1 for row in ROWS)} ids are unknown" in printed
    assert "score: AUC" in printed
    for row, line in zip(ROWS, lines, strict=True):
        expected = np.concatenate([a.ravel() for a in graphs.LOOKALIKE.outputs(row).values()])
        written = [*list(line.values())[:-1], *json.loads(line["delta"])]
        np.testing.assert_allclose(np.float32(written), expected, atol=1e-5)
    assert list(lines[0]) == ["score", *(f"embeddings[{n}]" for n in range(4)), "delta"]


@pytest.mark.parametrize(("model", "log"), [("m", "log"), ("flat", "flat"), ("text", "text")])
def test_verify_reads_what_predict_wrote(site, model, log):
    predict(site, model, site.root / f"{log}.csv")
    flags = ("--log", site.root / f"{log}.csv", "--scores", site.root / "scores.csv")
    assert "Every score is within" in run("verify", site.repo / model, *flags)


def test_an_empty_history_is_scored(site):
    (site.root / "empty.csv").write_text("ids,lengths,dense\n,3,1 1 1 1\n2,3,1 1 1 1\n")
    _, lines = predict(site, "m", site.root / "empty.csv")
    weights = graphs.SmallGraph.weights()
    assert float(lines[0]["score"]) == pytest.approx((weights["user"] @ weights["head"])[3, 0])
    assert lines[0]["delta"] == "[]"


def test_the_smoke_test_prints_calls_that_work(site, capsys):
    smoke.check(site.server.http, site.server.grpc, 0)
    commands = capsys.readouterr().out.splitlines()[1::2]
    for command, output in zip(commands, ("total", "score", "click"), strict=True):
        reply = subprocess.run(["sh", "-c", command], capture_output=True, timeout=60).stdout
        header, _ = json.JSONDecoder().raw_decode(reply.decode(errors="replace"))
        assert output in [tensor["name"] for tensor in header["outputs"]]


@pytest.mark.parametrize(
    ("model", "protocol", "log"), [("m", "http", "log.csv"), ("text", "grpc", None)]
)
def test_the_load_generator_gets_right_replies(site, model, protocol, log):
    command = [sys.executable, "-m", "loadtests.capacity", f"--url={site.server.url(protocol)}"]
    command += [f"--model={model}", f"--protocol={protocol}", f"--out={site.root / model}"]
    command += ["--p99-ms=60000", "--warm-up=0", "--start-rate=20", "--max-rate=20"]
    command += ["--seconds=0.25", "--rows=1-5", *([f"--log={site.root / log}"] if log else [])]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    assert (log or "its example over and over") in done.stdout


def test_a_copy_from_s3_is_whole(site, bucket, tmp_path):
    bucket.upload(site.repo, "repo")
    assert not Mirror(f"{bucket.url}/repo", tmp_path / "copy", bucket.endpoint).update()
    flags = ("--log", site.log, "--against", site.repo / "m", "--tolerance=0")
    assert "Every score is within 0" in run("verify", tmp_path / "copy/m", *flags)


def test_an_update_reaches_the_server_through_the_store(site):
    item = graphs.SmallGraph.weights()["item"]
    item[9] = 3
    np.savez(site.root / "item.npz", ids=[9], rows=item[[9]])
    run("update", site.repo / "flat", site.root / "item.npz", "--store", site.node.url)
    request = {"values": np.array([9, 2]), "ends": np.array([1])}
    expected = graphs.FLAT.outputs(request, item=item)["total"]
    with Client(site.server.grpc, "flat") as client:
        eventually(lambda: np.allclose(client.infer(request)["total"], expected, atol=1e-5))


def test_predict_warns_of_default_vectors_in_an_outage(site, caplog):
    site.node.kill()  # This is the last test.
    for model, log in (("m", site.log), ("flat", site.root / "flat.csv")):
        caplog.clear()
        printed, lines = predict(site, model, log)
        assert "from data row 1 on, used default vectors" in caplog.text
        assert "(0.0%)" in printed  # A lost row is not an unknown id.
    assert float(lines[1]["total"]) == 0
