"""What the generator sends to a named model, and which replies it accepts."""

from dataclasses import replace

import numpy as np
import pytest
from google.protobuf.json_format import MessageToDict
from tritonclient.utils import serialize_byte_tensor

from embedding_backend.base.errors import InputError
from loadtests.generator import named_traffic
from loadtests.generator.replies import InferenceReply, WrongReply
from loadtests.generator.targets import open_target
from loadtests.generator.wire import as_bytes
from loadtests.generator.workload import Workload
from serving.repository.config import parse_config
from tests.support import small_graphs as graphs


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    repository = tmp_path_factory.mktemp("named") / "repo"
    graphs.LOOKALIKE.publish(repository, "m")
    graphs.LOOKALIKE.publish(repository, "ranking", shared=["ids", "lengths"])
    graphs.FLAT.publish(repository, "flat")
    graphs.WORDS.publish(repository, "words")

    def opened(model="m", **options):
        config = parse_config((repository / model / "config.pbtxt").read_text())
        config = MessageToDict(config, preserving_proto_field_name=True)
        return open_target(config, Workload("127.0.0.1:1", model, **options))

    return opened


def test_the_example_is_repeated_to_any_number_of_rows(target):
    tensors = target().open_traffic(0, 1)(300, 0)
    assert (tensors["lengths"].shape, tensors["lengths"].dtype) == ((300, 1), np.int32)
    assert len(tensors["ids"]) == len(tensors["dense"]) == 300


def test_a_model_with_shared_inputs_gets_shared_calls_within_its_limit(target):
    tensors = target("ranking").open_traffic(0, 1)(300, 0)
    assert {name: len(a) for name, a in tensors.items()} == {"ids": 1, "lengths": 1, "dense": 300}
    with pytest.raises(InputError, match="takes at most 8192 rows"):
        target("ranking", rows="9000")


def test_every_row_of_a_log_is_sent_whole_and_unpadded(target, tmp_path):
    rows = graphs.lookalike_rows(30)
    log = graphs.write_lookalike_log(tmp_path / "log.csv", rows)
    traffic = target(log=str(log)).open_traffic(1, 2)

    def as_rows(tensors):
        pairs = zip(tensors["ids"].tolist(), tensors["dense"].tolist(), strict=True)
        return {(tuple(ids), tuple(dense)) for ids, dense in pairs}

    sent = set().union(*(as_rows(traffic(3, 0)) for _ in range(100)))
    assert sent == set().union(*map(as_rows, rows))


def test_an_unbatched_models_requests_go_in_turn(target, tmp_path):
    (tmp_path / "log.csv").write_text("values,ends\n1 2 3,2\n4,0\n")
    traffic = target("flat", log=str(tmp_path / "log.csv")).open_traffic(1, 2)
    assert [traffic(500, 0)["values"].tolist() for _ in range(3)] == [[4], [1, 2, 3], [4]]


def test_text_is_sent_as_tritons_own_client_sends_it(target, tmp_path):
    words = np.array([[["Zürich", ""], ["a\nb", "日本"]], [["NA", "NA"], [" ", "Zürich"]]])
    np.savez(tmp_path / "log.npz", words=words)
    sent = target("words", log=str(tmp_path / "log.npz")).open_traffic(0, 1)(3, 0)["words"]
    assert sent.shape == (3, 2, 2)
    assert as_bytes(sent) == serialize_byte_tensor(words[[0, 1, 0]].astype(object)).item()


def test_long_strings_count_towards_the_memory_limit(target, tmp_path, monkeypatch):
    monkeypatch.setattr(named_traffic, "LOG_BYTES", 1 << 20)
    words = np.array([f"{n:0500}" for n in range(20_000)]).reshape(-1, 1, 2)
    np.savez(tmp_path / "log.npz", words=words)
    assert 1000 < len(target("words", log=str(tmp_path / "log.npz")).open_traffic(0, 1)) < 5000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"repository": "repo"}, "cannot be made up"),
        ({"unknown": 0.1}, "cannot be made up"),
        ({"rows": "9000"}, "at most 8192 rows"),
        ({"model": "flat", "rows": "5"}, "is unbatched"),
    ],
)
def test_options_that_cannot_apply_are_refused(target, options, message):
    with pytest.raises(InputError, match=message):
        target(**options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"request_id": "8"}, "another request"),
        ({"output": "other"}, "expected delta, embeddings, score"),
        ({"datatype": "INT32"}, "expected score FP32"),
        ({"shape": (1, 2)}, "shape"),
        ({"data": b""}, "shape"),
        ({"data": np.float32([0.5, np.nan]).tobytes()}, "NaN"),
    ],
)
def test_a_wrong_reply_is_caught_but_a_logit_is_not(target, change, message):
    model, tensors = target(), {"ids": np.zeros((2, 3))}
    reply = [
        InferenceReply("7", name, "FP32", (2, width), np.full(2 * width, -5, np.float32).tobytes())
        for name, width in (("score", 1), ("embeddings", 4), ("delta", 3))
    ]
    assert model.check(tensors, "7", reply) == (2, 0)
    with pytest.raises(WrongReply, match=message):
        model.check(tensors, "7", [replace(reply[0], **change), *reply[1:]])
