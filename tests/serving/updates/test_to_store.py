"""Commands and new instances notice deltas that a store has lost, or that a version would drop."""

import gc
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from embedding_backend import InputError, StoreError, open_tables
from embedding_backend.remote.client.keys import CATALOG, version_of
from embedding_backend.remote.layout import catalog, deltas
from serving.cli.push import push
from serving.cli.pushed import pushed
from serving.cli.update import update
from serving.updates.compact import compact
from tests.serving.updates.test_compact import during_the_write
from tests.support import stores
from tests.support.deltas import varied
from tests.support.links import copy_of
from tests.support.servers import eventually
from tests.support.stores import PATIENT, replica_of

pytestmark = pytest.mark.server


@pytest.fixture
def set_row(server, tmp_path):
    """Fills the row of item 5 with a value, in a model or a version, and by default the store."""

    def run(path, value, store=server.url):
        np.savez(tmp_path / "rows.npz", item=np.full((1, 8), value, np.float32), ids=[5])
        update(path, tmp_path / "rows.npz", store=store)

    return run


@pytest.fixture
def start(server):
    return lambda folder: open_tables(folder, store=server.url, **PATIENT)


def state(tables):
    return tables.refresh(), tables.rows("item", [5])[0, 0], tables.delta_fault


def restart(server):
    server.kill()
    server.start()


@pytest.fixture
def replica(model, server, set_row, tmp_path):
    """A folder without deltas. The store has two, but has saved only the first."""
    push(model.path, server.url)
    set_row(model.path, 1)
    server("SAVE")
    copy_of(model, tmp_path / "behind", "cp -r")
    set_row(model.path, 2)
    return replica_of(model.path / "1", tmp_path)


def test_a_running_instance_tells_of_a_lost_delta(
    model, server, replica, start, set_row, tmp_path, capsys
):
    running = start(replica)
    for _ in range(2):  # The second restart ends the connection that told of the first.
        restart(server)
        assert "delta 2 of m/1" in state(running)[2]
        with pytest.raises(StoreError, match="has lost delta 2 of m/1; run `ctrserve push`"):
            start(replica)
    pushed(server.url)
    assert re.search(r"m/1 .* lost delta 2 ", capsys.readouterr().out)
    with pytest.raises(InputError, match=r"delta 2 of m/1 .* does not reach it"):
        set_row(tmp_path / "behind/m", 3)
    with pytest.raises(InputError, match=r"delta 2 of m/1 .* does not reach it"):
        push(tmp_path / "behind/m", server.url, quick=True)
    with pytest.raises(InputError, match="m/2 lacks delta 2 of version 1"):
        push(compact(tmp_path / "behind/m").folder, server.url)

    push(model.path, server.url, quick=True)
    assert state(running) == state(start(replica)) == (2, 2, None)
    pushed(server.url)
    assert re.search(r"m/1 .* complete", capsys.readouterr().out)


def test_a_lost_delta_is_given_up_by_stopping_the_instances_that_have_it(
    server, replica, start, set_row, tmp_path
):
    running = start(replica)
    restart(server)
    running.refresh()
    with pytest.raises(InputError, match="to give it up, stop the servers"):
        set_row(tmp_path / "behind/m", 3)
    del running
    gc.collect()
    eventually(lambda: b"ctrserve-lost" not in server("CLIENT", "LIST"))
    set_row(tmp_path / "behind/m", 3)
    assert state(start(replica)) == (2, 3, None)


def test_a_user_that_only_reads_can_tell_and_be_told(server, replica, start):
    def reader(*rights):
        server("ACL", "SETUSER", "reader", "on", ">word", "~ctrserve:*", *rights)
        return server.url.replace("//", "//reader:word@")

    rights = ("+@read", "+@connection", "+cluster|slots")
    running = open_tables(replica, store=reader(*rights), **PATIENT)
    restart(server)
    url = reader(*rights)
    running.refresh()
    with pytest.raises(StoreError, match="has lost delta 2"):
        open_tables(replica, store=url, **PATIENT)
    assert open_tables(replica, store=reader("-client|list"), **PATIENT).delta == 1


