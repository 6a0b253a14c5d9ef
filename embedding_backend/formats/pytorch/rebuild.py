"""The tensors that stand-ins describe: plain ones, parameters, sharded ones and NumPy's arrays."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from embedding_backend.base.arrays import Array
from embedding_backend.base.errors import InputError
from embedding_backend.formats.pytorch.archive import Storage
from embedding_backend.formats.pytorch.pickles import StandIn, integers
from embedding_backend.formats.pytorch.tensor import (
    DTYPES,
    Shape,
    Tensor,
    View,
    extent,
    unreadable,
    whole,
)

_TORCH = re.compile(r"torch\.(_utils|_tensor|tensor)\._rebuild_(\w+)")
_NUMPY = re.compile(r"numpy\._?core\.(multiarray\._reconstruct|numeric\._frombuffer)")
_PLAIN_CLASSES = ("torch.Tensor", "torch.nn.parameter.Parameter", "torch.nn.parameter.Buffer")
_PACKED_BITS = {"torchrec.tensor_types.UInt4Tensor": 4, "torchrec.tensor_types.UInt2Tensor": 2}
_MALFORMED = (AttributeError, LookupError, TypeError, ValueError, ArithmeticError, RecursionError)
_SAVE_WITH_DCP = "save the model with torch.distributed.checkpoint.save"


def rebuild(path: Path, value: Any) -> Tensor | None:
    """Return the tensor or array that an unpickled value is, or None if it is something else."""
    try:
        if isinstance(value, list | tuple):
            return _from_list(path, value)
        if isinstance(value, StandIn) and value.is_result:
            if _NUMPY.fullmatch(value.name):
                return _from_numpy(path, value)
            if _TORCH.fullmatch(value.name):
                return _tensor(path, value)
    except InputError as error:  # from one of its shards
        return unreadable(path, str(error))
    except _MALFORMED:
        fault = "is damaged, or saved in a layout that this release does not know"
        return replace(unreadable(path, fault), is_torch=_is_torch(value))
    return None


def opaque(path: Path, value: StandIn) -> Tensor:
    """Describe an object that only its own code could turn into a tensor."""
    fault = f"is made by {value.name}, and loading that could run code; save it as a plain tensor"
    return replace(unreadable(path, fault), is_torch=False)


def _is_torch(value: Any) -> bool:
    return isinstance(value, StandIn) and bool(_TORCH.fullmatch(value.name))


def _tensor(path: Path, value: StandIn) -> Tensor:
    if not _is_torch(value):
        return replace(opaque(path, value), is_torch=True)
    function, arguments = value.short_name.removeprefix("_rebuild_"), value.arguments
    if function in ("tensor", "tensor_v2", "tensor_v3"):
        return _strided(path, function, arguments)
    if function in ("parameter", "parameter_with_state"):
        return _tensor(path, arguments[0])
    if function.startswith("device_tensor_from") or function == "xla_tensor":
        inner = rebuild(path, arguments[0]) or opaque(path, arguments[0])
        return replace(inner, is_torch=True)
    if function in ("from_type", "from_type_v2"):
        return _subclass(path, *arguments)
    if function == "meta_tensor_no_storage":
        fault = "is on the meta device, with no data; save the model once its weights are loaded"
        return unreadable(path, fault, integers(arguments[1]))
    if function == "qtensor":
        fault = (
            "is quantised by torch.ao, which is not supported. Save the model before that, and "
            "quantise here with --dtype and --dense-dtype"
        )
        return unreadable(path, fault, integers(arguments[2]))
    return unreadable(path, "is sparse or nested; save it as an ordinary tensor")


def _strided(path: Path, function: str, arguments: tuple[Any, ...]) -> Tensor:
    storage: Storage = arguments[0]
    first, shape, strides = int(arguments[1]), integers(arguments[2]), integers(arguments[3])
    kind, flags = storage.kind, arguments[6:]
    if function == "tensor_v3":
        kind, flags = arguments[6].short_name, arguments[7:]
    if kind not in DTYPES:
        return unreadable(path, f"has the type {kind}; save it as float32", shape)
    if any(flags):
        return unreadable(path, "is a negated view; save its resolve_neg()", shape)
    dtype = DTYPES[kind]
    needed = max(first + extent(shape, strides), math.prod(shape)) * dtype.itemsize
    if min(first, 0, *shape, *strides) < 0 or (needed > storage.size and 0 not in shape):
        return unreadable(path, f"has the shape {list(shape)}, but fewer values", shape)
    view = View(storage.file, storage.offset + first * dtype.itemsize, dtype, shape, strides)
    return whole(path, dtype, shape, view)


def _subclass(path: Path, function: StandIn, kind: StandIn, arguments: Any, state: Any) -> Tensor:
    """Rebuild a subclass of Tensor. Only those are known whose values need none of their code."""
    made = function(*arguments)
    made.state = state
    if kind.name in _PLAIN_CLASSES:
        return _tensor(path, made)
    if kind.name in _PACKED_BITS:
        return replace(_tensor(path, made.attributes["elem"]), bits=_PACKED_BITS[kind.name])
    if kind.short_name == "ShardedTensor" and kind.name.startswith("torch.distributed."):
        local_shards, metadata = state[0], state[1].attributes
        shards = [
            (part["tensor"], part["metadata"].attributes["shard_offsets"])
            for part in (shard.attributes for shard in local_shards)
        ]
        dtype = metadata["tensor_properties"].state[0]
        return _sharded(path, dtype, integers(metadata["size"]), shards)
    if kind.short_name == "DTensor" and kind.name.startswith("torch.distributed."):
        return _distributed(path, made)
    if kind.short_name == "FlatParameter":
        return unreadable(path, f"is one of FSDP's flat parameters; {_SAVE_WITH_DCP}")
    is_wrapper = function.short_name == "_rebuild_wrapper_subclass"
    return replace(opaque(path, kind), is_torch=True, shape=integers(arguments[2]) * is_wrapper)


def _sharded(path: Path, dtype: StandIn, shape: Shape, shards: list[tuple[Any, Any]]) -> Tensor:
    """Make a tensor from one rank's shards, each given as its values and its corner."""
    parts = [(_tensor(path, values), integers(corner)) for values, corner in shards]
    placed = tuple(shard for part, corner in parts for shard in part.placed(corner))
    # TorchRec may declare float32 for a table whose shards are float16.
    held = parts[0][0].dtype if parts else DTYPES[dtype.short_name]
    return Tensor(path, held, shape, placed, is_sharded=True)


