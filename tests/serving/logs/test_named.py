"""A named model's log, as users write it."""

import csv
import datetime
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from embedding_backend.base.errors import InputError
from serving.logs.ids import IdFormat
from serving.logs.named import read_named
from serving.logs.named_outputs import OutputWriter, RowValues, read_outputs
from serving.protocol.named import NamedSignature, NamedTensor


def signature(*, batched=True, **inputs):
    tensors = (NamedTensor(name, kind, tuple(shape)) for name, (kind, *shape) in inputs.items())
    return NamedSignature(tuple(tensors), (), batched)


def requests(path, model, id_format=None):
    return [
        {name: array.tolist() for name, array in request.tensors.items()}
        for chunk in read_named(path, model, id_format)
        for request in chunk.requests
    ]


@pytest.fixture
def saved(tmp_path):
    def save(*rows, delimiter=","):
        with (tmp_path / "log.csv").open("w", newline="") as file:
            csv.writer(file, delimiter=delimiter).writerows(rows)
        return tmp_path / "log.csv"

    return save


@pytest.mark.parametrize(
    ("tensor", "cell", "expected"),
    [
        *(
            (("INT64", -1, -1), cell, [3, 0, 12])
            for cell in (
                *("3 0 12", "3|0|12", "3^0^12", "3, 0, 12", "[3,0,12]", "[ 3  0\n 12]"),
                *("(3, 0, 12)", "3.0 0.0 12.0", "[np.int64(3), np.int64(0), np.int64(12)]"),
            )
        ),
        (("INT64", -1, 3), "3,0,12", [3, 0, 12]),
        (("INT64", -1, -1), "(5,)", [5]),
        *((("INT64", -1, -1), cell, []) for cell in ("", "[]", "NA")),
        (("INT64", -1), "18446744073709551615", -1),
        (("INT64", -1), "9007199254740993", 9007199254740993),
        (("INT32", -1, 1), "[-7]", [-7]),
        (("UINT64", -1), "0xffffffffffffffff", (1 << 64) - 1),
        (("BOOL", -1, 3), "[ True False  True]", [True, False, True]),
        (("FP32", -1, 3), "[5.e-01 1. -inf]", [0.5, 1, -np.inf]),
        (("FP32", -1, 2), "True FALSE", [1, 0]),
        (("FP32", -1, 2), "0,5 1,25", [0.5, 1.25]),
        *(
            (("INT64", -1, *shape), cell, [[1, 2], [3, 4]])
            for shape in ((2, 2), (-1, 2))
            for cell in ("1 2 3 4", "[[1, 2], [3, 4]]", "[[1 2]\n [3 4]]")
        ),
        *((("BYTES", -1), text, text) for text in ("NA", "007", "", "['a']", "a, b|c")),
        (("BYTES", -1, -1), "New York|Zürich", ["New York", "Zürich"]),
        (("BYTES", -1, 2), """["it's" '[a], 0']""", ["it's", "[a], 0"]),
        (("BYTES", -1, 2), r'["\ud83d\ude00", "\u00fc"]', ["😀", "ü"]),
    ],
)
def test_a_cell_gives_its_values(saved, tensor, cell, expected):
    assert requests(saved(["X", "other"], [cell, 1]), signature(x=tensor)) == [{"x": [expected]}]


