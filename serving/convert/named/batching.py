"""Whether requests can be joined, which is found out by running the graph.

Axis labels are no evidence: exporters give one label to axes of different sizes, and different
labels to the same axis.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from onnx import ValueInfoProto

from embedding_backend.base.arrays import Array
from serving.convert.named.cut import plain_cut
from serving.convert.named.dependence import outputs_computed_from, varying_values
from serving.convert.named.examples import Run
from serving.convert.named.graph import EditedGraph
from serving.convert.named.sites import Site, tables_of
from serving.convert.named.trial import TrialRun
from serving.protocol.named import NamedTensor, Tensors, rows_of, take_rows
from serving.protocol.signature import ANY_SIZE
from serving.scoring.named_graphs import GraphFailure

# How far rounding may move a row's output between batches, relative to it and to its scale.
RELATIVE, ABSOLUTE = 1e-4, 2e-6
FP16_RELATIVE, FP16_ABSOLUTE = 4e-3, 2e-3
_OUTLYING = 1000  # times the usual values
_ROWS_TRIED_ALONE = 2  # of each request
_MANY_ROWS, _SMALL_ROW_BYTES = 300, 2048  # A large batch is tried, unless its rows are large too.
_REDUCTIONS = ("Reduce", "ArgM", "Global", "MatMul", "Gemm", "Einsum")  # how their names start
_FAILS_REGROUPED = "it fails when a request's rows are regrouped ({})"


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


def reduction_obstacle(graph: EditedGraph, sites: Sequence[Site], request: Tensors) -> str:
    """Say which output takes in a value that is reduced over the batch, if one does.

    Comparing outputs misses an effect that is slight, saturated, or set off by rare values. So the
    graph is run on more rows, to find an operator whose input grows while its output does not.
    """
    varying, measured = varying_values(graph), graph.copy()
    reductions = [
        (node, name)
        for node in graph.nodes
        if node.op_type.startswith(_REDUCTIONS)
        for name in node.input
        if name in varying
    ]
    names = dict.fromkeys(n for node, name in reductions for n in (name, node.output[0]))
    sizes = {name: measured.new_node(measured.nodes, "Size", name) for name in names}
    measured.outputs = [*graph.outputs, *(ValueInfoProto(name=size) for size in sizes.values())]
    run = TrialRun(plain_cut(measured, sites), tables_of(sites))
    try:
        few, more = (run(take_rows(request, np.tile([0, -1], copies))) for copies in (1, 2))
    except GraphFailure as failure:
        return _FAILS_REGROUPED.format(failure)
    grows = {name: more[size] > few[size] for name, size in sizes.items()}
    for node, name in reductions:
        is_over_batch = grows[name] and not grows[node.output[0]]
        if is_over_batch and (outputs := outputs_computed_from(graph, node.output[0])):
            return f"a row's {outputs[0]} depends on a {node.op_type} over all the rows"
    return ""


def find_batching(run: Run, requests: Sequence[Tensors], *, in_fp16: bool) -> Batching:
    """Try a graph on parts and mixtures of requests that it accepts."""
    tolerance = (FP16_RELATIVE, FP16_ABSOLUTE) if in_fp16 else (RELATIVE, ABSOLUTE)
    if any(len({len(array) for array in request.values()}) > 1 for request in requests):
        return Batching("its inputs differ in the size of their first axis")
    needs_two_rows = False
    try:
        for group in by_shape(requests):
            probe = _Probe(run, group, tolerance)
            probe.try_rearranged()
            probe.try_outlying_neighbours()
            needs_two_rows |= not probe.takes_single_rows()
    except GraphFailure as failure:
        return Batching(_FAILS_REGROUPED.format(failure))
    except _Unbatched as reason:
        return Batching(str(reason))
    return Batching(needs_two_rows=needs_two_rows)


def by_shape(requests: Sequence[Tensors]) -> list[list[Tensors]]:
    """Group requests as a server would join them: by their sizes after the first."""
    groups: dict[object, list[Tensors]] = {}
    for request in requests:
        groups.setdefault(tuple(a.shape[1:] for a in request.values()), []).append(request)
    return list(groups.values())


class _Unbatched(Exception):
    """A graph has shown that its requests cannot be joined. The message says how."""


class _Probe:
    """Some requests as one batch, with whose outputs the same rows' in others are compared."""

    def __init__(
        self, run: Run, requests: Sequence[Tensors], tolerance: tuple[float, float]
    ) -> None:
        self._run, self._request, self._tolerance = run, _joined(*requests), tolerance
        self._rows = np.arange(rows_of(self._request))
        self._parts = np.split(self._rows, np.cumsum(list(map(rows_of, requests)))[:-1])
        self._outputs = _led_by(len(self._rows), run(self._request))
        self._scales = {n: _row_scales(a) for n, a in self._outputs.items() if a.dtype.kind == "f"}

    def try_rearranged(self) -> None:
        rows = self._rows
        choices = [*self._parts, rows[::-1], rows[[-1, 0]], rows[[0, 0, 0]], rows[1::2]]
        row_bytes = sum(a[:1].nbytes for a in (*self._request.values(), *self._outputs.values()))
        if row_bytes <= _SMALL_ROW_BYTES:
            choices.append(np.resize(rows, _MANY_ROWS))
        for chosen in choices:
            if len(chosen) > 1:
                outputs = self._run(take_rows(self._request, chosen))
                self._compare(chosen, _led_by(len(chosen), outputs))

    def try_outlying_neighbours(self) -> None:
        """Add rows with extreme values, which show a scale that is taken from the whole batch."""
        rows = self._spread_rows()
        usual = take_rows(self._request, rows)
        for factor in (_OUTLYING, -_OUTLYING):
            outlying = {name: _scaled(array, factor) for name, array in usual.items()}
            with contextlib.suppress(GraphFailure):  # The graph need not accept such values.
                outputs = _led_by(2 * len(rows), self._run(_joined(usual, outlying)))
                self._compare(rows, take_rows(outputs, slice(len(rows))))

    def takes_single_rows(self) -> bool:
        """Tell whether the graph runs on one row, and keeps the batch's axis then."""
        keeps_axis = True
        for row in self._spread_rows()[:, None]:
            try:
                outputs = self._run(take_rows(self._request, row))
            except GraphFailure:
                keeps_axis = False
                continue
            for name, output in outputs.items():
                expected = self._outputs[name][row]
                if output.shape != expected.shape and output.size == expected.size:
                    outputs[name], keeps_axis = output.reshape(expected.shape), False
            self._compare(row, outputs)
        return keeps_axis

    def _spread_rows(self) -> Array:
        return np.concatenate([part[:_ROWS_TRIED_ALONE] for part in self._parts])

    def _compare(self, rows: Array, outputs: Tensors) -> None:
        relative, absolute = self._tolerance
        for name, output in outputs.items():
            expected = self._outputs[name][rows]
            if output.shape != expected.shape:
                raise _Unbatched(f"the shape of a row of {name} depends on the other rows")
            if output.dtype.kind == "f":
                agree = _are_close(output, expected, relative, absolute * self._scales[name][rows])
            else:
                agree = np.array_equal(output, expected)
            if not agree:
                raise _Unbatched(f"a row's {name} depends on the other rows")


