"""Tracing a module into an ONNX graph that holds no weight.

Each weight is exported as an input, which is only a name and a shape. It then becomes a constant
that shares the module's memory.
"""

import contextlib
import inspect
import io
import warnings
from collections.abc import Collection, Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any

import onnx
import torch
from onnx import helper
from torch import Tensor, nn

from embedding_backend.base.arrays import Array
from embedding_backend.base.errors import InputError
from serving.convert.example import Embedding, unsupported_module
from serving.convert.modules import jagged
from serving.convert.modules.branches import SizeLooks
from serving.convert.modules.call import ModuleCall, as_tensors, first_line
from serving.convert.modules.exporter_faults import (
    OPSET,
    mend_integer_bounds,
    mended_calls,
    mended_exporter,
)
from serving.convert.modules.plain_lookups import PlainLookups, name_offsets_checks
from serving.convert.modules.torchrec_tables import reading_raw_ids
from serving.convert.named.graph import declared
from serving.protocol.named import Tensors
from serving.scoring.onnx_edits import is_op, nested_graphs, reads

Axis = tuple[str, int]  # of the input with that name


@dataclass(frozen=True)
class Export:
    """A graph whose inputs are the model's, and then the `weights`."""

    model: onnx.ModelProto
    weights: dict[str, Array]


def weight_names(module: nn.Module) -> dict[Tensor, str]:
    """Name a module's tensors by their paths. A table takes the last part, where that is enough."""
    names: dict[Tensor, str] = {}
    tables: dict[Tensor, str] = {}
    for path, part in module.named_modules():
        for key, value in (part._parameters | part._buffers | vars(part)).items():
            if isinstance(value, Tensor) and value.layout == torch.strided:
                names.setdefault(value, f"{path}.{key}" if path else f"{key}.weight")
                if isinstance(part, Embedding) and key == "weight":
                    tables.setdefault(value, path)
    short = {weight: f"{name}.weight" for weight, name in short_names(tables).items() if name}
    renamed = names | short
    return renamed if len(set(renamed.values())) == len(renamed) else names


def short_names(paths: Mapping[Any, str]) -> dict[Any, str]:
    """Shorten some paths to their last parts, if those are distinct and none is a number."""
    short = {key: path.rpartition(".")[2] for key, path in paths.items()}
    distinct = len(set(short.values())) == len(short)
    numbered = any(name.isdigit() for name in short.values())
    return short if distinct and not numbered else dict(paths)


@contextlib.contextmanager
def exportable(module: nn.Module, lookups: PlainLookups) -> Iterator[None]:
    """Make a module run in the form in which it is exported, for the length of the block."""
    with jagged.traceable(), reading_raw_ids(module), mended_calls(), lookups:
        yield


def export(
    call: ModuleCall, request: Tensors, weights: Mapping[Tensor, str], varying: Collection[Axis]
) -> Export:
    """Trace a module on a request. Only the `varying` axes of its inputs may take other sizes."""
    inputs, outputs = list(request), call.output_names
    # The exporter changes some names, so it is given numbers.
    given = {f"in{n}": name for n, name in enumerate([*inputs, *weights.values()])}
    returned = {f"out{n}": name for n, name in enumerate(outputs)}
    axes = {
        key: {axis: f"{key}_{axis}" for own, axis in varying if own == name}
        for key, name in given.items()
    }
    file, traced = io.BytesIO(), _Traced(call, inputs)
    try:
        # What the warnings say is checked elsewhere.
        with warnings.catch_warnings(action="ignore"), mended_exporter():
            torch.onnx.export(
                traced.eval(),
                (*as_tensors(request).values(), *weights),
                file,  # type: ignore[arg-type]
                input_names=list(given),
                output_names=list(returned),
                dynamic_axes=axes,
                opset_version=OPSET,
                do_constant_folding=False,
                dynamo=False,
            )
    except InputError:
        raise
    except Exception as error:
        cause = first_line(error).partition("  [Caused by")[0]
        raise unsupported_module(f"torch cannot export it to ONNX: {cause}") from error
    model = onnx.load_from_string(file.getvalue())
    name_offsets_checks(model)
    mend_integer_bounds(model)
    _rename(model.graph, given | returned)
    used = {value.name for value in model.graph.input}
    arrays = {name: _shared(name, weight) for weight, name in weights.items() if name in used}
    _require_norms_unseen(model, traced.lookups, weights)
    del model.graph.input[:], model.graph.value_info[:]
    model.graph.input.extend(declared(name, array) for name, array in (request | arrays).items())
    for name, axis in varying:
        size = model.graph.input[inputs.index(name)].type.tensor_type.shape.dim[axis]
        size.dim_param = f"{name}_{axis}"
    for value in model.graph.output:
        value.CopyFrom(
            helper.make_tensor_value_info(value.name, value.type.tensor_type.elem_type, None)
        )
    return Export(model, arrays)


class _Traced(nn.Module):
    """A call, as the exporter takes it. The module reaches its weights by itself."""

    def __init__(self, call: ModuleCall, inputs: list[str]) -> None:
        super().__init__()
        self.call, self.inputs, self.lookups = call, inputs, PlainLookups()

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        module = self.call.module
        with _len_traced(module), SizeLooks(), exportable(module, self.lookups):
            outputs = self.call(dict(zip(self.inputs, tensors, strict=False)))
        return tuple(output.clone() for output in outputs.values())


@contextlib.contextmanager
def _len_traced(module: nn.Module) -> Iterator[None]:
    """Make `len(tensor)` mean `tensor.size(0)` in a module's own code, as a trace would fix it."""

    def length(value: Sized) -> int:
        return value.size(0) if isinstance(value, Tensor) else len(value)

    with contextlib.ExitStack() as stack:
        for part in module.modules():
            names = getattr(inspect.unwrap(part.forward), "__globals__", {})
            is_torch = names.get("__name__", "").partition(".")[0] in ("torch", "torchrec")
            if not is_torch and "len" not in names:
                names["len"] = length
                stack.callback(names.pop, "len")
        yield


def _rename(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    """Give some values their names, and keep all others clear of those."""

    def renamed(name: str) -> str:
        return names.get(name, name and f"module/{name}")

    for part in (graph, *(inner for node in graph.node for inner in nested_graphs(node))):
        values: list[Any] = [*part.input, *part.output, *part.value_info, *part.initializer]
        for value in values:
            value.name = renamed(value.name)
        for node in part.node:
            node.input[:] = map(renamed, list(node.input))
            node.output[:] = map(renamed, list(node.output))


def _shared(name: str, weight: Tensor) -> Array:
    if weight.dtype == torch.bfloat16:
        raise unsupported_module(f"{name} is bfloat16; call .float() or .half() first")
    return weight.detach().numpy()


def _require_norms_unseen(
    model: onnx.ModelProto, lookups: PlainLookups, names: Mapping[Tensor, str]
) -> None:
    """Refuse a weight that a lookup rescales in place, if anything else could see that."""
    for weight, norms in lookups.norms.items():
        if not any(norms):
            continue
        name = names.get(weight)
        readers = [node for node in model.graph.node if name in reads(node)]
        gathers = [node for node in readers if is_op(node, "Gather")]
        others = [node for node in readers if not is_op(node, "Gather", "Shape")]
        if name is None or others or len(set(norms)) > 1 or len(gathers) > len(norms):
            raise unsupported_module(
                f"max_norm rescales the rows of {name or 'a table'} as they are read, and the "
                "module may use them in another way too, so its output depends on earlier calls. "
                "Rescale the rows once with torch.renorm, and drop max_norm"
            )
