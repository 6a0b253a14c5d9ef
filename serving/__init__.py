"""Score click-through-rate models, in process (`Engine`) or on a server (`Client`)."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from serving.client import Client, ServerError
    from serving.convert.module import convert_module
    from serving.scoring.engine import Engine

__all__ = ["Client", "Engine", "ServerError", "convert_module"]
_HOMES = {"Engine": "scoring.engine", "convert_module": "convert.module"}


def __getattr__(name: str) -> Any:
    # On first use: the engine runs without tritonclient, and a client without ONNX Runtime.
    if name in __all__:
        return getattr(import_module(f"serving.{_HOMES.get(name, 'client')}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