def _are_close(output: Array, expected: Array, relative: float, absolute: Array) -> bool:
    """Do as `np.allclose`, which fails on a NaN or an infinity if `absolute` is an array."""
    finite = np.isfinite(output) & np.isfinite(expected)
    allowed = np.broadcast_to(absolute, finite.shape)[finite]
    return np.allclose(output[finite], expected[finite], relative, allowed) and np.array_equal(
        output[~finite], expected[~finite], equal_nan=True
    )


def _scaled(array: Array, factor: float) -> Array:
    """Multiply floats, within the range of their type. Other values stay as they are."""
    if array.dtype.kind != "f":
        return array
    limits = np.finfo(array.dtype)
    return np.clip(array.astype(np.float64) * factor, limits.min, limits.max).astype(array.dtype)


def _row_scales(output: Array) -> Array:
    """Return each row's largest value, or a usual row's if that is more, as near a logit of 0."""
    sizes = np.abs(np.nan_to_num(output.astype(np.float64), posinf=0, neginf=0))
    largest = sizes.max(axis=tuple(range(1, sizes.ndim)), keepdims=True, initial=0)
    scales: Array = np.maximum(largest, np.quantile(largest, 0.9))
    return scales


def _joined(*requests: Tensors) -> Tensors:
    return {name: np.concatenate([request[name] for request in requests]) for name in requests[0]}


def _led_by(rows: int, outputs: Tensors) -> Tensors:
    for name, output in outputs.items():
        if output.shape[:1] != (rows,):
            raise _Unbatched(f"the rows do not lead its output {name}")
    return outputs
