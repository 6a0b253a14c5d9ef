"""A named model's routes when its dense graph is compiled for a GPU.

The compiler cannot follow the graphs that conversion made for shared calls, so those calls run the
ordinary graphs too. Each lookup is divided into its shared bags and the rest, and the kernels then
compute once whatever depends on nothing else.
"""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from embedding_backend.base.arrays import Array, Int64s
from embedding_backend.tables import Tables
from serving.compiler.gpu.operations import FusedPlan
from serving.compiler.lowering import lower
from serving.compiler.targets import GPU
from serving.compiler.values import Unsupported
from serving.protocol.named import NamedSignature, Tensors, rows_of
from serving.repository.layout import DENSE_GRAPH
from serving.repository.named_info import INDEX_GRAPH, NamedInfo, NamedLookup
from serving.scoring.compiled import Plans
from serving.scoring.compiled_gpu import CompiledGpuExecutor
from serving.scoring.named_graphs import GraphFailure, Runnable
from serving.scoring.named_lookups import PlannedLookup
from serving.scoring.named_stage import Route, Stage
from serving.scoring.onnx_edits import load_graph


@dataclass(frozen=True)
class _Part:
    """A lookup of a shared call: all of an ordinary lookup, or some of its columns."""

    lookup: NamedLookup
    is_shared: bool
    source: str  # the index that it takes its ids from
    columns: Int64s | None = None

    def ids(self, indices: Tensors) -> Array:
        return (
            indices[self.source] if self.columns is None else indices[self.source][:, self.columns]
        )


def with_pipeline(
    stage: Stage, plans: Plans, tables: Tables, example: Tensors, once: Collection[str] = ()
) -> Stage:
    """Give a stage its pipeline. `once` names the inputs and the vectors that have one row."""
    lookups = {}
    for lookup, bags in zip(stage.lookups, stage.bags(stage.indices(example)), strict=True):
        rows = 1 if lookup.vectors in once else rows_of(example)
        lookups[lookup.vectors] = (bags.layout, bags.rows // rows)
    return replace(stage, pipeline=CompiledGpuExecutor(plans, tables, lookups, once))


def shared_route(
    folder: Path, tables: Tables, info: NamedInfo, index: Runnable, example: Tensors
) -> Route:
    """Make the route of shared calls. `index` runs the ordinary index graph."""
    dense, own_ids = load_graph(folder / DENSE_GRAPH), _own_ids(folder, info)
    widths = {table.name: table.width for table in tables.schema.tables}
    parts = [
        part
        for lookup in info.lookups
        for part in _divide(lookup, own_ids.get(lookup.index), widths, dense.graph)
    ]
    stage = Stage(
        _SharedIndex(index, info.signature, parts),
        [PlannedLookup(part.lookup, tables.schema, info.wrap_rows) for part in parts],
        _OnlyInThePipeline(),
    )
    once = [*info.signature.shared, *(part.lookup.vectors for part in parts if part.is_shared)]
    plans = Plans(lower(dense, GPU, fewest_rows=info.fewest_rows))
    return Route(with_pipeline(stage, plans, tables, example, once))


def _own_ids(folder: Path, info: NamedInfo) -> dict[str, Array]:
    """Say for each index which of a row's ids depend on an input that is not shared.

    If the compiler cannot follow the index graph, nothing is known of any.
    """
    try:
        plan = lower(load_graph(folder / INDEX_GRAPH), GPU, fewest_rows=info.fewest_rows)
    except Unsupported:
        return {}
    own = FusedPlan(plan).depending_on(plan.inputs.keys() - set(info.signature.shared))
    return {name: own[name].reshape(value.shape) for name, value in plan.outputs.items()}


def _divide(
    lookup: NamedLookup, is_own: Array | None, widths: Mapping[str, int], dense: onnx.GraphProto
) -> list[_Part]:
    """Divide a lookup if it has both shared and own bags, and make `dense` join their vectors."""
    if is_own is None or lookup.form != "columns":
        return [_Part(lookup, is_own is not None and not is_own.any(), lookup.index)]
    bags = [replace(columns, count=1) for columns in lookup.columns for _ in range(columns.count)]
    bag_of_id = np.arange(len(bags)).repeat([bag.bag for bag in bags])
    is_shared = ~np.isin(np.arange(len(bags)), bag_of_id[is_own.any(axis=0)])
    if is_shared.all() or not is_shared.any():
        return [_Part(lookup, bool(is_shared.all()), lookup.index)]
    parts = [
        _Part(
            NamedLookup(
                f"{lookup.index}/{label}",
                f"{lookup.vectors}/{label}",
                "columns",
                tuple(itertools.compress(bags, chosen)),
            ),
            label == "shared",
            lookup.index,
            np.flatnonzero(chosen[bag_of_id]),
        )
        for label, chosen in (("own", ~is_shared), ("shared", is_shared))
    ]
    is_shared_column = is_shared.repeat([widths[bag.table] for bag in bags])
    _join(dense, lookup.vectors, [part.lookup.vectors for part in parts], is_shared_column)
    return parts


def _join(graph: onnx.GraphProto, name: str, parts: Sequence[str], is_second: Array) -> None:
    """Replace an input by two, which have its columns between them. That adds no step to a plan."""
    inputs = [value for value in graph.input if value.name != name] + [
        helper.make_tensor_value_info(part, TensorProto.FLOAT, ["rows", int(own.sum())])
        for part, own in zip(parts, (~is_second, is_second), strict=True)
    ]
    graph.ClearField("input")
    graph.input.extend(inputs)
    joined, places = f"{name}/joined", f"{name}/places"
    in_joined_order = np.argsort(is_second, kind="stable")
    graph.initializer.append(numpy_helper.from_array(np.argsort(in_joined_order), places))
    graph.node.insert(0, helper.make_node("Concat", parts, [joined], axis=1))
    graph.node.insert(1, helper.make_node("Gather", [joined, places], [name], axis=1))


@dataclass(frozen=True)
class _SharedIndex:
    """The index graph of shared calls. A shared part's index has only the first row's ids."""

    whole: Runnable
    signature: NamedSignature
    parts: Sequence[_Part]

    def run(self, values: Mapping[str, Array]) -> Tensors:
        indices = self.whole.run(self.signature.repeated(dict(values)))
        rows = self.signature.rows(values)
        first = {name: index[: len(index) // rows] for name, index in indices.items()}
        return {p.lookup.index: p.ids(first if p.is_shared else indices) for p in self.parts}


class _OnlyInThePipeline:
    """Sends a shared call that the pipeline cannot take to the route of ordinary calls."""

    def run(self, values: Mapping[str, Array]) -> Tensors:
        raise GraphFailure("compiled kernels, since a lookup does not have the request's rows")
