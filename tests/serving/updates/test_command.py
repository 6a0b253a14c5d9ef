"""`ctrserve update`: what it reads, and what it refuses."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import save_file

from embedding_backend.base.errors import InputError
from serving.cli.update import update
from serving.updates.id_list import read_ids
from tests.support.deltas import Edit
from tests.support.servers import ctrserve

ROWS = np.random.default_rng(0).standard_normal((80, 8)).astype(np.float32)
TWO = ROWS[:2]


def edit(ids, rows, deleted=()):
    return Edit(np.array(ids, np.int64), rows, np.array(deleted, np.int64))


def test_update_and_compact_from_the_command_line(model, tmp_path):
    arrays = {"user": TWO, "user.ids": np.uint64([(1 << 64) - 1, 77])}
    save_file(arrays | {"item": ROWS[2:3], "item.ids": np.int32([5])}, tmp_path / "a.safetensors")
    (gone := tmp_path / "gone.txt").write_text("1\n0\n")
    said = ctrserve(
        "update", model.path, tmp_path / "a.safetensors", f"--delete=user={gone}"
    ).stdout
    assert "Published delta 1" in said
    assert "user: 2 set, 2 deleted" in said
    model.next_delta({"user": edit([-1, 77], TWO, [0, 1]), "item": edit([5], ROWS[2:3])})
    model.check()
    assert f"Wrote {model.path}/2" in ctrserve("compact", model.path).stdout
    model.check()


def test_parquet_a_whole_table_wrapped_ids_repeats_and_deletions_alone(model, tmp_path, capsys):
    columns = {"id": [13, -1, 13], "embedding": ROWS[[0, 1, 0]].tolist()}
    pq.write_table(pa.table(columns), tmp_path / "rows.parquet")
    update(model.path, tmp_path / "rows.parquet", table="tags")
    model.next_delta({"tags": edit([1, ((1 << 64) - 1) % 12], TWO)})
    np.save(tmp_path / "item.npy", ROWS)
    update(model.path, tmp_path / "item.npy")
    model.next_delta({"item": edit(range(80), ROWS)})
    np.save(tmp_path / "gone.npy", [7, 7, 9])
    update(model.path, table="item", delete=[str(tmp_path / "gone.npy")])
    model.next_delta({"item": edit([], ROWS[:0], [7, 9])})
    (tmp_path / "none.txt").touch()
    update(model.path, delete=[f"item={tmp_path}/none.txt"])
    assert "nothing was published" in capsys.readouterr().out
    assert model.open().delta == 3
    model.check()


@pytest.mark.parametrize(
    ("arrays", "arguments", "message"),
    [
        ({"user": TWO[:, :3], "ids": [1, 2]}, {}, "3 wide, but table 'user' is 8"),
        ({"user": TWO}, {}, "no ids, and table 'user' is hashed"),
        ({"item": TWO}, {}, "2 rows and no ids, but table 'item' has 80"),
        ({"tags": ROWS}, {}, "80 rows and no ids, but table 'tags' has 12"),
        ({"user": TWO, "ids": [4, 4]}, {}, "id 4 has more than one row"),
        ({"tags": TWO, "ids": [1, 13]}, {}, "ids 1 and 13 wrap to the same row"),
        ({"tags": TWO * 1e9, "ids": [1, 2]}, {}, "id 1 holds .* only finite fp16"),
        ({"user": TWO * np.nan, "ids": [1, 2]}, {}, "holds NaN"),
        ({"usr": TWO, "ids": [1, 2]}, {}, "has a table 'usr'.* --table"),
        ({"user": TWO, "ids": [1, 2]}, {"table": "usr"}, "no table 'usr', only user, item"),
        ({"a": ROWS, "b": ROWS}, {"table": "item"}, "none is 'item'"),
        ({"item": ROWS}, {"delete": ["item=gone"]}, "id 3 of table 'item' is both"),
        ({"item": ROWS}, {"delete": ["tags=gone"]}, "none can be deleted"),
        ({"item": ROWS}, {"delete": ["gone"]}, "name one with --table"),
        ({"item": ROWS}, {"delete": ["item=absent"]}, "absent does not exist"),
        ({"item": ROWS}, {"limit": "1KiB"}, "too many for a delta"),
        ({"item": ROWS}, {"limit": "5%"}, "--limit must be a size"),
    ],
)
def test_a_bad_update_is_named_and_publishes_nothing(
    model, tmp_path, monkeypatch, arrays, arguments, message
):
    monkeypatch.chdir(tmp_path)
    np.savez(tmp_path / "rows.npz", **arrays)
    (tmp_path / "gone").write_text("3")
    with pytest.raises(InputError, match=message):
        update(model.path, tmp_path / "rows.npz", **arguments)
    assert not (model.path / "1/deltas").exists()


@pytest.mark.parametrize("flag", [{"kind": "npy"}, {"option": ["tables=item"]}])
def test_settings_for_a_source_get_a_warning_without_one(model, tmp_path, capsys, flag):
    (gone := tmp_path / "gone").write_text("3")
    update(model.path, delete=[f"item={gone}"], **flag)
    assert "--from and --option describe a SOURCE" in capsys.readouterr().err
    model.next_delta({"item": edit([], ROWS[:0], [3])})
    model.check()


def test_the_limit_counts_every_delta_and_bounds_the_overlay(model, tmp_path):
    np.savez(tmp_path / "a.npz", item=ROWS, ids=np.arange(80))
    np.savez(tmp_path / "b.npz", item=ROWS, ids=np.arange(80, 160))
    for name in ("a.npz", "b.npz"):
        update(model.path, tmp_path / name, limit="9000")
    with pytest.raises(InputError, match="over the limit of 9,000; run `ctrserve compact`"):
        update(model.path, tmp_path / "a.npz", limit="9000")
    assert 2 * ROWS.nbytes < model.open().overlay_bytes <= 9000


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_ids_as_people_save_them(tmp_path, encoding):
    text = f'id\r\n# old\r\n"7",\r\n\r\n -2 \r\n0xff\r\n{(1 << 64) - 1}'
    (tmp_path / "ids.csv").write_bytes(text.encode(encoding))
    assert read_ids(tmp_path / "ids.csv").tolist() == [7, -2, 255, -1]


@pytest.mark.parametrize("line", ["1.2E+18", "1,234", "00001234", "68fd1e64", str(1 << 64)])
def test_an_id_is_never_guessed(tmp_path, line):
    (tmp_path / "ids.txt").write_text(f"1\n{line}\n")
    with pytest.raises(InputError, match=r"line 2: .* is not an id"):
        read_ids(tmp_path / "ids.txt")
