"""What is particular to each framework's files."""

import struct

import numpy as np
import pytest

from embedding_backend.base.errors import InputError
from embedding_backend.formats.admission import with_min_count
from embedding_backend.formats.registry import read_tables
from tests.support import writers
from tests.support.writers import as_dict, contents, paddle_line, random_rows, read

IDS, ROWS = random_rows()
TABLE = as_dict(IDS, ROWS)


def tallies(source):
    return [(rule.kept, rule.seen) for rule in source.rules]


def test_a_hugectr_collection_has_several_tables_and_unsigned_keys(tmp_path):
    keys = np.uint32([1, 2**32 - 1])
    writers.hugectr_collection(tmp_path, keys, ROWS[:2], more=[(keys[:1], ROWS[:1, :2])])
    assert read(tmp_path) == {
        "table0": as_dict([1, 2**32 - 1], ROWS[:2]),
        "table1": as_dict([1], ROWS[:1, :2]),
    }


@pytest.mark.parametrize(
    ("at", "value", "cause"),
    [
        (0, struct.pack("<i", 2**31 - 1), "meta_data is truncated or damaged"),
        (20, struct.pack("<i", 3), "dump all of them"),
        (24, struct.pack("<Q", 1 << 60), "weight0 is truncated or damaged"),
    ],
)
def test_hugectr_metadata_is_checked_against_the_files(tmp_path, at, value, cause):
    writers.hugectr_collection(tmp_path, IDS, ROWS)
    with (tmp_path / "embedding_collection_0/meta_data").open("r+b") as file:
        file.seek(at)
        file.write(value)
    with pytest.raises(InputError, match=cause):
        read_tables(tmp_path)


def write_pair(folder, kind, keys, rows):
    """Write a table in a format whose files do not record their keys' type."""
    if kind == "uint32":
        writers.hugectr_model(folder, keys, rows)
    else:
        keys.tofile(folder / "wdl0_mht_1of1_rank0_size1-keys")
        rows.tofile(folder / "wdl0_mht_1of1_rank0_size1-values")


@pytest.mark.parametrize("narrow", ["uint32", "int32"])
@pytest.mark.parametrize("count", [6, 7])
def test_32_bit_keys_are_not_read_in_pairs(tmp_path, narrow, count):
    keys = np.arange(10, 10 + count, dtype=narrow)
    write_pair(tmp_path, narrow, keys, ROWS[:count])
    for options in ({}, {"dim": ROWS.shape[1]}):
        with pytest.raises(InputError, match="--option key_dtype"):
            read(tmp_path, **options)
    assert read(tmp_path, key_dtype=narrow) == {"wdl0": as_dict(keys, ROWS[:count])}


@pytest.mark.parametrize(
    "keys", [[5], [1, 2, 3], [-5, -6, -7], [1 << 32 | 7, 1 << 32 | 8, 2 << 32 | 9], IDS[-3:]]
)
def test_64_bit_keys_are_read_and_that_is_said(tmp_path, caplog, keys):
    rows = np.ones((len(keys), 4), np.float32)
    writers.hugectr_model(tmp_path, np.array(keys, np.int64), rows)
    with caplog.at_level("INFO"):
        assert read(tmp_path) == {"wdl0": as_dict(keys, rows)}
    assert "keys are read as int64" in caplog.text


def test_a_real_table_with_32_bit_keys(reference_data):
    path = reference_data / "awkward/hps-uint32-keys/items.model"
    with pytest.raises(InputError, match="key_dtype=uint32 for 6 rows 4 wide"):
        read(path)
    assert read(path, key_dtype="uint32")["items"][10] == [0, 1, 2, 3]


def test_two_snapshots_of_a_table_are_not_merged(tmp_path):
    writers.hugectr_model(tmp_path, IDS, ROWS)
    (tmp_path / "wdl0_sparse_500.model").rename(tmp_path / "wdl0_sparse_100.model")
    writers.hugectr_model(tmp_path, IDS, ROWS + 1)
    with pytest.raises(InputError, match="2 saves of table 'wdl0'"):
        read(tmp_path)
    assert read(tmp_path / "wdl0_sparse_100.model") == {"wdl0": TABLE}


