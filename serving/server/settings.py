"""What can be set on a server, and its default limits."""

from dataclasses import dataclass, field

MAX_ROWS = 8192
MAX_IDS_PER_ROW = 4096

LOG_PREFIX = "ctrserve: "  # tells the backend's lines from Triton's


@dataclass(frozen=True)
class Settings:
    host: str = "127.0.0.1"
    http_port: int = 8000
    grpc_port: int = 8001
    metrics_port: int = 8002
    device: str = "auto"
    instances: int | None = None  # None: what each model's config says, or 1
    # These override the `parameters` in each model's config.
    parameters: dict[str, str] = field(default_factory=dict)

    def address(self, port: int) -> str:
        """HOST:PORT at which this machine reaches one of the server's ports."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
