"""Whether Triton still answers new connections. Out of descriptors, it runs on with dead ports."""

import contextlib
import socket
import ssl
import threading
from collections.abc import Callable
from http.client import HTTPConnection, HTTPException

from serving.protocol.settings import Settings
from serving.supervisor import own_tls

PAUSE_SECONDS = 1
_TRIES = 2  # in a row, which share the time that is allowed
_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


class PortCheck:
    """Threads that call Triton's HTTP and gRPC ports until closed. Neither call joins a queue."""

    def __init__(self, settings: Settings, stall_seconds: float) -> None:
        self._settings, self._timeout = settings, stall_seconds / _TRIES
        self._closing = threading.Event()
        calls = {"HTTP": self._call_http, "gRPC": self._call_grpc}
        self._failures = dict.fromkeys(calls, 0)  # in a row
        for protocol, call in calls.items():
            name = f"{protocol} check"
            threading.Thread(
                target=self._run, args=(protocol, call), name=name, daemon=True
            ).start()

    def faults(self) -> list[str]:
        """Return a sentence for each port that has stopped answering."""
        return [
            f"Triton does not answer on its {protocol} port"
            for protocol, failures in self._failures.items()
            if failures >= _TRIES
        ]

    def close(self) -> None:
        self._closing.set()

    def _run(self, protocol: str, call: Callable[[], None]) -> None:
        while not self._closing.wait(PAUSE_SECONDS):
            try:
                call()
                self._failures[protocol] = 0
            except (TimeoutError, ConnectionError, HTTPException, ssl.SSLError):
                self._failures[protocol] += 1
            except OSError:  # The fault is this process's, such as a lack of descriptors.
                continue

    def _call_http(self) -> None:
        address = self._settings.address(self._settings.http_port)
        with contextlib.closing(HTTPConnection(address, timeout=self._timeout)) as connection:
            connection.request("GET", "/v2/health/live")
            connection.getresponse().read()

    def _call_grpc(self) -> None:
        """Open a connection, and wait for the server's first frame."""
        settings = self._settings
        link: socket.socket
        if settings.tls:
            link = own_tls.connect(settings, self._timeout)
        else:
            address = (settings.local_host, settings.grpc_port)
            link = socket.create_connection(address, self._timeout)
        with link:
            link.sendall(_HTTP2_PREFACE)
            if not link.recv(1):
                raise ConnectionResetError
