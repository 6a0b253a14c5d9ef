"""What is particular to a server: plain tritonclient, batching, metrics, its start and end."""

import hashlib
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

from serving import Client, ServerError
from serving.protocol.metrics_page import lookup_totals
from serving.supervisor.ports import free_ports
from tests.support.dlrm import Dlrm, shared_call
from tests.support.plain import plain_infer
from tests.support.servers import ctrserve, eventually, port_flags, serve

pytestmark = pytest.mark.server

DLRM, SHARING = Dlrm(), Dlrm(seed=1)
SHARING.spec = replace(SHARING.spec, shared_features=("user", "history"), shared_dense=True)


def digest(repository):
    files = sorted(path for path in repository.rglob("*") if path.is_file())
    return [(path, hashlib.sha256(path.read_bytes()).digest()) for path in files]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository with spaces")
    DLRM.publish(folder, "model")
    return folder


@pytest.fixture(scope="module")
def server(repository):
    repository = shutil.copytree(repository, repository.with_name("with sharing"))
    SHARING.publish(repository, "sharing")
    before = digest(repository)
    with serve(repository, "--cache", "2%", "--device", "cpu") as running:
        yield running
    assert digest(repository) == before, "serving wrote to the repository"


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_plain_tritonclient_gets_torchs_scores(server, protocol):
    dense, ids, lengths = DLRM.request(np.random.default_rng(0), 3, ragged=True)
    reply = plain_infer(server, protocol, "model", dense=dense, ids=ids, lengths=lengths)
    np.testing.assert_allclose(reply.as_numpy("score"), DLRM.scores(dense, ids, lengths), atol=1e-6)
    assert reply.as_numpy("delta").tolist() == [[0]] * 3


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_plain_tritonclient_pads_a_shared_call(server, protocol):
    rng = np.random.default_rng(5)
    (dense, ids, _), (_, own, _), shared = shared_call(SHARING, rng, 3)
    tensors = {"ids": own, "shared_dense": shared["shared_dense"].reshape(3, 1)}
    padded = np.append(shared["shared_ids"], [0, 0]).reshape(3, 2)
    reply = plain_infer(server, protocol, "sharing", **tensors, shared_ids=padded)
    np.testing.assert_allclose(reply.as_numpy("score"), SHARING.scores(dense, ids), atol=2e-6)
    with pytest.raises(InferenceServerException, match=r"4 values once, padded to shape \[3, 2\]"):
        plain_infer(server, protocol, "sharing", **tensors, shared_ids=ids[:, :4].copy())


def test_predict_matches_a_logs_columns_to_the_features(server, tmp_path):
    (tmp_path / "log.csv").write_text("tags,x1,history,x2,item,x3,user\n1 2,0.5,7|8|9,1,4,2,-1\n")
    done = ctrserve("predict", tmp_path / "log.csv", "--model", "model", "--url", server.http)
    expected = DLRM.scores(np.array([[0.5, 1, 2]]), [[-1, 4, 7, 8, 9, 1, 2]])
    assert float(done.stdout.split()[1]) == pytest.approx(expected[0, 0], abs=1e-6)


def bad_requests():
    dense, ids, lengths = DLRM.request(np.random.default_rng(1), 4, ragged=True)
    good = {"dense": dense, "ids": ids, "lengths": lengths}

    return [
        ({**good, "lengths": -np.ones_like(lengths)}, "lengths: row 0 has the negative length -1"),
        ({"dense": dense, "lengths": lengths}, "ids"),
        ({"ids": ids, "lengths": lengths}, "dense"),
        ({**good, "ids": np.zeros((4, 4097), np.int64)}, "over the limit of 4096"),
        ({"dense": np.zeros((8193, 3), np.float32), "ids": np.zeros((8193, 7), np.int64)}, "8192"),
    ]


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_bad_requests_are_invalid_arguments_that_name_the_cause(server, protocol):
    for tensors, message in bad_requests():
        with pytest.raises(InferenceServerException, match=message) as refusal:
            plain_infer(server, protocol, "model", **tensors)
        assert refusal.value.status() in ("400", "StatusCode.INVALID_ARGUMENT")


