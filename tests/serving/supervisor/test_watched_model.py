"""What the supervisor asks Triton to load, in states that a real server takes minutes to reach."""

import shutil
import threading
from pathlib import Path

import pytest

from embedding_backend.store.manifest import check_files
from serving.cli.rollback import rollback
from serving.protocol.heartbeat import Backend
from serving.protocol.settings import Settings
from serving.supervisor import table_checks, watched_model
from serving.supervisor.triton_repository import TritonRepository
from serving.supervisor.watcher import Watcher
from tests.support.dlrm import Dlrm
from tests.support.servers import eventually


class RecordingControl:
    """Stands in for a Triton in which every load succeeds."""

    def __init__(self):
        self.loads = []

    def load(self, model):
        self.loads.append(model)

    def unload(self, model):
        pass

    def end_backends(self, model, keep=()):
        pass


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return Dlrm().publish(tmp_path_factory.mktemp("original"), "ads").parent


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "repo/ads")


def start(repository):
    links = TritonRepository(repository.with_name("links"), Settings(), gpu=False)
    watcher = Watcher(repository, links)
    watcher.prepare(first=True)
    watcher.started()
    return watcher


def test_a_rollback_does_not_wait_for_the_pause_of_a_version_that_keeps_dying(folder, monkeypatch):
    monkeypatch.setattr(watched_model, "_FIRST_PAUSE_SECONDS", 300)
    shutil.copytree(folder / "1", folder / "2")
    (model,), control = start(folder.parent).models, RecordingControl()
    for expected in ([2], []):
        model.report(Backend("ads", 2, 0, Path(), "has died"))
        model.poll(control)
        assert model.versions == expected
    model.poll(control)
    assert control.loads == ["ads"]

    rollback(folder)
    model.poll(control)
    assert model.versions == [1]


def test_tables_that_failed_their_check_are_not_served_during_the_next(folder, monkeypatch):
    may_check = threading.Semaphore(0)

    def slowly(version, **options):
        assert may_check.acquire(timeout=60)
        check_files(version, **options)

    def poll():
        model.poll(control)
        return model.versions

    monkeypatch.setattr(table_checks, "PROMPT_BYTES", 0)
    monkeypatch.setattr(table_checks, "check_files", slowly)
    table = folder / "1/tables/0.rows"
    rows = table.read_bytes()
    table.write_bytes(bytes(len(rows)))
    (model,), control = start(folder.parent).models, RecordingControl()
    assert poll() == [1]
    may_check.release()
    eventually(lambda: not poll())

    (folder / "1/manifest.json").touch()  # This is how the runbook asks for another try.
    assert not poll()
    table.write_bytes(rows)
    may_check.release(2)  # The first of these checks sees the file change.
    eventually(poll)
    assert control.loads == ["ads"]


def test_a_restart_does_not_depend_on_a_model_that_was_never_served(folder):
    late = shutil.copytree(folder, folder.with_name("late"))
    (late / "1/dense.onnx").unlink()
    watcher = start(folder.parent)
    shutil.copy(folder / "1/dense.onnx", late / "1")  # Its load may be what ends Triton.
    assert watcher.prepare(first=False) == []
    watcher.started()
    assert [model.versions for model in watcher.models] == [[1], []]

    watcher.models[1].poll(RecordingControl())
    assert watcher.models[1].versions == [1]