@pytest.mark.parametrize(("keys", "values"), [("int32", "float16"), ("uint32", "float64")])
def test_sok_reads_its_types_from_the_header(tmp_path, keys, values):
    writers.sok(tmp_path, IDS.astype(keys)[4:], ROWS.astype(values)[4:])
    assert read(tmp_path) == {"emb_0": as_dict(IDS.astype(keys)[4:], ROWS.astype(values)[4:])}


def test_tfra_files_take_types_and_leave_out_slots_and_unfinished_files(tmp_path):
    for name in ("emb", "emb_Adam_m", "emb_other"):
        np.int32([-3, 4]).tofile(tmp_path / f"{name}_mht_1of1_rank0_size1-keys")
        np.float16([[1, 2], [3, 4]]).tofile(tmp_path / f"{name}_mht_1of1_rank0_size1-values")
    (tmp_path / "new_mht_1of1_rank0_size1-keys.tmp").touch()
    types, table = {"key_dtype": "int32", "value_dtype": "float16"}, {-3: [1, 2], 4: [3, 4]}
    assert read(tmp_path, **types) == {"emb": table, "emb_other": table}
    assert read(tmp_path, tables="emb_Adam_m", **types) == {"emb_Adam_m": table}


@pytest.mark.parametrize("name", ["model", "model.index", "model.data-00000-of-00001"])
def test_a_tensorflow_checkpoint_goes_by_any_of_its_names(tmp_path, name):
    writers.tfra_tf2(tmp_path, IDS, ROWS)
    assert read(tmp_path / name) == {"emb": TABLE}


def test_a_tensorflow_tensor_is_checked_against_its_checksum(tmp_path):
    writers.tfra_tf2(tmp_path, IDS, ROWS)
    path = tmp_path / "model.data-00000-of-00001"
    path.write_bytes(path.read_bytes().replace(ROWS[3].tobytes(), ROWS[4].tobytes()))
    with pytest.raises(InputError, match=r"00001 is damaged: .* fails its checksum"):
        read(tmp_path)


def test_several_tensorflow_checkpoints_need_a_choice(tmp_path):
    for step in (1, 2):
        writers.tf_checkpoint(tmp_path / f"ckpt-{step}", {"a-keys": IDS, "a-values": ROWS})
    with pytest.raises(InputError, match="several checkpoints; name one"):
        read(tmp_path, "deeprec")


def test_deeprec_carries_frequencies_and_counts_its_filtered_ids(tmp_path):
    writers.deeprec(tmp_path, IDS, ROWS, 3)
    source = with_min_count(*read_tables(tmp_path), 3)
    rows, counts = contents(source)
    assert counts == {key: key % 7 for key in TABLE if key % 7 >= 3}
    assert rows == {key: TABLE[key] for key in counts}
    assert tallies(source) == [(40, 46), (len(counts), 40)]


def test_min_count_is_refused_where_no_counts_were_recorded(tmp_path):
    tensors = {"a-keys": IDS, "a-values": ROWS, "a-freqs": IDS[:0]}
    writers.tf_checkpoint(tmp_path / "model", tensors)
    with pytest.raises(InputError, match=r"--min-count needs .* records none for table 'a'"):
        contents(with_min_count(*read_tables(tmp_path), 2))


@pytest.fixture
def paddle(tmp_path):
    """Reads three rows whose scores are 0.5, 1.4 and 12."""
    text = paddle_line(-5, [1, 2, 3], show=5, click=0, long=False)
    text += paddle_line(8, [4, 5, 6], show=5, click=1) + paddle_line(
        9, [7, 8, 9], show=30, click=10
    )

    def run(change=str, **options):
        (tmp_path / "part-000-00000").write_text(change(text))
        options = {"accessor": "sparse", "embedx_dim": 2, "rule": "adagrad"} | options
        (source,) = read_tables(tmp_path, None, {k: v for k, v in options.items() if v is not None})
        return *contents(source), tallies(source)

    return run


def test_paddle_serves_a_short_row_with_zeros_for_embedx(paddle):
    rows = {-5: [1, 0, 0], 8: [4, 5, 6], 9: [7, 8, 9]}
    assert paddle() == (rows, {-5: 5, 8: 5, 9: 30}, [(2, 3)])
    assert paddle(accessor="ctr")[0] == {
        -5: [5, 0, 1, 0, 0],
        8: [5, 1, 4, 5, 6],
        9: [30, 10, 7, 8, 9],
    }


