"""`ctrserve rollback` names the updates that the version it switches to lacks."""

import re
import shutil

import pytest

from serving.cli.rollback import rollback
from serving.repository.layout import find_version
from serving.updates.compact import compact
from serving.updates.publish import publish
from tests.serving.updates.test_compact import during_the_write
from tests.support.deltas import varied


@pytest.fixture
def left_behind(model, capsys):
    """Runs the command, and returns the deltas that it names."""

    def run(**flags):
        rollback(model.path, **flags)
        run.said = capsys.readouterr().err
        named = re.findall(r"^  (deltas? .* of version \d+)", run.said, re.MULTILINE)
        assert bool(named) == bool(run.said)
        return named

    return run


def test_an_update_after_a_compaction_and_one_while_pinned_are_named(model, left_behind):
    model.update()
    compact(model.path)
    assert left_behind() == left_behind(release=True) == []
    model.update()
    assert left_behind() == ["delta 1 of version 2"]
    assert "version 1 lacks these updates of version 2" in left_behind.said
    assert "31 set, 8 deleted, in user, item, tags" in left_behind.said
    model.update()
    model.update()
    assert left_behind(to=1) == []
    assert left_behind(release=True) == ["deltas 2 to 3 of version 1"]
    assert left_behind(release=True) == []


def test_updates_that_later_compactions_folded_in_are_named(model, left_behind):
    for _ in range(3):
        model.update()
        model.update()
        compact(model.path)
    assert left_behind(to=1) == ["deltas 1 to 2 of version 2", "deltas 1 to 2 of version 3"]
    assert left_behind(to=3) == []
    assert left_behind(release=True) == []


def test_an_update_that_was_carried_over_or_repeated_is_not_left_behind(model, left_behind):
    model.update()
    assert compact(model.path, during_the_write(model.update)).carried == 1
    model.update()
    repeated = model.next_delta()
    publish(model.path, model.path / "2", repeated, 1 << 30)
    model.update()
    assert left_behind() == ["deltas 2 to 4 of version 2"]
    publish(model.path, model.path / "1", repeated, 1 << 30)
    assert left_behind(release=True) == []
    assert left_behind() == ["delta 2 of version 2", "delta 4 of version 2"]


def test_a_delta_that_took_the_number_of_a_folded_one_is_another_update(model, left_behind):
    folded = model.update().path
    compact(model.path)
    assert left_behind() == []
    folded.unlink()
    model.update()
    assert left_behind(release=True) == ["delta 1 of version 1"]


def test_the_updates_of_another_conversion_are_named(model, left_behind):
    model.update()
    varied(1).publish(model.path.parent, "m")
    model.update()
    assert left_behind() == ["delta 1 of version 2"]
    assert left_behind(release=True) == ["delta 1 of version 1"]


def test_a_removed_version_leaves_a_doubt(model, left_behind):
    for _ in range(2):
        model.update()
        compact(model.path)
    shutil.rmtree(model.path / "2")
    assert left_behind() == ["delta 1 of version 2"]
    assert left_behind(release=True) == ["delta 1 of version 1"]
    assert "version 3 may lack" in left_behind.said


def test_damage_in_the_version_that_is_left_does_not_stop_a_rollback(model, capsys):
    model.update()
    compact(model.path)
    model.update().path.write_bytes(b"torn")
    rollback(model.path)
    assert find_version(model.path).name == "1"
    assert re.search(r"may lack updates .*1\.delta is truncated", capsys.readouterr().err)
    (model.path / "pinned").write_text("7")
    rollback(model.path, release=True)
    assert find_version(model.path).name == "2"