@pytest.mark.parametrize(
    ("tensor", "cell", "cause"),
    [
        (("INT64", -1, 3), "1 2", r"has 2 value\(s\), but the model takes the shape \[3\]; pad it"),
        (("INT64", -1, 3, 2), "[[1,2,3],[4,5,6]]", r"has the shape \[2, 3\]"),
        (("INT64", -1, -1), "[[1,2],[3,4]]", r"has the shape \[2, 2\]"),
        (("INT64", -1, -1, 2), "1 2 3", "has 3 value"),
        (("INT64", -1, -1, -1), "[[1,2],[3]]", "lists of one length"),
        (("INT64", -1, -1), "1,234", "has a comma"),
        (("FP32", -1, 2), "0,5", "may be one number or a list"),
        (("INT64", -1, 2), "1,234", "may be one number or a list"),
        (("INT64", -1, -1), "(5)", "is not an id"),
        (("INT64", -1, -1), "[1 2 ... 8 9]", "is not an id"),
        (("INT64", -1), "", "is missing"),
        (("INT64", -1), "1.5", "is not an id"),
        (("INT32", -1), "2147483648", "does not fit in INT32"),
        (("UINT64", -1), "-1", "does not fit in UINT64"),
        (("BOOL", -1), "2", "is not true"),
        (("BYTES", -1, -1), "[a, b]", "quoted strings"),
        (("BYTES", -1, -1), "[0, 0]", "quoted strings"),
        (("BYTES", -1, -1), "New York", "may be one string or several"),
        (("BYTES", -1), "Z\ufffdrich", "not UTF-8"),
    ],
)
def test_a_bad_cell_is_located(saved, tensor, cell, cause):
    with pytest.raises(InputError, match=f"line 2, column x: .*{cause}"):
        requests(saved(["x", "other"], [cell, 1]), signature(x=tensor))


@pytest.mark.parametrize("form", ["x_{}", "x{}", "x[{}]", "X.{}"])
@pytest.mark.parametrize("first", [0, 1])
def test_numbered_columns_are_read_by_number(saved, form, first):
    numbers = sorted(range(12), key=str)
    path = saved([form.format(first + n) for n in numbers], numbers)
    assert requests(path, signature(x=("INT64", -1, 12))) == [{"x": [list(range(12))]}]


def test_rows_of_unequal_length_are_never_padded_and_keep_their_numbers(saved):
    path = saved(["h_0", "h_1", "y"], [1, 2, 0], [3, "", 1], [5, 6, 1])
    (chunk,) = read_named(path, signature(h=("INT64", -1, -1)))
    found = [(r.tensors["h"].tolist(), r.rows.tolist()) for r in chunk.requests]
    assert found == [([[1, 2], [5, 6]], [0, 2]), ([[3]], [1])]
    assert chunk.labels.tolist() == [0, 1, 1]


def test_an_input_is_no_label_and_another_column_is_no_input(saved):
    (chunk,) = read_named(saved(["target"], [1]), signature(target=("INT64", -1)))
    assert chunk.labels is None
    with pytest.raises(InputError, match=r"line 1: .* lacks C1$"):
        requests(saved(["C10", "C11"], [1, 2]), signature(C1=("INT64", -1)))


def test_a_label_that_is_not_0_or_1_is_named(saved, caplog):
    (chunk,) = read_named(saved("ay", ["", "(0/1)"], ["x", 1]), signature(a=("BYTES", -1)))
    assert chunk.labels is None
    assert "line 2, column y: '(0/1)' is not 0 or 1" in caplog.text


def test_one_matrix_takes_the_columns_that_are_left_and_says_so(saved, caplog):
    caplog.set_level("INFO")
    path = saved(["", "user", "label", "age"], [0, 7, 1, "0,5"], delimiter=";")
    assert requests(path, signature(X=("FP32", -1, 2))) == [{"X": [[7, 0.5]]}]
    assert "reading it from user, age" in caplog.text
    with pytest.raises(InputError, match="X is one column of lists, or 3 columns X_0"):
        requests(path, signature(X=("FP32", -1, 3)))


def test_the_columns_that_are_left_go_by_number_if_they_have_one_stem(saved):
    path = saved(["I10", "I2"], [1, 2])
    assert requests(path, signature(x=("INT64", -1, 2))) == [{"x": [[2, 1]]}]


def test_hexadecimal_applies_to_integers_only(saved):
    model = signature(a=("INT64", -1), b=("FP32", -1))
    assert requests(saved("ab", [10, 10]), model, IdFormat.HEX) == [{"a": [16], "b": [10]}]


