"""Parquet click logs, and logs whose header names a converted model's features."""

import gzip

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from embedding_backend.base.errors import InputError
from serving.logs import for_model, parquet
from serving.logs.columns import LogColumns
from serving.logs.criteo import read_log
from serving.logs.for_model import read_for_model
from serving.logs.layout import DENSE_COLUMNS, ID_COLUMNS

RAW = ["12e45678", "00000123", "ffffffff", *["68fd1e64"] * 22, None]
VALUES = [int(key or "0", 16) for key in RAW]
CRITEO = "\t".join(["1", *["260"] * 13, *(key or "" for key in RAW)]) + "\n"


def criteo_table(ids, names=("label", *DENSE_COLUMNS, *ID_COLUMNS)):
    cells = [1, None, 1.382, *[260] * 11, *ids]
    columns = (cell if isinstance(cell, pa.Array) else [cell] * 3 for cell in cells)
    return pa.table(dict(zip(names, columns, strict=True)))


PARQUET = {
    "text": criteo_table(RAW),
    "integers": criteo_table(VALUES),
    "int32": criteo_table([pa.array(np.uint32([v] * 3).view(np.int32)) for v in VALUES]),
    "floats": criteo_table([float(value) for value in VALUES]),
    "other names": criteo_table(RAW, [f"_c{n}" for n in range(40)]),
    "pandas": criteo_table(RAW, list(map(str, range(40)))).append_column(
        "__index_level_0__", [[7, 8, 9]]
    ),
    "more columns": criteo_table(RAW).add_column(0, "note", [["a,b\n"] * 3]),
}


@pytest.mark.parametrize("form", PARQUET)
def test_a_parquet_log_reads_as_the_text_does(tmp_path, monkeypatch, form):
    monkeypatch.setattr(parquet, "BATCH_ROWS", 2)
    pq.write_table(PARQUET[form], tmp_path / "log")
    log = read_log(tmp_path / "log")
    assert log.labels.tolist() == [1] * 3
    assert_array_equal(log.dense, np.float32([[np.nan, 1.382, *[260] * 11]] * 3))
    assert log.ids.tolist() == [VALUES] * 3


@pytest.mark.parametrize(
    ("ids", "cause"),
    [
        ([123, *RAW[1:]], "column C1 holds numbers and other id columns hold text"),
        ([1e30, *VALUES[1:]], "line 1, column C1: .* loses an id's last digits"),
        ([pa.array(["a", "b", "xyz"]), *RAW[1:]], "line 3, column C1: 'xyz'"),
    ],
)
def test_a_parquet_log_with_doubtful_ids_is_refused(tmp_path, ids, cause):
    pq.write_table(criteo_table(ids), tmp_path / "log")
    with pytest.raises(InputError, match=cause):
        read_log(tmp_path / "log")


def test_a_row_of_totals_is_not_taken_for_a_click(tmp_path):
    header = "\t".join(["Id", "label", *DENSE_COLUMNS, *ID_COLUMNS])
    totals = "\t".join(["Total", "1", *["260"] * 13, *[""] * 26])
    (tmp_path / "log").write_text(f"{header}\n7\t{CRITEO}{totals}\n")
    with pytest.raises(InputError, match="line 3: remove this row of totals"):
        read_log(tmp_path / "log")


COLUMNS = LogColumns(("user", "seen", "user@bias"), ("age", "price"))
CSV = "label,price,seen,user,age\n1,2.5,3 4,18446744073709551615,260\n0,,,7,-1\n"


@pytest.fixture
def read(tmp_path):
    def run(content, *candidates, dense=2):
        path = tmp_path / "log.csv"
        if isinstance(content, pa.Table):
            pq.write_table(content, path)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read_for_model(path, candidates or [COLUMNS], dense))

    return run


