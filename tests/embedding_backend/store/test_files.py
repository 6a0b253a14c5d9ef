"""The table files: round trips, size, bounded memory, and refusal of what is damaged."""

import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from embedding_backend import DeviceError, FormatError, InputError, open_tables
from embedding_backend.base.devices import choose_device, gpu_count
from embedding_backend.store import codecs, index, writer
from embedding_backend.store.schema import Feature, Table
from embedding_backend.store.writer import Chunk, seal, write_table
from tests.support.models import Twin, assert_same_bits, random_table


@pytest.mark.parametrize("rows", [1, 5, 6, 17, 1000, 50_000])
def test_every_id_of_a_hashed_table_is_found_and_no_other(tmp_path, rows, monkeypatch):
    monkeypatch.setattr(index, "WINDOW_BUCKETS", 100)
    data = random_table("t", rows, 1, hashed=True, default=(7.0,))
    tables = open_tables(Twin([data]).write(tmp_path))
    assert_same_bits(tables.rows("t", data.ids), data.rows)
    assert (tables.rows("t", np.arange(2, 5000)) == 7).all()
    assert tables.stats()["t"] == {"hits": 0, "misses": rows, "unknown": 4998, "cached_rows": 0}


def test_the_index_and_the_counts_add_at_most_24_bytes_a_row(tmp_path):
    data = random_table("t", 20_000, 1, hashed=True)
    Twin([replace(data, counts=np.ones(20_000))]).write(tmp_path)
    size = sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())
    assert size - data.rows.nbytes <= 24 * 20_000


def test_a_table_is_written_in_memory_far_below_its_size(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "WINDOW_BUCKETS", 4096)
    monkeypatch.setattr(index, "_ENTRIES_AT_ONCE", 1 << 14)
    monkeypatch.setattr(writer, "_ID_CHUNK_BYTES", 1 << 16)
    Twin([random_table("t", 10, 1, hashed=True)]).write(tmp_path / "compiles")
    rows = np.ones((5000, 8), np.float32)
    chunks = (Chunk(rows, np.arange(n, n + 5000)) for n in range(0, 1_000_000, 5000))
    tracemalloc.start()
    table = write_table(tmp_path, 0, Table("t", 8, True), chunks)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1_000_000 * 8 / 4  # a quarter of what the ids alone would take
    seal(tmp_path, [table], [Feature("t", "t")], {})
    assert open_tables(tmp_path).rows("t", [0, 999_999, 1_000_000])[:, 0].tolist() == [1, 1, 0]


@pytest.mark.parametrize("width", [1, 8, 64, 131])
def test_rows_come_back_bit_for_bit(tmp_path, width):
    data = random_table("t", 50, width)
    data.rows[:3] = np.array([-0.0, 1e-42, 3e38], np.float32)[:, None]
    assert_same_bits(open_tables(Twin([data]).write(tmp_path)).rows("t", data.ids), data.rows)


def test_quantised_rows_are_within_half_a_step():
    rows = random_table("t", 200, 20).rows
    rows[0] = 0.5
    half, byte = (codecs.decode(t, codecs.encode(t, rows), 20) for t in ("fp16", "int8"))
    np.testing.assert_array_equal(half, rows.astype(np.float16))
    assert (np.abs(byte - rows) <= np.ptp(rows, axis=1, keepdims=True) / 510 + 1e-6).all()


def test_direct_tables_wrap_ids_as_unsigned_only_when_asked(tmp_path):
    tables = [random_table("plain", 10, 8), random_table("wrapped", 10, 8, modulo=True)]
    opened = open_tables(Twin(tables).write(tmp_path))
    ids = np.array([3, 13, (1 << 64) - 1], np.uint64)
    assert_same_bits(opened.rows("wrapped", ids), tables[1].rows[[3, 3, 5]])
    assert opened.rows("plain", ids).any(axis=1).tolist() == [True, False, False]
    assert opened.rows("plain", []).shape == (0, 8)


@pytest.fixture
def folder(tmp_path):
    return Twin([random_table("t", 100, 8, hashed=True)]).write(tmp_path)


@pytest.mark.parametrize("name", ["tables/0.rows", "tables/0.index", "manifest.json"])
def test_a_truncated_or_missing_file_is_refused_by_name(folder, name):
    path = folder / name
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(FormatError, match=f"{name}.*truncated"):
        open_tables(folder)
    path.unlink()
    with pytest.raises(FormatError, match=name):
        open_tables(folder)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m.update(format_version=3, tables=None), "has format version 3"),
        (lambda m: m["tables"][0].update(rows=101), "0.rows is truncated"),
        (lambda m: m["tables"][0].update(width=-8), "damaged.*width"),
        (lambda m: m.pop("features"), "lacks 'features'"),
    ],
)
def test_a_newer_or_altered_manifest_is_refused(folder, edit, message):
    manifest = json.loads((folder / "manifest.json").read_text())
    edit(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(FormatError, match=message):
        open_tables(folder)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: t.rows("nope", [1]), "no table 'nope'; the tables are t"),
        (lambda t: t.rows("t", [[1]]), r"expected shape \[n\]"),
        (lambda t: t.rows("t", [1.0]), "expected integers"),
        (lambda t: t.rows("t", [-1, 1 << 63]), "expected integers"),  # NumPy would round both
        (lambda t: t.pool([[1], [1, 2]]), "same size"),
        (lambda t: t.pool([[1, 2]]), "each row has 2 ids, but without lengths this model takes 1"),
        (lambda t: t.pool([[1], [1]], [[1], [-1]]), "row 1 has the negative length -1"),
        (lambda t: t.pool([[1]], [[1 << 32]]), "row 0 adds up to 4294967296"),
        (lambda t: t.pool([[1]], [[1, 0]]), r"lengths: expected shape \[1, 1\]"),
    ],
)
def test_bad_input_is_named(folder, call, message):
    with pytest.raises(InputError, match=message):
        call(open_tables(folder))


@pytest.mark.skipif(gpu_count() > 0, reason="needs a machine without a GPU")
def test_only_auto_may_fall_back_to_the_cpu(folder, caplog):
    with pytest.raises(DeviceError, match="cuda was asked for, but no CUDA GPU"):
        open_tables(folder, device="cuda")
    with pytest.raises(InputError, match="device must be"):
        open_tables(folder, device="gpu")
    with caplog.at_level("INFO", "embedding_backend"):
        assert choose_device("auto") == "cpu"
    assert "using cpu, because no CUDA GPU" in caplog.text