def test_each_line_is_a_request_to_an_unbatched_model(saved):
    model = signature(batched=False, v=("INT64", -1), o=("INT64", 2, -1), k=("INT64",))
    assert requests(saved("vok", ["4 5 6", "[[0, 1], [0, 2]]", 3], [7, "0 0", 1]), model) == [
        {"v": [4, 5, 6], "o": [[0, 1], [0, 2]], "k": 3},
        {"v": [7], "o": [[0], [0]], "k": 1},
    ]


def test_parquet_keeps_lists_text_and_large_ids(tmp_path):
    columns = {
        "ids": [[[1 << 62, 3]], [[-4, 5]]],
        "words": [["a b", "it's"], ["", "\\n"]],
        "town": [" null ", None],
        "raw": ["ü".encode(), b"b"],
    }
    pq.write_table(pa.table(columns), tmp_path / "log.parquet")
    text = ("BYTES", -1)
    model = signature(ids=("INT64", -1, 1, 2), words=(*text, -1), town=text, raw=text)
    assert requests(tmp_path / "log.parquet", model) == [
        columns | {"town": [" null ", ""], "raw": ["ü", "b"]}
    ]


def test_parquet_gives_empty_lists_of_lists_and_booleans_as_text_does(tmp_path):
    pq.write_table(pa.table({"h": [[[1, 2]], []], "x": [True, False]}), tmp_path / "log")
    model = signature(h=("INT64", -1, -1, 2), x=("FP32", -1))
    assert requests(tmp_path / "log", model) == [{"h": [[[1, 2]]], "x": [1]}, {"h": [[]], "x": [0]}]


@pytest.mark.parametrize("shape", [(), (-1,)])
@pytest.mark.parametrize("value", [7.0, True, datetime.datetime(2020, 1, 1)])
def test_parquet_values_with_several_spellings_are_no_strings(tmp_path, value, shape):
    pq.write_table(pa.table({"x": [value]}), tmp_path / "log")
    with pytest.raises(InputError, match="save the column as strings"):
        requests(tmp_path / "log", signature(x=("BYTES", -1, *shape)))


@pytest.mark.parametrize("kind", [pa.string(), pa.binary()])
def test_parquet_text_that_is_not_utf8_is_located(tmp_path, kind):
    path = tmp_path / "log.parquet"
    pq.write_table(pa.table({"town": pa.array([b"a", b"Z\xfcrich"]).view(kind)}), path)
    with pytest.raises(InputError, match=r"line 2, column town: .*rich.* is not UTF-8"):
        requests(path, signature(town=("BYTES", -1)))


def test_an_archive_has_an_array_for_each_input(tmp_path):
    path = tmp_path / "rows.npz"
    np.savez(path, a=[[1], [2], [3]], b=["x", "y", "z"], y=[0.2, 0.3, 0.4], junk=np.array([{}]))
    chunks = list(read_named(path, signature(a=("INT32", -1), b=("BYTES", -1)), rows=2))
    assert [c.requests[0].tensors["a"].tolist() for c in chunks] == [[1, 2], [3]]
    assert chunks[0].labels is None
    fixed = signature(batched=False, a=("INT64", 1, 1))
    assert requests(path, fixed) == [{"a": [[1]]}, {"a": [[2]]}, {"a": [[3]]}]
    for inputs, cause in (
        ({"c": ("INT64", -1)}, "no array for the input c; it has a, b"),
        ({"y": ("INT64", -1)}, "y: expected integers"),
        ({"junk": ("BYTES", -1)}, "not of objects"),
    ):
        with pytest.raises(InputError, match=cause):
            requests(path, signature(**inputs))
    with pytest.raises(InputError, match="holds arrays"):
        requests(path, fixed, IdFormat.HEX)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(InputError, match="damaged"):
        requests(path, fixed)


def test_another_column_never_stands_in_for_a_numbered_one(saved):
    path = saved(["x_0", "x_1", "hour"], [1, 2, 3])
    with pytest.raises(InputError, match="3 columns x_0"):
        requests(path, signature(x=("FP32", -1, 3)))


