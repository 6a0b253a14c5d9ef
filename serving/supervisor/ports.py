"""The server's ports: whether they are free, and whether Triton is ready on them.

Triton listens on the HTTP and gRPC ports. Its metrics are on a private port of the loopback
interface, and the supervisor serves them on the metrics port, with its own.
"""

import contextlib
import ipaddress
import socket
from collections.abc import Collection, Iterator
from dataclasses import replace
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from embedding_backend.base.errors import InputError
from serving.protocol.settings import Settings

LOOPBACK = "127.0.0.1"

_TCP_TABLES = (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))
_ESTABLISHED = "01"  # as those write it


def free_ports(count: int) -> list[int]:
    """Find free loopback ports, which Linux gives to no other search for the next minute.

    A connection to each is left in TIME_WAIT, which does not stop a server from listening there.
    """
    ports = []
    for _ in range(count):
        with socket.create_server((LOOPBACK, 0)) as listener:
            with socket.create_connection(listener.getsockname()):
                listener.accept()[0].close()
            ports.append(listener.getsockname()[1])
    return ports


def on_free_ports(settings: Settings) -> Settings:
    """Return the same settings, but for a server on loopback, on ports that are free."""
    http, grpc, metrics = free_ports(3)
    return replace(settings, host=LOOPBACK, http_port=http, grpc_port=grpc, metrics_port=metrics)


@contextlib.contextmanager
def private_port(settings: Settings) -> Iterator[int]:
    """Reserve a loopback port that is none of the server's three.

    Triton listens only once its models are warm. If another program took the port meanwhile, Triton
    would seem ready, and then exit. A socket that is bound but does not listen prevents that.
    """
    own = {settings.http_port, settings.grpc_port, settings.metrics_port}
    port = min(set(free_ports(len(own) + 1)) - own)
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind((LOOPBACK, port))
        yield port


def with_numeric_host(settings: Settings) -> Settings:
    """Resolve the host, since Triton takes only an address. A name's IPv4 address comes first."""
    try:
        found = socket.getaddrinfo(settings.host.strip("[]"), None, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError) as error:
        raise InputError(
            f"--host {settings.host!r} is neither an address nor a known name; give no port with it"
        ) from error
    *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    return replace(settings, host=str(address[0]))


def address_family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def check_ports(settings: Settings, *, metrics: bool = True) -> None:
    """Refuse ports that are not all different, or that cannot be listened on.

    Without `metrics`, that port is left out, since the supervisor is listening on it already.
    """
    ports = {
        "--http-port": settings.http_port,
        "--grpc-port": settings.grpc_port,
        "--metrics-port": settings.metrics_port,
    }
    if len(set(ports.values())) < len(ports):
        raise InputError(f"{', '.join(ports)} must all differ")
    if not metrics:
        del ports["--metrics-port"]
    for flag, port in ports.items():
        try:
            socket.create_server(
                (settings.host, port), family=address_family(settings.host)
            ).close()
        except OSError as error:
            cause = str(error.strerror).partition(" (while")[0]
            raise InputError(
                f"cannot listen on {settings.host} port {port} ({flag}): {cause}"
            ) from error


def address_flags(settings: Settings, private_metrics_port: int) -> list[str]:
    """Return the flags that tell Triton where to listen."""
    http_host = grpc_host = settings.host
    if address_family(settings.host) == socket.AF_INET6:
        http_host, grpc_host = f"ipv6:{settings.host}", f"[{settings.host}]"
    return [
        f"--http-address={http_host}",
        f"--http-port={settings.http_port}",
        f"--grpc-address={grpc_host}",
        f"--grpc-port={settings.grpc_port}",
        f"--metrics-address={LOOPBACK}",
        f"--metrics-port={private_metrics_port}",
    ]


def triton_is_ready(settings: Settings, private_metrics_port: int) -> bool:
    """Ask whether Triton is ready. It opens its ports once every model is warm, metrics last."""
    http = HTTPConnection(settings.address(settings.http_port), timeout=2)
    metrics = HTTPConnection(LOOPBACK, private_metrics_port, timeout=2)
    with contextlib.closing(http), contextlib.closing(metrics):
        try:
            metrics.connect()
            http.request("GET", "/v2/health/ready")
            return http.getresponse().status == 200
        except (OSError, HTTPException):
            return False


def unsent_bytes(local_ports: Collection[int]) -> dict[tuple[str, str], int]:
    """Return the bytes that callers of some ports have yet to take, by their connections' ends."""
    found = {}
    for table in filter(Path.exists, _TCP_TABLES):
        for line in table.read_text().splitlines()[1:]:
            _, local, remote, state, queues, *_ = line.split()
            port, unsent = int(local.rpartition(":")[2], 16), int(queues.partition(":")[0], 16)
            if state == _ESTABLISHED and port in local_ports and unsent:
                found[local, remote] = unsent
    return found


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
