"""`ctrserve serve`: serve a repository on Triton."""

import contextlib
from pathlib import Path
from typing import Annotated, Any

import typer

from embedding_backend.base.errors import InputError
from embedding_backend.cache.size import parse_size
from serving.cli.console import out
from serving.cli.store_options import STORE_OPTION
from serving.protocol import access
from serving.protocol.settings import Settings, TlsFiles


def _port(protocol: str) -> Any:
    return typer.Option(min=1, max=65535, metavar="PORT", help=f"The port for {protocol}.")


def serve(
    repository: Annotated[Path, typer.Argument(metavar="REPO", help="The model repository.")],
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Where to listen.")] = Settings.host,
    http_port: Annotated[int, _port("HTTP")] = Settings.http_port,
    grpc_port: Annotated[int, _port("gRPC")] = Settings.grpc_port,
    metrics_port: Annotated[int, _port("Prometheus")] = Settings.metrics_port,
    device: Annotated[
        str,
        typer.Option(
            metavar="auto|cpu|cuda[:N]",
            help="cuda takes every GPU, and is an error without one. cuda:N takes only GPU N.",
        ),
    ] = Settings.device,
    cache: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="Per model and instance: bytes (2GiB), a share of the rows (10%), or 0. "
            "[default: automatic]",
        ),
    ] = None,
    host_cache: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="Host memory for rows, per model and instance. [default: automatic]",
        ),
    ] = None,
    store: Annotated[str | None, STORE_OPTION] = None,
    on_outage: Annotated[
        str | None,
        typer.Option(
            metavar="fail|default",
            help="When the store cannot give a row: fail the request, or use the default vector "
            "and say so in the output `defaulted`. [default: fail]",
        ),
    ] = None,
    instances: Annotated[
        int | None,
        typer.Option(min=1, max=256, metavar="N", help="Per model; on GPUs, per GPU. [default: 1]"),
    ] = None,
    threads: Annotated[
        int | None,
        typer.Option(
            min=1, max=1024, metavar="N", help="Per instance. [default: cores / instances]"
        ),
    ] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="A model parameter, such as eviction=lru."),
    ] = None,
    tls_cert: Annotated[
        Path | None, typer.Option(metavar="PEM", help="Serve gRPC over TLS, with this chain.")
    ] = None,
    tls_key: Annotated[
        Path | None, typer.Option(metavar="PEM", help="The certificate's private key.")
    ] = None,
) -> None:
    """Serve every model in a repository over HTTP and gRPC, and follow its changes.

    To require a key, set CTRSERVE_API_KEY or CTRSERVE_API_KEY_FILE.
    """
    from serving.protocol.options import parse_parameters
    from serving.supervisor.server import Server
    from serving.supervisor.version_choice import version_list

    given = {"cache": cache, "host_cache": host_cache, "threads": threads, "on_outage": on_outage}
    parameters = _parse_assignments(assignments or [])
    parameters |= {key: str(value) for key, value in given.items() if value is not None}
    for key in ("cache", "host_cache"):
        parse_size(parameters.get(key), "--" + key.replace("_", "-"))
    parse_parameters(parameters)  # Each backend does too, but only after Triton has started.
    store_only = parameters.keys() & {"on_outage", "store_timeout_ms"}
    if store is None and store_only:
        raise InputError(f"{min(store_only)} is for a server with --store")
    if (tls_cert is None) != (tls_key is None):
        raise InputError("--tls-cert and --tls-key go together")
    settings = Settings(
        host=host,
        http_port=http_port,
        grpc_port=grpc_port,
        metrics_port=metrics_port,
        device=device,
        instances=instances,
        parameters=parameters,
        api_key=access.read_key(access.API_KEY),
        admin_key=access.read_key(access.ADMIN_KEY),
        tls=TlsFiles(tls_cert, tls_key) if tls_cert and tls_key else None,
        store=store,
    )
    # Ctrl-C and SIGTERM are how a server is meant to end.
    with contextlib.suppress(KeyboardInterrupt, SystemExit), Server(repository, settings) as server:
        settings = server.settings
        served = (f"{name} ({version_list(numbers)})" for name, numbers in server.models.items())
        out.print(f"Ready: {', '.join(served)}")
        out.print(f"  HTTP     {settings.address(http_port)}")
        out.print(f"  gRPC     {settings.address(grpc_port)}{' (TLS)' if settings.tls else ''}")
        out.print(f"  metrics  http://{settings.address(metrics_port)}/metrics")
        out.print("Ctrl-C stops the server.")
        server.wait()


def _parse_assignments(assignments: list[str]) -> dict[str, str]:
    for text in assignments:
        if "=" not in text:
            raise InputError(f"--set takes KEY=VALUE, not {text!r}")
    return dict(text.split("=", 1) for text in assignments)
