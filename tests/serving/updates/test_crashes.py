"""kill -9 and a full disk leave the state before or the state after, and the next run succeeds."""

import errno
import gc
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from embedding_backend.store.manifest import check_files
from serving import Engine
from serving.repository.layout import find_version
from serving.updates.status import check_deltas
from tests.serving.updates.faults import ACTIONS, FAULTS
from tests.support.deltas import Model


@pytest.fixture(scope="module")
def start(pristine, tmp_path_factory):
    model = Model(shutil.copytree(pristine, tmp_path_factory.mktemp("start") / "repo") / "m")
    model.update()
    return model


@pytest.fixture(scope="module")
def wreckage(start, tmp_path_factory):
    out = tmp_path_factory.mktemp("wreckage")
    subprocess.run(
        [sys.executable, "-m", "tests.serving.updates.faults", start.path.parent, out],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        check=True,
    )
    return out


def state(repository, start):
    """The version, the delta and the vectors of a repository, whose files must be intact."""
    folder = find_version(repository / "m")
    check_files(folder)
    tables = Engine.load(folder).tables
    assert tables.delta == check_deltas(folder)
    return folder.name, tables.delta, tables.pool(*start.request()).tobytes()


def hidden_files(repository):
    """What a run has left. An empty staging folder may belong to a run that is starting."""
    return [p for p in repository.rglob(".*") if p.is_file() or any(p.iterdir())]


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("action", ACTIONS)
def test_a_run_cut_short(start, wreckage, action, fault):
    before, after = state(start.path.parent, start), state(wreckage / action, start)
    outcomes = set()
    for repository in wreckage.glob(f"{action}-{fault}-*"):
        found = state(repository, start)
        outcomes.add(found)
        if fault == "full":
            assert not hidden_files(repository)
        ACTIONS[action](repository)
        again = state(repository, start)
        assert again == after if found == before else again[2] == after[2]
        assert not hidden_files(repository)
    assert outcomes == {before, after}


@pytest.fixture
def small_disk(tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", "size=256k", "tmpfs", tmp_path]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("this user may not mount a tmpfs")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.mark.parametrize("action", ACTIONS)
def test_a_real_disk_that_frees_a_page_at_a_time(start, small_disk, action):
    repository = shutil.copytree(start.path.parent, small_disk / "repo")
    before, free = state(repository, start), shutil.disk_usage(small_disk).free
    (ballast := small_disk / "ballast").write_bytes(bytes(free))
    refusals = []
    for size in range(free, 0, -4096):
        os.truncate(ballast, size)
        try:
            ACTIONS[action](repository)
            break
        except OSError as error:
            refusals.append(error.errno)
        gc.collect(1)  # A command would have ended, and with it its mappings of deleted files.
        assert state(repository, start) == before
        assert not hidden_files(repository)
    assert set(refusals) == {errno.ENOSPC}
    assert state(repository, start) != before
