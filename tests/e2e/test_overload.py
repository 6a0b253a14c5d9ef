"""One server with default settings, under too many requests, bad ones and forbidden ones."""

import collections
import contextlib
import http.client
import json
import queue
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import tritonclient.grpc
from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

from embedding_backend.base.errors import InputError
from serving import Client, ServerError
from serving.protocol.settings import MAX_ROWS
from tests.support.dlrm import Dlrm
from tests.support.faulty import fault, make_faulty
from tests.support.servers import eventually, serve

pytestmark = pytest.mark.server

MODEL = Dlrm()
REQUEST = MODEL.request(np.random.default_rng(0), 3, ragged=True)
SCORES = MODEL.scores(*REQUEST)
TYPES = {"FP32": "f4", "FP64": "f8", "INT64": "i8", "INT32": "i4", "UINT8": "u1", "BYTES": "u1"}
SPOILS = ("values", "reshape", "name", "type", "shape", "size", "drop", "twice")
GOOD = list(zip(("dense", "ids", "lengths"), ("FP32", "INT64", "INT32"), REQUEST, strict=True))


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    """repo/ads sheds load, and repo/own has a very short queue of its own."""
    folder = tmp_path_factory.mktemp("requests")
    make_faulty(MODEL.publish(folder / "repo", "ads"), folder)
    config = shutil.copytree(folder / "repo/ads", folder / "repo/own") / "config.pbtxt"
    own = "dynamic_batching { default_queue_policy { max_queue_size: 1 } }"
    config.write_text(config.read_text().replace("dynamic_batching { }", own))
    return folder


@pytest.fixture(scope="module")
def server(gate):
    with serve(gate / "repo") as running:
        yield running
        assert not re.search("restarting|unloading", log := running.log.read_text()), log


@pytest.fixture(scope="module")
def plain(server):
    with tritonclient.grpc.InferenceServerClient(server.grpc) as client:
        yield client


def send_many(plain, model, count, copies=1, **options):
    """A queue that gets each request's error, or None."""
    replies = queue.Queue()
    inputs = [
        tritonclient.grpc.InferInput(name, array.shape, kind).set_data_from_numpy(array)
        for name, kind, one in GOOD
        for array in [np.tile(one, (copies, 1))]
    ]
    for _ in range(count):
        plain.async_infer(model, inputs, lambda result, error: replies.put(error), **options)
    return replies


def over_http(server, route, body=None, headers=None):
    with contextlib.closing(http.client.HTTPConnection(server.http, timeout=60)) as link:
        link.request("GET" if body is None else "POST", route, body, headers or {})
        reply = link.getresponse()
        return reply.status, reply.read()


def test_requests_whose_callers_have_left_are_not_scored(server, plain, gate):
    before = server.metric("abandoned_requests_total", "ads")
    with fault(gate, "shut"):
        held = send_many(plain, "ads", 1)
        eventually((gate / "reached").exists)
        left = send_many(plain, "ads", 20, client_timeout=0.5)
        waiting = send_many(plain, "ads", 3)
        statuses = {left.get(timeout=60).status() for _ in range(20)}
        assert statuses == {"StatusCode.DEADLINE_EXCEEDED"}
        plain.is_server_live()  # This follows the cancellations down the same connection.
    assert [replies.get(timeout=60) for replies in (held, *[waiting] * 3)] == [None] * 4
    assert server.metric("abandoned_requests_total", "ads") == before + 20


