"""Running a named model's graphs, on any inputs, in ONNX Runtime."""

from collections.abc import Mapping
from typing import Any, Protocol

from embedding_backend.base.arrays import Array
from embedding_backend.base.errors import InputError
from serving.protocol.named import Tensors
from serving.scoring.onnx_cpu import RUN_ERRORS, failure_on_values


class GraphFailure(InputError):
    """A graph fails on a request's values. The message is only the cause."""


class Runnable(Protocol):
    """Any way to run one of a named model's graphs on the host's arrays."""

    def run(self, values: Mapping[str, Array]) -> Tensors:
        """Return all its outputs, or raise `GraphFailure`. `values` has its inputs, and others."""


class Graph:
    """A session that takes the inputs that it needs from those at hand, and gives all outputs."""

    def __init__(self, session: Any) -> None:
        self._session = session
        self._inputs = [value.name for value in session.get_inputs()]
        self._outputs = [value.name for value in session.get_outputs()]

    def run(self, values: Mapping[str, Array]) -> Tensors:
        try:
            results = self._session.run(
                self._outputs, {name: values[name] for name in self._inputs}
            )
        except RUN_ERRORS as error:
            if (cause := failure_on_values(error)) is None:
                raise
            raise GraphFailure(cause) from error
        return dict(zip(self._outputs, results, strict=True))