def test_an_instance_that_started_too_soon_to_be_told_finds_out(
    model, server, replica, start, monkeypatch
):
    monkeypatch.setattr(deltas, "ASK_SECONDS", 0)
    running = start(replica)
    restart(server)
    early = start(replica)
    running.refresh()
    assert "has lost delta 2" in state(early)[2]
    push(model.path, server.url, quick=True)
    assert state(early) == (2, 2, None)


def test_an_instance_that_sees_the_folder_serves_a_lost_delta_and_tells_of_it(
    model, server, replica, start, caplog
):
    running = start(model.path / "1")
    restart(server)
    assert state(running) == state(start(model.path / "1")) == (2, 2, None)
    assert "has lost delta 2" in caplog.text
    with pytest.raises(StoreError, match="has lost delta 2"):
        start(replica)


@pytest.mark.parametrize("command", ["update", "push"])
def test_the_next_command_names_a_lost_delta_and_sends_it(
    model, server, replica, start, set_row, caplog, command
):
    assert "lacked" not in caplog.text
    restart(server)
    if command == "update":
        set_row(model.path, 3)
    else:
        push(model.path, server.url, quick=True)
    assert "it lacked delta 2 of m/1" in caplog.text
    last = 3 if command == "update" else 2
    assert state(start(replica)) == (last, last, None)


def test_a_delta_that_only_the_folder_got_is_not_taken_for_a_lost_one(
    model, server, replica, start, set_row
):
    set_row(model.path, 3, store=None)
    running = start(model.path / "1")
    assert state(running) == (3, 3, None)
    assert state(start(replica)) == (2, 2, None)


def test_a_folder_whose_deltas_are_not_the_stores_is_a_fault(
    model, server, start, set_row, tmp_path
):
    push(model.path, server.url)
    other = copy_of(model, tmp_path / "other", "cp -rs")
    set_row(other.path, 7, store=None)
    running = start(other.path / "1")
    set_row(model.path, 1)
    for tables in (running, start(other.path / "1")):
        assert "published from another copy" in state(tables)[2]
    with pytest.raises(InputError, match="published from another copy"):
        push(other.path, server.url)


@pytest.mark.parametrize("how", ["", "forked", "twice", "source removed", "earlier release"])
def test_a_compacted_copy_that_lacks_a_delta_of_the_store_is_not_pushed(
    server, replica, start, set_row, tmp_path, how
):
    behind = tmp_path / "behind/m"
    if how in ("forked", "source removed", "earlier release"):
        set_row(behind, 7, store=None)
    newest = compact(behind).folder
    if how == "twice":
        set_row(behind, 7, store=None)
        newest = compact(behind).folder
    if how == "source removed":
        shutil.rmtree(behind / "1")
    if how == "earlier release":  # It did not record the last delta's checksum.
        lineage = json.loads((newest / "compacted.json").read_text())
        size = (newest / "compacted.json").stat().st_size
        del lineage["delta_sha256"]
        (newest / "compacted.json").write_text(json.dumps(lineage).ljust(size))
    keys = server("DBSIZE")
    with pytest.raises(InputError, match=f"m/{newest.name} lacks delta 2 of version 1"):
        push(behind, server.url)
    assert server("DBSIZE") == keys
    if how != "earlier release":
        set_row(behind, 2, store=None)
        push(behind, server.url)
        assert state(start(newest))[1:] == (2, None)


def test_a_compaction_that_has_or_carried_every_delta_is_pushed(model, server, replica, set_row):
    def meanwhile(step):
        if step.startswith("Syncing"):
            set_row(model.path, 3)

    assert compact(model.path, meanwhile).carried == 1
    assert stores.push(model.path / "2", server.url).deltas == 1
    shutil.rmtree(model.path / "1")
    assert stores.push(compact(model.path).folder, server.url).written


def test_a_delta_that_comes_during_the_push_stops_it_unless_it_is_forced(
    model, server, replica, start, set_row, tmp_path, capsys, caplog
):
    folder = compact(copy_of(model, tmp_path / "other", "cp -r").path).folder
    waiting = [3]

    def meanwhile(step, *_):
        if step == "Checking the files" and waiting:
            set_row(model.path, waiting.pop())

    with pytest.raises(InputError, match="m/2 lacks delta 3 of version 1"):
        stores.push(folder, server.url, report=meanwhile)
    with pytest.raises(StoreError, match="has not finished"):
        start(folder)
    push(folder, server.url, force=True)
    assert state(start(folder)) == (0, 2, None)

    set_row(model.path, 4)
    assert "the store has a newer version, m/2, which may not" in capsys.readouterr().err
    push(folder, server.url, quick=True)  # A version that servers have can always be mended.
    assert "m/2 lacks deltas 3 to 4 of version 1" in caplog.text
    set_row(folder, 5)
    push(compact(folder).folder, server.url)  # Servers have given those up already.


