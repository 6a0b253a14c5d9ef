"""Settings that only a deployment needs, and that therefore travel in environment variables."""

import json
import os
from pathlib import Path

from embedding_backend.base.errors import InputError

# Where the server tells its probes how it is: the heartbeats, and SERVED_MODELS once it is ready.
STATUS_DIR = "CTRSERVE_STATUS_DIR"
SERVED_MODELS = "models.json"
METRICS_ADDRESS = "CTRSERVE_METRICS_ADDRESS"  # from the launcher to its backends

START_SECONDS = "CTRSERVE_START_SECONDS"
STALL_SECONDS = "CTRSERVE_STALL_SECONDS"
STORE_WAIT_SECONDS = "CTRSERVE_STORE_WAIT_SECONDS"
GRPC_CONNECTION_SECONDS = "CTRSERVE_GRPC_CONNECTION_SECONDS"

_MOST_SECONDS = 1_000_000  # Triton takes milliseconds in 32 bits


def status_folder() -> Path | None:
    folder = os.environ.get(STATUS_DIR)
    return Path(folder).absolute() if folder else None


def served_versions(status: Path | None) -> dict[str, list[int]] | None:
    """By model; None while the server is loading its models, restarting or stopped."""
    try:
        return None if status is None else dict(json.loads((status / SERVED_MODELS).read_bytes()))
    except FileNotFoundError:
        return None


def seconds(variable: str) -> int | None:
    text = os.environ.get(variable)
    if not text:
        return None
    if not text.isdecimal() or not 1 <= int(text) <= _MOST_SECONDS:
        raise InputError(
            f"{variable} must be a whole number from 1 to {_MOST_SECONDS:,}, not {text!r}"
        )
    return int(text)
