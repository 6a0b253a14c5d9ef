"""No row of a log is dropped without a word, since the later scores would shift."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from serving.logs.columns import LogColumns
from serving.logs.criteo import read_log
from serving.logs.for_model import read_for_model

CRITEO = ",".join(["1"] * 13 + ["68fd1e64"] * 26) + "\n"


@pytest.fixture
def items(tmp_path):
    def read(content, features=("item",)):
        path = tmp_path / "log"
        if isinstance(content, dict):
            pq.write_table(pa.table(content), path)
        else:
            path.write_bytes(content.encode())
        return [
            row[:size].tolist()
            for log in read_for_model(path, [LogColumns(features)], 0)
            for row, size in zip(log.ids, log.lengths[:, 0], strict=True)
        ]

    return read


@pytest.mark.parametrize(
    "content",
    [
        'item\n1\n""\n3\n',
        'Title\n\n"item"\r\n"1"\r\n""\r\n"3"',
        'item\n1\n" "\n3\n',
        "item\n1\nNA\n3\n",
        "item\n1\n[]\n3\n",
        {"item": [1, None, 3]},
        {"item": ["1", "", "3"]},
        {"item": [[1], [], [3]]},
        {"item": ["1", "", "3"], "note": ["a", "", "b"]},
        {"item": [1, None, 3], "id": [0, None, 2]},
    ],
    ids=repr,
)
def test_an_empty_bag_keeps_its_row(items, caplog, content):
    assert items(content) == [[1], [], [3]]
    assert not caplog.text


def test_the_first_and_last_rows_may_be_empty(items):
    assert items('item\n""\n2\n""\n') == [[], [2], []]


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ("item\n1\n\n3\n", 3),
        ("item\r\n1\r\n \r\n\r\n3\r\n", 3),
        ("item\r\r\n1\r\r\n3\r\r\n", 2),  # Python's csv on Windows, without newline=""
        ("item\n\n1\n3\n", 2),
        ("item\n1\n3\n\n\n", 4),
        ("item\n1\n3\n ", 4),
        ("item\tnote\n1\ta\n\t\n3\tb\n", 3),
    ],
)
def test_a_line_that_may_be_a_row_or_a_gap_is_skipped_and_named(items, caplog, content, line):
    assert items(content) == [[1], [3]]
    (warning,) = caplog.messages
    assert f"line {line} and any others of only empty fields are skipped" in warning
    assert "write NA" in warning


def test_a_blank_line_is_no_row_of_a_log_with_several_columns(items, caplog):
    assert items("item,note\n1,a\n\n3,b\n") == [[1], [3]]
    assert not caplog.text


@pytest.mark.parametrize("delimiter", ",\t;")
def test_empty_fields_are_a_row_if_every_column_is_an_input(items, caplog, delimiter):
    content = 'item,user\n1,1\n,\n\n"",""\n3,3\n'.replace(",", delimiter)
    assert items(content, ("item", "user")) == [[1], [], [], [3]]
    assert "line 3 and any others of only empty fields are read as missing" in caplog.text


@pytest.mark.parametrize("other", ["label", "id", ""])
def test_empty_fields_are_a_gap_where_rows_have_labels_or_numbers(items, caplog, other):
    assert items(f"{other},item\n0,1\n,\n1,3\n") == [[1], [3]]
    assert "line 3 and any others of only empty fields are skipped" in caplog.text


@pytest.mark.parametrize("last", ["c", '"c', 'c"'])
def test_the_rows_that_a_stray_quote_joins_are_named(items, caplog, last):
    items(f'item\tquery\n0\tz\n1\t"a\n2\tb\n3\t{last}\n')
    assert "a quoted cell makes one row of lines 3 to 5" in caplog.text


def test_a_quoted_cell_may_have_several_lines(items, caplog):
    assert items('item,note\n1,"a\nb"\n3,c\n') == [[1], [3]]
    assert not caplog.text


@pytest.mark.parametrize("content", ['"my\nnote",item\nx,1\n', 'item,"my\nnote"\n1,x\n'])
def test_a_header_may_have_several_lines(items, caplog, content):
    assert items(content) == [[1]]
    assert not caplog.text


@pytest.mark.parametrize(
    "content", ["1\nitem\n3\n", "1,a\nitem,note\n3,b\n", {"0": ["1", "item", "3"]}]
)
def test_a_row_above_the_header_is_named(items, caplog, content):
    assert items(content) == [[3]]
    assert "line 1 looks like a row, but all lines above the header on line 2" in caplog.text


def test_a_criteo_log_keeps_an_empty_first_row(tmp_path):
    (tmp_path / "log").write_text("\n" + "," * 38 + "\n" + CRITEO)
    assert read_log(tmp_path / "log").ids[:, 0].tolist() == [0, 0x68FD1E64]


def test_a_labelled_criteo_log_names_the_empty_line_that_it_skips(tmp_path, caplog):
    (tmp_path / "log").write_text(f"1,{CRITEO}{',' * 39}\n0,{CRITEO}")
    assert read_log(tmp_path / "log").labels.tolist() == [1, 0]
    assert "line 2 and any others of only empty fields are skipped" in caplog.text
