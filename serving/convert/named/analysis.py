"""What is decided about a graph before it is written: its cut, signature and batching."""

import contextlib
import itertools
import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from onnx import TensorProto, ValueInfoProto, helper

from embedding_backend.base.errors import Error, InputError
from embedding_backend.formats.source import short_list
from serving.convert.named.batching import (
    Batching,
    by_shape,
    find_batching,
    reduction_obstacle,
    shape_obstacle,
)
from serving.convert.named.constants import Constants
from serving.convert.named.cut import Cut, folded_cut, plain_cut
from serving.convert.named.dependence import sized_by_values
from serving.convert.named.examples import RequestMaker, Run, runs
from serving.convert.named.graph import EditedGraph, value_type
from serving.convert.named.sites import GraphTable, Site, tables_of
from serving.convert.named.trial import SourceRun, TrialRun
from serving.convert.operators import dynamic_quantiser
from serving.protocol.named import NamedSignature, NamedTensor, Tensors, rows_of, take_rows
from serving.protocol.signature import ANY_SIZE, NUMPY_TYPES
from serving.scoring.named_graphs import GraphFailure
from serving.scoring.onnx_edits import is_op, reads

log = logging.getLogger(__name__)

TOLERANCE, FP16_TOLERANCE = 1e-5, 2e-3  # on an output, or relative to one that is above 1
MOST_ROWS = 128  # of an example, if its rows can be taken apart

_DATATYPES: dict[int, str] = {
    helper.np_dtype_to_tensor_dtype(dtype): name for name, dtype in NUMPY_TYPES.items()
}
_SPLITS_BAGS = ("Loop", "Scan", "CumSum", "SplitToSequence")


@dataclass(frozen=True)
class CheckedRequest:
    """A request, and what the source gives for it."""

    inputs: Tensors
    outputs: Tensors


@dataclass(frozen=True)
class Analysis:
    cut: Cut
    signature: NamedSignature
    batching: Batching
    example: Tensors  # a small request; it is made up unless the graph accepts no such thing
    checked: list[CheckedRequest]
    tolerance: float


def analyse(
    source: EditedGraph,
    graph: EditedGraph,
    sites: Sequence[Site],
    constants: Constants,
    example: Mapping[str, ArrayLike] | None,
    *,
    unbatched: bool,
    replaced: Collection[str],
    has_expected: bool = False,
) -> Analysis:
    """Cut a graph, and check that against its `source`, which is the graph before any rewrite.

    The rows of the `replaced` tables come from elsewhere, so their ids may be beyond the graph's.
    If the result will be checked against expected outputs, the source need accept no request.
    """
    tables = tables_of(sites)
    in_fp16 = _computes_in_fp16(graph)
    tolerance = FP16_TOLERANCE if in_fp16 else TOLERANCE
    inputs = tuple(_declared(value, example) for value in graph.inputs)
    plain = plain_cut(graph, sites)
    trial = TrialRun(plain, tables)
    given = None if example is None else _usable_example(inputs, example, trial, replaced)
    maker = RequestMaker(graph, inputs)

    def is_accepted(request: Tensors) -> bool:
        return runs(trial, request) and not trial.stray_tables

    candidates = list(maker.independent(like=given))
    independent = next(filter(is_accepted, candidates), None)
    made_up = independent or next(filter(is_accepted, maker.structured()), None)
    if made_up is None and given is None:
        raise InputError(
            "the graph accepts none of the requests that were made up for it. Give --example "
            "ROWS.npz, with an array for each input"
        )
    # The last candidate's values do not vary, so it cannot show a row's neighbours by itself.
    varied = [request for request in candidates[:-1] if runs(trial, request)]
    probes = [*([] if given is None else [given]), *varied]
    reason = _obstacle(graph, plain, inputs, unbatched, has_varied=bool(varied), probes=probes)
    if reason:
        batching = Batching(reason)
    else:
        other_lengths = [] if given is None else list(maker.independent())
        if len(by_shape([probes[0], *other_lengths])) == 1:
            other_lengths = []
        probes += [request for request in (candidates[-1], *other_lengths) if runs(trial, request)]
        batching = find_batching(trial, probes, in_fp16=in_fp16)
    if not batching.unbatched_because and (reason := reduction_obstacle(graph, sites, probes[0])):
        batching = Batching(reason)

    requests = [request for request in (given, made_up) if request is not None]
    source_run = SourceRun(source, constants, plain.constants)
    checked = [
        CheckedRequest(r, _source_outputs(source_run, r)) for r in requests if is_accepted(r)
    ]
    by_row = () if batching.unbatched_because else _led_by_rows(graph, sites, trial, probes)
    # The source accepts only ids that its smallest table has, which may all be 0.
    with_any_ids = [CheckedRequest(request, trial(request)) for request in varied[:1]]
    if has_expected and not checked:  # The plain cut then stands in for the source.
        against = [CheckedRequest(request, trial(request)) for request in requests]
    else:
        against = checked
    folded = folded_cut(graph, sites, constants, by_row)
    cut = _checked_cut(folded, plain, tables, against, with_any_ids, tolerance)
    outputs = _outputs(graph, inputs, [trial(request) for request in requests], batching)
    signature = NamedSignature(inputs, outputs, not batching.unbatched_because)
    small = take_rows(requests[-1], slice(2)) if signature.batched else requests[-1]
    return Analysis(cut, signature, batching, small, checked, tolerance)


