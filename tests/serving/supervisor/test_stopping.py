"""A stopping server answers what it took, and gives the rest only errors that callers retry."""

import contextlib
import http.client
import itertools
import json
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import psutil
import pytest

from serving import Client, ServerError
from serving.protocol import heartbeat
from serving.protocol.metrics_page import samples
from serving.protocol.signature import json_inputs
from serving.supervisor.drain import Drain
from serving.supervisor.ports import free_ports
from serving.supervisor.server import DRAIN_SECONDS
from tests.support.dlrm import Dlrm
from tests.support.faulty import fault, make_faulty
from tests.support.servers import eventually, serve
from tests.support.text_graphs import publish_graph

pytestmark = pytest.mark.server

MODEL = Dlrm()
REQUEST = MODEL.request(np.random.default_rng(0), 4)
SCORES = MODEL.scores(*REQUEST)
PROTOCOLS = ("grpc", "http")


def queued(server):
    return sum(s.value for s in samples(server.scrape(), "nv_inference_pending_request_count"))


def ended_in_time(server):
    status = server.process.wait(2 * DRAIN_SECONDS)
    return status == 0 and "unfinished" not in server.log.read_text()


def test_running_and_queued_requests_get_their_scores(tmp_path):
    version = MODEL.publish(tmp_path / "repo", "ads")
    make_faulty(version, tmp_path)
    config = version.with_name("config.pbtxt")
    text = config.read_text().replace("8192", "4")  # Each request is then a batch of its own.
    config.write_text(text.replace("{ }", "{ default_queue_policy { } }"))  # None is shed.

    def ask(protocol):
        with Client(server.url(protocol), "ads", protocol, retries=0) as client:
            return client.predict(*REQUEST)

    with serve(tmp_path / "repo") as server, ThreadPoolExecutor(40) as pool:
        with fault(tmp_path, "slow"):
            with fault(tmp_path, "shut"):
                replies = [pool.submit(ask, protocol) for protocol in PROTOCOLS * 20]
                eventually(lambda: queued(server) == len(replies) - 1)
                triton = psutil.Process(server.backends()[0].ppid())
                triton.suspend()  # On a starved machine, its metrics page is slow too.
                server.process.terminate()
                time.sleep(3)
                triton.resume()
                with pytest.raises(subprocess.TimeoutExpired):
                    server.process.wait(1.5)
            for reply in replies:
                np.testing.assert_allclose(reply.result(), SCORES, atol=1e-5)
        assert ended_in_time(server)


@pytest.mark.parametrize("lasts", [False, True])
def test_a_batch_is_given_up_only_for_a_fault_that_lasts(tmp_path, monkeypatch, caplog, lasts):
    readings, read = itertools.count(), heartbeat.backends

    def as_after_a_pause(*arguments):
        is_old = lasts or next(readings) % 2 == 1
        return [replace(b, fault="has been frozen" if is_old else None) for b in read(*arguments)]

    monkeypatch.setattr(heartbeat, "backends", as_after_a_pause)
    (closed_port,) = free_ports(1)
    with contextlib.closing(heartbeat.Heartbeat(tmp_path, "ads", 1)) as beating, beating:
        Drain(tmp_path, 30, closed_port, (), {"ads": [1]}).run(30 if lasts else 1.5)
    assert ("unfinished" in caplog.text) != lasts


def test_busy_and_idle_callers_neither_delay_a_stop_nor_get_a_final_error(tmp_path):
    MODEL.publish(tmp_path / "repo", "ads")
    answered = threading.Semaphore(0)

    def keep_asking(protocol):
        with Client(server.url(protocol), "ads", protocol, retries=0) as client:
            client.predict(*REQUEST)
            answered.release()
            while True:
                try:
                    np.testing.assert_allclose(client.predict(*REQUEST), SCORES, atol=1e-5)
                except ServerError as error:
                    return error.status

    with (
        serve(tmp_path / "repo", "--host=localhost") as server,
        Client(server.http, "ads", "http") as idle,
        ThreadPoolExecutor(8) as pool,
    ):
        idle.predict(*REQUEST)
        endings = [pool.submit(keep_asking, protocol) for protocol in PROTOCOLS * 4]
        assert all(answered.acquire(timeout=60) for _ in endings)
        server.process.terminate()
        assert ended_in_time(server)
        assert [ending.result() for ending in endings] == ["UNAVAILABLE"] * 8


def test_a_caller_that_is_slow_to_read_gets_its_whole_reply(tmp_path):
    graph = "g (int64[b, l] ids) => (float[b, l, 4] rows) { rows = Gather(table, ids) }"
    publish_graph(graph, tmp_path / "repo", "rows")
    ids = np.ones((256, 4096), np.int64)
    request = {"inputs": json_inputs({"ids": ids}), "parameters": {"binary_data_output": True}}
    with serve(tmp_path / "repo") as server:
        with contextlib.closing(http.client.HTTPConnection(server.http, timeout=60)) as connection:
            connection.connect()
            connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
            connection.request("POST", "/v2/models/rows/infer", json.dumps(request))
            reply = connection.getresponse()
            server.process.terminate()
            time.sleep(2)
            # While Triton is held up, as on a busy machine, the caller empties its socket.
            triton = server.backends()[0].parent()
            triton.suspend()
            threading.Timer(0.12, triton.resume).start()
            assert len(reply.read()) > 16 * ids.size
        assert ended_in_time(server)
