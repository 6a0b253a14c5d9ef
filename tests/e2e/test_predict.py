"""The commands that read a log, from training to a running server."""

import contextlib

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from embedding_backend.base.errors import InputError
from embedding_backend.formats.source import SourceTable
from embedding_backend.store.schema import Feature
from serving import Client
from serving.cli.main import app
from serving.convert.graph import Builder, matrix
from serving.convert.own_graph import OwnGraph
from serving.convert.pipeline import convert
from serving.convert.source import Source
from serving.convert.spec import Spec
from serving.logs.layout import DENSE_COLUMNS, ID_COLUMNS
from tests.support.models import random_table
from tests.support.plain import plain_infer
from tests.support.servers import ctrserve, serve

ITEMS = random_table("item", 10, 1, padding_id=0)


def run(command):
    result = CliRunner().invoke(app, command, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """A log whose ids tell the clicks, a model trained on it each way, and one of one feature."""
    folder = tmp_path_factory.mktemp("predict")
    ids = 1230 + np.arange(200) % 10
    columns = {"label": ids % 2} | dict.fromkeys(DENSE_COLUMNS, ids * 0)
    table = pa.table(columns | dict.fromkeys(ID_COLUMNS, ids))
    pyarrow.csv.write_csv(table, folder / "log.csv")
    pq.write_table(table, folder / "log.parquet")
    with contextlib.chdir(folder):
        for name, flag in (("hex", ""), ("decimal", "--ids decimal")):
            run(f"train log.csv --out checkpoint {flag}")
            run(f"convert checkpoint --out repo --name {name}")
    graph = Builder("own")
    graph.op("Sigmoid", "embeddings", output="score")
    own = OwnGraph(graph.model([matrix("embeddings", 1)]), "own.onnx", "probability")
    source = Source("one table", (SourceTable(ITEMS.table, [ITEMS.chunk()]),)).with_graph(own)
    convert(source, Spec(features=(Feature("item", "item"),)), folder / "repo", "items")
    return folder


@pytest.fixture(scope="module")
def server(work):
    with serve(work / "repo", "--device", "cpu", "--threads", "1") as running:
        yield running


@pytest.fixture
def predict(work, server):
    return lambda *words: ctrserve("predict", *words, "--url", server.http, cwd=work)


@pytest.mark.parametrize("log", ["log.csv", "log.parquet"])
@pytest.mark.parametrize(("ids", "other"), [("hex", "decimal"), ("decimal", "hex")])
def test_verify_and_plan_know_the_ids_only_in_the_format_of_training(
    work, monkeypatch, log, ids, other
):
    monkeypatch.chdir(work)
    assert "\n0 of 5,200 ids are unknown" in run(f"verify repo/{ids} --log {log} --ids {ids}")
    assert "5,200 of 5,200 ids are" in run(f"verify repo/{ids} --log {log} --ids {other}")
    assert " 0.0% of their ids" in run(f"plan repo/{ids} {log} --cache 50% --ids {ids}")
    with pytest.raises(InputError, match=r"none of the ids .* check --ids"):
        run(f"plan repo/{ids} {log} --cache 50% --ids {other}")


@pytest.mark.server
def test_predict_scores_csv_and_parquet_alike(predict):
    text = predict("log.csv", "--model", "hex")
    assert "have no letters and may be decimal" in text.stderr
    parquet = predict("log.parquet", "--model", "hex", "--ids", "hex")
    assert "as hexadecimal (--ids hex)" in parquet.stderr
    assert "AUC 1.0000" in parquet.stderr
    assert "\n0 of 5,200 ids are unknown" in parquet.stderr
    assert "warning" not in parquet.stderr
    assert parquet.stdout == text.stdout
    assert len(np.array(text.stdout.split()[1:], float)) == 200


@pytest.mark.server
def test_predict_gives_an_empty_bag_its_score(predict, work):
    (work / "items.csv").write_text('item\n1\n""\n3\n')
    header, *scores = predict("items.csv", "--model", "items").stdout.split()
    logits = np.array([ITEMS.rows[1, 0], 0, ITEMS.rows[3, 0]])
    assert header == "score"
    np.testing.assert_allclose(np.array(scores, float), 1 / (1 + np.exp(-logits)), atol=1e-6)


@pytest.mark.server
def test_predict_warns_of_unknown_ids_and_keeps_its_scores_apart(predict, work):
    done = predict("log.parquet", "--model", "hex")
    assert "5,200 of 5,200 ids are unknown (100.0%)" in done.stderr
    assert "warning: most of the log's ids are unknown to hex" in done.stderr
    assert len(np.array(done.stdout.split()[1:], float)) == 200
    table = pq.read_table(work / "log.parquet").drop_columns("C7").append_column("C7", [[5] * 200])
    pq.write_table(table, work / "one.parquet")
    assert "ids of C7 (100%) are unknown" in predict("one.parquet", "--model", "decimal").stderr
    (work / "padded.csv").write_text("item\n1 0 0\n10 11 0\n")  # 0 is padding, and not counted
    assert "2 of 3 ids are unknown" in predict("padded.csv", "--model", "items").stderr


@pytest.mark.server
@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_ids_are_counted_only_for_a_request_that_asks(server, protocol):
    ids = np.array([[1], [10]])
    reply = plain_infer(server, protocol, "items", ids=ids)
    assert reply.as_numpy("score").shape == (2, 1)
    assert reply.as_numpy("delta").shape == (2, 1)
    with Client(server.url(protocol), "items", protocol) as client:
        _, extras = client.predict_with({"ids": ids}, ["delta"])
    assert extras["delta"].tolist() == [[0, 1, 0], [0, 0, 1]]
