"""The difference between served rows and a stream of rows, against one made with dicts."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from embedding_backend.store import codecs, difference
from embedding_backend.store.delta_file import Changes
from embedding_backend.store.overlay import Overlay
from embedding_backend.store.reader import LocalStore
from embedding_backend.store.schema import Feature, Table
from embedding_backend.store.writer import Chunk, RowError, seal, write_table

WIDTH = 5


def stored(folder, table, ids, rows):
    table = write_table(folder, 0, table, [Chunk(rows, ids if table.hashed else None)])
    seal(folder, [table], [Feature("t", "t")], {})
    return LocalStore(folder)


def compared(store, overlay, ids, rows, on_progress=lambda *_: None):
    table = replace(store.schema.tables[0], hashed=True)
    chunks = [Chunk(rows[n : n + 700], ids[n : n + 700]) for n in range(0, len(ids), 700)]
    served = difference.ServedTable(store, overlay, 0)
    return difference.difference(served, table, chunks, on_progress)


def as_dict(dtype, ids, rows):
    return dict(zip(ids.tolist(), map(bytes, codecs.encode(dtype, rows)), strict=True))


@pytest.mark.parametrize("count", [0, 2000])
@pytest.mark.parametrize("dtype", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize("hashed", [False, True])
def test_a_run_of_differences_each_holds_just_what_changed(
    tmp_path, monkeypatch, hashed, dtype, count
):
    monkeypatch.setattr(difference, "WINDOW_BYTES", 4096)
    monkeypatch.setattr(difference, "_IDS_AT_ONCE", 300)
    rng = np.random.default_rng(0)
    pool = rng.integers(-(1 << 63), (1 << 63) - 1, 2500) if hashed else np.arange(2500)
    pool[-3:] = -1, -(1 << 63), (1 << 63) - 1
    values = rng.standard_normal((len(pool), WIDTH), np.float32)
    store = stored(tmp_path, Table("t", WIDTH, hashed, dtype=dtype), pool[:count], values[:count])
    overlay, before = Overlay(store.schema), as_dict(dtype, pool[:count], values[:count])
    for kept in (2300, 2300, 2500, 0, 100):
        values[rng.integers(len(pool), size=200), rng.integers(WIDTH)] += 1
        picks = rng.permutation(len(pool))[:kept]
        after = as_dict(dtype, pool[picks], values[picks])
        picks = np.concatenate([picks, picks[:50]])  # An id may come again with the same row.
        changes = compared(store, overlay, pool[picks], values[picks])
        found = sorted(zip(changes.ids.tolist(), map(bytes, changes.rows), strict=True))
        assert found == sorted(after.items() - before.items())
        assert sorted(changes.deleted.tolist()) == sorted(before.keys() - after.keys())
        overlay, before = overlay.updated([{0: changes}]), after


@pytest.mark.parametrize("values", [(1, 2), (2, 1), (2, 3)])
@pytest.mark.parametrize("is_patched", [False, True])
def test_an_id_with_two_rows_is_refused_even_if_one_is_the_served_row(tmp_path, values, is_patched):
    ids, ones = np.array([7]), np.ones((1, WIDTH), np.float32)
    store = stored(tmp_path, Table("t", WIDTH, True), ids, ones - is_patched)
    patch = {0: Changes(ids, codecs.encode("fp32", ones), ids[:0])}
    overlay = Overlay(store.schema).updated([patch] if is_patched else [])
    with pytest.raises(RowError, match="id 7 has more than one row"):
        compared(store, overlay, ids.repeat(2), np.float32(values)[:, None] * ones)


def test_no_page_of_the_served_files_stays_in_memory(tmp_path):
    rng = np.random.default_rng(0)
    ids, rows = rng.permutation(5000), rng.random((5000, WIDTH), np.float32)
    store = stored(tmp_path, Table("t", WIDTH, True), ids, rows)

    def resident():
        pattern = re.escape(str(tmp_path)) + r".*?\nRss: +(\d+)"
        return sum(map(int, re.findall(pattern, Path("/proc/self/smaps").read_text(), re.DOTALL)))

    seen = []
    compared(store, Overlay(store.schema), ids, rows, lambda *_: seen.append(resident()))
    assert set(seen) == {0}
    assert store.tables[0].rows.any()
    assert resident() > 0
