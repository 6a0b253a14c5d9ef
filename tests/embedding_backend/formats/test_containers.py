"""npy, safetensors and Parquet: finding which array is which."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch

from embedding_backend.base.errors import InputError
from embedding_backend.formats.admission import with_min_count
from embedding_backend.formats.registry import read_tables
from tests.support import writers
from tests.support.writers import as_dict, contents, random_rows, read

IDS, ROWS = random_rows(5)
HASHED, DIRECT = as_dict(IDS, ROWS), as_dict(range(5), ROWS)


@pytest.mark.parametrize(
    ("arrays", "options", "expected"),
    [
        ({"arr_0": ROWS}, {}, {"arr_0": DIRECT}),
        ({"Embeddings": ROWS, "ID": IDS[:, None]}, {}, {"t": HASHED}),
        ({"emb": ROWS, "keys": IDS}, {}, {"emb": HASHED}),
        ({"a_values": ROWS, "a_keys": IDS, "b": ROWS}, {}, {"a": HASHED, "b": DIRECT}),
        ({"a.weight": ROWS, "fc.weight": ROWS, "fc.bias": ROWS[:, 0]}, {}, {"a": DIRECT}),
        ({"x": ROWS, "y": IDS}, {"ids": "y"}, {"x": HASHED}),
        ({"x": ROWS, "y": IDS}, {"ids": "none"}, {"x": DIRECT}),
    ],
)
def test_arrays_are_paired_by_name(tmp_path, arrays, options, expected):
    np.savez(tmp_path / "t.npz", **arrays)
    assert read(tmp_path / "t.npz", **options) == expected


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": ROWS, "y": IDS}, "y may hold the ids of x. Give --option ids=y"),
        ({"a": ROWS, "b": ROWS, "ids": IDS}, "ids may hold the ids of a"),
        ({"x": ROWS, "ids": IDS, "keys": IDS}, "could be ids or keys"),
        ({"x": ROWS, "ids": IDS[:4]}, r"5 rows and needs as many integer ids, .* int64 \[4\]"),
        ({"x": ROWS, "ids": np.float64(IDS)}, "integer ids, but they are float64"),
        ({"x": ROWS, "counts": -np.ones(5)}, "count that is negative"),
        ({"x": np.float64(ROWS) * 1e300}, "holds an infinity"),
        ({"x": np.array([{}])}, "pickled objects, which are never loaded"),
        ({"x": IDS}, "has no NumPy table"),
    ],
)
def test_arrays_that_do_not_say_enough_are_refused(tmp_path, arrays, cause):
    np.savez(tmp_path / "t.npz", **arrays)
    with pytest.raises(InputError, match=cause):
        read(tmp_path / "t.npz")


def test_one_npy_file_finds_the_ids_beside_it(tmp_path):
    for name, array in {"values": ROWS, "keys": IDS, "other": ROWS, "codes": IDS}.items():
        np.save(tmp_path / name, array)
    assert read(tmp_path / "values.npy") == {tmp_path.name: HASHED}
    with pytest.raises(InputError, match=r"keys\.npy may hold the ids of other\.npy"):
        read(tmp_path / "other.npy")
    assert read(tmp_path / "other.npy", ids="none") == {"other": DIRECT}
    assert read(tmp_path / "other.npy", ids="codes.npy") == {"other": HASHED}


def test_a_huge_shape_is_checked_before_anything_is_allocated(tmp_path):
    with (tmp_path / "t.npy").open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (1 << 40, 64)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(InputError, match=r"t\.npy is truncated or damaged"):
        read_tables(tmp_path)


def test_a_direct_table_keeps_its_row_numbers_under_min_count(tmp_path):
    np.savez(tmp_path / "t.npz", rows=ROWS, counts=[9, 1, 2, 0, 3])
    source = with_min_count(*read_tables(tmp_path), 2)
    assert source.table.hashed
    assert contents(source) == ({n: DIRECT[n] for n in (0, 2, 4)}, {0: 9, 2: 2, 4: 3})


def test_bfloat16_is_widened(tmp_path):
    rows = torch.tensor(ROWS).bfloat16()
    safetensors.torch.save_file({"item": rows}, tmp_path / "t.safetensors")
    assert read(tmp_path) == {"item": as_dict(range(5), rows.float())}


def test_a_missing_safetensors_shard_is_noticed(tmp_path):
    path = tmp_path / "model-00001-of-00002.safetensors"
    safetensors.torch.save_file({"item": torch.tensor(ROWS)}, path)
    with pytest.raises(InputError, match=r"00002-of-00002\.safetensors is missing"):
        read(tmp_path)


def test_parquet_columns_can_be_named(tmp_path):
    columns = {"sku": IDS, "a": (ROWS + 1).tolist(), "b": ROWS.tolist(), "n": np.arange(5)}
    pq.write_table(pa.table(columns), tmp_path / "t.parquet")
    (source,) = read_tables(tmp_path, None, {"ids": "sku", "vector": "b", "counts": "n"})
    assert contents(source) == (HASHED, dict(zip(HASHED, range(5), strict=True)))


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"sku": [1], "v": [[1.0]]}, "no column is named id or key. Give --option ids="),
        ({"id": [1], "a": [[1.0]], "b": [[1.0]]}, "could be a or b; give --option vector="),
        ({"id": ["7"], "v": [[1.0]]}, "are string, not integers"),
        ({"id": [1, None], "v": [[1.0], [2.0]]}, "row 2: column 'id' is null"),
        ({"id": [1, 2], "v": [[1.0], [2.0, 3.0]]}, "row 2: the vector has 2 values"),
        ({"id": [1], "v": [[1.0, None]]}, "holds NaN"),
        ({"id": [1], "v0": [1.0], "price": [2.0]}, "floating-point columns are v0, price"),
    ],
)
def test_parquet_refusals(tmp_path, columns, cause):
    pq.write_table(pa.table(columns), tmp_path / "t.parquet")
    with pytest.raises(InputError, match=rf"t\.parquet.*{cause}"):
        read(tmp_path)


def test_a_gap_among_parquet_parts_must_be_vouched_for(tmp_path):
    writers.parquet_lists(tmp_path, *random_rows(), 3)
    next(tmp_path.glob("part-00001*")).unlink()
    with pytest.raises(InputError, match=r"part 1 is missing.*--option parts=2"):
        read(tmp_path)
    assert 0 < len(read(tmp_path, parts=2)[tmp_path.name]) < 40
