"""Opening a part of the user's graph in ONNX Runtime, and saying why if that fails."""

import re

import onnx

from embedding_backend.base.errors import FormatError, InputError
from serving.scoring.named_graphs import Graph
from serving.scoring.onnx_cpu import CPU_PROVIDER, open_session

_MISSING_OPERATOR = re.compile(
    r"No Op registered for (\S+)|(\S+?)\(-?\d+\) is not a registered|implementation for (\w+)"
)


def open_graph(model: onnx.ModelProto) -> Graph:
    try:
        return Graph(open_session(model.SerializeToString(), 1, [CPU_PROVIDER]))
    except FormatError as error:
        raise InputError(_load_failure(str(error.__cause__))) from error


def _load_failure(message: str) -> str:
    if found := _MISSING_OPERATOR.search(message):
        operator = next(filter(None, found.groups()))
        return (
            f"ONNX Runtime has no operator {operator} for this graph's opset and types. Export the "
            "model without it, as by doing that step before the request; Keras's Hashing and "
            "Discretization layers, for instance, have no ONNX form"
        )
    return f"ONNX Runtime cannot load the graph: {message}"
