"""Models that are reached through links, and copies that are made of links."""

import copy
import shutil
import subprocess

import numpy as np
import pytest

from embedding_backend import open_tables
from embedding_backend.base.errors import FormatError, InputError
from serving import Engine
from serving.cli.rollback import rollback
from serving.cli.update import update
from serving.updates import update as update_steps
from serving.updates.compact import compact
from serving.updates.status import check_deltas
from tests.support.deltas import varied
from tests.support.links import COPIERS, copy_of, repoint

pytestmark = pytest.mark.timeout(120)  # A publisher that spins would never fail otherwise.


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def rows(tmp_path):
    np.savez(tmp_path / "rows.npz", item=np.ones((1, 8), np.float32), ids=[5])
    return tmp_path / "rows.npz"


@pytest.mark.parametrize("earlier", [0, 2])
@pytest.mark.parametrize("copier", COPIERS)
def test_no_command_on_a_copy_changes_the_original(model, tmp_path, copier, earlier):
    for _ in range(earlier):
        model.update()
    other, before = copy_of(model, tmp_path / "other", copier), contents(model.path)
    running = Engine.load(other.path).tables
    for number in (earlier + 1, earlier + 2):
        assert other.update().path == other.path / f"1/deltas/{number}.delta"
        assert (running.refresh(), running.delta_fault) == (number, None)
        other.check(running)
    assert compact(other.path).folded == earlier + 2
    other.check()
    rollback(other.path)
    other.check()
    assert contents(model.path) == before
    model.update()
    model.check()
    other.check()


def test_a_copy_of_links_has_the_deltas_of_its_original_until_it_gets_one(model, tmp_path):
    model.update()
    first = copy_of(model, tmp_path / "first", "cp -rs")
    second = copy_of(first, tmp_path / "second", "cp -rs")
    running = second.open()
    model.update()
    assert running.refresh() == 2
    model.check(running)

    model.path = first.path
    model.update()
    assert (running.refresh(), running.delta_fault) == (3, None)
    model.check(running)
    assert check_deltas(tmp_path / "repo/m/1") == 2


@pytest.mark.parametrize("copier", ["cp -rs", "ln -s"])
def test_a_copy_of_a_copy_of_links_changes_neither(model, tmp_path, copier):
    model.update()
    first = copy_of(model, tmp_path / "first", "cp -rs")
    second = copy_of(first, tmp_path / "second", copier)
    before = contents(model.path), contents(first.path)
    second.update()
    second.check()
    assert (contents(model.path), contents(first.path)) == before


def test_a_served_link_may_be_repointed_to_a_copy_that_has_no_deltas_folder(model, tmp_path):
    early = copy_of(model, tmp_path / "early", "cp -rs")
    model.update()
    (link := tmp_path / "cur").symlink_to(model.path.parent)
    model.path = link / "m"
    running = copy_of(model, tmp_path / "served", "ln -s").open()
    repoint(link, early.path.parent)
    assert (running.refresh(), running.delta_fault) == (1, None)
    model.update()
    assert (running.refresh(), running.delta_fault) == (2, None)
    model.check(running)


def test_a_copy_of_links_takes_the_number_of_a_delta_that_its_original_gave_up(model, tmp_path):
    model.update()
    other = copy.deepcopy(model)
    withdrawn = model.update().path
    other.path = copy_of(model, tmp_path / "other", "cp -rs").path
    withdrawn.unlink()
    assert other.update().number == 2
    other.check()
    assert not withdrawn.exists()


@pytest.mark.parametrize("blob", ["blobs/0a1b", "blobs/0a1b/manifest.json"])
def test_a_manifest_that_links_to_a_blob_has_its_deltas_beside_the_link(model, tmp_path, blob):
    (tmp_path / blob).parent.mkdir(parents=True)
    (model.path / "1/manifest.json").rename(tmp_path / blob)
    (model.path / "1/manifest.json").symlink_to(f"../../../{blob}")
    served = copy_of(model, tmp_path / "served", "ln -s").open()
    before = contents(tmp_path / "blobs")
    assert model.update().path == model.path / "1/deltas/1.delta"
    assert (served.refresh(), served.delta_fault) == (1, None)
    model.check(served)
    assert contents(tmp_path / "blobs") == before


