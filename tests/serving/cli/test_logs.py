"""The commands that need no server, on logs as they come."""

import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from serving.cli.main import app
from tests.support.graphs import TABLE, make_graph
from tests.support.servers import ctrserve

ASCII_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
CONVERT = "convert site.npz --out repo --name m --dense dense.onnx --spec spec.toml"
VERIFY = "verify repo/m --log rows.csv --scores expected.csv"


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(arguments):
    result = CliRunner().invoke(app, arguments.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def write_sum_model(feature="site"):
    """Write the sources of a packed model whose logit is the sum of a bag's rows."""
    rows = np.float32([[2], [-1], [0.5], [0.125]])
    np.savez("site.npz", ids=[0xFEED0001, 0x20304050, 8, 9], rows=rows)
    header = '<ir_version: 8, opset_import: ["" : 17]>'
    graph = "g (float[b,1] embeddings) => (float[b,1] y) { y = Identity(embeddings) }"
    onnx.save(onnx.parser.parse_model(header + graph), "dense.onnx")
    spec = f'[dense]\noutput = "logit"\n[[features]]\nname = "{feature}"\n'
    Path("spec.toml").write_text(spec, encoding="utf-8")


@pytest.mark.parametrize(
    ("cells", "option", "logits"),
    [
        (["8^9", "9"], "", [0.625, 0.125]),
        (["feed0001", "20304050"], "", [2, -1]),
        (["20304050", "8^9"], "--ids hex", [-1, 0.625]),
        (["00000008", "540033104"], "--ids decimal", [0.5, -1]),
    ],
)
def test_ids_and_bags_get_their_scores(cells, option, logits):
    write_sum_model()
    run(CONVERT)
    Path("rows.csv").write_text(f"clk,site\n1,{cells[0]}\n0,{cells[1]}\n")
    np.savetxt("expected.csv", 1 / (1 + np.exp(-np.array(logits))))
    printed = run(f"{VERIFY} {option}")
    assert "Every score is within" in printed
    assert "AUC" in printed
    assert " 0.0% of their ids are unknown" in run(f"plan repo/m rows.csv --cache 100% {option}")


@pytest.mark.parametrize("case", ["bare-hex-ids", "caret-bags"])
def test_reference_logs_get_their_scores(reference_data, case):
    shutil.copytree(reference_data / "awkward" / case, ".", dirs_exist_ok=True)
    run(CONVERT)
    assert "Every score is within" in run(VERIFY)


def test_raw_ids_in_direct_tables_are_all_unknown(caplog):
    np.save("C1.npy", np.ones((10, 1), np.float32))
    write_sum_model("C1")
    run(CONVERT.replace("site.npz", "C1.npy"))
    Path("clicks.csv").write_text("label,C1\n1,68fd1e64\n0,05db9164\n")
    assert "2 of 2 ids are unknown" in run("verify repo/m --log clicks.csv")
    assert "most of the log's ids are unknown" in caplog.text


def test_an_ascii_locale_gets_names_escaped():
    write_sum_model("größe")
    pq.write_table(pa.table({"größe": [8]}), "März.parquet")
    options = {"env": os.environ | ASCII_LOCALE}
    assert r"gr\xf6\xdfe" in ctrserve(*CONVERT.split(), **options).stdout
    assert "0 of 1 ids" in ctrserve("verify", "repo/m", "--log", "März.parquet", **options).stdout


def test_string_columns_are_verified_and_planned(caplog):
    onnx.save(make_graph("y = Gather(item, site)", "int64[N] site"), "model.onnx")
    Path("sites.txt").write_text("other\n007\nNA\nMünchen\n", encoding="utf-8")
    Path("spec.toml").write_text('[inputs.site]\nvocabulary = "sites.txt"\noov = 0')
    run("convert model.onnx --spec spec.toml --out repo --name m")
    sites = ["München", "007", "7", "NA"]
    np.save("expected.npy", TABLE[[3, 1, 0, 2]])
    Path("log.csv").write_text("\n".join(["site", *sites]), encoding="utf-8")
    pq.write_table(pa.table({"site": pa.array(sites).dictionary_encode()}), "log.parquet")
    for log in ("log.csv", "log.parquet"):
        printed = run(f"verify repo/m --log {log} --scores expected.npy")
        assert "Every score is within" in printed
        assert "1 of 4 strings are out of vocabulary" in printed
        assert "Replayed 4 rows" in run(f"plan repo/m {log} --cache 100% --batch 1")
    assert "out of the vocabulary" not in caplog.text
    Path("log.csv").write_text("site\nmunich\n")
    run("verify repo/m --log log.csv")
    assert "nearly all the strings of site (100%) are out of the vocabulary" in caplog.text
