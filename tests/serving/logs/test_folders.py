"""A log that is a folder of part files, as Spark, Hadoop and Dask write."""

import gzip

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from embedding_backend.base.errors import InputError
from serving.logs.columns import LogColumns
from serving.logs.criteo import read_log
from serving.logs.for_model import read_for_model
from serving.logs.layout import FEATURES
from serving.logs.tabular import refuse_overwriting


def bags(folder):
    chunks = read_for_model(folder, [LogColumns(("a", "b"))], 0)
    return [row for chunk in chunks for row in chunk.ids.tolist()]


def criteo_line(key):
    return "\t".join(["1"] * 14 + [f"abcdef{key:02x}"] * 26) + "\n"


def test_parts_are_read_in_natural_order_each_by_its_own_header(tmp_path):
    (tmp_path / "part-0.csv").write_text("")
    (tmp_path / "part-1.csv").write_text("a,b\n")
    (tmp_path / "part-2.csv.gz").write_bytes(gzip.compress(b"a,b\n1,2\n"))
    pq.write_table(pa.table({"b": [4], "a": [3]}), tmp_path / "part-10.parquet")
    (tmp_path / "part-11").mkdir()
    (tmp_path / "part-11/0.tsv").write_text("B\tA\n6\t5\n")
    (tmp_path / "_temporary").mkdir()
    for name in ("_SUCCESS", ".part-2.csv.gz.crc", "_temporary/part-3.csv"):
        (tmp_path / name).write_text("a,b\n9,9\n")
    assert bags(tmp_path) == [[1, 2], [3, 4], [5, 6]]


def test_a_part_that_starts_with_empty_bags_is_not_skipped(tmp_path):
    pq.write_table(pa.table({"a": [[]] * 300 + [[5]], "b": [None] * 301}), tmp_path / "part-0")
    (tmp_path / "part-1").write_text("a,b\n1,2\n")
    assert bags(tmp_path) == [[0]] * 300 + [[5], [1, 2]]


def test_no_output_replaces_a_part(tmp_path):
    (tmp_path / "part-0").write_text("a,b\n1,2\n")
    refuse_overwriting(tmp_path, tmp_path / "scores.csv")
    with pytest.raises(InputError, match="part-0 is a part of the log"):
        refuse_overwriting(tmp_path, tmp_path / "part-0")


def test_a_file_that_is_no_part_is_named(tmp_path):
    with pytest.raises(InputError, match="holds no part files"):
        bags(tmp_path)
    (tmp_path / "part-0.csv").write_text("a,b\n1,2\n")
    (tmp_path / "scores.csv").write_text("score\n0.5\n")
    with pytest.raises(InputError, match=r"scores\.csv: expected a header that names a, b"):
        bags(tmp_path)


def test_criteo_parts_need_no_header_unless_the_first_has_another_order(tmp_path):
    for number in (10, 9):
        (tmp_path / f"day_{number}").write_text(criteo_line(number))
    assert (read_log(tmp_path).ids[:, 0] & 255).tolist() == [9, 10]
    header = ["label", *FEATURES[:-2], "C26", "C25"]
    (tmp_path / "day_0").write_text("\t".join(header) + "\n" + criteo_line(0))
    with pytest.raises(InputError, match="day_9 needs a header"):
        read_log(tmp_path)