def largest_difference(run: Run, checked: Sequence[CheckedRequest]) -> float:
    """Return how far a run's outputs are from the source's, relative to those that are above 1."""
    largest = 0.0
    for request in checked:
        outputs = run(request.inputs)
        for name, expected in request.outputs.items():
            output = outputs[name]
            if output.shape != expected.shape or output.dtype != expected.dtype:
                return np.inf
            differs = output != expected
            if expected.dtype.kind == "f":
                differs &= ~(np.isnan(output) & np.isnan(expected))
                ours, theirs = (array[differs].astype(np.float64) for array in (output, expected))
                errors = np.abs(ours - theirs) / np.maximum(1, np.abs(theirs))
                largest = max(largest, np.nan_to_num(errors, nan=np.inf).max(initial=0))
            elif np.any(differs):
                return np.inf
    return float(largest)


def _computes_in_fp16(graph: EditedGraph) -> bool:
    """Tell a float16 graph from one that only stores some weights so."""
    halves = {name for name, kind in graph.types().items() if kind.element == TensorProto.FLOAT16}
    computing = (n for n in graph.nodes if not is_op(n, "Cast", "Gather", "Identity", "Shape"))
    return any(halves.intersection(reads(node)) for node in computing)


def _declared(value: ValueInfoProto, example: Mapping[str, ArrayLike] | None) -> NamedTensor:
    """Read an input's type and shape. The example gives a rank that the graph leaves open."""
    kind = value_type(value)
    if kind.element not in _DATATYPES:
        raise InputError(f"the input {value.name} is not a tensor of a type that Triton can carry")
    if kind.shape is not None:
        shape = tuple(size or ANY_SIZE for size in kind.shape)
    elif example is not None and value.name in example:
        shape = (ANY_SIZE,) * np.ndim(example[value.name])
    else:
        raise InputError(f"the graph does not give the shape of {value.name}; give --example")
    return NamedTensor(value.name, _DATATYPES[kind.element], shape)


def _usable_example(
    inputs: tuple[NamedTensor, ...],
    example: Mapping[str, ArrayLike],
    trial: TrialRun,
    replaced: Collection[str],
) -> Tensors:
    """Check the user's example, and cut it down if it has many rows that can stand alone."""
    try:
        request = NamedSignature(inputs, (), batched=False).check(example)
        if not any(array.size for array in request.values()):
            raise InputError("it has no rows")
        if len({array.shape[:1] for array in request.values()}) == 1 and not shape_obstacle(inputs):
            fewer = take_rows(request, slice(MOST_ROWS))
            request = fewer if rows_of(request) > MOST_ROWS and runs(trial, fewer) else request
        trial(request)
    except GraphFailure as failure:
        raise InputError(f"the graph fails on the example, in {failure}") from failure
    except InputError as error:
        raise InputError(f"the example does not suit the graph: {error}") from error
    if stray := sorted(trial.stray_tables - set(replaced)):
        log.warning(
            "warning: the example has ids beyond the rows of %s, on which the source graph fails. "
            "They are served as unknown ids.",
            short_list(stray),
        )
    return request