@pytest.mark.parametrize(
    ("datatype", "row", "id_format"),
    [("INT64", ["a3f0", "ff12"], IdFormat.HEX), ("BOOL", ["True", "False"], None)],
)
def test_a_row_of_values_is_not_taken_for_a_header(saved, datatype, row, id_format):
    model = signature(x=(datatype, -1, 2))
    with pytest.raises(InputError, match="expected a header"):
        requests(saved([1, 0], row, [0, 1]), model, id_format)
    assert requests(saved(["C1", "C2"], [0, 1]), model, id_format) == [{"x": [[0, 1]]}]


@pytest.mark.parametrize("cell", ["[0,5 1,25]", "[1,234 5]"])
def test_decimal_commas_in_brackets_do_not_double_a_list(saved, cell):
    with pytest.raises(InputError, match="both commas and spaces"):
        requests(saved(["x", "other"], [cell, 1], delimiter=";"), signature(x=("FP32", -1, -1)))


def test_text_is_a_row_even_if_it_reads_like_a_header_or_a_total(saved, tmp_path, caplog):
    words = ["shoes", "Query", "average", "total"]
    pq.write_table(pa.table({"query": words}), tmp_path / "log.parquet")
    for path in (saved(["query"], *([word] for word in words)), tmp_path / "log.parquet"):
        assert requests(path, signature(query=("BYTES", -1))) == [{"query": words}]
    assert "line 3 and any others like it are read as rows" in caplog.text
    joined = saved(["query", "n"], ["sum", 1], ["query", "n"], ["b", 2])
    assert requests(joined, signature(query=("BYTES", -1))) == [{"query": ["sum", "b"]}]


@pytest.mark.parametrize(
    "text",
    [
        ",a\n0,x\n,Total\n",
        "a,b\nx,y\n,Total\n",
        "a,b\nx,y\nTotal: 1,\n",
        "n,a\n1,x\n---,---\n",
        *(f"a\nx\n{line}\n" for line in (",,", ";", "=====", "(1 row)")),
    ],
)
def test_strings_that_may_be_a_total_or_a_dividing_line_are_named(tmp_path, caplog, text):
    (tmp_path / "log").write_text(text)
    (request,) = requests(tmp_path / "log", signature(a=("BYTES", -1)))
    assert len(request["a"]) == 2
    assert "line 3 and any others like it are read as rows" in caplog.text


def test_strings_that_are_taken_for_a_header_are_named(saved, caplog):
    assert requests(saved("ab", "cd"), signature(x=("BYTES", -1, 2))) == [{"x": [["c", "d"]]}]
    assert "the line with a, b is taken for the header" in caplog.text


def test_quotes_that_a_string_loses_are_named(saved, caplog):
    words = ['"red" shoes', 'a\t"b" c', "a\t", 'a\n"b" c', '5" nail']
    model = signature(a=("BYTES", -1))
    path = saved("ab", *([word, "x"] for word in words), delimiter="\t")
    assert requests(path, model) == [{"a": words}]
    assert not caplog.text
    path.write_text('a\tb\nü\tx\n"red" shoes\tx\n', encoding="utf-8")
    assert requests(path, model) == [{"a": ["ü", "red shoes"]}]
    assert "line 3: the quotes that start a cell are dropped" in caplog.text


@pytest.mark.parametrize("batched", [True, False])
def test_written_text_outputs_are_read_back(tmp_path, batched):
    model = NamedSignature((), (NamedTensor("town", "BYTES", (-1,)),), batched)
    towns = ["Total", "", "New York", "a|b", "town"]
    with (tmp_path / "out.csv").open("w") as file:
        OutputWriter(file, model).write({"town": RowValues.of(np.array(towns, object), 5)})
    assert read_outputs(tmp_path / "out.csv", model)["town"].values.tolist() == towns


def test_an_array_of_one_shared_row_stands_for_every_row(tmp_path):
    model = signature(user=("INT64", -1), item=("INT64", -1))
    np.savez(tmp_path / "call.npz", user=[7], item=[1, 2, 3])
    read = requests(tmp_path / "call.npz", replace(model, shared=("user",), rows_input="item"))
    assert read == [{"user": [7, 7, 7], "item": [1, 2, 3]}]
