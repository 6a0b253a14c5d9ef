"""Dividing the cut of a shared call into the stage that runs once, and the stage for its rows."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx
from onnx import ValueInfoProto, helper

from embedding_backend.base.arrays import Array
from serving.convert.named.cut import Cut
from serving.convert.named.graph import EditedGraph, ValueType
from serving.convert.named.graph_file import ExternalFiles, from_model
from serving.convert.named.sites import GraphTable
from serving.convert.named.trial import TrialRun
from serving.protocol.named import Tensors
from serving.repository.named_info import NamedLookup, SharedInfo, StageInfo
from serving.scoring.onnx_edits import reads


@dataclass(frozen=True)
class SharedStages:
    """The two stages of a shared call, and their graphs by file name."""

    info: SharedInfo
    graphs: Mapping[str, onnx.ModelProto]

    def write(self, folder: Path) -> None:
        for name, model in self.graphs.items():
            (folder / name).write_bytes(model.SerializeToString())


def divide(
    cut: Cut, shared: Collection[str], tables: Sequence[GraphTable], call: Tensors
) -> SharedStages:
    """Put all that reads no own input in the first stage. `call` is any shared call."""
    index, dense = (_editable(model) for model in (cut.index, cut.dense))
    own_inputs = [name for name in call if name not in shared]
    own_indices = index.reached_from(own_inputs)
    own_lookups = tuple(item for item in cut.lookups if item.index in own_indices)
    once_lookups = tuple(item for item in cut.lookups if item.index not in own_indices)

    own = dense.reached_from([*own_inputs, *(item.vectors for item in own_lookups)])
    inputs = {value.name for value in dense.inputs}
    once = dense.reached_from(inputs - own) - own - inputs
    wanted = [name for node in dense.nodes if own & {*node.output} for name in reads(node)]
    wanted += [value.name for value in dense.outputs]
    passed = [ValueInfoProto(name=name) for name in dict.fromkeys(wanted) if name in once]
    if passed:
        untyped = Cut(cut.index, dense.part(passed, dense.inputs), cut.lookups, {})
        values, types = TrialRun(untyped, tables)(call), dense.types()
        passed = [_declared(value.name, values[value.name], types) for value in passed]

    graphs: dict[str, onnx.ModelProto] = {}

    def add(
        file: str, graph: EditedGraph, outputs: list[ValueInfoProto], *given: ValueInfoProto
    ) -> str | None:
        if not outputs:
            return None
        graphs[file] = graph.part(outputs, [*graph.inputs, *given])
        return file

    def indices(lookups: Sequence[NamedLookup]) -> list[ValueInfoProto]:
        return [value for value in index.outputs if any(i.index == value.name for i in lookups)]

    first = StageInfo(
        add("once_index.onnx", index, indices(once_lookups)),
        once_lookups,
        add("once_dense.onnx", dense, passed),
    )
    second = StageInfo(
        add("rows_index.onnx", index, indices(own_lookups)),
        own_lookups,
        add("rows_dense.onnx", dense, dense.outputs, *passed),
    )
    return SharedStages(SharedInfo(first, second), graphs)


def _editable(model: onnx.ModelProto) -> EditedGraph:
    return from_model(onnx.ModelProto.FromString(model.SerializeToString()), ExternalFiles(Path()))


def _declared(name: str, value: Array, types: Mapping[str, ValueType]) -> ValueInfoProto:
    """Declare a value with its type in a trial, and only the sizes that inference proves."""
    element = helper.np_dtype_to_tensor_dtype(value.dtype)
    return helper.make_tensor_value_info(name, element, types.get(name, ValueType()).shape)
