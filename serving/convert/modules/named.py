"""The conversion of a module into a named model: trace it, check the trace, and cut the graph."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from onnx import helper
from torch import Tensor, nn

from embedding_backend.base.errors import FormatError
from embedding_backend.formats.source import short_list
from embedding_backend.store.codecs import RowType
from serving.convert.example import unsupported_module
from serving.convert.modules.branches import require_one_path
from serving.convert.modules.call import ModuleCall
from serving.convert.modules.export import Export, export, exportable, weight_names
from serving.convert.modules.plain_lookups import PlainLookups
from serving.convert.modules.rounding import rounding_slack
from serving.convert.modules.sizes import (
    AxisGroup,
    huge_ids,
    other_values,
    small_example,
    varying_axes,
)
from serving.convert.modules.torchrec_tables import hashed_tables, is_sharded, unsharded
from serving.convert.named.analysis import (
    FP16_TOLERANCE,
    TOLERANCE,
    CheckedRequest,
    largest_difference,
)
from serving.convert.named.graph import EditedGraph
from serving.convert.named.graph_file import ExternalFiles, from_model
from serving.convert.named.pipeline import ConvertedGraph, GraphSource, convert_graph
from serving.convert.named.strings import spec_inputs
from serving.convert.spec import Spec
from serving.convert.spec_tables import spec_tables
from serving.protocol.named import Tensors
from serving.scoring.named_graphs import Graph, GraphFailure
from serving.scoring.onnx_cpu import CPU_PROVIDER, open_session

log = logging.getLogger(__name__)

# The most that is put down to rounding, however long a module's sums are.
_MOST_ROUNDING, _FP16_MOST_ROUNDING = 1e-4, 1e-2


def convert_named(
    module: nn.Module,
    example: object,
    spec: Spec,
    repository: Path,
    name: str,
    dtype: RowType | None,
    *,
    allow_changed_inputs: bool,
) -> ConvertedGraph:
    """Publish a module, which is in evaluation mode, as the next version of REPO/NAME."""
    texts = spec_inputs(spec, Path())
    with unsharded(module):
        encoders = {key: each.as_ids for key, each in texts.items()}
        call = ModuleCall(module, example, encoders, spec.shared_inputs)
        source = replace(_graph_source(call, spec), text_inputs=texts)
        given = CheckedRequest(call.example, call.outputs(call.example))
    has_shards = any(map(is_sharded, module.modules()))
    if has_shards and largest_difference(call.outputs, [given]) > source.expected_tolerance:
        raise unsupported_module(
            "it gives other outputs once its tables are unsharded. Does it rely on the order of a "
            "KeyedTensor's values? Take them by key"
        )
    return convert_graph(
        source, spec, repository, name, dtype=dtype, allow_changed_inputs=allow_changed_inputs
    )


def require_traceable(call: ModuleCall, request: Tensors) -> None:
    """Refuse a module whose Python code is steered by its input's values."""

    def run(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        with exportable(call.module, PlainLookups()):
            return call(inputs)

    require_one_path(run, request)


def _graph_source(call: ModuleCall, spec: Spec) -> GraphSource:
    names = weight_names(call.module)
    hashed = {names[weight]: table for weight, table in hashed_tables(call.module).items()}
    example = small_example(call)
    if largest_difference(call.outputs, [example]) > TOLERANCE:
        raise unsupported_module("its output is random, or depends on earlier calls")
    require_traceable(call, example.inputs)
    same_size = [example, *other_values(call, example.inputs)]
    groups = varying_axes(call, example.inputs)

    def exported_with(groups: Sequence[AxisGroup]) -> Export:
        return export(call, example.inputs, names, [axis for g in groups for axis in g.axes])

    exported = exported_with(groups)
    in_fp16 = any(array.dtype == np.float16 for array in exported.weights.values())
    tolerance = FP16_TOLERANCE if in_fp16 else TOLERANCE
    most_rounding = _FP16_MOST_ROUNDING if in_fp16 else _MOST_ROUNDING
    if not hashed:  # Raw ids are no rows of the trace's tables, so only the result can be checked.
        run = _ExportRun(exported, most_rounding)
        _check_values(run, same_size)
        _warn_of_huge_ids(run, call, example.inputs)
        if len(kept := _followed_groups(run, groups)) < len(groups):
            exported, groups = exported_with(kept), kept
    resized = [c for group in groups for c in group.checked if not _has_size_one(c, group)]
    expected = same_size + (resized if hashed else [group.checked[0] for group in groups])
    elsewhere = spec_tables(spec, Path())
    return GraphSource(
        type(call.module).__name__,
        _with_weights(exported, same_size + resized),
        example.inputs,
        {key: table for key, table in hashed.items() if key in exported.weights} | elsewhere,
        expected=() if elsewhere else expected,
        expected_tolerance=min(tolerance + rounding_slack(call, expected), most_rounding),
    )


class _ExportRun:
    """An export in ONNX Runtime, which reads the module's own weights."""

    def __init__(self, exported: Export, tolerance: float) -> None:
        try:
            session = open_session(exported.model.SerializeToString(), 1, [CPU_PROVIDER])
        except FormatError as error:
            cause = error.__cause__
            raise unsupported_module(f"ONNX Runtime cannot load its export: {cause}") from error
        self._graph, self._weights, self._tolerance = Graph(session), exported.weights, tolerance

    def fault(self, checked: CheckedRequest, *, may_fail: bool = False) -> str:
        """Say how the export departs from the module on a request, if it does."""
        try:
            outputs = self._graph.run(checked.inputs | self._weights)
        except GraphFailure as failure:
            return "" if may_fail else f"fails in {failure}"
        for name, expected in checked.outputs.items():
            if may_fail and outputs[name].size == expected.size:
                outputs[name] = outputs[name].reshape(expected.shape)
        error = largest_difference(lambda _: outputs, [checked])
        # Long sums round in proportion to their terms, which the largest output stands for.
        floats = (a[np.isfinite(a)] for a in checked.outputs.values() if a.dtype.kind == "f")
        scale = max((float(np.abs(array).max(initial=1)) for array in floats), default=1)
        return f"differs from it by {error:.1e}" if error > self._tolerance * scale else ""


def _check_values(run: _ExportRun, requests: Sequence[CheckedRequest]) -> None:
    """Check an export on the example, which is first, and on other values in its shapes."""
    if fault := run.fault(requests[0]):
        raise unsupported_module(f"on the example, its export {fault}")
    if fault := next(filter(None, map(run.fault, requests[1:])), ""):
        raise unsupported_module(
            f"on other values than the example's, its export {fault}. Does its code take values "
            "out of torch, or use `.data`?"
        )


def _warn_of_huge_ids(run: _ExportRun, call: ModuleCall, example: Tensors) -> None:
    """Name the inputs whose arithmetic is not exact in 64 bits. Most inputs never need that."""
    if names := [name for name in example if any(map(run.fault, huge_ids(call, example, name)))]:
        log.warning(
            "warning: with whole numbers above 2^53 in %s, the model differs from the module, as "
            "where sum() adds ids. Do not send such values.",
            short_list(names),
        )


def _followed_groups(run: _ExportRun, groups: Sequence[AxisGroup]) -> list[AxisGroup]:
    """Check an export at other sizes, and return the groups whose size it has not fixed."""
    kept = []
    for group in groups:
        faults = (run.fault(c, may_fail=_has_size_one(c, group)) for c in group.checked)
        if not (fault := next(filter(None, faults), "")):
            kept.append(group)
        elif group.is_batch:
            raise unsupported_module(
                f"at another batch size, its export {fault}. Does its code loop or branch on the "
                "number of rows, or pass that to int()?"
            )
        else:
            log.warning(
                "warning: requests must have the example's size in %s. The trace has fixed it, "
                "as a Python loop or branch on that size does.",
                ", ".join(f"axis {axis} of {name}" for name, axis in group.axes),
            )
    return kept


def _has_size_one(checked: CheckedRequest, group: AxisGroup) -> bool:
    """Tell whether `squeeze` could drop a varying axis. A graph may then fail, or lose the axis."""
    return any(checked.inputs[name].shape[axis] == 1 for name, axis in group.axes)


def _with_weights(exported: Export, checked: Sequence[CheckedRequest]) -> EditedGraph:
    """Make the weights constants, and declare the outputs' sizes that never changed."""
    graph = from_model(exported.model, ExternalFiles(Path()))
    graph.inputs = [value for value in graph.inputs if value.name not in exported.weights]
    graph.constants |= exported.weights
    for value in graph.outputs:
        arrays = [request.outputs[value.name] for request in checked]
        sizes = zip(*(array.shape for array in arrays), strict=False)
        shape = [first if set(others) <= {first} else None for first, *others in sizes]
        value.CopyFrom(
            helper.make_tensor_value_info(value.name, value.type.tensor_type.elem_type, shape)
        )
    return graph
