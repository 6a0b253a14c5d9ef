"""What the generator sends, and when."""

import argparse

import numpy as np
import pytest

from embedding_backend.base.errors import InputError
from loadtests.generator.replies import InferenceReply, WrongReply, check_reply
from loadtests.generator.schedule import Schedule, arrivals
from loadtests.generator.targets import open_target
from loadtests.generator.workload import Workload, add_workload_options
from serving.logs.criteo import read_log
from serving.protocol.signature import Signature
from serving.training.synthetic import write_synthetic_log
from tests.support.dlrm import Dlrm


def config(dense, features):
    inputs = {"dense": ("FP32", dense), "ids": ("INT64", -1), "lengths": ("INT32", features)}
    return {
        "max_batch_size": 8192,
        "input": [
            {"name": n, "data_type": f"TYPE_{t}", "dims": [d]} for n, (t, d) in inputs.items()
        ],
        "output": [{"name": "score", "data_type": "TYPE_FP32", "dims": [1]}],
    }


SMALL, CRITEO = config(3, 4), config(13, 26)


def traffic(model=SMALL, worker=0, **options):
    workload = Workload("127.0.0.1:1", "m", **options)
    return open_target(model, workload).open_traffic(worker, 2)


def hottest(ids, count):
    values, counts = np.unique(ids, return_counts=True)
    return set(values[np.argsort(-counts)[:count]].tolist())


@pytest.mark.parametrize("unknown", [0.0, 0.3])
def test_ids_are_the_models_own_but_for_the_unknown_share(tmp_path, unknown):
    twin = Dlrm().twin
    twin.write(tmp_path / "m/1")
    tensors = traffic(repository=str(tmp_path), unknown=unknown, drift=0.5)(2000, 1e9)
    assert tensors.keys() == {"ids", "dense"}
    assert tensors["ids"].shape == (2000, 7)
    absent = [
        twin.row(f.table, key) is None for _, f, bag in twin.bags(tensors["ids"]) for key in bag
    ]
    assert np.mean(absent) == pytest.approx(unknown, rel=0.05)
    few = traffic(repository=str(tmp_path), ids=10, skew=0.0)(2000, 0)["ids"]
    assert len(set(few[:, 0])) == 10
    with pytest.raises(InputError, match="has 4 features, but the server's m has 26"):
        traffic(CRITEO, repository=str(tmp_path))


@pytest.mark.parametrize("skew", [0.0, 0.8, 1.0, 1.05, 1.5])
def test_popularity_follows_zipf(skew):
    ids = traffic(ids=100, skew=skew)(100_000, 0)["ids"]
    seen = np.sort(np.bincount(ids.ravel()))[::-1] / ids.size
    expected = np.arange(1, 101) ** -skew
    np.testing.assert_allclose(seen, expected / expected.sum(), rtol=0.2)


def test_a_table_of_any_size_needs_no_memory():
    ids = traffic(ids=1 << 48, skew=0.0, drift=1.0)(1000, 2e9)["ids"]
    assert 0 <= ids.min() < 1 << 47 < ids.max() < 1 << 48


@pytest.mark.parametrize(("drift", "kept"), [(0.0, 1.0), (0.25, 0.75), (1.0, 0.0)])
def test_drift_replaces_its_share_of_hot_ids_in_a_minute_on_every_worker(drift, kept):
    before = hottest(traffic(drift=drift)(100_000, 1.8e9)["ids"], 100)
    after = hottest(traffic(drift=drift, worker=1)(100_000, 1.8e9 + 60)["ids"], 100)
    assert len(before & after) / 100 == pytest.approx(kept, abs=0.08)


def test_small_requests_are_not_repeated():
    source = traffic()
    assert len({source(3, 0)["dense"].tobytes() for _ in range(300)}) == 300


@pytest.mark.parametrize(
    ("flags", "key"), [([], 0x1230), (["--ids", "hex"], 0x1230), (["--ids", "decimal"], 1230)]
)
def test_ids_says_how_a_log_is_read(tmp_path, flags, key):
    (tmp_path / "log").write_text(",".join(["1"] * 14 + ["1230"] * 26))
    parser = argparse.ArgumentParser()
    add_workload_options(parser)
    options = parser.parse_args(["--model", "m", "--log", str(tmp_path / "log"), *flags])
    workload = Workload.from_options("127.0.0.1:1", options)
    source = open_target(CRITEO, workload).open_traffic(0, 1)
    assert source(1, 0)["ids"].tolist() == [[key] * 26]


def test_a_log_is_replayed_in_order_from_each_workers_place(tmp_path):
    write_synthetic_log(tmp_path / "log", 10, seed=0)
    log, source = read_log(tmp_path / "log"), traffic(CRITEO, 1, log=str(tmp_path / "log"))
    for rows in ([5, 6, 7], [8, 9, 0, 1]):
        tensors = source(len(rows), 0)
        np.testing.assert_array_equal(tensors["ids"], log.ids[rows])
        np.testing.assert_array_equal(tensors["dense"], log.dense[rows])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"rows": rows}, "--rows must be like") for rows in ("0", "7-3", "x", "1-", "-1")),
        ({"rows": "1-9000"}, "at most 8192 rows"),
        ({"log": "log", "unknown": 0.1}, "--log is sent as it is"),
        ({"id_format": "hex"}, "--ids hex says how a log writes its ids"),
        ({"log": "log"}, "the model takes 3 values"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(InputError, match=message):
        traffic(**options)


@pytest.mark.parametrize(
    ("shape", "fifths"),
    [
        ("constant", [1] * 5),
        ("ramp", [0.1, 0.3, 0.5, 0.7, 0.9]),
        ("spike", [0.2, 0.2, 1, 0.2, 0.2]),
    ],
)
def test_arrivals_follow_the_shape(shape, fifths):
    times = np.array(list(arrivals(Schedule(2000, 10, 50, shape), np.random.default_rng(0))))
    assert len(times) == round(4000 * sum(fifths))
    np.testing.assert_allclose(np.histogram(times, 5, (0, 10))[0] / 4000, fifths, atol=0.04)
    gaps = np.diff(times[(times > 4) & (times < 6)])
    assert gaps.min() >= 0
    assert gaps.std() / gaps.mean() == pytest.approx(1, abs=0.1)  # Poisson, not a metronome


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"request_id": "8"}, "another request"),
        ({"output": "delta"}, "expected score FP32"),
        ({"datatype": "INT32"}, "expected score FP32"),
        ({"shape": (1, 2)}, "shape"),
        ({"data": b""}, "shape"),
        ({"data": np.float32([0.5, np.nan]).tobytes()}, "NaN"),
        ({"data": np.float32([0.5, 1.5]).tobytes()}, "outside 0 to 1"),
    ],
)
def test_a_wrong_reply_is_caught(change, message):
    right = vars(InferenceReply("7", "score", "FP32", (2, 1), np.float32([0, 1]).tobytes()))
    check_reply(Signature.from_config(SMALL), InferenceReply(**right), "7", 2)
    with pytest.raises(WrongReply, match=message):
        check_reply(Signature.from_config(SMALL), InferenceReply(**right | change), "7", 2)
