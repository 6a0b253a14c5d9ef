"""A version's vocabularies are checked, and carried, wherever the version goes."""

import shutil

import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal
from typer.testing import CliRunner

from embedding_backend.base.errors import FormatError
from embedding_backend.store import codecs
from embedding_backend.store.delta_file import Changes
from serving import Engine
from serving.cli.main import app
from serving.deploy.mirror import Mirror
from serving.repository import layout
from serving.supervisor.table_checks import TableChecks
from serving.supervisor.version_choice import VersionFolder
from serving.updates.compact import compact
from serving.updates.publish import publish
from tests.serving.supervisor.test_watched_model import start
from tests.support.graphs import TABLE
from tests.support.stores import PATIENT, push, without_rows
from tests.support.string_graphs import SITES, publish_sites

FILE = "vocabularies/0.tokens"
DAMAGED = f"{FILE}.*the checksum differs"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return publish_sites(tmp_path_factory.mktemp("sites") / "repo", "m").parent


@pytest.fixture
def model(original, tmp_path):
    return shutil.copytree(original, tmp_path / "repo/m")


@pytest.fixture
def _large(monkeypatch):
    """Every vocabulary counts as too large to checksum at a load."""
    monkeypatch.setattr(layout, "PROMPT_VOCABULARY_BYTES", 0)


def damage(version):
    path = version / FILE
    path.write_bytes(path.read_bytes().replace("München".encode(), "Mönchen".encode()))


def rows(folder, **options):
    return Engine.load(folder, device="cpu", **options).infer({"site": SITES})["y"]


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


def add_delta(model):
    change = Changes(np.int64([2]), codecs.encode("fp32", TABLE[[9]]), np.int64([]))
    publish(model, model / "1", {0: change}, 1 << 30)


def test_a_vocabulary_is_mapped_and_so_shared(model):
    engine = Engine.load(model, device="cpu")
    assert_array_equal(engine.infer({"site": SITES})["y"], TABLE[:5])
    mappings = psutil.Process().memory_maps(grouped=False)
    assert [each.perms for each in mappings if each.path == str(model / "1" / FILE)] == ["r--s"]


def test_inspect_shows_it_and_verify_checks_it(model):
    assert "site: 5 tokens from sites.txt; any other has id 0" in command("inspect", model)
    assert "every file matches its checksum" in command("verify", model)
    damage(model / "1")
    with pytest.raises(FormatError, match=DAMAGED):
        command("verify", model)


def test_a_damaged_or_missing_one_does_not_load(model):
    damage(model / "1")
    with pytest.raises(FormatError, match=f"{FILE} has changed since conversion"):
        Engine.load(model / "1", device="cpu")
    (model / "1" / FILE).unlink()
    with pytest.raises(FormatError, match=f"{FILE} is missing"):
        Engine.load(model / "1", device="cpu")


@pytest.mark.usefixtures("_large")
def test_a_large_one_is_checked_as_it_is_read(model):
    damage(model / "1")
    engine = Engine.load(model, device="cpu")
    with pytest.raises(FormatError, match=DAMAGED):
        engine.infer({"site": ["München"]})


@pytest.mark.usefixtures("_large")
def test_the_supervisor_passes_over_a_damaged_one(model):
    damage(shutil.copytree(model / "1", model / "2"))
    assert [each.versions for each in start(model.parent).models] == [[1]]


def test_compaction_carries_it_but_vouches_for_no_damage(model):
    add_delta(model)
    damaged = shutil.copytree(model, model.with_name("damaged"))
    assert_array_equal(rows(compact(model).folder), TABLE[[0, 1, 9, 3, 4]])
    damage(damaged / "1")
    with pytest.raises(FormatError, match=DAMAGED):
        compact(damaged)


@pytest.mark.server
@pytest.mark.usefixtures("_large")
def test_a_push_checks_it_and_a_replica_without_rows_keeps_it(model, server, tmp_path):
    push(model / "1", server.url)
    replica = without_rows(model, tmp_path / "replica/m")
    assert_array_equal(rows(replica, store=server.url, **PATIENT), TABLE[:5])
    version = VersionFolder(replica / "1", b"")
    assert TableChecks(tables=False).has_passed(version)
    for folder in (model, replica):
        damage(folder / "1")
    with pytest.raises(FormatError, match=DAMAGED):
        push(model / "1", server.url)
    with pytest.raises(FormatError, match=DAMAGED):
        TableChecks(tables=False).has_passed(version)


@pytest.mark.server
@pytest.mark.parametrize("tables", [True, False])
def test_the_mirror_copies_it_and_skips_a_damaged_one(model, bucket, tmp_path, capsys, tables):
    damage(shutil.copytree(model / "1", model / "2"))
    bucket.upload(model.parent, "repo")
    assert not Mirror(
        f"{bucket.url}/repo", tmp_path / "copy", bucket.endpoint, tables=tables
    ).update()
    assert (tmp_path / "copy/m/1" / FILE).read_bytes() == (model / "1" / FILE).read_bytes()
    assert not (tmp_path / "copy/m/2").exists()
    assert f"m/2/{FILE} is damaged" in capsys.readouterr().out