def test_requests_are_joined_and_a_bad_one_fails_alone(server):
    rng = np.random.default_rng(2)
    requests = [DLRM.request(rng, 1 + n % 5, ragged=True, longest=1 + n % 7) for n in range(200)]
    bad = bad_requests()[0][0]

    def send(number):
        if number % 4:
            return client.predict(*requests[number])
        with pytest.raises(ServerError, match="negative length") as refusal:
            client.predict(**bad)
        return refusal.value.status

    with tritonclient.grpc.InferenceServerClient(server.grpc) as plain:

        def batches():
            return plain.get_inference_statistics("model").model_stats[0].execution_count

        before = batches()
        with Client(server.grpc, "model") as client, ThreadPoolExecutor(32) as threads:
            results = list(threads.map(send, range(len(requests))))
        assert batches() - before < len(requests)
    for number, (request, result) in enumerate(zip(requests, results, strict=True)):
        if number % 4:
            np.testing.assert_allclose(result, DLRM.scores(*request), atol=1e-6)
        else:
            assert result == "INVALID_ARGUMENT"


def test_unknown_ids_and_hits_are_counted(server):
    rng = np.random.default_rng(3)
    request, flood = DLRM.request(rng, 64), rng.integers(1 << 40, 1 << 62, (8192, 7))
    with Client(server.grpc, "model") as client:
        client.predict(*request)
        for _ in range(3):
            client.predict(np.zeros((8192, 3)), flood)
    eventually(lambda: lookup_totals(server.metrics, "model")["unknown"] >= 3 * flood.size)
    assert lookup_totals(server.metrics, "model")["hits"] > 0


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_the_client_names_an_absent_model_or_server(server, protocol):
    absent = Client(server.url(protocol), "absent", protocol)
    with absent, pytest.raises(ServerError, match="absent"):
        absent.predict([[0, 0, 0]], [[0] * 7])
    closed = Client(f"127.0.0.1:{free_ports(1)[0]}", "model", protocol)
    with closed, pytest.raises(ServerError) as refusal:
        closed.predict([[0, 0, 0]], [[0] * 7])
    assert refusal.value.status == "UNAVAILABLE"


def test_ctrl_c_leaves_nothing_behind_and_a_saved_hot_set_warms_the_next_run(repository, tmp_path):
    flags = ("--cache", "5%", "--set", f"hot_sets={tmp_path}")
    request = DLRM.request(np.random.default_rng(4), 10)
    with serve(repository, *flags) as running, Client(running.http, "model", "http") as client:
        for _ in range(5):
            client.predict(*request)
        children = psutil.Process(running.process.pid).children(recursive=True)
        mapped = {Path(m.path) for child in children for m in child.memory_maps()}
        regions = [path for path in mapped if path.parent == Path("/dev/shm")]
        assert len(children) >= 2
        assert regions
        assert not any("torch" in path.parts for path in mapped)
    assert running.process.returncode == 0
    assert not [c for c in children if c.is_running() and c.status() != psutil.STATUS_ZOMBIE]
    assert not [path for path in regions if path.exists()]

    with serve(repository, *flags) as running, Client(running.grpc, "model") as client:
        client.predict(*request)
        eventually(lambda: lookup_totals(running.metrics, "model")["hits"])
        assert lookup_totals(running.metrics, "model")["misses"] == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--cache", "lots"], "--cache must be bytes"),
        (["--set", "evicton=lru"], "did you mean eviction?"),
        (["--set", "eviction=fifo"], "eviction must be one of"),
        (["--device", "tpu"], "device must be"),
    ],
)
def test_a_bad_setting_is_one_clear_error(repository, flags, message):
    done = ctrserve("serve", repository, *port_flags(free_ports(3)), *flags, check=False)
    assert done.returncode == 1
    assert message in done.stderr.splitlines()[-1]


def test_a_port_in_use_is_named(repository):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ports = [taken.getsockname()[1], *free_ports(2)]
        done = ctrserve("serve", repository, *port_flags(ports), check=False)
    assert f"port {ports[0]} (--http-port): Address already in use" in done.stderr
