"""Score click-through-rate models, in process (`Engine`) or on a server (`Client`)."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from serving.client import Client, ServerError
    from serving.convert.module import convert_module
    from serving.scoring.engine import Engine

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