@pytest.mark.parametrize("linked", ["", "m", "m/1"])
def test_a_link_to_a_folder_is_followed_when_it_is_repointed(model, tmp_path, linked):
    model.update()
    fewer = copy_of(model, tmp_path / "fewer", "cp -r")
    other = copy_of(model, tmp_path / "other", "cp -r")
    model.update()
    other.update()
    link = tmp_path / "cur" / linked
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(model.path.parent / linked)
    subprocess.run(["cp", "-rs", f"{tmp_path}/cur/m/1/", tmp_path / "links"], check=True)
    running = [open_tables(tmp_path / "cur/m/1"), open_tables(tmp_path / "links")]

    repoint(link, fewer.path.parent / linked)
    for tables in running:
        assert tables.refresh() == 2
        assert "2.delta is missing" in tables.delta_fault
        model.check(tables)

    repoint(link, other.path.parent / linked)
    other.path = tmp_path / "cur/m"
    for number in (2, 3):
        for tables in running:
            assert (tables.refresh(), tables.delta_fault) == (number, None)
            other.check(tables)
        other.update()
    assert check_deltas(model.path / "1") == 2


def test_an_update_fails_if_a_link_leaves_its_version_meanwhile(model, tmp_path, rows, monkeypatch):
    retrained = varied(1).publish(tmp_path / "retrained", "m")
    (link := tmp_path / "cur").symlink_to(model.path.parent)
    read = update_steps.read_delta

    def repointing(*given, **named):
        repoint(link, tmp_path / "retrained")
        return read(*given, **named)

    monkeypatch.setattr(update_steps, "read_delta", repointing)
    with pytest.raises(InputError, match=r"retrained/m/1 replaced .*repo/m/1 while this update"):
        update(link / "m", rows)
    assert not (retrained / "deltas").exists()


def test_a_compaction_keeps_to_one_folder_if_a_link_is_repointed(model, tmp_path):
    model.update()
    retrained = varied(1).publish(tmp_path / "retrained", "m")
    (link := tmp_path / "cur").symlink_to(model.path.parent)
    done = compact(link / "m", lambda _: repoint(link, tmp_path / "retrained"))
    assert done.folder == model.path / "2"
    assert (done.folder / "dense.onnx").samefile(model.path / "1/dense.onnx")
    assert not retrained.with_name("2").exists()
    model.check()


def test_a_link_with_a_name_of_its_own_stands_for_its_version(model, tmp_path, rows, capsys):
    (link := tmp_path / "current").symlink_to(model.path / "1")
    update(link, rows)
    assert compact(link).folder == model.path / "2"
    update(link, rows)
    assert f"the newest version, {model.path}/2, may not have" in capsys.readouterr().err
    with pytest.raises(InputError, match=f"name its model, {model.path}$"):
        rollback(link)


def test_a_dangling_deltas_link_is_a_fault_and_not_a_version_without_deltas(model, tmp_path, rows):
    running = model.open()
    (model.path / "1/deltas").symlink_to(volume := tmp_path / "volume")
    message = f"1/deltas is a link to {volume}, which is missing"
    for action in (lambda: update(model.path, rows), lambda: compact(model.path)):
        with pytest.raises(FormatError, match=message):
            action()
    for tables in (running, model.open()):
        assert tables.refresh() == 0
        assert message in tables.delta_fault
    volume.mkdir()
    model.update()
    assert (volume / "1.delta").is_file()
    assert (running.refresh(), running.delta_fault) == (1, None)
    model.check(running)


def test_a_copy_of_links_does_not_write_through_the_deltas_link_of_its_original(model, tmp_path):
    (volume := tmp_path / "volume").mkdir()
    (model.path / "1/deltas").symlink_to(volume)
    model.update()
    other = copy_of(model, tmp_path / "other", "cp -rs")
    other.update()
    other.check()
    model.check()
    shutil.rmtree(volume)
    assert "1.delta is missing" in other.open().delta_fault
