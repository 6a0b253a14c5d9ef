"""Deltas through the store, to replicas that have no delta file."""

import shutil

import pytest

from embedding_backend import InputError, StoreError, open_tables
from embedding_backend.remote.client.cluster import Cluster
from embedding_backend.remote.layout import deltas
from embedding_backend.store.manifest import read_manifest
from serving.updates.to_store import StorePublisher
from tests.support.deltas import Model, varied
from tests.support.stores import PATIENT, connect, push, replica_of

pytestmark = pytest.mark.server


class Setting:
    def __init__(self, root, server):
        self.server, self.folder = server, varied().publish(root / "repo", "m")
        self.model, self.schema = Model(self.folder.parent), read_manifest(self.folder).schema
        push(self.folder, server.url)
        self.replica = replica_of(self.folder, root)
        self.tables = self.open()

    def open(self, folder=None):
        tables = open_tables(
            folder or self.replica, cache="30%", host_cache="50%", store=self.server.url, **PATIENT
        )
        tables.pool(*self.model.request())  # both caches now hold rows that will change
        return tables

    def send(self, folder=None):
        deltas.push_deltas(
            connect(self.server.url), folder or self.folder, self.schema, verify=False
        )

    def update(self, count=1):
        for _ in range(count):
            self.model.update()
            self.send()

    def key(self, name):
        (key,) = self.server("KEYS", f"*}}{name}")
        return key

    def expect(self, number, tables=None):
        tables = tables or self.tables
        assert (tables.refresh(), tables.delta_fault) == (number, None)
        self.model.check(tables)


@pytest.fixture
def setting(tmp_path, server, monkeypatch):
    monkeypatch.setattr(deltas, "RECOUNT_SECONDS", 3600)  # the stream alone must do
    return Setting(tmp_path, server)


def test_no_tier_serves_a_stale_row_and_no_base_row_changes(setting):
    def partitions():
        keys = setting.server("KEYS", "*}000000*")
        return {key: setting.server("HGETALL", key) for key in keys}

    before = partitions()
    for number in (1, 2, 3):
        setting.update()
        setting.expect(number)
    setting.expect(3, setting.open())
    assert before
    assert partitions() == before


@pytest.mark.parametrize("kept", [0, 1])
def test_a_replica_that_missed_trimmed_entries_catches_up(setting, kept):
    for number in (3, 6):
        setting.update(3)
        setting.server("XTRIM", setting.key("deltas"), "MAXLEN", kept)
        setting.expect(number, setting.open())
        if kept or number == 6:
            setting.expect(number)
        else:  # nothing is left to show that there ever was a delta, until the next recount
            setting.tables._poller._history._recount_at = 1e-9
            setting.expect(number)


@pytest.mark.parametrize("last_word", ["SET", "HSETNX", "XADD"])
def test_a_publisher_that_dies_leaves_a_whole_delta_or_none(setting, monkeypatch, last_word):
    monkeypatch.setattr(deltas, "RECOUNT_SECONDS", 1e-9)
    monkeypatch.setattr("embedding_backend.remote.layout.blobs.PIECE_BYTES", 300)
    push(setting.folder, setting.server.url)
    tables, call, said = setting.open(), Cluster.call, []
    request = setting.model.request()
    before = tables.pool(*request)

    def dying(self, *command):
        said.append(command[0])
        if said.count(last_word) == (2 if last_word == "SET" else 1):
            raise KeyboardInterrupt
        return call(self, *command)

    setting.model.update()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Cluster, "call", dying)
        setting.send()
    if last_word == "XADD":  # it was committed, though never announced
        setting.expect(1, tables)
    else:
        assert (tables.refresh(), tables.delta_fault) == (0, None)
        assert (tables.pool(*request) == before).all()
    setting.send()
    setting.expect(1, tables)


def test_a_delta_with_a_lost_piece_is_not_applied_until_it_is_sent_again(setting):
    old = set(setting.server("KEYS", "*:file:*"))
    setting.update()
    setting.server("DEL", *set(setting.server("KEYS", "*:file:*")) - old)
    assert setting.tables.refresh() == 0
    assert "delta 1 of m/1 is missing or damaged" in setting.tables.delta_fault
    setting.server("CONFIG", "RESETSTAT")
    for _ in range(10):
        setting.tables.refresh()
    assert setting.server.client.info("commandstats")["cmdstat_get"]["calls"] <= 2
    with pytest.raises(StoreError, match="delta 1"):  # rather than start behind the others
        setting.open()
    setting.update()
    setting.expect(2)


def test_a_lost_log_is_not_taken_for_a_version_without_deltas(setting):
    setting.update(2)
    setting.expect(2)
    setting.server("DEL", setting.key("deltas"), setting.key("commits"))
    assert setting.tables.refresh() == 2
    assert "lost the deltas' log" in setting.tables.delta_fault
    setting.model.check(setting.tables)
    with pytest.raises(StoreError, match="lost the deltas' log"):
        setting.open()
    push(setting.folder, setting.server.url, quick=True)
    setting.expect(2)
    setting.expect(2, setting.open())


def test_a_commit_lost_in_a_failover_is_noticed_and_may_be_replaced(setting, tmp_path):
    setting.update()
    other = Model(shutil.copytree(setting.folder.parent, tmp_path / "other/m"))
    other.next_delta()
    other.rng.random()
    other.update()
    keys = [setting.key("deltas"), setting.key("commits")]
    saved = [setting.server("DUMP", key) for key in keys]
    setting.update()
    setting.expect(2)
    with pytest.raises(InputError, match="published from another copy"):
        setting.send(other.path / "1")

    for key, dump in zip(keys, saved, strict=True):  # what a replica that was behind would have
        setting.server("RESTORE", key, 0, dump, "REPLACE")
    assert setting.tables.refresh() == 2
    assert "delta 2 of m/1 in the store" in setting.tables.delta_fault
    setting.model.check(setting.tables)
    with pytest.raises(StoreError, match="has lost delta 2"):
        setting.open()
    setting.send(other.path / "1")
    setting.model = other
    setting.expect(2)


def test_a_cluster_that_forgot_a_delta_everywhere_is_told_by_an_instance(cluster, tmp_path):
    setting = Setting(tmp_path, cluster)
    setting.update()
    saved = [(n, key, n("DUMP", key)) for n in cluster.primaries for key in n.client.scan_iter()]
    setting.update()
    setting.expect(2)
    for node, key, dump in saved:
        if dump:
            node("RESTORE", key, 0, dump, "REPLACE")
    setting.tables.refresh()
    with pytest.raises(StoreError, match="has lost delta 2"):
        setting.open()
    setting.send()
    setting.expect(2)
    setting.expect(2, setting.open())


def test_a_copy_that_is_behind_may_mend_rows_but_never_turns_the_deltas_back(setting, tmp_path):
    behind, url = shutil.copytree(setting.folder, tmp_path / "behind/m/1"), setting.server.url
    setting.update(2)
    assert push(behind, url).deltas == 2
    with pytest.raises(InputError, match="does not reach it"):
        StorePublisher(url, behind)
    setting.server("DEL", setting.key("deltas"), setting.key("commits"))
    with pytest.raises(InputError, match="does not reach it"):
        push(behind, url)
    with pytest.raises(StoreError, match="lost the deltas' log"):
        setting.open()


def test_a_server_that_sees_the_folder_also_takes_deltas_from_there(setting):
    tables = setting.open(setting.folder)
    setting.model.update()
    setting.expect(1, tables)
    setting.update()
    setting.expect(2, tables)