def test_an_unfinished_push_does_not_hide_the_version_that_servers_have(
    model, server, replica, set_row, tmp_path
):
    other = copy_of(model, tmp_path / "other", "cp -r").path
    waiting = [3]

    def meanwhile(step, *_):
        if step == "Checking the files" and waiting:
            set_row(model.path, waiting.pop())

    with pytest.raises(InputError, match="m/2 lacks delta 3 of version 1"):
        stores.push(compact(other).folder, server.url, report=meanwhile)
    set_row(other, 7, store=None)
    with pytest.raises(InputError, match="m/3 lacks delta 3 of version 1"):
        push(compact(other).folder, server.url)


@pytest.mark.parametrize("source_dropped", [False, True])
def test_a_copy_that_missed_a_compaction_and_the_delta_after_it_is_not_pushed(
    model, server, replica, start, set_row, tmp_path, source_dropped
):
    other = copy_of(model, tmp_path / "other", "cp -r").path
    push(compact(model.path).folder, server.url)
    set_row(model.path, 3)
    if source_dropped:
        catalog.drop(stores.connect(server.url), version_of(model.path / "1"))
    missed = version_of(model.path / "2").id
    for number in (2, 3):
        set_row(other, 7, store=None)
        with pytest.raises(
            InputError, match=rf"m/{number} lacks delta 1 of version 2 \(id {missed}"
        ):
            push(compact(other).folder, server.url)
    set_row(other, 3, store=None)
    push(other, server.url)
    assert state(start(other / "3")) == (1, 3, None)


def test_the_deltas_of_earlier_conversions_and_later_versions_stop_no_push(
    model, server, replica, set_row
):
    varied(1).publish(model.path.parent, "m")
    for _ in range(2):
        set_row(model.path, 3, store=None)
        compact(model.path)
    stores.push(model.path / "4", server.url)
    set_row(model.path, 4)
    assert stores.push(model.path / "3", server.url).written


def test_a_version_that_is_named_as_the_current_folder_is_checked_too(
    server, replica, set_row, tmp_path, monkeypatch
):
    compact(behind := tmp_path / "behind/m")
    set_row(behind, 7, store=None)
    monkeypatch.chdir(compact(behind).folder)
    with pytest.raises(InputError, match="m/3 lacks delta 2 of version 1"):
        push(Path(), server.url)


@pytest.mark.parametrize("lost", ["bytes", "marker"])
def test_a_carried_delta_that_the_store_lost_is_compared_from_its_file(
    model, server, replica, set_row, lost
):
    compact(model.path, during_the_write(lambda: set_row(model.path, 3)))
    version = version_of(model.path / "1")
    if lost == "bytes":
        server("DEL", *server("KEYS", version.key("file:*")))
    else:
        server("HDEL", version.key(f"{{{version.id}}}commits"), 3)
    assert stores.push(model.path / "2", server.url).deltas == 1


def test_damage_in_an_older_version_does_not_stop_a_repair(model, server, replica, set_row, caplog):
    compact(model.path)
    set_row(model.path, 3, store=None)
    push(compact(model.path).folder, server.url)
    (model.path / "2/compacted.json").write_text("torn")
    push(model.path, server.url, quick=True)
    assert re.search(r"m/3 may lack .*compacted.json is damaged", caplog.text)


def test_another_models_unreadable_record_fails_no_update_or_push(
    model, server, replica, start, set_row
):
    server("HSET", CATALOG, "0" * 16, '{"format_version": 2}')
    set_row(model.path, 3)
    assert state(start(replica)) == (3, 3, None)
    push(compact(model.path).folder, server.url)


def test_a_loss_in_one_database_is_not_taken_for_one_in_another(server, replica, start, tmp_path):
    running = start(replica)
    restart(server)
    running.refresh()
    push(tmp_path / "behind/m", f"{server.url}/1")
    assert state(open_tables(replica, store=f"{server.url}/1", **PATIENT)) == (1, 1, None)
