"""`ctrserve verify`, and the files of scores that it reads."""

import shutil

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score
from typer.testing import CliRunner

from embedding_backend.base.errors import Error, FormatError, InputError
from serving.cli.main import app
from serving.convert.pipeline import convert
from serving.tools.verify import read_scores
from tests.support.dlrm import Dlrm

LABELS = np.arange(60) % 3 == 0


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """repo/m/1 in fp32 and repo/m/2 in int8, a log, and torch's scores for it."""
    folder, model = tmp_path_factory.mktemp("verify"), Dlrm()
    for dtype in ("fp32", "int8"):
        convert(model.source().with_dtype(dtype), model.spec, folder / "repo", "m")
    dense, ids, lengths = model.request(np.random.default_rng(0), len(LABELS), ragged=True)
    lines = ["label,x0,x1,x2,user,item,history,tags"]
    for label, values, row, sizes in zip(LABELS, dense, ids, lengths, strict=True):
        bags = (" ".join(map(str, bag)) for bag in np.split(row, sizes.cumsum())[:-1])
        lines.append(",".join([str(int(label)), *map(str, values), *bags]))
    (folder / "log.csv").write_text("\n".join(lines))
    np.savetxt(folder / "torch.csv", model.scores(dense, ids, lengths), header="score", comments="")
    return folder


@pytest.fixture
def verify(made, tmp_path, monkeypatch):
    shutil.copytree(made, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)

    def run(arguments):
        result = CliRunner().invoke(app, ["verify", *arguments.split()], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    return run


@pytest.mark.parametrize(("path", "versions"), [("repo", 2), ("repo/m", 2), ("repo/m/1", 1)])
def test_intact_versions_pass(verify, path, versions):
    assert verify(path).count("every file matches its checksum") == versions


@pytest.mark.parametrize("name", ["1/tables/0.index", "2/tables/1.rows", "2/dense.onnx"])
def test_one_changed_bit_is_found(verify, tmp_path, name):
    path = tmp_path / "repo/m" / name
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(FormatError, match=f"{name}: the checksum differs"):
        verify("repo/m")


def test_scores_against_a_file_with_auc_and_log_loss(verify):
    printed = verify("repo/m/1 --log log.csv --scores torch.csv")
    assert "Every score is within 1e-05" in printed
    scores = np.loadtxt("torch.csv", skiprows=1)
    row = next(line.split() for line in printed.splitlines() if line.startswith("repo/m/1 "))
    expected = [roc_auc_score(LABELS, scores), log_loss(LABELS, scores)]
    assert list(map(float, row[1:])) == pytest.approx(expected, abs=2e-6)


def test_one_wrong_score_fails_and_is_located(verify):
    scores = np.loadtxt("torch.csv", skiprows=1)
    scores[41] += 1e-4
    np.save("off.npy", scores)
    with pytest.raises(Error, match=r"1 of 60 scores differ .* data row 42"):
        verify("repo/m/1 --log log.csv --scores off.npy")


@pytest.mark.parametrize(
    ("row", "share", "warning"),
    [
        ("1,5,6 7 8,1 2", "0 of 70 ids are unknown (0.0%)", None),
        ("1,5,6 7 2000,1 12", "20 of 70 ids are unknown (28.6%)", None),
        # `item` shares its table with `history`, whose ids are known.
        ("1,2000,6 7 8,", "10 of 50 ids are unknown (20.0%)", "nearly all the ids of item (100%)"),
        ("2,-5,6 -7 -8,1", "40 of 60 ids are unknown (66.7%)", "most of the log's ids"),
    ],
)
def test_unknown_ids_are_counted(verify, tmp_path, caplog, row, share, warning):
    (tmp_path / "u.csv").write_text("x0,x1,x2,user,item,history,tags\n" + f"0,0,0,{row}\n" * 10)
    assert share in verify("repo/m --log u.csv")
    assert f"{warning} are unknown" in caplog.text if warning else "warning" not in caplog.text


def test_raw_ids_in_direct_tables_are_all_unknown(verify, reference_data, caplog):
    case = reference_data / "awkward/raw-ids-all-unknown"
    CliRunner().invoke(app, ["convert", str(case / "model.pt"), "--out", "repo", "--name", "raw"])
    assert "156 of 156 ids are unknown" in verify(f"repo/raw --log {case}/clicks.tsv")
    assert "most of the log's ids are unknown" in caplog.text


def test_bare_hexadecimal_ids(verify, reference_data, tmp_path):
    shutil.copytree(reference_data / "awkward/bare-hex-ids", tmp_path, dirs_exist_ok=True)
    CliRunner().invoke(
        app, "convert site.npz --out repo --name s --dense dense.onnx --spec spec.toml"
    )
    assert "Every score is within" in verify(
        "repo/s --log rows.csv --scores expected.csv --ids hex"
    )


def test_another_version_under_a_tolerance(verify):
    with pytest.raises(Error, match="differ by more than --tolerance 1e-05"):
        verify("repo/m --log log.csv --against repo/m/1")
    assert "Largest error" in verify("repo/m --log log.csv --against repo/m/1 --tolerance 0.01")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("nowhere", "no such folder"),
        ("repo/m --scores torch.csv", "give --log"),
        ("repo/m --log log.csv --scores torch.csv --against repo/m/1", "not both"),
        ("repo/m --log log.csv --scores torch.csv --tolerance nan", "from 0 up"),
        ("repo/m --ids hex", "give --log"),
        ("repo/m --log log.csv --tolerance 1", "needs --scores or --against"),
        ("repo/m --log log.csv --against repo/m", "name another version"),
        ("repo/m --log log.csv --scores short.npy", "has 59 scores, but log.csv has 60 rows"),
    ],
)
def test_bad_arguments(verify, arguments, cause):
    np.save("short.npy", np.zeros(59))
    with pytest.raises(InputError, match=cause):
        verify(arguments)


@pytest.mark.parametrize(
    "text",
    [
        "0.25\n1e-3\n",
        "\ufeffScore\r\n0.25\r\n\r\n0.001",
        "ctr\n0.25\n0.001\n",
        "score\n0,25\n0,001\n",
        ",label,score\n0,1,0.25\n1,0,0.001\n",
        "Run 7\nid;prediction\n1;0,25\n2;0,001\n;\n",
    ],
)
def test_reference_scores_as_people_save_them(tmp_path, text):
    (tmp_path / "s.csv").write_bytes(text.encode())
    assert read_scores(tmp_path / "s.csv").tolist() == [0.25, 0.001]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("score\n0.5\n-2.2\n", "line 3, column score: '-2.2' is not a probability"),
        ("score\nnan\n", "line 2, column score: 'nan' is missing"),
        ("id,score\n1,\n", "line 2, column score: '' is missing"),
        ("0,0.25\n", "line 1, .* need a header that names one `score`"),
    ],
)
def test_doubtful_reference_scores_are_refused(tmp_path, text, cause):
    (tmp_path / "s.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_scores(tmp_path / "s.csv")
