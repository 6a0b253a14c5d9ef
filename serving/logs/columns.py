"""The names that a model's inputs go by in a log, and how a client learns them.

A client sees a model's config but not its manifest, so the names are a parameter in the config.
Versions share that config: each distinct set of names gets its own parameter.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import quote, unquote

from serving.logs.layout import ID_COLUMNS
from serving.protocol.options import LOG_COLUMNS


@dataclass(frozen=True)
class LogColumns:
    """The names of a model's features and dense values, in the model's order."""

    features: tuple[str, ...]
    dense: tuple[str, ...] = ()  # empty if the dense values have no names

    @property
    def are_criteo(self) -> bool:
        return self.features == ID_COLUMNS

    def as_parameter(self) -> dict[str, str]:
        """Return the names as a config parameter, percent-encoded so that none can break it."""
        groups = (" ".join(quote(name, safe="") for name in g) for g in (self.features, self.dense))
        value = ";".join(groups)
        return {LOG_COLUMNS + hashlib.sha256(value.encode()).hexdigest()[:8]: value}


def from_parameters(parameters: Mapping[str, str]) -> list[LogColumns]:
    """Return each set of column names among a config's parameters."""
    values = (value for key, value in sorted(parameters.items()) if key.startswith(LOG_COLUMNS))
    return [
        LogColumns(*(tuple(map(unquote, group.split())) for group in value.split(";", 1)))
        for value in values
    ]
