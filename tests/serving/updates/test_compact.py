"""Compaction changes no score, and loses no update that races it."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from embedding_backend.base.errors import FormatError, InputError
from embedding_backend.store import fold
from embedding_backend.store.history import History
from embedding_backend.store.manifest import check_files
from serving import Engine
from serving.repository.layout import PIN, versions
from serving.updates.compact import compact
from serving.updates.publish import publish
from tests.support.deltas import Edit, varied
from tests.support.models import assert_same_bits

NONE = np.int64([])


def during_the_write(action):
    return lambda step: action() if step.startswith("Syncing") else None


def test_scores_counts_and_priorities_survive_two_compactions(model, monkeypatch):
    monkeypatch.setattr(fold, "chunk_rows", lambda _: 7)
    assert compact(model.path) is None
    for now_hashed in (("item",), ()):
        for _ in range(3):
            model.update()
        ids, lengths = model.request()
        request = (np.ones((len(ids), 3)), ids, lengths)
        before = Engine.load(model.path).predict(*request)
        done = compact(model.path)
        assert (done.folded, done.carried, done.now_hashed) == (3, 0, now_hashed)
        engine = Engine.load(done.folder, cache="20%", eviction="custom")
        assert (engine.tables.delta, engine.tables.overlay_bytes) == (0, 0)
        assert_same_bits(engine.predict(*request), before)
        model.check(engine.tables)
        check_files(done.folder)
    for (name, base), table in zip(
        model.base.tables.items(), engine.tables.store.tables, strict=True
    ):
        ids, rows = map(np.concatenate, zip(*table.scan(), strict=True))
        assert sorted(ids) == sorted(model.dlrm.twin.tables[name].ids)
        was_deleted = np.concatenate([edits[name].deleted for edits in model.edits[:3]])
        settled = ~np.isin(ids, was_deleted)
        for old, new in ((base.counts, table.counts), (base.priorities, table.priorities)):
            by_id = dict(zip(base.ids.tolist(), old, strict=True))
            assert new[rows[settled]].tolist() == [by_id.get(key, 0) for key in ids[settled]]


def test_a_direct_table_may_grow_and_other_tables_are_shared(model):
    model.update({"item": Edit(np.int64([81, 3, 80]), np.eye(3, 8, dtype=np.float32), NONE)})
    done = compact(model.path)
    assert replace(model.base.tables["item"].table, rows=82) == model.open().store.schema.tables[1]
    assert (done.folder / "tables/0.rows").samefile(done.base / "tables/0.rows")
    model.check()


def test_a_table_may_be_emptied_and_filled_again(model):
    base = model.base.tables["user"]
    for edit in (Edit(NONE, base.rows[:0], base.ids), Edit(base.ids[:2], base.rows[2:4], NONE)):
        model.update({"user": edit})
        compact(model.path)
        model.check(model.open(cache="20%", eviction="custom"))


def test_an_update_during_a_compaction_is_carried_over_and_a_late_one_follows(model):
    model.update()
    done = compact(model.path, during_the_write(model.update))
    assert (done.folded, done.carried, model.open().delta) == (1, 1, 1)
    model.check()
    compact(model.path)
    late = publish(model.path, model.path / "1", model.next_delta(), 1 << 30)
    assert late.path == model.path / "3/deltas/1.delta"
    model.check()


def test_updates_and_compactions_at_full_speed_lose_nothing(model):
    def updates():
        for n in range(40):
            row = np.full((1, 8), n, np.float32)
            model.update({"item": Edit(np.int64([n + 1]), row, NONE)})

    model.update()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(updates)
        while compact(model.path) or not running.done():
            pass
    running.result()
    model.check()


def test_a_conversion_is_never_overtaken_by_a_compaction(model):
    model.update()
    with pytest.raises(InputError, match=r"m/2 replaced .*m/1 while it was compacted"):
        compact(model.path, during_the_write(lambda: varied(1).publish(model.path.parent, "m")))
    assert sorted(path.name for path in model.path.iterdir()) == ["1", "2", "config.pbtxt"]


@pytest.mark.parametrize("moment", ["before", "during"])
def test_an_update_that_a_conversion_overtakes_fails_aloud(model, monkeypatch, moment):
    def convert():
        varied(1).publish(model.path.parent, "m")

    if moment == "before":
        convert()
    else:
        append = History.append
        monkeypatch.setattr(History, "append", lambda *given: convert() or append(*given))
    with pytest.raises(InputError, match=r"m/2 replaced .*m/1 .* does not have it"):
        publish(model.path, model.path / "1", model.next_delta(), 1 << 30)
    assert not (model.path / "2/deltas").exists()


def test_a_pinned_version_takes_updates_and_is_not_compacted(model):
    model.update()
    compact(model.path)
    with pytest.raises(InputError, match="not the newest version"):
        compact(model.path / "1")
    (model.path / PIN).write_text("1\n")
    assert model.update().path == model.path / "1/deltas/2.delta"
    with pytest.raises(InputError, match="is pinned"):
        compact(model.path)


def test_damage_in_the_base_is_not_given_a_new_checksum(model):
    model.update()
    rows = model.path / "1/tables/1.rows"
    rows.write_bytes(rows.read_bytes()[::-1])
    with pytest.raises(FormatError, match="checksum differs"):
        compact(model.path)
    assert len(versions(model.path)) == 1
