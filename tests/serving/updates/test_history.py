"""Damaged and missing deltas, and publishers that race."""

import errno
import fcntl
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from embedding_backend import open_tables
from embedding_backend.base.errors import FormatError
from serving.updates.compact import compact
from serving.updates.publish import publish
from serving.updates.status import check_deltas, delta_status
from tests.support.deltas import Edit, history_of
from tests.support.models import assert_same_bits

# What becomes of a delta's bytes, given those of the delta before it.
FAULTS = {
    "do not match its checksum": lambda own, _: own[:-40] + bytes([own[-40] ^ 1]) + own[-39:],
    "truncated or damaged": lambda own, _: own[:-1],
    "truncated: it has 0 bytes": lambda *_: b"",
    "published as delta 1": lambda _, before: before,
    "has format version 2": lambda own, _: own[:8] + b"\2" + own[9:],
    "another version of the model": lambda own, _: own[:16] + bytes(32) + own[48:],
    "does not follow delta 1": lambda own, _: own[:48] + bytes(32) + own[80:],
    "is missing": lambda *_: None,
}


@pytest.mark.parametrize("message", FAULTS)
def test_the_last_good_state_serves_until_a_broken_delta_is_restored(model, caplog, message):
    running, first, good = model.open(cache="20%"), model.update().path, model.dlrm.twin
    second, _ = model.update().path, model.update()
    intact, request = second.read_bytes(), model.request()
    second.unlink()
    if (broken := FAULTS[message](intact, first.read_bytes())) is not None:
        second.write_bytes(broken)
    for tables in (running, model.open()):
        assert tables.refresh() == tables.refresh() == 1
        assert message in tables.delta_fault
        assert_same_bits(tables.pool(*request), good.pool(*request))
    assert caplog.text.count(message) == 2
    for action in (check_deltas, compact):
        with pytest.raises(FormatError, match=message):
            action(model.path / "1")
    second.write_bytes(intact)
    assert (running.refresh(), running.delta_fault) == (3, None)
    model.check(running)


def test_no_delta_is_published_behind_a_broken_one(model):
    first, _ = model.update().path, model.update()
    assert str(delta_status(model.path / "1")) == "2, with 62 rows and 16 deletions"
    assert check_deltas(model.path / "1") == 2
    first.unlink()
    assert str(delta_status(model.path / "1")) == f"none; {first} is missing"
    with pytest.raises(FormatError, match=r"1\.delta is missing, so no later delta"):
        model.update()


def test_removing_an_applied_delta_is_reported_and_its_replacement_is_applied(model):
    model.update()
    before, second = model.dlrm.twin, model.update().path
    tables = model.open()
    second.unlink()
    assert tables.refresh() == 2
    assert "is missing" in tables.delta_fault
    model.check(tables)
    model.dlrm.twin = before
    model.update()
    assert (tables.refresh(), tables.delta_fault) == (2, None)
    model.check(tables)


def test_a_delta_that_does_not_fit_is_reported_and_tried_again(model, monkeypatch):
    def exhausted(*_):
        raise MemoryError

    tables = model.open()
    model.update()
    with monkeypatch.context() as patch:
        patch.setattr(tables.lookup, "prepare_overlay", exhausted)
        assert tables.refresh() == 0
    assert "do not fit in memory" in tables.delta_fault
    assert (tables.refresh(), tables.delta_fault) == (1, None)


def test_deltas_are_found_through_a_folder_of_links_and_travel_with_a_copy(model, tmp_path):
    (links := tmp_path / "links").mkdir()
    for entry in (model.path / "1").iterdir():
        (links / entry.name).symlink_to(entry)
    tables = open_tables(links)
    model.update()
    assert tables.refresh() == 1
    model.check(open_tables(shutil.copytree(model.path / "1", tmp_path / "copy")))


@pytest.mark.parametrize("locks", [True, False])
def test_concurrent_publishers_lose_nothing(model, monkeypatch, locks):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    if not locks:
        monkeypatch.setattr(fcntl, "flock", refuse)
    edits = [Edit(np.int64([n]), np.full((1, 8), n, np.float32), np.int64([])) for n in range(24)]
    deltas = [model.next_delta({"item": edit}) for edit in edits]
    with ThreadPoolExecutor(6) as pool:
        done = pool.map(lambda delta: publish(model.path, model.path / "1", delta, 1 << 30), deltas)
        assert sorted(each.number for each in done) == list(range(1, 25))
    model.check()
    assert len(list(history_of(model.path / "1").folder.iterdir())) == 24
