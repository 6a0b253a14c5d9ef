"""Score click-through-rate models, in process (`Engine`) or on a server (`Client`)."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from serving.client import Client, ServerError
    from serving.convert.module import convert_module
    from serving.scoring.engine import Engine

# ONNX Runtime reads this when it is imported. Without it, it writes a device id under the home
# folder and reports to its maker. Every process of ours imports this package first.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

__all__ = ["Client", "Engine", "ServerError", "convert_module"]
_MODULES = {
    "Client": "serving.client",
    "Engine": "serving.scoring.engine",
    "ServerError": "serving.client",
    "convert_module": "serving.convert.module",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so the engine needs no tritonclient, and a client no ONNX Runtime."""
    if name in _MODULES:
        return getattr(import_module(_MODULES[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
