"""Where a server listens, and that no other program is given its ports before it does."""

import socket

import numpy as np
import pytest

from embedding_backend import InputError
from serving import Client
from serving.protocol.settings import Settings
from serving.supervisor.ports import LOOPBACK, free_ports, private_port, with_numeric_host
from tests.support.dlrm import Dlrm
from tests.support.servers import serve


def any_port():
    with socket.create_server((LOOPBACK, 0)) as listener:
        return listener.getsockname()[1]


def test_free_ports_are_kept_from_other_searches_but_can_be_listened_on():
    ports = free_ports(20)
    assert len(set(ports)) == 20
    assert not {any_port() for _ in range(4000)} & set(ports)
    for port in ports:
        socket.create_server((LOOPBACK, port)).close()


def test_the_private_port_stays_reserved_once_time_wait_is_over(monkeypatch):
    monkeypatch.setattr("serving.supervisor.ports.free_ports", lambda _count: [any_port()])
    with private_port(Settings()) as port:
        with socket.socket() as other, pytest.raises(OSError, match="in use"):
            other.bind((LOOPBACK, port))
        socket.create_server((LOOPBACK, port)).close()  # as Triton does


@pytest.mark.parametrize(
    ("host", "address"), [("localhost", LOOPBACK), ("[::1]", "::1"), ("0", "0.0.0.0"), ("::", "::")]
)
def test_a_host_becomes_an_address(host, address):
    assert with_numeric_host(Settings(host=host)).host == address


@pytest.mark.parametrize("host", ["", "a" * 64])
def test_a_host_that_cannot_be_one_is_refused(host):
    with pytest.raises(InputError, match="neither an address nor a known name"):
        with_numeric_host(Settings(host=host))


@pytest.mark.server
@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="this machine has no IPv6")
def test_a_server_listens_on_ipv6(tmp_path):
    model = Dlrm()
    request = model.request(np.random.default_rng(0), 2)
    model.publish(tmp_path / "repo", "ads")
    with serve(tmp_path / "repo", "--host=::1") as server:
        for protocol in ("http", "grpc"):
            url = server.url(protocol).replace(LOOPBACK, "[::1]")
            assert url in server.log.read_text()
            with Client(url, "ads", protocol) as client:
                scores = client.predict(*request)
            np.testing.assert_allclose(scores, model.scores(*request), atol=1e-5)
