"""Criteo logs, in the forms that people save them in."""

import bz2
import gzip
import lzma
import re
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from embedding_backend.base.errors import InputError
from serving.logs import text as log_text
from serving.logs.criteo import read_chunks, read_log
from serving.logs.layout import DENSE_COLUMNS, ID_COLUMNS

HEADER = ["label", *DENSE_COLUMNS, *ID_COLUMNS]
ROWS = [
    ["1", "", "-1", *["260"] * 11, "0badf00d", "12e45678", "00000123", *["ffffffff"] * 21, "", ""],
    ["0", *["1"] * 12, "", "deadbeef", "", "f" * 16, "8" + "0" * 15, *["a"] * 22],
    ["0", *["70000"] * 13, *["c0ffee00"] * 25, ""],
]
LABELS = [1, 0, 0]
DENSE = [[np.nan, -1, *[260] * 11], [*[1] * 12, np.nan], [70000] * 13]
IDS = [
    [0x0BADF00D, 0x12E45678, 0x123, *[2**32 - 1] * 21, 0, 0],
    [0xDEADBEEF, 0, -1, -(2**63), *[10] * 22],
    [*[0xC0FFEE00] * 25, 0],
]


def text(rows, delimiter="\t"):
    return "".join(delimiter.join(row) + "\n" for row in rows)


def numbered(name, rows):
    return [[name, *rows[0]], *([str(n), *row] for n, row in enumerate(rows[1:]))]


def stripped(content):
    return re.sub(r"\t+\n", "\n", content)


def changed(column, value):
    rows = [list(row) for row in ROWS]
    rows[1][HEADER.index(column)] = value
    return rows


@pytest.fixture
def saved(tmp_path):
    def save(content, name="clicks.txt"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


TSV, CSV = text(ROWS), text([HEADER, *ROWS], ",")
LABELLED = {
    "tabs": TSV,
    "commas": CSV,
    "semicolons": text([HEADER, *ROWS], ";").replace("260", "260,0"),
    "crlf": CSV.replace("\n", "\r\n"),
    "cr": CSV.replace("\n", "\r"),
    "bom": TSV.encode("utf-8-sig"),
    "utf-16": TSV.encode("utf-16"),
    "gzip": gzip.compress(TSV.encode()),
    "two gzip members": gzip.compress(TSV[:99].encode()) + gzip.compress(TSV[99:].encode()),
    "bzip2": bz2.compress(TSV.encode()),
    "xz": lzma.compress(CSV.encode("utf-16")),
    "zstd": pa.compress(TSV.encode(), "zstd", asbytes=True),
    "clk": CSV.replace("label", "clk"),
    "floats": TSV.replace("260", "260.0").replace("70000", "7e+04"),
    "upper case": CSV.upper(),
    "quoted": text([[f'"{field}"' for field in row] for row in [HEADER, *ROWS]], ","),
    "spaces": text([HEADER, *ROWS], ", "),
    "NA for missing": text([[field or "NA" for field in row] for row in ROWS]),
    "stripped tabs": stripped(TSV).rstrip("\n"),
    "trailing delimiter": TSV.replace("\n", "\t\n"),
    "blank lines": "\n" + TSV.replace("\n", "\n\n") + "\t" * 39 + "\n",
    "title": "Clicks, day 0\n\n" + CSV,
    "row numbers": text(numbered("Id", [HEADER, *ROWS]), ","),
    "reordered": text([row[::-1] for row in [HEADER, *ROWS]]),
    "other names": text([[f"_c{n}" for n in range(40)], *ROWS]),
    "pandas": text(numbered("", [[str(n) for n in range(40)], *ROWS]), ","),
    "repeated header": text([HEADER, ROWS[0], HEADER, *ROWS[1:]]),
}
FEATURES = [row[1:] for row in ROWS]
UNLABELLED = {
    "tabs": text(FEATURES),
    "stripped tabs": stripped(text(FEATURES)),
    "trailing delimiter": text(FEATURES).replace("\n", "\t\n"),
    "row numbers that look like labels": text(numbered("Id", [HEADER[1:], *FEATURES]), ","),
    "other names": text([[f"_{n}" for n in range(1, 40)], *FEATURES], ","),
    "numbers for names": text([[str(n) for n in range(1, 40)], *FEATURES], ","),
}


@pytest.mark.parametrize("form", LABELLED)
def test_labelled_forms_read_alike(saved, form):
    log = read_log(saved(LABELLED[form]))
    assert_array_equal(log.labels, np.float32(LABELS), strict=True)
    assert_array_equal(log.dense, np.float32(DENSE), strict=True)
    assert_array_equal(log.ids, np.int64(IDS), strict=True)


@pytest.mark.parametrize("form", UNLABELLED)
def test_unlabelled_forms_read_alike(saved, form):
    log = read_log(saved(UNLABELLED[form]))
    assert log.labels is None
    assert_array_equal(log.dense, DENSE)
    assert_array_equal(log.ids, IDS)


def test_a_stripped_row_as_wide_as_an_unlabelled_one_keeps_its_label(saved):
    log = read_log(saved(stripped(text(ROWS[2:]))))
    assert log.labels.tolist() == [0]
    assert log.ids.tolist() == IDS[2:]


def test_an_unlabelled_row_of_empty_fields_keeps_its_place(saved, caplog):
    log = read_log(saved(text([FEATURES[0], [""] * 39, FEATURES[1]])))
    assert log.ids.tolist() == [IDS[0], [0] * 26, IDS[1]]
    assert "line 2 and any others of only empty fields are read as missing" in caplog.text


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("label", "2"),
        ("label", ""),
        ("I3", "many"),
        ("I3", "inf"),
        ("I3", "1e39"),
        ("I5", "1,382"),
        ("I5", "1.382"),
        ("C2", "1.2E+45"),
        ("C2", "-5"),
        ("C26", "1" * 17),
    ],
)
def test_a_bad_value_is_named(saved, column, value):
    message = f"clicks.txt, line 4, column {column}: {value!r}"
    with pytest.raises(InputError, match=re.escape(message)):
        read_log(saved("\n" + text([HEADER, *changed(column, value)])))


