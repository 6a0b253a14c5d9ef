"""Embedding tables behind an exact cache: ids in, pooled vectors out."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from embedding_backend.base.errors import DeviceError, Error, FormatError, InputError, StoreError

if TYPE_CHECKING:
    from embedding_backend.tables import Tables, open_tables

__all__ = [
    "DeviceError",
    "Error",
    "FormatError",
    "InputError",
    "StoreError",
    "Tables",
    "open_tables",
]


def __getattr__(name: str) -> Any:
    # On first use, so that clients and `--help` do not wait for numba.
    if name in __all__:
        return getattr(import_module("embedding_backend.tables"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
