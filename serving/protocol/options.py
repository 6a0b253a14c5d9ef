"""The options of an engine and of a served model, and how a config's `parameters` set them."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args

from embedding_backend.base.errors import InputError
from embedding_backend.base.validation import (
    PARSED_SEPARATELY,
    Positive,
    Switch,
    from_text,
    suggestion,
)
from embedding_backend.options import TableOptions
from serving.protocol.named import NAMED_PARAMETERS
from serving.protocol.settings import MAX_ROWS

ExecutorChoice = Literal["auto", "compiled", "onnxruntime"]
DenseMode = Literal["synchronised", "stream", "graph"]
DENSE_MODES: tuple[DenseMode, ...] = get_args(DenseMode)

LOG_COLUMNS = "log_columns_"  # starts the parameters that name a log's columns, for clients

# The backend works these out itself. The store's URL must not be a parameter, since any caller may
# read those.
_NOT_PARAMETERS = ("hot_set", "instances", "instances_on_gpu", "store")


@dataclass(frozen=True)
class EngineOptions(TableOptions):
    """The options of `Engine.load`: those of the tables, and those of the dense part."""

    dense_executor: ExecutorChoice = "auto"
    dense_mode: DenseMode = "synchronised"  # on a GPU
    dense_fp16: Switch = False  # on a GPU
    warm_rows: Positive = MAX_ROWS  # on a GPU, the largest batch that the warm-up runs


@dataclass(frozen=True)
class ModelOptions(EngineOptions):
    """The options of a served model: those of its engine, and those of its backend."""

    max_ids_per_row: Positive = 4096
    max_reply_mib: Positive = 256
    on_outage: Literal["fail", "default"] = "fail"
    hot_sets: str | None = None  # a folder, with a file for each model


def reply_rows(row_bytes: int, parameters: Mapping[str, str]) -> int:
    """Return how many rows of such a size fit in one reply, under a config's parameters."""
    own = {key: text for key, text in parameters.items() if key == "max_reply_mib"}
    return max(1, (parse_parameters(own).max_reply_mib << 20) // row_bytes)


def parse_parameters(given: Mapping[str, str], **defaults: Any) -> ModelOptions:
    """Make a model's options from its config's parameters, or from `ctrserve serve --set`.

    A misspelt key is an error. Keys in capitals are Triton's own, and are passed over.
    """
    known = {f.name: f for f in fields(ModelOptions) if f.name not in _NOT_PARAMETERS}
    values = dict(defaults)
    for key, text in given.items():
        if key.isupper() or key.startswith((LOG_COLUMNS, NAMED_PARAMETERS)):
            continue
        if key not in known:
            raise InputError(f"a model has no parameter {key!r}; {suggestion(key, sorted(known))}")
        if known[key].metadata == PARSED_SEPARATELY:
            values[key] = text
        else:
            values[key] = from_text(text, known[key].type, f"the parameter {key}")
    return ModelOptions(**values)
