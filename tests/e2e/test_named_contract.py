"""One contract for every way of calling a named model: in process, over gRPC and over HTTP."""

import contextlib
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from embedding_backend import InputError
from serving import Client, Engine, ServerError
from serving.protocol.settings import MAX_ROWS
from tests.support.dlrm import Dlrm
from tests.support.plain import plain_infer
from tests.support.ranker import SHARED, Ranker
from tests.support.servers import eventually, serve
from tests.support.text_graphs import TABLE, publish_graph

ODD_NAME = 'a "b" \\ é:0/%s'
# It is unbatched, since it has a scalar.
EVERY_TYPE = """
g (int64[n] ids, float16[n] half, bool[n] flag, double scale, string[n] text)
    => (double total, float16[n] half_out, bool[n] flag_out, string[n] text_out) {
    rows = Gather(table, ids)
    wide = Cast<to = 11>(rows)
    sum = ReduceSum<keepdims = 0>(wide)
    total = Mul(sum, scale)
    half_out = Identity(half)
    flag_out = Not(flag)
    text_out = Identity(text)
}
"""


@pytest.fixture(scope="module")
def ranker(tmp_path_factory):
    """Its repository also has `types`, `packed`, and the same graph in other ways."""
    ranker = Ranker(tmp_path_factory.mktemp("named"))
    repository = ranker.version.parents[1]
    for name, options in {"alone": {"unbatched": True}, "ranking": {"shared": SHARED}}.items():
        other = Ranker(tmp_path_factory.mktemp(name), **options)
        shutil.move(other.version.parent, repository / name)
    publish_graph(EVERY_TYPE, repository, "types", {"text": ODD_NAME})
    Dlrm().publish(repository, "packed")
    return ranker


@pytest.fixture(scope="module")
def server(ranker):
    with serve(ranker.version.parents[1], "--cache=10%", "--threads=1") as running:
        yield running


@pytest.fixture(
    params=["engine", *(pytest.param(p, marks=pytest.mark.server) for p in ("grpc", "http"))]
)
def opened(request, ranker):
    """A function from a model's name to something with `infer`."""
    with contextlib.ExitStack() as stack:
        if request.param == "engine":
            yield lambda name: Engine.load(ranker.version.parents[1] / name, cache="10%")
        else:
            url = request.getfixturevalue("server").url(request.param)
            yield lambda name: stack.enter_context(Client(url, name, request.param))


@pytest.mark.parametrize("name", ["ranker", "alone", "ranking"])
def test_any_size_and_length_gives_the_graphs_outputs(opened, ranker, name):
    model = opened(name)
    for rows, length in [(1, 1), (5, 7), (3, 0), (MAX_ROWS + 5, 40)]:
        request = ranker.request(rows, length)
        ranker.check(model.infer(request), request)
    request = ranker.request(2)
    ranker.check(model.infer({key: array.tolist() for key, array in request.items()}), request)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"user": None}, r"user: missing; this model takes user INT64 \[-1\]"),
        ({"usr": [1, 2, 3]}, "usr: this model has no such input; did you mean user?"),
        ({"user": [1.5, 2, 3]}, "user: expected integers"),
        ({"user": [1, 2]}, "history: it has 3 rows, but user has 2"),
        ({"price": np.ones((3, 5))}, r"price: expected shape \[-1, 2\]"),
        ({"history": [[1], [1 << 31], [2]]}, "history: row 1, column 0 is 2147483648, which INT32"),
        ({"price": [[0, 0], [0, 0], [0, np.nan]]}, "price: row 2, column 1 is nan"),
        (
            {"hour": [[0], [24], [99]]},
            "hour: row 1 has no score; the model fails in GatherElements",
        ),
    ],
)
def test_bad_input_is_named(opened, ranker, change, message):
    request = {key: v for key, v in (ranker.request(3) | change).items() if v is not None}
    with pytest.raises((InputError, ServerError), match=message) as refusal:
        opened("ranker").infer(request)
    assert getattr(refusal.value, "status", "INVALID_ARGUMENT") == "INVALID_ARGUMENT"


@pytest.mark.parametrize("count", [0, 2])
def test_every_type_a_scalar_and_an_odd_name_pass_through(opened, count):
    values = {"ids": [1, 2], "half": [0.5, 2], "flag": [True, False], ODD_NAME: ["é\0", ""]}
    request = {name: own[:count] for name, own in values.items()}
    outputs = opened("types").infer(request | {"scale": 2})
    assert [output.dtype for output in outputs.values()] == [float, np.float16, bool, object]
    assert {name: output.tolist() for name, output in outputs.items()} == {
        "total": 2 * TABLE[1 : 1 + count].sum(),
        "half_out": request["half"],
        "flag_out": [False, True][:count],
        "text_out": request[ODD_NAME],
    }