def test_paddle_admits_by_show_and_click(paddle):
    rows, _, kept = paddle(min_score=1, embedx_threshold=10)
    assert (rows, kept) == ({8: [4, 0, 0], 9: [7, 8, 9]}, [(2, 3), (1, 2)])
    assert list(paddle(min_score=6, nonclk_coeff=1, click_coeff=2)[0]) == [8, 9]


def test_paddle_takes_a_second_rule_for_embedx(paddle):
    rows = paddle(embedx_dim=3, embedx_rule="naive")[0]
    assert rows[8] == [4, 5, 6, 9]


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        (str, {"rule": None}, "do not record their layout. Give --option accessor="),
        (str, {"accessor": "double"}, "accessor must be one of ctr, sparse"),
        (str, {"embedx_dim": "8.0"}, "embedx_dim must be a whole number"),
        (str, {"min_score": "nan"}, "min_score must be a number"),
        (str, {"embedx_dim": 8}, "line 2: it has 11 values.*rule=adagrad embedx_dim=2"),
        (lambda _: "", {}, "every shard is empty"),
        (str, {"shards": 2}, "has 1 shards, but --option shards says 2"),
        (lambda text: text.replace("\n8 ", "\n8e0 "), {}, "line 2: '8e0' is not an unsigned"),
        (lambda text: text.replace(" 30 ", " 3,0 "), {}, "line 3: '3,0' is not a number"),
    ],
)
def test_paddle_refusals(paddle, change, options, cause):
    with pytest.raises(InputError, match=cause):
        paddle(change, **options)


def test_ids_that_only_look_sharded_can_be_vouched_for(tmp_path):
    _, options = writers.paddle(tmp_path, np.arange(40) * 10, ROWS)
    with pytest.raises(InputError, match=r"shard 1 is missing.*--option shards=1"):
        read(tmp_path, **options)
    assert len(read(tmp_path, shards=1, **options)["000"]) == 40


def test_old_paddle_drops_rows_that_were_not_admitted(tmp_path):
    writers.paddle_old(tmp_path, IDS, ROWS, 2, admitted=lambda key: int(key % 3 > 0))
    (source,) = read_tables(tmp_path)
    rows, counts = contents(source)
    assert rows == {key: row for key, row in TABLE.items() if key % 3}
    assert counts == {key: key % 7 for key in rows}
    assert tallies(source) == [(len(rows), 40)]


def test_old_paddle_without_counters_and_with_param_second(tmp_path):
    (tmp_path / "e.block0.txt").write_text("7\t0.1,1,2\n8\t0.1,3,4\n")
    (tmp_path / "e.block0.meta").write_text("row_names=LearningRate,Param\nrow_dims=1,2\n")
    assert read(tmp_path) == {"e": {7: [1, 2], 8: [3, 4]}}


def test_mindspore_drops_erased_keys(tmp_path):
    (tmp_path / "a.ckpt").write_bytes(writers.ms_map("m", IDS[:3], ROWS[:3], [0, 2, 1]))
    assert read(tmp_path) == {"m": as_dict(IDS[[0, 2]], ROWS[[0, 2]])}


def test_mindspore_checks_its_trailer(tmp_path):
    data = writers.with_crc(writers.ms_map("m", IDS, ROWS))
    (tmp_path / "a.ckpt").write_bytes(data.replace(ROWS[3].tobytes(), ROWS[4].tobytes()))
    with pytest.raises(InputError, match=r"a\.ckpt is damaged: it fails its checksum"):
        read(tmp_path)


def test_a_mindspore_table_with_another_name_must_be_named(tmp_path):
    (tmp_path / "a.ckpt").write_bytes(writers.ms_dense("wide_w", ROWS))
    with pytest.raises(InputError, match="one of wide_w, give --option tables=NAME"):
        read(tmp_path)
    assert read(tmp_path, tables="wide_w") == {"wide_w": as_dict(range(40), ROWS)}


def test_files_of_two_frameworks_need_from(tmp_path):
    writers.sok(tmp_path, IDS, ROWS)
    writers.tfra_files(tmp_path, IDS, ROWS + 1)
    with pytest.raises(InputError, match="has sok and tfra files; choose one with --from"):
        read(tmp_path)
    assert read(tmp_path, "sok") == {"emb_0": TABLE}