def _distributed(path: Path, made: StandIn) -> Tensor:
    """Rebuild a DTensor, whose place in the whole follows from its rank's place in the mesh."""
    dtype, shape = made.arguments[1], integers(made.arguments[2])
    local, spec = made.attributes["_local_tensor"], made.attributes["_spec"].attributes
    if local.short_name == "_rebuild_from_type_v2":
        _, kind, _, state = local.arguments
        if kind.short_name == "LocalShardsWrapper":  # TorchRec's, which records its corners
            fields = state[1] if isinstance(state, tuple) else state
            chunks = fields["_storage_meta"].attributes["chunks"]
            corners = (chunk.attributes["offsets"] for chunk in chunks)
            shards = list(zip(fields["_local_shards"], corners, strict=False))
            return _sharded(path, dtype, shape, shards)
    mesh = spec["mesh"].attributes
    corner, sides = [0] * len(shape), list(shape)
    axes = zip(spec["placements"], _mesh_shape(mesh), mesh["_coordinate_on_dim"], strict=True)
    for placement, ranks, rank in axes:
        if placement.short_name == "Shard":  # split as torch.chunk does
            dim = placement.attributes["dim"]
            step = math.ceil(sides[dim] / ranks)
            before = min(rank * step, sides[dim])
            corner[dim], sides[dim] = corner[dim] + before, min(step, sides[dim] - before)
        elif placement.short_name != "Replicate":
            return unreadable(path, f"is placed as {placement.short_name}; {_SAVE_WITH_DCP}", shape)
    if 0 in sides:
        return _sharded(path, dtype, shape, [])
    if _tensor(path, local).shape != tuple(sides):
        return unreadable(path, f"is sharded unevenly; {_SAVE_WITH_DCP}", shape)
    return _sharded(path, dtype, shape, [(local, corner)])


def _mesh_shape(mesh: dict[str, Any]) -> list[int]:
    """Return the sides of a DeviceMesh, which releases of torch record in different ways."""
    if "_layout" not in mesh:
        return list(integers(mesh["mesh"].arguments[2]))
    layout = mesh["_layout"].attributes
    if "axes" in layout:
        return [int(np.prod(axis.attributes["shape"])) for axis in layout["axes"]]
    sides = layout["shape"] if isinstance(layout["shape"], tuple) else (layout["shape"],)
    return [int(np.prod(side)) for side in sides]


def _from_numpy(path: Path, value: StandIn) -> Tensor | None:
    if value.short_name == "_frombuffer":  # from protocol 5 on
        data, kind, shape, order = value.arguments
    else:
        _, shape, kind, by_column, data = value.state
        order = "F" if by_column else "C"
    if not re.fullmatch(r"[biufSU]\d+", kind.arguments[0]):
        return _from_list(path, data) if isinstance(data, list) else None
    if isinstance(data, StandIn):  # Before protocol 3, bytes are saved as text.
        data = data.arguments[0] if data.arguments else ""
    data = data.encode("latin1") if isinstance(data, str) else data
    dtype = np.dtype(kind.arguments[0]).newbyteorder(kind.state[1])
    return _in_memory(path, np.frombuffer(data, dtype).reshape(shape, order=order))


def _from_list(path: Path, values: list[Any] | tuple[Any, ...]) -> Tensor | None:
    """Make an array of a list of integers or strings, as it may hold a table's ids."""
    if values and all(type(value) is int and -(2**63) <= value < 2**64 for value in values):
        return _in_memory(path, np.array([value % 2**64 for value in values], np.uint64))
    if values and all(isinstance(value, str) for value in values):
        fault = "holds strings, and a table's ids must be integers"
        return Tensor(path, np.dtype(str), (len(values),), fault=fault, is_torch=False)
    return None


def _in_memory(path: Path, array: Array) -> Tensor:
    tensor = whole(path, array.dtype, array.shape, lambda start, stop: array[start:stop])
    return replace(tensor, is_torch=False)
