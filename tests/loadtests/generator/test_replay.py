"""The replay of logs to a packed model."""

import gzip
import logging

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from embedding_backend.base.errors import InputError
from loadtests.generator import replay
from loadtests.generator.workload import Workload
from serving.logs.columns import LogColumns
from serving.logs.criteo import Log, read_log
from serving.protocol.packed import packed_signature
from serving.training.synthetic import write_synthetic_log

COLUMNS = LogColumns(("user", "history"), ("price",))
TEXT = "History,price,label,user\n11 12 13,0.5,1,10\n,1.5,0,20\n31,2.5,0,\n"


def traffic(log, columns=COLUMNS, start_share=0, **options):
    signature = packed_signature(
        dense_features=len(columns.dense),
        features=len(columns.features),
        shared_features=0,
        shared_dense=False,
        output="score",
        output_width=1,
    )
    workload = Workload("127.0.0.1:1", "m", log=str(log), **options)
    source = replay.Replay(workload, signature, columns.as_parameter(), start_share)
    return lambda rows: {name: array.tolist() for name, array in source(rows, 0).items()}


@pytest.mark.parametrize("name", ["log.csv", "log.csv.gz", "log.parquet"])
def test_bags_are_sent_by_the_models_names_and_padded_only_to_the_request(tmp_path, name):
    (tmp_path / "log.csv").write_text(TEXT)
    (tmp_path / "log.csv.gz").write_bytes(gzip.compress(TEXT.encode()))
    table = {"history": [[11, 12, 13], [], [31]], "price": [0.5, 1.5, 2.5], "user": [10, 20, None]}
    pq.write_table(pa.table(table), tmp_path / "log.parquet")
    take = traffic(tmp_path / name, start_share=0.5)
    assert take(2) == {"ids": [[20], [31]], "lengths": [[1, 0], [0, 1]], "dense": [[1.5], [2.5]]}
    assert take(4)["ids"] == [[10, 11, 12, 13], [20, 0, 0, 0], [31, 0, 0, 0], [10, 11, 12, 13]]


def test_a_model_with_no_dense_values_gets_none_and_ids_may_be_hexadecimal(tmp_path):
    (tmp_path / "log.csv").write_text("item,label\n1f,1\n,0\n")
    take = traffic(tmp_path / "log.csv", LogColumns(("item",)), id_format="hex")
    assert take(1) == {"ids": [[31]], "lengths": [[1]]}
    assert take(1) == {"ids": [[0]], "lengths": [[0]]}


def test_an_endless_log_is_read_up_to_the_limit_and_looped(monkeypatch, caplog):
    def chunks(*_):
        for first in range(0, 1 << 40, 1000):
            ids = np.zeros((1000, 500), np.int64)  # 4 MB, nearly all of it padding
            ids[:, 0] = first + np.arange(1000)
            yield Log(None, np.zeros((1000, 1), np.float32), ids, np.int32([[1, 0]] * 1000))

    monkeypatch.setattr(replay, "read_for_model", chunks)
    monkeypatch.setattr(replay, "LOG_BYTES", 70_000)  # A row takes 24 bytes.
    with caplog.at_level(logging.INFO):
        take = traffic("endless", start_share=0.5)
    assert np.ravel(take(4000)["ids"]).tolist() == [n % 3000 for n in range(1500, 5500)]
    assert "Only the log's start is replayed" in caplog.text


def test_criteos_log_goes_by_position_to_a_model_with_other_names(tmp_path, caplog):
    write_synthetic_log(tmp_path / "log", 5, seed=0)
    columns = LogColumns(("user", "history"), tuple("abcdefghijklm"))
    assert traffic(tmp_path / "log", columns)(5)["ids"] == read_log(tmp_path / "log").ids.tolist()
    assert "sent by position" in caplog.text
    (tmp_path / "log").write_text("user,price\n1,2\n")
    with pytest.raises(InputError, match="lacks history"):
        traffic(tmp_path / "log", columns)
