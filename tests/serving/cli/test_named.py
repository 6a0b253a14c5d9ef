"""The commands that need no server, on named models."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from typer.testing import CliRunner

from embedding_backend.base.errors import Error, InputError
from serving import Engine
from serving.cli.main import app
from serving.tools.named_scores import Difference
from serving.tools.replay import read_batches
from tests.support import small_graphs as graphs
from tests.support.dlrm import Dlrm

ROWS = graphs.lookalike_rows(40)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("named")
    graphs.LOOKALIKE.publish(folder / "repo", "m")
    graphs.FLAT.publish(folder / "repo", "flat")
    graphs.TIED.publish(folder / "repo", "tied")
    graphs.write_lookalike_log(folder / "log.csv", ROWS)
    return folder


@pytest.fixture(scope="module")
def expected():
    return [graphs.LOOKALIKE.outputs(row) for row in ROWS]


@pytest.fixture
def run(made, tmp_path, monkeypatch):
    shutil.copytree(made, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)

    def command(arguments):
        result = CliRunner().invoke(app, arguments.split(), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return re.sub(" +", " ", result.output)

    return command


def column(outputs, name):
    return np.concatenate([each[name] for each in outputs])


def test_inspect_shows_the_graphs_own_tensors(run):
    printed = run("inspect repo/m")
    for line in ("ids in INT64 [B, -1]", "lengths in INT32 [B] [B, 1] on the wire", "Batched"):
        assert line in printed
    assert "delta_ out INT32 [B, 1] on request" in printed
    assert "feature" not in printed
    assert re.search(r"values in INT64 \[-1\].*Unbatched", run("inspect repo/flat"), re.DOTALL)
    assert re.findall(r"(\w+) direct.*tied weights", run("inspect repo/tied")) == ["item"]


def test_verify_compares_each_output_in_the_logs_order(run, expected):
    lines = [f'{each["score"][0]},"{each["delta"][0].tolist()}"' for each in expected]
    Path("expected.csv").write_text("\n".join(["Score,delta", *lines]))
    printed = run("verify repo/m --log log.csv --scores expected.csv")
    assert "Every value of score, delta is within 1e-05" in printed
    assert "expected.csv lacks them: embeddings" in printed
    assert f"0 of {sum(row['ids'].size + 1 for row in ROWS)} ids are unknown" in printed
    area = roc_auc_score(np.arange(len(ROWS)) % 2, column(expected, "score"))
    assert f"repo/m/1, score: AUC {area:.6f}." in printed  # Logits have no log loss.


@pytest.mark.parametrize("error", [1e-3, np.nan])
def test_one_wrong_value_fails_and_is_located(run, expected, error):
    embeddings = column(expected, "embeddings")
    embeddings[17, 2] += error
    np.savez("off.npz", score=column(expected, "score"), embeddings=embeddings)
    with pytest.raises(Error, match=r"^1 of 160 values of embeddings differ .* data row 18 "):
        run("verify repo/m --log log.csv --scores off.npz")


def test_scores_that_cannot_be_matched_are_refused(run):
    np.save("one.npy", np.zeros(40))
    np.savez("short.npz", score=np.zeros(39))
    Path("bare.csv").write_text("0.5\n" * 40)
    Dlrm().publish(Path("repo"), "packed")
    for flag, cause in (
        ("--scores one.npy", "named after an output of the model: score, embeddings, delta"),
        ("--scores bare.csv", "needs a column named after an output"),
        ("--scores short.npz", "39 values in 39 rows, but the log gets 40 in 40"),
        ("--against repo/packed", "repo/packed/1 is packed"),
        ("--against repo/flat", "repo/flat/1 gives total"),
    ):
        with pytest.raises(InputError, match=cause):
            run(f"verify repo/m --log log.csv {flag}")


def test_verify_against_another_version(run):
    graphs.LOOKALIKE.publish(Path("repo"), "m", dtype="fp16")
    with pytest.raises(Error, match="differ by more than"):
        run("verify repo/m --log log.csv --against repo/m/1")
    assert "Every score" in run("verify repo/m --log log.csv --against repo/m/1 --tolerance 0.05")


def test_unknown_ids_are_counted_and_a_bad_row_is_named(run, caplog):
    Path("few.csv").write_text("ids,lengths,dense\n1 2,99,1 1 1 1\n3 -1 4,77,1 1 1 1\n")
    assert "2 of 7 ids are unknown" in run("verify repo/m --log few.csv")
    assert "nearly all the ids of user" in caplog.text
    lines = ["1,1,1 1 1 1", "1 2,1,1 1 1 1", "1,1,1 1 1 1", "1,1,1 nan 1 1"]
    Path("bad.csv").write_text("\n".join(["ids,lengths,dense", *lines]))
    with pytest.raises(InputError, match=r"data row 4, sent alone: dense: .* is nan"):
        run("verify repo/m --log bad.csv")


def test_an_unbatched_model_takes_an_archive_or_a_request_a_line(run):
    request = {"values": np.array([4, 5, 6, 7]), "ends": np.array([0, 3])}
    (total,) = graphs.FLAT.outputs(request).values()
    np.savez("io.npz", **request, y=total)
    assert "Scored 2 rows" in run("verify repo/flat --log io.npz --scores io.npz")
    Path("flat.csv").write_text("values,ends\n4 5 6 7,0 3\n4,0\n")
    np.savetxt("bare.csv", total[[0, 1, 0]])
    assert "Every score" in run("verify repo/flat --log flat.csv --scores bare.csv")
    assert "Replayed 2 requests one by one" in run("plan repo/flat flat.csv --cache 100%")


def test_plan_replays_what_the_index_graph_looks_up(run):
    names = Engine.load("repo/m").tables.names
    batches = read_batches(Path("log.csv"), Path("repo/m/1"), 16)
    assert [batch.rows for batch in batches] == [16, 16, 8]
    for table, name in (("item", "ids"), ("user", "lengths")):
        bags = batches[1].bags
        logged = np.concatenate([row[name].ravel() for row in ROWS[16:32]])
        assert sorted(bags.ids[bags.tables == names.index(table)]) == sorted(logged)
    assert "Replayed 40 rows in batches of 8" in run("plan repo/m log.csv --batch 8")
    assert "by the traffic in log.csv" in run("plan repo/m log.csv --nodes 2")
    assert "one id from each table" in run("plan repo/m --nodes 2")


def test_an_update_and_its_compaction_give_the_changed_graphs_outputs(run):
    item = graphs.SmallGraph.weights()["item"]
    item[[3, 49]], item[5] = 2, 0
    np.savez("item.npz", ids=[3, 49], rows=item[[3, 49]])
    Path("gone.txt").write_text("5\n")
    run("update repo/m item.npz --table item --delete gone.txt")
    assert "Now hashed" in run("compact repo/m")
    request = ROWS[0] | {"ids": np.array([[3, -1, 5, 6]])}
    for version in ("repo/m/1", "repo/m/2"):
        outputs = Engine.load(version).infer(request)
        for name, array in graphs.LOOKALIKE.outputs(request, item=item).items():
            np.testing.assert_allclose(outputs[name], array, atol=1e-5)


def test_an_update_that_could_not_take_effect_is_refused(run):
    np.savez("row.npz", ids=[3], rows=np.ones((1, 4), np.float32))
    np.savez("back.npz", ids=[-1], rows=np.ones((1, 4), np.float32))
    for arguments, cause in (
        ("repo/tied row.npz --table item", "'item' is tied"),
        ("repo/m back.npz --table item", "-1 counts back to row 49"),
        ("repo/m m.onnx --table item", "a whole model"),
    ):
        with pytest.raises(InputError, match=cause):
            run(f"update {arguments}")
    assert "user: 1 set" in run("update repo/tied row.npz --table user")


def test_a_number_differs_from_text():
    number, text = np.array([1.0]), np.array(["1.0"], object)
    for pair in ((number, text), (text, number)):
        assert Difference.between(*pair).errors.tolist() == [np.inf]
