"""What every table format must do."""

import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from embedding_backend import open_tables
from embedding_backend.base.errors import InputError
from embedding_backend.formats import paddle_text
from embedding_backend.formats.registry import detect
from embedding_backend.store import writer
from serving.convert.pipeline import convert, read_source
from serving.convert.spec import Spec
from tests.support import writers
from tests.support.writers import as_dict, random_rows, read

every_format = pytest.mark.parametrize("write", writers.WRITERS)


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


@every_format
@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(
    count=st.integers(4, 70),
    width=st.integers(1, 13),
    shards=st.integers(1, 6),
    chunk_bytes=st.sampled_from([1, 100, 1 << 20]),
)
def test_round_trip(write, count, width, shards, chunk_bytes):
    ids, rows = random_rows(count, width, seed=count)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(writer, "CHUNK_BYTES", chunk_bytes),
        mock.patch.object(paddle_text, "BLOCK_CHARACTERS", 3 * chunk_bytes),
    ):
        kind, options = write(Path(folder), ids, rows, shards)
        assert detect(Path(folder)) == kind
        (table,) = read(Path(folder), **options).values()
    assert table == as_dict(range(count) if write in writers.DIRECT else ids, rows)


@every_format
@pytest.mark.parametrize("shards", [1, 2])
def test_a_truncated_file_is_refused_by_name_or_loses_nothing(tmp_path, write, shards):
    kind, options = write(tmp_path, *random_rows(), shards)
    whole, refused = read(tmp_path, kind, **options), 0
    for path in files(tmp_path):
        data = path.read_bytes()
        cuts = np.random.default_rng(0).integers(len(data), size=12).tolist()
        for size in {0, 1, len(data) // 2, len(data) - 1, *cuts}:
            # Paddle's plain text does not record how many lines it should have.
            if write is writers.paddle and shards == 2 and data[:size][-1:] in (b"", b"\n"):
                continue
            path.write_bytes(data[:size])
            try:
                outcome = read(tmp_path, kind, **options)
            except InputError as error:
                outcome = str(error)
            refused += outcome != whole
            assert outcome == whole or path.name in outcome, (path.name, size)
        path.write_bytes(data)
    assert refused >= 10


@every_format
def test_damage_never_raises_anything_but_a_clear_error(tmp_path, write):
    kind, options = write(tmp_path, *random_rows(8), 2)
    rng, refused = np.random.default_rng(0), 0
    for path in files(tmp_path):
        data = path.read_bytes()
        for at in rng.integers(len(data), size=25 if data else 0):
            path.write_bytes(data[:at] + b"\xff" * 6 + data[at + 6 :])
            try:
                read(tmp_path, kind, **options)
            except InputError:
                refused += 1
        path.write_bytes(data)
    assert refused


@pytest.mark.parametrize("write", writers.SHARDED)
def test_any_missing_file_is_noticed(tmp_path, write):
    kind, options = write(tmp_path, *random_rows(200), 4)
    for path in files(tmp_path):
        data = path.read_bytes()
        path.unlink()
        with pytest.raises(InputError, match="is missing"):
            read(tmp_path, kind, **options)
        path.write_bytes(data)


@every_format
def test_nan_is_refused_with_its_file_and_id(tmp_path, write):
    ids, rows = random_rows()
    rows[7, 1] = np.nan
    kind, options = write(tmp_path, ids, rows, 3)
    key = 7 if write in writers.DIRECT else ids[7]
    with pytest.raises(InputError, match=f"the row of id {key} .* holds NaN") as refusal:
        read(tmp_path, kind, **options)
    assert any(str(path) in str(refusal.value) for path in files(tmp_path))


@every_format
def test_an_unknown_option_is_refused(tmp_path, write):
    kind, options = write(tmp_path, *random_rows())
    with pytest.raises(InputError, match="no option 'tabels'; did you mean tables"):
        read(tmp_path, kind, tabels="emb", **options)


@pytest.mark.parametrize(
    "name",
    ["mindspore_dense", "mindspore_map", "paddle_memory", "sok_dump", "tfra_ckpt", "tfra_fs"],
)
def test_real_tables_serve_what_their_framework_served(reference_data, tmp_path, name):
    folder, is_text = reference_data / "tables" / name, name == "paddle_memory"
    options = {"accessor": "sparse", "embedx_dim": 8, "rule": "adagrad"} if is_text else {}
    converted = convert(read_source(folder, None, options), Spec(), tmp_path, "t")
    expected, (table,) = np.load(folder / "expected.npz"), converted.schema.tables
    assert table.rows == len(expected["keys"])
    served = open_tables(converted.folder).rows(table.name, expected["keys"])
    np.testing.assert_allclose(served, expected["values"], rtol=0, atol=1e-5 if is_text else 0)