def test_a_burst_is_answered_and_lasting_overload_is_shed(server, plain, gate):
    """Triton's own limits would delay bursts, so the default must set none."""
    batching = plain.get_model_config("ads").config.dynamic_batching
    assert not batching.HasField("default_queue_policy")
    burst = send_many(plain, "ads", 400)
    assert [burst.get(timeout=60) for _ in range(400)] == [None] * 400

    with fault(gate, "slow"):  # 20 ms a request, and so 8 s of work
        replies = send_many(plain, "ads", 400, copies=MAX_ROWS // 8 // len(SCORES))
        errors = [replies.get(timeout=60) for _ in range(400)]
    assert None in errors
    assert {error.status() for error in errors if error} == {"StatusCode.UNAVAILABLE"}
    (shed,) = re.findall(
        r'^ctrserve_shed_requests_total{model="ads".* (\d+)', server.scrape(), re.M
    )
    assert int(shed) == sum(map(bool, errors))
    with Client(server.grpc, "ads", retries=0) as client:
        np.testing.assert_allclose(client.predict(*REQUEST), SCORES, atol=1e-5)


def test_a_lack_of_memory_fails_its_batch_and_is_no_fault(server, gate):
    backends = server.backends()
    with Client(server.grpc, "ads", retries=0) as client:
        with fault(gate, "raise", "CUDA out of memory. Tried to allocate 2.00 GiB"):
            for _ in range(5):
                with pytest.raises(ServerError, match="the batch ran out of memory") as refusal:
                    client.predict(*REQUEST)
                assert refusal.value.status == "UNAVAILABLE"
        eventually(lambda: server.metric("out_of_memory_batches_total", "ads") == 5)
        np.testing.assert_allclose(client.predict(*REQUEST), SCORES, atol=1e-5)
    assert server.backends() == backends


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_the_client_retries_a_refusal_a_bounded_number_of_times(
    server, plain, gate, protocol, monkeypatch
):
    pauses = []

    def refused(client):
        pauses.clear()
        try:
            client.predict(*REQUEST)
        except ServerError as error:
            return error.status == "UNAVAILABLE"

    client = Client(server.url(protocol), "own", protocol, retries=2, timeout=0.5)
    with client, fault(gate, "shut"), monkeypatch.context() as patch:
        with pytest.raises(ServerError) as late:
            client.predict(*REQUEST)
        assert late.value.status == "DEADLINE_EXCEEDED"
        patch.setattr("serving.connection.random.uniform", lambda *_: pauses.append(1) or 0)
        eventually(lambda: send_many(plain, "own", 5) and refused(client))
        assert len(pauses) == 2
    with Client(server.url(protocol), "own", protocol, retries=20) as client:
        np.testing.assert_allclose(client.predict(*REQUEST), SCORES, atol=1e-5)


def test_the_client_splits_an_oversized_batch(server):
    copies = MAX_ROWS // len(SCORES) + 2
    dense, ids, lengths = (np.tile(array, (copies, 1)) for array in REQUEST)
    with Client(server.http, "ads", "http") as client:
        scores = client.predict(dense, ids, lengths)
        np.testing.assert_allclose(scores, np.tile(SCORES, (copies, 1)), atol=1e-5)
        with pytest.raises(InputError, match="dense: its shape is"):
            client.predict(dense[1:], ids, lengths)
        dense[MAX_ROWS + 1, 0] = np.inf
        with pytest.raises(ServerError, match=rf"row 1, .* \(counting from row {MAX_ROWS}\)"):
            client.predict(dense, ids, lengths)


@st.composite
def spoiled_tensors(draw):
    """A good request's tensors as (name, type, shape, bytes), with one to three things changed."""
    tensors = [[name, kind, list(array.shape), array.tobytes()] for name, kind, array in GOOD]
    sizes = st.sampled_from([-1, 0, 1, 3, 4, 7, 4097, 8193, 1 << 31, 1 << 62])
    for _ in range(draw(st.integers(1, 3))):
        tensor = draw(st.sampled_from(tensors))
        size = len(tensor[3])
        match draw(st.sampled_from(SPOILS)):
            case "values":
                tensor[3] = draw(st.binary(min_size=size, max_size=size))
            case "reshape":
                tensor[2] = draw(st.lists(st.integers(0, 5), min_size=1, max_size=3))
                tensor[3] = np.ones(tensor[2], TYPES[tensor[1]]).tobytes()
            case "name":
                tensor[0] = draw(st.sampled_from(["", "ids", "dense", "score"]) | st.text())
            case "type":
                tensor[1] = draw(st.sampled_from(sorted(TYPES)))
            case "shape":
                tensor[2] = draw(st.lists(sizes, max_size=3))
            case "size":
                tensor[3] = (tensor[3] * 2)[: draw(st.integers(0, 2 * size))]
            case "drop" if len(tensors) > 1:
                tensors.remove(tensor)
            case "twice":
                tensors.append(list(tensor))
    return tensors


def test_generated_bad_requests_never_fail_a_good_one(server):
    seen = collections.Counter()

    def bad_over_grpc(tensors):
        request = service_pb2.ModelInferRequest(model_name="ads")
        for name, kind, shape, data in tensors:
            request.inputs.add(name=name, datatype=kind, shape=shape)
            request.raw_input_contents.append(data)
        try:
            stub.ModelInfer(request, timeout=60)
        except grpc.RpcError as error:
            return error.code().name
        return "OK"

    def bad_over_http(tensors, cut):
        inputs = [
            {"name": n, "datatype": k, "shape": s, "parameters": {"binary_data_size": len(data)}}
            for n, k, s, data in tensors
        ]
        header = json.dumps({"inputs": inputs}).encode()[:cut]
        body = header + b"".join(tensor[3] for tensor in tensors)
        length = {"Inference-Header-Content-Length": len(header)}
        return over_http(server, "/v2/models/ads/infer", body, length)[0]

    @settings(max_examples=250, deadline=None, derandomize=True, database=None)
    @given(spoiled_tensors(), st.none() | st.none() | st.integers(0, 200))
    def mixed(tensors, cut):
        good = [pool.submit(client.predict, *REQUEST) for _ in range(2)]
        bad = [pool.submit(bad_over_grpc, tensors), pool.submit(bad_over_http, tensors, cut)]
        good.append(pool.submit(client.predict, *REQUEST))
        seen.update(reply.result() for reply in bad)
        for reply in good:
            np.testing.assert_allclose(reply.result(), SCORES, atol=1e-5)

    backends = server.backends()
    with (
        grpc.insecure_channel(server.grpc) as channel,
        Client(server.grpc, "ads", retries=0) as client,
        ThreadPoolExecutor(5) as pool,
    ):
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        mixed()
    assert min(seen["INVALID_ARGUMENT"], seen[400]) > 100
    assert server.backends() == backends


def test_the_admin_apis_are_closed_and_the_rest_is_open(server, plain):
    for route, body in [
        ("repository/index", "{}"),
        ("repository/models/ads/unload", "{}"),
        ("systemsharedmemory/status", None),
        ("logging", None),
        ("trace/setting", None),
    ]:
        assert over_http(server, f"/v2/{route}", body)[0] == 403, route
    for call in (
        plain.get_model_repository_index,
        lambda: plain.unload_model("ads"),
        plain.get_system_shared_memory_status,
        plain.get_log_settings,
        plain.get_trace_settings,
    ):
        with pytest.raises(InferenceServerException, match="restricted"):
            call()
    for route in ("", "/models/ads", "/models/ads/config", "/models/ads/stats"):
        assert over_http(server, f"/v2{route}")[0] == 200, route
    assert "other machines" not in server.log.read_text()
