"""What can be set on a server, and its default limits."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

MAX_ROWS = 8192  # in a request, and in a joined batch

LOG_PREFIX = "ctrserve: "  # tells the backend's lines from Triton's


def config_parameters(config: dict[str, Any]) -> dict[str, str]:
    """Return the parameters in a Triton config, which is given as JSON."""
    listed = config.get("parameters", {})
    return {key: value.get("string_value", "") for key, value in listed.items()}


def instance_count(config: dict[str, Any]) -> int:
    """Count the instances that serve a model, from the config that Triton gives its backend."""
    groups = config["instance_group"]
    return sum(group["count"] * max(1, len(group.get("gpus", ()))) for group in groups)


def instances_on_gpu(config: dict[str, Any], number: int) -> int:
    """Count a model's instances on one GPU. Triton has listed the GPUs of every group."""
    groups = config["instance_group"]
    return sum(group["count"] for group in groups if number in group.get("gpus", ()))


@dataclass(frozen=True)
class TlsFiles:
    """The PEM files with which gRPC is served over TLS."""

    chain: Path
    key: Path


@dataclass(frozen=True)
class Settings:
    """A server's settings, most of which are flags of `ctrserve serve`."""

    host: str = "127.0.0.1"
    http_port: int = 8000
    grpc_port: int = 8001
    metrics_port: int = 8002
    device: str = "auto"
    instances: int | None = None  # None: what each model's config says, or 1
    # These override the `parameters` in each model's config.
    parameters: dict[str, str] = field(default_factory=dict)
    api_key: str | None = field(default=None, repr=False)  # None: anyone may ask for scores
    admin_key: str | None = field(default=None, repr=False)  # None: only the supervisor has one
    tls: TlsFiles | None = None
    store: str | None = field(default=None, repr=False)  # a URL, which may hold a password

    @property
    def local_host(self) -> str:
        """The host at which this machine reaches the server."""
        return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)

    def address(self, port: int) -> str:
        """Return the HOST:PORT at which this machine reaches one of the server's ports."""
        host = self.local_host
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
