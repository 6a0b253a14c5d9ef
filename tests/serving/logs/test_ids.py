"""`--ids`: one log gives the same ids however it is saved, and a doubtful default is said."""

import logging

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from embedding_backend.base.errors import InputError
from serving.logs.columns import LogColumns
from serving.logs.criteo import read_log
from serving.logs.for_model import read_for_model
from serving.logs.ids import IdFormat
from serving.logs.layout import DENSE_COLUMNS, ID_COLUMNS

# Each model's candidates, as its config would name them, and the id columns of its log.
OTHER_NAMES = tuple(f"t_cat_{n}" for n in range(26))
MODELS = {
    "trained": ([], ID_COLUMNS),
    "criteo names": ([LogColumns(ID_COLUMNS)], ID_COLUMNS),
    "criteo shape": ([LogColumns(OTHER_NAMES)], OTHER_NAMES),
    "any": ([LogColumns(("site", "app"))], ("site", "app")),
}
TYPES = {"int64": pa.int64(), "int32": pa.int32(), "float": pa.float64(), "string": pa.string()}
FORMS = ["csv", "pandas csv", *TYPES, "mixed"]


def save(path, model, form, values):
    names = MODELS[model][1]
    columns = [pa.array(values)] * len(names)
    if form == "pandas csv":
        columns = [pa.array([None if v is None else f"{v}.0" for v in values])] * len(names)
    elif form == "mixed":
        columns[0] = columns[0].cast(pa.string())
    elif form != "csv":
        columns = [column.cast(TYPES[form]) for column in columns]
    rest = {name: [1] * len(values) for name in ("label", *DENSE_COLUMNS)}
    table = pa.table(rest | dict(zip(names, columns, strict=True)))
    (pyarrow.csv.write_csv if "csv" in form else pq.write_table)(table, path)
    return path


@pytest.fixture
def first_bags(tmp_path, caplog):
    caplog.set_level(logging.INFO)

    def read(model, form, values, ids=None):
        path = save(tmp_path / "log", model, form, values)
        (log,) = read_for_model(path, MODELS[model][0], 13, ids and IdFormat(ids))
        sizes = np.ones(len(log), int) if log.lengths is None else log.lengths[:, 0]
        return [row[:size].tolist() for row, size in zip(log.ids, sizes, strict=True)]

    return read


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("model", MODELS)
def test_an_explicit_format_reads_every_form_alike(first_bags, caplog, model, form):
    empty = [] if model == "any" else [0]
    assert first_bags(model, form, [1230, None, 7], "hex") == [[0x1230], empty, [7]]
    assert "as hexadecimal (--ids hex)" in caplog.text
    empty = [0] if model == "trained" else []
    assert first_bags(model, form, [1230, None, -7], "decimal") == [[1230], empty, [-7]]
    assert "as decimal (--ids decimal)" in caplog.text
    assert "warning" not in caplog.text


@pytest.mark.parametrize(
    ("model", "form", "values", "key", "used", "doubt"),
    [
        ("trained", "csv", [1230], 0x1230, "hex", "such as 1230, have no letters"),
        ("trained", "string", [1230], 0x1230, "hex", "such as 1230, have no letters"),
        ("trained", "int64", [1230], 1230, "decimal", None),
        ("trained", "csv", ["1230", "68fd1e64"], 0x1230, "hex", None),
        ("trained", "csv", [7], 7, "hex", None),
        ("criteo shape", "csv", [1230], 1230, "decimal", None),
        ("criteo shape", "csv", ["68fd1e64"], 0x68FD1E64, "hex", None),
        ("any", "int64", [1230], 1230, "decimal", None),
        ("any", "csv", ["01020304"], 1020304, "decimal", "such as 01020304, are padded"),
    ],
)
def test_the_default_is_printed_and_doubted(
    first_bags, caplog, model, form, values, key, used, doubt
):
    assert first_bags(model, form, values)[0] == [key]
    assert caplog.text.count(f"(--ids {used})") == 1
    assert doubt in caplog.text if doubt else "warning" not in caplog.text


@pytest.mark.parametrize("model", ["trained", "any"])
def test_ids_have_64_bits_in_either_format(first_bags, model):
    expected = [[-1], [-(2**63)], [255]]
    assert first_bags(model, "csv", [str(2**64 - 1), str(-(2**63)), "0xFF"], "decimal") == expected
    assert first_bags(model, "csv", ["F" * 16, "8" + "0" * 15, "0xFF"], "hex") == expected


@pytest.mark.parametrize(
    ("model", "ids", "value", "cause"),
    [
        ("any", None, "1a2b3c4d", "give --ids hex"),
        ("trained", "decimal", "1a2b3c4d", "give --ids hex"),
        ("trained", None, "-5", "give --ids decimal"),
        ("trained", None, "1230.0", "give --ids decimal"),
        ("any", "hex", "1" * 17, "give --ids decimal"),
        ("trained", "decimal", str(2**64), "does not fit in 64 bits"),
        ("any", None, "1;2", "separated by spaces or"),
    ],
)
def test_an_id_in_another_format_is_refused_with_the_fix(first_bags, model, ids, value, cause):
    with pytest.raises(InputError, match=rf"line 3, column (C1|site): .*{cause}"):
        first_bags(model, "csv", ["7", value], ids)


def test_read_log_takes_the_format_by_name(tmp_path):
    path = save(tmp_path / "log", "trained", "csv", [1230])
    assert read_log(path, id_format="decimal").ids.tolist() == [[1230] * 26]
    with pytest.raises(InputError, match="id_format"):
        read_log(path, id_format="octal")


def test_negative_int32_ids_get_a_warning_where_the_option_would_change_them(first_bags, caplog):
    first_bags("trained", "int32", [5, 6])
    assert first_bags("trained", "int32", [5, -1], "decimal") == [[5], [-1]]
    assert "warning" not in caplog.text
    assert first_bags("trained", "int32", [5, -1]) == [[5], [0xFFFFFFFF]]
    assert caplog.text.count("negative int32 ids") == 1
