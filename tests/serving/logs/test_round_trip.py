"""Random rows come back as they were written, wherever the reader's batches end."""

import csv
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from embedding_backend.base.errors import InputError
from serving.logs import delimited, parquet, text
from serving.logs.cells import split_at
from serving.logs.columns import LogColumns
from serving.logs.for_model import read_for_model
from serving.logs.named import read_named
from serving.protocol.named import NamedSignature, NamedTensor

SIGNATURE = NamedSignature(
    (
        NamedTensor("user", "INT64", (-1,)),
        NamedTensor("seen", "INT64", (-1, -1)),
        NamedTensor("price", "FP64", (-1,)),
        NamedTensor("query", "BYTES", (-1,)),
        NamedTensor("tags", "BYTES", (-1, -1)),
    ),
    (),
    batched=True,
)
LIST_FORMS = [str, *(lambda ids, mark=mark: mark.join(map(str, ids)) for mark in " |^,")]


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", 700)
    monkeypatch.setattr(delimited, "_FIRST_LINES", 5)
    monkeypatch.setattr(parquet, "BATCH_ROWS", 7)


def random_rows(seed):
    rng = random.Random(seed)

    def word():
        return "".join(rng.choices("ab07 ,;\t|^[]'\"\\\nü東😀", k=rng.randrange(6)))

    def key():
        return rng.choice([1, -1]) * (10_000 + rng.getrandbits(62))

    return [
        {
            "user": key(),
            "seen": [key() for _ in range(rng.randrange(4))],
            "price": rng.random(),
            "query": word(),
            "tags": [word() for _ in range(rng.randrange(3))],
        }
        for _ in range(40)
    ]


def write(path, rows, seed):
    if seed % 6 == 5:
        pq.write_table(pa.Table.from_pylist(rows), path)
        return
    as_ids, as_words = LIST_FORMS[seed % 6], json.dumps if seed % 2 else str
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter=",\t;|"[seed % 4])
        writer.writeheader()
        writer.writerows(r | {"seen": as_ids(r["seen"]), "tags": as_words(r["tags"])} for r in rows)


@pytest.mark.parametrize("seed", range(24))
def test_rows_come_back(tmp_path, seed):
    rows, path = random_rows(seed), tmp_path / "log"
    write(path, rows, seed)
    found = {
        number: {name: array.tolist()[place] for name, array in request.tensors.items()}
        for chunk in read_named(path, SIGNATURE, rows=5)
        for request in chunk.requests
        for place, number in enumerate(request.rows.tolist())
    }
    assert found == dict(enumerate(rows))
    packed = [
        ids[: sizes.sum()].tolist()
        for chunk in read_for_model(path, [LogColumns(("seen", "user"))], 0)
        for ids, sizes in zip(chunk.ids, chunk.lengths, strict=True)
    ]
    assert packed == [[*row["seen"], row["user"]] for row in rows]


@pytest.mark.parametrize("seed", range(5))
def test_an_error_names_its_line_after_cells_of_several_lines(tmp_path, seed):
    rows, path = random_rows(seed), tmp_path / "log"
    rows[-1]["price"] = "free"
    write(path, rows, seed)
    last = path.read_bytes().count(b"\n")
    with pytest.raises(InputError, match=f"line {last}, column price: 'free'"):
        list(read_named(path, SIGNATURE))


def test_splitting_agrees_with_python():
    rng = random.Random(0)
    for _ in range(200):
        cells = ["".join(rng.choices("1ü |", k=rng.randrange(5))) for _ in range(rng.randrange(6))]
        pieces, sizes = split_at(pa.array(["skipped", *cells])[1:], " |")
        expected = [cell.replace("|", " ").split() for cell in cells]
        assert pieces.to_pylist() == [piece for each in expected for piece in each]
        assert sizes.tolist() == list(map(len, expected))


def test_spaces_are_part_of_a_string_unless_the_header_has_them_too(tmp_path, caplog):
    signature = NamedSignature((NamedTensor("query", "BYTES", (-1,)),), (), batched=True)
    for content, expected in (("n,query\n1, a\n", " a"), ("n, query\n1, a\n", "a")):
        (tmp_path / "log").write_text(content)
        (chunk,) = read_named(tmp_path / "log", signature)
        assert chunk.requests[0].tensors["query"].tolist() == [expected]
    (warning,) = caplog.messages
    assert "line 2, column query: ' a' and any others like it keep the spaces" in warning