FORMS = {
    "commas": CSV,
    "tabs": CSV.replace(",", "\t"),
    "semicolons": CSV.replace(",", ";").replace("2.5", "2,5"),
    "windows": CSV.upper().replace("\n", "\r\n").encode("utf-8-sig"),
    "gzip": gzip.compress(CSV.encode()),
    "title and blanks": "Clicks; day 0\n\n" + CSV.replace("\n", "\n\n") + ",,,,\n",
    "index": "".join(f"{n or ''},{line}\n" for n, line in enumerate(CSV.splitlines())),
    "trailing delimiter": CSV.replace("\n", ",\n"),
    "floats": CSV.replace(",7,", ",7.0,").replace("260", "260.0"),
    "signed and 0x": CSV.replace("18446744073709551615", "-1").replace(",7,", ",0X7,"),
    "list": CSV.replace("3 4", '"[3, 4]"'),
    "bars": CSV.replace("3 4", "3|4"),
    "carets": CSV.replace("3 4", "3^4"),
    "commas in a bag": CSV.replace("3 4", '"3,4"'),
    "numpy": CSV.replace("3 4", '"[ 3\n  4]"'),
    "numpy 2 scalars": CSV.replace("3 4", '"[np.int64(3), np.int64(4)]"'),
    "list of strings": CSV.replace("3 4", "\"['3', '4']\""),
    "clk": CSV.replace("label", "clk"),
    "parquet": pa.table(
        {"seen": [[3, 4], None], "user": [-1, 7], "age": [260, -1], "price": [2.5, None]}
        | {"click": [True, False]}
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_columns_go_by_name(read, form):
    (log,) = read(FORMS[form])
    assert log.labels.tolist() == [1, 0]
    assert_array_equal(log.dense, [[260, 2.5], [-1, np.nan]])
    assert log.ids.tolist() == [[-1, 3, 4, -1], [7, 7, 0, 0]]
    assert log.lengths.tolist() == [[1, 2, 1], [1, 0, 1]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "has no rows"),
        (CSV.splitlines()[0], "has no rows"),
        (CSV.replace("seen", "saw"), "line 1: expected a header .* lacks seen"),
        (CSV.replace("age", "old"), "the header lacks age"),
        (CSV.replace("label", "user"), "names user more than once"),
        (CSV + "Total,2.5,,,259\n", "line 4: remove this row of totals"),
        (CSV[:-4], "line 3: expected 5 fields but found 4"),
        (CSV.replace(",7,", ",68fd1e64,"), "line 3, column user: '68fd1e64' is not an id"),
        (CSV.replace(",7,", ",1.2E+17,"), "line 3, column user: .* is not an id"),
        (CSV.replace(",7,", f",{2**53}.0,"), "loses an id's last digits"),
        (CSV.replace(",7,", f",{2**64},"), "does not fit in 64 bits"),
        (CSV.replace("260", '"1,382"'), "line 2, column age: .* fraction or thousands"),
        (CSV.replace("\n0,", "\n2,"), "line 3, column label: '2' is not 0 or 1"),
    ],
)
def test_a_bad_log_is_refused_with_its_line(read, content, cause):
    with pytest.raises(InputError, match=rf"log\.csv.*{cause}"):
        read(content)


def test_a_number_in_brackets_may_be_a_negative_one(read, caplog):
    (log,) = read('user\n"(5,)"\n(7)\n', LogColumns(("user",)), dense=0)
    assert log.ids.tolist() == [[5], [7]]
    assert "line 3, column user: '(7)' is read as a bag of one id" in caplog.text


def test_unnamed_dense_values_are_the_columns_left_over(read):
    columns = LogColumns(("user",))
    assert read("id,x10,user,x9\n0,1,2,3\n", columns)[0].dense.tolist() == [[3, 1]]
    with pytest.raises(InputError, match=r"takes 2 dense values.*`columns` under \[dense\]"):
        read("a,b,user,c\n0,1,2,3\n", columns)


def test_clk_may_be_a_dense_value_or_a_count(read, caplog):
    (log,) = read("user,age,clk\n7,30,1\n", LogColumns(("user",)))
    assert (log.dense.tolist(), log.labels) == ([[30, 1]], None)
    (log,) = read(CSV.replace("label", "clk").replace("\n0,", "\n5,"))
    assert log.labels is None
    assert "line 3, column clk: '5' is not 0 or 1, so it is no label" in caplog.text


@pytest.mark.parametrize("cell", ["1,234", "12,345,678"])
def test_commas_that_may_mark_thousands_join_a_bag_only_beside_a_sure_one(read, cell):
    columns = LogColumns(("user",))
    with pytest.raises(InputError, match=r"line 3, column user: .* may be one number or a list"):
        read(f"user\tx\n5\t\n{cell}\t\n", columns, dense=0)
    (log,) = read(f"user\tx\n5,67\t\n{cell}\t\n", columns, dense=0)
    assert log.ids[1].tolist() == [int(part) for part in cell.split(",")]


def test_chunks_keep_every_row_in_order(read, monkeypatch):
    monkeypatch.setattr(for_model, "CHUNK_ROWS", 100)
    chunks = read("user\n" + "".join(f"{n}\n" for n in range(450)), LogColumns(("user",)), dense=0)
    assert np.concatenate([chunk.ids[:, 0] for chunk in chunks]).tolist() == list(range(450))


def test_a_criteo_shaped_model_reads_raw_ids_as_hexadecimal_and_codes_as_decimal(read):
    names = tuple(f"t_cat_{n}" for n in range(26))
    header = "\t".join(["label", *DENSE_COLUMNS, *names]) + "\n"
    codes = "\t".join(["1"] * 14 + ["10"] * 26) + "\n"
    for content, ids in ((CRITEO, VALUES), (header + CRITEO, VALUES), (header + codes, [10] * 26)):
        assert read(content, LogColumns(names), dense=13)[0].ids.tolist() == [ids]
    with pytest.raises(InputError, match="expected a header"):
        read(codes, LogColumns(names), dense=13)


def test_versions_that_disagree_on_the_order_are_not_guessed_between(read):
    first, renamed, swapped = (LogColumns(tuple(names)) for names in ("ab", "xy", "ba"))
    assert read("b,a\n1,2\n", renamed, first, dense=0)[0].ids.tolist() == [[2, 1]]
    with pytest.raises(InputError, match="in different orders"):
        read("b,a\n1,2\n", first, swapped, dense=0)
