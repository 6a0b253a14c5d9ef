"""Running a model's graphs in compiled kernels."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx

from embedding_backend.base.arrays import Array, Floats
from serving.compiler.lowering import lower
from serving.compiler.plan import Plan
from serving.compiler.program import Program, ShapeMismatch
from serving.compiler.targets import Target
from serving.compiler.values import Unsupported
from serving.protocol.named import Tensors
from serving.protocol.packed import SCORE
from serving.scoring.dense import REQUEST_OF_ROW
from serving.scoring.named_graphs import Graph

UNEVEN_ROWS = "its inputs do not all have the request's rows"  # why a graph is not compiled


@dataclass(frozen=True)
class Plans:
    """The plans of one graph. Only a packed model's graph for shared calls has two."""

    rows: Plan
    requests: Plan | None = None  # runs first, with a row for each request
    # For each input of `rows` that repeats an output of `requests`, the name of that.
    broadcasts: Mapping[str, str] = field(default_factory=dict)


def plan_shared_graph(
    model: onnx.ModelProto, target: Target, per_request: Collection[str]
) -> Plans:
    """Plan a packed model's graph for shared calls, in two parts that meet at its broadcasts."""
    broadcasts = {
        node.output[0]: node.input[0]
        for node in model.graph.node
        if node.op_type == "Gather" and node.input[1] == REQUEST_OF_ROW
    }
    requests = lower(model, target, list(dict.fromkeys(broadcasts.values())))
    parts = {name: requests.outputs[own] for name, own in broadcasts.items()}
    rows = lower(model, target, inputs={n: (p.dtype, p.shape) for n, p in parts.items()})
    is_apart = requests.inputs.keys() <= {*per_request} and rows.inputs.keys().isdisjoint(
        per_request
    )
    if not is_apart or any(part.shape[0] != 1 for part in parts.values()):
        raise Unsupported("it mixes rows and requests")
    return Plans(rows, requests, broadcasts)


class CompiledExecutor:
    """The `DenseExecutor` of a packed model's graph. No compiled graph fails on its values."""

    def __init__(self, plans: Plans, threads: int) -> None:
        self._rows, self._broadcasts = Program(plans.rows, threads), plans.broadcasts
        self._requests = plans.requests and Program(plans.requests, threads)

    def run(self, rows: int, inputs: Mapping[str, Array], vectors: Mapping[str, Array]) -> Floats:
        values = {**inputs, **vectors}
        if self._requests:
            once, request_of_row = self._requests.run(values), values[REQUEST_OF_ROW]
            for name, source in self._broadcasts.items():
                values[name] = once[source].take(request_of_row, axis=0)
        return self._rows.run(values)[SCORE]


class CompiledGraph:
    """A named model's graph.

    A program takes inputs that all have the same rows. If an index graph's values give its lookups
    different numbers of rows, `reference` runs.
    """

    def __init__(self, plan: Plan, reference: Graph, threads: int) -> None:
        self._program, self._reference = Program(plan, threads), reference

    def run(self, values: Mapping[str, Array]) -> Tensors:
        try:
            return self._program.run(values)
        except ShapeMismatch:
            return self._reference.run(values)

    def difference(self, values: Mapping[str, Array], tolerance: float) -> str | None:
        """Say how its outputs differ from the reference's, if they do. Integers must be equal."""
        try:
            outputs = self._program.run(values)
        except ShapeMismatch:
            return UNEVEN_ROWS
        for name, expected in self._reference.run(values).items():
            output = outputs[name]
            if (output.shape, output.dtype) != (expected.shape, expected.dtype) or not (
                np.allclose(output, expected, tolerance, tolerance, equal_nan=True)
                if output.dtype.kind == "f"
                else np.array_equal(output, expected)
            ):
                return f"its compiled output {name} is not ONNX Runtime's"
        return None
