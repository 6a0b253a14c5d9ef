"""Fixtures that run `ctrserve convert` into a temporary repository."""

import pytest
from typer.testing import CliRunner

from serving.cli.main import app


@pytest.fixture
def repo(tmp_path):
    return tmp_path / "repo"


@pytest.fixture
def run(repo, tmp_path, caplog):
    """`ctrserve convert` in this process, into repo/m. Returns what it printed and logged."""

    def convert(source, *flags, spec=None):
        if spec is not None:
            (tmp_path / "spec.toml").write_text(spec)
            flags = (*flags, "--spec", tmp_path / "spec.toml")
        caplog.clear()
        arguments = map(str, ("convert", source, "--out", repo, "--name", "m", *flags))
        with caplog.at_level("INFO", "serving"), caplog.at_level("INFO", "embedding_backend"):
            result = CliRunner().invoke(app, list(arguments), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return caplog.text + result.output

    return convert
