"""The `parameters` of a model's config, which `ctrserve serve --set` overrides."""

import difflib
from collections.abc import Callable, Mapping
from typing import Any

from embedding_backend.base.errors import InputError

LOG_COLUMNS = "log_columns_"


def _whole(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 1 << 31:
        raise ValueError("a whole number above 0")
    return int(text)


def _switch(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise ValueError("true or false")
    return text.lower() == "true"


def _on_outage(text: str) -> str:
    if text not in ("fail", "default"):
        raise ValueError("fail or default")
    return text


# Text is checked by what it configures.
_PARSERS: dict[str, Callable[[str], Any]] = {
    "cache": str,
    "cuda_graphs": _switch,
    "dense_fp16": _switch,
    "dense_mode": str,
    "eviction": str,
    "host_cache": str,
    "hot_sets": str,
    "max_ids_per_row": _whole,
    "misses": str,
    "on_outage": _on_outage,
    "steps_per_epoch": _whole,
    "store_timeout_ms": _whole,
    "threads": _whole,
}


def parse_parameters(given: Mapping[str, str]) -> dict[str, Any]:
    """A misspelt key is an error. Keys in capitals are Triton's; log columns are for clients."""
    parsed = {}
    for key, text in given.items():
        if key.isupper() or key.startswith(LOG_COLUMNS):
            continue
        if key not in _PARSERS:
            close = difflib.get_close_matches(key, _PARSERS, 1)
            hint = f"did you mean {close[0]}?" if close else f"there are {', '.join(_PARSERS)}"
            raise InputError(f"there is no parameter {key!r}; {hint}")
        try:
            parsed[key] = _PARSERS[key](text)
        except ValueError as error:
            raise InputError(f"the parameter {key} must be {error}, not {text!r}") from error
    return parsed
