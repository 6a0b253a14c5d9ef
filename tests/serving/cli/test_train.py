"""`ctrserve train`: what it writes, and what it refuses."""

import pytest
import typer
from typer.testing import CliRunner

from embedding_backend.base.errors import InputError
from serving.cli import train as command
from serving.training.checkpoint import load_checkpoint
from serving.training.synthetic import write_synthetic_log


def run(*arguments):
    app = typer.Typer()
    app.command()(command.train)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def log(tmp_path):
    write_synthetic_log(tmp_path / "log.tsv", 100, seed=0)
    return tmp_path / "log.tsv"


def test_trains_on_several_logs_and_names_the_next_command(log, tmp_path):
    out = tmp_path / "new folder" / "model.safetensors"
    result = run(log, log, "--out", out, "--min-count", 6, "--seed", 3)
    assert result.exit_code == 0
    tables = load_checkpoint(out).tables
    assert min(count for table in tables for count in table.counts) == 6
    assert "Trained on 200 rows" in result.output
    assert f"Admitted {sum(len(table.ids) for table in tables):,} of" in result.output
    assert "on the last 40 training rows" in result.output
    assert f"ctrserve convert '{out}' --out REPO --name NAME" in result.output


def test_an_unlabelled_log_is_refused(log, tmp_path):
    log.write_text("".join(line[2:] for line in log.read_text().splitlines(keepends=True)))
    with pytest.raises(InputError, match=r"log\.tsv has no label column"):
        run(log, "--out", tmp_path / "new" / "model")
    assert list(tmp_path.iterdir()) == [log]


@pytest.mark.parametrize(
    ("out", "cause"),
    [(".", "is a folder"), ("log.tsv", "is one of the logs"), ("log.tsv/m", "cannot be written")],
)
def test_a_bad_output_is_refused_before_training(log, tmp_path, monkeypatch, out, cause):
    monkeypatch.delattr(command, "train_with_progress")
    with pytest.raises(InputError, match=cause):
        run(log, "--out", tmp_path / out)