def _obstacle(
    graph: EditedGraph,
    cut: Cut,
    inputs: Sequence[NamedTensor],
    asked: bool,
    *,
    has_varied: bool,
    probes: Sequence[Tensors],
) -> str:
    """Say why a graph is unbatched whatever a trial would show, if it is."""
    if asked:
        return "--unbatched was given"
    if reason := shape_obstacle(inputs):
        return reason
    if operator := dynamic_quantiser(cut.dense) or dynamic_quantiser(cut.index):
        return f"its dynamic quantisation ({operator}) takes a scale from all the rows"
    # Bags of one id each look like independent rows, so an example alone cannot clear such a graph.
    if not has_varied and (not probes or any(is_op(node, *_SPLITS_BAGS) for node in graph.nodes)):
        return "it does not accept inputs that have one row each for every row of the batch"
    return ""


def _source_outputs(run: SourceRun, request: Tensors) -> Tensors:
    try:
        return run(request)
    except GraphFailure as failure:
        raise InputError(f"the source graph fails on a request, in {failure}") from failure


def _led_by_rows(
    graph: EditedGraph, sites: Sequence[Site], trial: TrialRun, probes: Sequence[Tensors]
) -> set[int]:
    """Return the sites whose index has a row for each row of a batch, whatever that holds."""
    uneven = sized_by_values(graph)
    led = {number for number, site in enumerate(sites) if site.index not in uneven}
    for (request, *_), size in itertools.product(by_shape(probes), (2, 3, 7)):
        indices = trial.indices(take_rows(request, np.arange(size) % rows_of(request)))
        led = {number for number in led if indices[number].shape[:1] == (size,)}
    return led


def _checked_cut(
    folded: Cut,
    plain: Cut,
    tables: Sequence[GraphTable],
    checked: Sequence[CheckedRequest],
    from_plain: Sequence[CheckedRequest],
    tolerance: float,
) -> Cut:
    """Return the folded cut if it agrees with the source and the plain cut, or else the latter."""
    if not checked:
        raise InputError(
            "the graph accepts neither the example's ids nor made-up ones, so nothing can be "
            "checked. Give an example whose ids are rows of the graph's own tables"
        )
    with contextlib.suppress(InputError):
        if largest_difference(TrialRun(folded, tables), [*checked, *from_plain]) <= tolerance:
            return folded
    if (error := largest_difference(TrialRun(plain, tables), checked)) > tolerance:
        raise Error(
            f"the converted graph's outputs differ from the source's by {error:.1e}, more than "
            f"the {tolerance:.0e} allowed; nothing was published. If it draws random numbers, as "
            "dropout does in training, export it in evaluation mode"
        )
    log.info("Pooling and joining rows in the lookup moved the outputs, so the graph does those.")
    return plain


def _outputs(
    graph: EditedGraph, inputs: Sequence[NamedTensor], seen: Sequence[Tensors], batching: Batching
) -> tuple[NamedTensor, ...]:
    """Describe the outputs. A size is fixed if it is declared so, and every run agreed."""
    has_fixed_rows = all(ANY_SIZE not in tensor.shape[1:] for tensor in inputs)
    tensors = []
    for value in graph.outputs:
        kind, arrays = value_type(value), [outputs[value.name] for outputs in seen]
        if kind.element not in _DATATYPES:
            raise InputError(
                f"the output {value.name} is not a tensor of a type that Triton can carry. If it "
                "comes from ZipMap, export the model with zipmap=False"
            )
        rank = arrays[0].ndim
        declared = (
            kind.shape if kind.shape is not None and len(kind.shape) == rank else [None] * rank
        )
        shape = []
        for axis, size in enumerate(declared):
            (first, *others) = {array.shape[axis] for array in arrays}
            is_fixed = size == first or (has_fixed_rows and not batching.unbatched_because)
            is_batch = axis == 0 and not batching.unbatched_because
            shape.append(first if is_fixed and not others and not is_batch else ANY_SIZE)
        tensors.append(NamedTensor(value.name, _DATATYPES[kind.element], tuple(shape)))
    return tuple(tensors)
