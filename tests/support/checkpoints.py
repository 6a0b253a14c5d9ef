"""Converting a checkpoint and updating from the next, by the command line in this process."""

from dataclasses import dataclass
from pathlib import Path

import pytest
from typer.testing import CliRunner

from embedding_backend import InputError, open_tables
from embedding_backend.store.manifest import read_manifest
from embedding_backend.store.reader import LocalStore
from serving.cli.main import app
from serving.repository.layout import find_version
from tests.support.deltas import history_of
from tests.support.states import snapshot


def ctrserve(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def last_delta(version):
    """For each table that the last delta changes, the ids that it sets and that it deletes."""
    history, tables = history_of(version), read_manifest(version).schema.tables
    *_, last = history.summaries()
    return {
        tables[number].name: (sorted(changes.ids.tolist()), sorted(changes.deleted.tolist()))
        for number, changes in history.changes(last).items()
    }


@dataclass
class Job:
    """An hourly job on the model `folder`/repo/m."""

    folder: Path
    flags: tuple = ()

    @property
    def model(self):
        return self.folder / "repo/m"

    def spec(self, text, name="spec.toml"):
        (self.folder / name).write_text(text)
        return "--spec", self.folder / name

    def convert(self, checkpoint, *flags):
        self.flags = flags
        ctrserve("convert", checkpoint, "--out", self.model.parent, "--name", "m", *flags)

    def fresh(self, checkpoint):
        """Convert a checkpoint as the model was, into another repository."""
        ctrserve("convert", checkpoint, "--out", self.folder / "fresh", "--name", "m", *self.flags)
        return find_version(self.folder / "fresh/m")

    def update(self, checkpoint, *flags):
        """Return what `last_delta` does, or nothing if the repository is as it was."""
        before = snapshot(self.model)
        said = ctrserve("update", self.model, checkpoint, *flags)
        if snapshot(self.model) == before:
            assert "nothing was published" in said
            return {}
        return last_delta(find_version(self.model))

    def refuses(self, message, checkpoint, *flags):
        before = snapshot(self.model)
        with pytest.raises(InputError, match=message):
            ctrserve("update", self.model, checkpoint, *flags)
        assert snapshot(self.model) == before

    def assert_rows_match(self, checkpoint):
        """Compare each id that either version's files have with a fresh conversion, bit for bit."""
        folders = (find_version(self.model), self.fresh(checkpoint))
        served, fresh = map(open_tables, folders)
        for store in map(LocalStore, folders):
            for table, files in zip(store.schema.tables, store.tables, strict=True):
                for ids, _ in files.scan():
                    rows = served.rows(table.name, ids)
                    assert rows.tobytes() == fresh.rows(table.name, ids).tobytes()
