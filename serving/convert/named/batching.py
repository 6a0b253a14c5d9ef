"""Whether requests can be joined, which is found out by running the graph.

Axis labels are no evidence: exporters give one label to axes of different sizes, and different
labels to the same axis.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from embedding_backend.base.arrays import Array
from serving.convert.named.examples import Run
from serving.protocol.named import NamedTensor, Tensors, rows_of, take_rows
from serving.protocol.signature import ANY_SIZE
from serving.scoring.named_graphs import GraphFailure

# How far rounding may move a row's output between batches, relative to it and to the largest one.
RELATIVE, ABSOLUTE = 1e-4, 2e-6
FP16_RELATIVE, FP16_ABSOLUTE = 4e-3, 2e-3
_OUTLYING = 1000  # times the usual values


@dataclass(frozen=True)
class Batching:
    unbatched_because: str = ""  # empty if requests can be joined
    needs_two_rows: bool = False


def shape_obstacle(inputs: Sequence[NamedTensor]) -> str:
    """Say why a graph's declared inputs cannot be batched, if they cannot."""
    for tensor in inputs:
        if not tensor.shape:
            return f"its input {tensor.name} is a scalar"
        if tensor.shape[0] != ANY_SIZE:
            return (
                f"its input {tensor.name} has the fixed size {tensor.shape[0]}. If that is the "
                "batch, export the model again with a dynamic axis there"
            )
    return ""


def find_batching(run: Run, requests: Sequence[Tensors], *, in_fp16: bool) -> Batching:
    """Try a graph on parts and mixtures of requests that it accepts."""
    tolerance = (FP16_RELATIVE, FP16_ABSOLUTE) if in_fp16 else (RELATIVE, ABSOLUTE)
    needs_two_rows = False
    try:
        for request in requests:
            if len({len(array) for array in request.values()}) > 1:
                return Batching("its inputs differ in the size of their first axis")
            probe = _Probe(run, request, tolerance)
            probe.try_rearranged()
            probe.try_outlying_neighbours()
            needs_two_rows |= not probe.takes_single_rows()
    except GraphFailure as failure:
        return Batching(f"it fails when a request's rows are regrouped ({failure})")
    except _Unbatched as reason:
        return Batching(str(reason))
    return Batching(needs_two_rows=needs_two_rows)


class _Unbatched(Exception):
    """A graph has shown that its requests cannot be joined. The message says how."""


class _Probe:
    """A request, with whose outputs those of the same rows in other batches are compared."""

    def __init__(self, run: Run, request: Tensors, tolerance: tuple[float, float]) -> None:
        self._run, self._request, self._tolerance = run, request, tolerance
        self._rows = np.arange(rows_of(request))
        self._outputs = _led_by(len(self._rows), run(request))

    def try_rearranged(self) -> None:
        rows = self._rows
        for chosen in (
            rows[::-1],
            rows[[-1, 0]],
            rows[[0, 0, 0]],
            np.tile(rows, 2)[1:],
            rows[1::2],
        ):
            if len(chosen) > 1:
                self._compare(
                    chosen, _led_by(len(chosen), self._run(take_rows(self._request, chosen)))
                )

    def try_outlying_neighbours(self) -> None:
        """Add rows with extreme values, which show a scale that is taken from the whole batch."""
        for factor in (_OUTLYING, -_OUTLYING):
            joined = {
                name: np.concatenate([array, _scaled(array, factor)])
                for name, array in self._request.items()
            }
            with contextlib.suppress(GraphFailure):  # The graph need not accept such values.
                outputs = _led_by(2 * len(self._rows), self._run(joined))
                self._compare(self._rows, take_rows(outputs, self._rows))

    def takes_single_rows(self) -> bool:
        """Tell whether the graph runs on one row, and keeps the batch's axis then."""
        keeps_axis = True
        for row in self._rows[:3, None]:
            try:
                outputs = self._run(take_rows(self._request, row))
            except GraphFailure:
                return False
            for name, output in outputs.items():
                expected = self._outputs[name][row]
                if output.shape != expected.shape and output.size == expected.size:
                    outputs[name], keeps_axis = output.reshape(expected.shape), False
            self._compare(row, outputs)
        return keeps_axis

    def _compare(self, rows: Array, outputs: Tensors) -> None:
        relative, absolute = self._tolerance
        for name, output in outputs.items():
            expected = self._outputs[name][rows]
            if output.shape != expected.shape:
                raise _Unbatched(f"the shape of a row of {name} depends on the other rows")
            if output.dtype.kind == "f":
                scale = np.abs(self._outputs[name][np.isfinite(self._outputs[name])]).max(initial=0)
                agree = np.allclose(output, expected, relative, absolute * scale, equal_nan=True)
            else:
                agree = np.array_equal(output, expected)
            if not agree:
                raise _Unbatched(f"a row's {name} depends on the other rows")


def _scaled(array: Array, factor: int) -> Array:
    """Multiply floats, in their own type: NumPy 1 would widen float16."""
    with np.errstate(over="ignore"):
        return array * array.dtype.type(factor) if array.dtype.kind == "f" else array


def _led_by(rows: int, outputs: Tensors) -> Tensors:
    for name, output in outputs.items():
        if output.shape[:1] != (rows,):
            raise _Unbatched(f"the rows do not lead its output {name}")
    return outputs