@pytest.mark.server
def test_an_infinite_output_stays_out_of_the_sum_of_scores(server):
    request = {"ids": [1], "half": [0], "flag": [True], ODD_NAME: [""]}
    with Client(server.grpc, "types") as client:
        assert client.infer(request | {"scale": np.inf})["total"] == np.inf
        client.infer(request | {"scale": 1e6})
    eventually(lambda: 1e6 < server.metric("score_sum", "types") < np.inf)


def test_infer_works_on_a_packed_model_and_predict_only_there(opened):
    dense, ids, _ = Dlrm().request(np.random.default_rng(0), 3)
    outputs = opened("packed").infer({"dense": dense, "ids": ids})
    assert list(outputs) == ["score"]
    np.testing.assert_allclose(outputs["score"], Dlrm().scores(dense, ids), atol=1e-5)
    with pytest.raises(InputError, match="call `infer`"):
        opened("ranker").predict(dense, ids)


@pytest.mark.server
def test_mixed_requests_are_each_scored_as_if_alone(server, ranker):
    def ask(number):
        request = ranker.request(1 + number % 4, 1 + number % 3, number)
        if number % 7:
            ranker.check(client.infer(request), request)
            return
        with pytest.raises(ServerError, match="hour: row 0 has no score"):
            client.infer(request | {"hour": request["hour"] + 24})

    with Client(server.grpc, "ranker", version=1) as client, ThreadPoolExecutor(16) as pool:
        list(pool.map(ask, range(300)))
    eventually(lambda: server.metric("score_count", "ranker") > 0)
    with Client(server.grpc, "ranker", version=2, retries=0) as absent, pytest.raises(ServerError):
        absent.infer(ranker.request(1))


@pytest.mark.server
@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_the_wire_has_tritons_shapes_and_our_output_moves_aside(server, ranker, protocol):
    request = ranker.request(3)
    wire = request | {"user": request["user"][:, None]}
    reply = plain_infer(server, protocol, "ranker", **wire)
    shapes = [reply.as_numpy(name).shape for name in ("click", "delta", "delta_")]
    assert shapes == [(3, 1), (3, 4), (3, 1)]
    reply = plain_infer(server, protocol, "alone", **request)
    assert [reply.as_numpy(name).shape for name in ("click", "delta_")] == [(3,), (1,)]
    with pytest.raises(InferenceServerException, match=r"over the limit of 4096 \(max_ids"):
        plain_infer(server, protocol, "ranker", **wire | {"history": np.ones((3, 4097), np.int32)})


def test_a_shared_call_of_any_size_gives_the_outputs_of_its_repeated_rows(opened, ranker):
    model = opened("ranking")
    for rows, length in [(1, 1), (5, 7), (3, 0), (MAX_ROWS + 1, 40), (2 * MAX_ROWS + 9, 2)]:
        call = ranker.shared_call(rows, length)
        ranker.check(model.infer(call), call)
    partly = ranker.request(4) | {"hour": np.array([[5]])}
    ranker.check(model.infer(partly), partly)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"history": [[1], [2]]}, "history: it has 2 rows, but user has 3; give it one row, or"),
        ({"price": [[0, 0]]}, "price: it has 1 rows, but user has 3; only history, hour may be"),
        ({"history": [1, 2, 3]}, r"history: expected shape \[-1, -1\]"),
        ({"hour": [[24]]}, "hour: row 0 has no score; the model fails in GatherElements"),
        ({"price": [[0, 0], [0, 0], [0, np.nan]]}, "price: row 2, column 1 is nan"),
    ],
)
def test_a_bad_shared_call_is_named(opened, ranker, change, message):
    with pytest.raises((InputError, ServerError), match=message):
        opened("ranking").infer(ranker.shared_call(3) | change)


@pytest.mark.server
@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_a_shared_input_travels_as_one_row_within_limits(server, ranker, protocol):
    def send(request):
        wire = request | {"user": request["user"][:, None]}
        return plain_infer(server, protocol, "ranking", **wire)

    for request in (ranker.shared_call(3), ranker.request(3)):
        reply = send(request)
        click, delta, ours = (reply.as_numpy(name) for name in ("click", "delta", "delta_"))
        ranker.check({"click": click[:, 0], "delta": delta}, request)
        assert ours.shape == (3, 1)
    for request, message in [
        (ranker.shared_call(MAX_ROWS + 1), "user: it has 8193 rows, over the limit of 8192"),
        (ranker.shared_call(2, 4097), "history: each row has 4097 values, over the limit"),
        (ranker.request(0), "user: the request has no rows"),
    ]:
        with pytest.raises(InferenceServerException, match=message):
            send(request)