REFUSED = {
    "empty": ("", "has no rows"),
    "header only": (text([HEADER]), "has no rows"),
    "another table": ("user,item\n1,2\n", "line 2: expected an optional label"),
    "too few columns": (text([ROWS[2][:30]] * 50), "found 30 field"),
    "absent column": (text([row[:-1] for row in [HEADER, *ROWS]]), "line 1: the header lacks C26"),
    "column twice": (text([[*HEADER, "C1"], *ROWS]), "names C1 more than once"),
    "extra field": (text([ROWS[0], [*ROWS[1], "a"]]), "line 2: expected 40 fields but found 41"),
    "lost field": (text([ROWS[1], ROWS[0][:20] + ROWS[0][21:]]), "line 2: .* but found 39"),
    "stray first line": ("1\t2\n" + TSV, "line 1: expected 40 fields but found 2"),
    "cut short": (TSV[:-50], "line 3: .* looks truncated"),
    "cut gzip": (gzip.compress(TSV.encode())[:-20], "gzip data is truncated"),
    "cut bzip2": (LABELLED["bzip2"][:-9], "is truncated or damaged"),
    "cut xz": (LABELLED["xz"][:-9], "is truncated or damaged"),
    "cut zstd": (LABELLED["zstd"][:-9], "is truncated or damaged"),
    "endless row": (TSV * 9 + "1\t" * 5000, "expected 40 fields but found 5001"),
    "parquet": (b"PAR1\x15\x04", "is a Parquet file"),
    "binary": (bytes(range(256)), "is binary data"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_bad_file_is_refused_by_name(saved, case):
    content, cause = REFUSED[case]
    with pytest.raises(InputError, match=rf"clicks\.txt.*{cause}"):
        read_log(saved(content))


def test_a_missing_file_is_refused_by_name(tmp_path):
    with pytest.raises(InputError, match=r"absent\.tsv: No such file"):
        read_log(tmp_path / "absent.tsv")


def test_chunks_keep_order_and_line_numbers(saved, monkeypatch):
    monkeypatch.setattr(log_text, "BLOCK_CHARACTERS", 5000)
    chunks = list(read_chunks(saved(text([HEADER, *ROWS * 400]))))
    assert len(chunks) > 5
    assert np.concatenate([chunk.ids for chunk in chunks]).tolist() == IDS * 400
    with pytest.raises(InputError, match="line 1203, column C7"):
        read_log(saved(text([HEADER, *ROWS * 400, *changed("C7", "?")])))


def test_several_logs_are_joined_in_order(saved):
    assert read_log(saved(text(ROWS[2:]), "a"), saved(CSV, "b")).ids.tolist() == IDS[2:] + IDS
    with pytest.raises(InputError, match="b has no label column"):
        read_log(saved(TSV, "a"), saved(text(FEATURES), "b"))


def test_reading_does_not_import_torch():
    code = "import sys, serving.logs.criteo, serving.cli.train; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("name", "rows", "header", "label", "first"),
    [
        ("kaggle_labelled.tsv", 24_532, False, 0, 1),
        ("terabyte_labelled.tsv", 10_000, False, 0, 1),
        ("as_saved/deepctr_criteo_sample.txt", 200, True, 0, 1),
        ("as_saved/kaggle_train_tiny.csv", 1999, True, 1, 2),
        ("as_saved/kaggle_test_tiny.csv", 1999, True, None, 1),
        ("as_saved/kaggle_test_spark.csv", 2500, True, None, 0),
        ("as_saved/paddle_train_a.tsv", 100, False, 0, 1),
        ("as_saved/terabyte_day_0.gz", 1000, False, 0, 1),
    ],
)
def test_real_logs_match_a_plain_parse(reference_data, name, rows, header, label, first):
    path = reference_data / "criteo" / name
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    fields = [re.split("[,\t]", line) + [""] * 26 for line in data.decode().splitlines()[header:]]
    log = read_log(path)
    assert len(log) == rows
    if label is None:
        assert log.labels is None
    else:
        assert log.labels.tolist() == [int(row[label]) for row in fields]
    dense = [[float(value or "nan") for value in row[first : first + 13]] for row in fields]
    assert_array_equal(log.dense, np.float32(dense))
    ids = [[int(value or "0", 16) for value in row[first + 13 : first + 39]] for row in fields]
    assert_array_equal(log.ids, ids)
