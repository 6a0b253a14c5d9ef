"""The server's three ports: whether they are free, and whether Triton answers on them."""

import contextlib
import ipaddress
import socket
from http.client import HTTPConnection, HTTPException

from embedding_backend.base.errors import InputError
from serving.protocol.settings import Settings


def free_ports(count: int) -> list[int]:
    """Loopback ports that were free a moment ago."""
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in held]


def check_ports(settings: Settings) -> None:
    ports = {
        "--http-port": settings.http_port,
        "--grpc-port": settings.grpc_port,
        "--metrics-port": settings.metrics_port,
    }
    if len(set(ports.values())) < len(ports):
        raise InputError(f"{', '.join(ports)} must all differ")
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    for flag, port in ports.items():
        try:
            socket.create_server((settings.host, port), family=family).close()
        except OSError as error:
            cause = str(error.strerror).partition(" (while")[0]
            raise InputError(
                f"cannot listen on {settings.host} port {port} ({flag}): {cause}"
            ) from error


def address_flags(settings: Settings) -> list[str]:
    grpc_host = f"[{settings.host}]" if ":" in settings.host else settings.host
    return [
        f"--http-address={settings.host}",
        f"--http-port={settings.http_port}",
        f"--grpc-address={grpc_host}",
        f"--grpc-port={settings.grpc_port}",
        f"--metrics-address={settings.host}",
        f"--metrics-port={settings.metrics_port}",
    ]


def answers(settings: Settings) -> bool:
    """Triton opens its ports once every model is warm, the one for metrics last."""
    http, metrics = (
        HTTPConnection(settings.address(port), timeout=2)
        for port in (settings.http_port, settings.metrics_port)
    )
    with contextlib.closing(http), contextlib.closing(metrics):
        try:
            metrics.connect()
            http.request("GET", "/v2/health/ready")
            return http.getresponse().status == 200
        except (OSError, HTTPException):
            return False


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
