"""A port that was chosen for a server is not given to another program before it listens."""

import socket

import pytest

from serving.protocol.settings import Settings
from serving.supervisor.ports import LOOPBACK, free_ports, private_port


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
