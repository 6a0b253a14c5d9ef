"""Reading an ONNX file. Constants in external files are mapped, and not loaded."""

import contextlib
import itertools
import math
import mmap
import zipfile
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, inliner, numpy_helper

from embedding_backend.base.arrays import Array
from embedding_backend.base.errors import InputError
from embedding_backend.native.mapped_file import advise, map_file
from serving.convert.graph import rename
from serving.convert.named.graph import SMALL_BYTES, EditedGraph
from serving.scoring.onnx_edits import attribute, in_order, is_op, nested_graphs

SUFFIX = ".onnx"

_LARGEST_MESSAGE = (1 << 31) - 1  # bytes, in protobuf
_PLAIN_CONSTANTS = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


class ExternalFiles:
    """The files beside a model that hold its constants. Links are followed."""

    def __init__(self, model: Path) -> None:
        self._model = model
        self._mappings: dict[str, Array] = {}

    def array(self, tensor: TensorProto) -> Array:
        """Return a constant's values, which stay in their file if it has one."""
        if tensor.data_location != TensorProto.EXTERNAL:
            return numpy_helper.to_array(tensor)
        dtype = np.dtype(helper.tensor_dtype_to_np_dtype(tensor.data_type))
        size = math.prod(tensor.dims) * dtype.itemsize
        data = self._data(tensor, size)
        if len(data) == size:
            return data.view(dtype).reshape(tensor.dims)
        self.load(tensor)  # Its values are packed, several to a byte.
        return numpy_helper.to_array(tensor)

    def load(self, tensor: TensorProto) -> None:
        """Bring a constant's bytes into its message."""
        if tensor.data_location == TensorProto.EXTERNAL:
            tensor.raw_data = self._data(tensor, None).tobytes()
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")

    def release(self) -> None:
        """Let go of the pages that have been read, so that memory stays flat."""
        for mapping in self._mappings.values():
            advise(mapping, mmap.MADV_DONTNEED)

    def _data(self, tensor: TensorProto, size: int | None) -> Array:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        subject = f"{self._model} keeps its constant {tensor.name!r} in"
        if Path(location).is_absolute() or ".." in Path(location).parts:
            raise InputError(
                f"{subject} {location!r}, but ONNX allows only files in its own folder"
            )
        path = self._model.parent / location
        if not path.is_file():  # The model may be a link, and its files be beside its target.
            path = next(filter(Path.is_file, [self._model.resolve().parent / location]), path)
        if not path.is_file():
            state = "a link that leads nowhere" if path.is_symlink() else "missing"
            raise InputError(f"{subject} {path}, which is {state}; copy it with the model")
        if location not in self._mappings:
            self._mappings[location] = map_file(path) if path.stat().st_size else np.empty(0, "u1")
        mapping, start = self._mappings[location], int(entries.get("offset", 0))
        stop = start + int(entries.get("length", len(mapping) - start if size is None else size))
        if stop > len(mapping):
            raise InputError(f"{subject} {path}, which is truncated: it needs {stop:,} bytes")
        return mapping[start:stop]


def is_graph_file(path: Path) -> bool:
    """Tell whether a path is meant to be an ONNX model, or the archive of one."""
    return path.suffix.lower() == SUFFIX or _is_archived_model(path)


def read_graph_file(path: Path) -> tuple[EditedGraph, ExternalFiles]:
    if _is_archived_model(path):
        raise InputError(
            f"{path} is a zip archive, as tf2onnx writes with --large_model. Unzip it into a "
            "folder, and convert the .onnx file there"
        )
    if path.stat().st_size > _LARGEST_MESSAGE:
        raise InputError(
            f"{path} is over 2 GB, so it is no ONNX file; export it with external data"
        )
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise InputError(f"{path} is truncated, or not an ONNX model: {error}") from error
    if not model.graph.output:
        raise InputError(f"{path} is not an ONNX model: it holds no graph with an output")
    files = ExternalFiles(path)
    return from_model(model, files), files


def from_model(model: onnx.ModelProto, files: ExternalFiles) -> EditedGraph:
    """Take a model apart for editing. The message is emptied."""
    constants = {tensor.name: files.array(tensor) for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in constants]
    del model.graph.initializer[:]
    if model.functions:
        model = inliner.inline_local_functions(model)
    constants |= _lift_from_subgraphs(model.graph, {*constants}, files)
    nodes = []
    for node in model.graph.node:
        if (values := _constant(node, files)) is not None:
            constants[node.output[0]] = values
            continue
        nodes.append(node)
        inner = [n for graph in nested_graphs(node) for n in graph.node]
        for tensor in (a.t for n in (node, *inner) for a in n.attribute if a.HasField("t")):
            files.load(tensor)
        for tensor in (t for graph in nested_graphs(node) for t in graph.initializer):
            files.load(tensor)
    for value in (*inputs, *model.graph.output):
        for size in value.type.tensor_type.shape.dim:
            if size.HasField("dim_value") and size.dim_value <= 0:  # as some exporters write "any"
                size.ClearField("dim_value")
    shell = onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
    shell.graph.name = "graph"
    shell.graph.sparse_initializer.extend(model.graph.sparse_initializer)
    # Copies, since any part of the message would keep all of its memory.
    graph = EditedGraph(shell, inputs, list(model.graph.output), in_order(nodes), constants).copy()
    graph.inputs, graph.outputs = (
        [onnx.ValueInfoProto.FromString(value.SerializeToString()) for value in values]
        for values in (graph.inputs, graph.outputs)
    )
    return graph


def _lift_from_subgraphs(
    top: onnx.GraphProto, weights: set[str], files: ExternalFiles
) -> dict[str, Array]:
    """Take the weights out of loops and branches, and give no two values the same name.

    Sizes and axes stay, since shape inference reads only a subgraph's own constants.
    """
    taken, lifted = weights | _defined_in(top), dict[str, Array]()
    for body in list(nested_graphs(top))[1:]:
        for name in sorted(_defined_in(body) & taken):
            used = taken | _defined_in(body)
            numbered = (f"{name}_{number}" for number in itertools.count(2))
            rename(body, name, next(new for new in numbered if new not in used))
        taken |= _defined_in(body)
        stored = {tensor.name: files.array(tensor) for tensor in body.initializer}
        stored |= {n.output[0]: a for n in body.node if (a := _constant(n, files)) is not None}
        ends = {value.name for value in (*body.input, *body.output)}
        own = {
            name: array
            for name, array in stored.items()
            if name not in ends and (array.ndim > 1 or array.nbytes > SMALL_BYTES)
        }
        for tensor in [tensor for tensor in body.initializer if tensor.name in own]:
            body.initializer.remove(tensor)
        for node in [node for node in body.node if node.output[0] in own]:
            body.node.remove(node)
        lifted |= own
    return lifted


def _defined_in(graph: onnx.GraphProto) -> set[str]:
    names = {name for node in graph.node for name in node.output if name}
    return names | {value.name for value in graph.input} | {t.name for t in graph.initializer}


def _constant(node: onnx.NodeProto, files: ExternalFiles) -> Array | None:
    if not is_op(node, "Constant"):
        return None
    (kind,) = (item.name for item in node.attribute)
    if kind == "value":
        return files.array(node.attribute[0].t)
    return (
        np.array(attribute(node, kind), _PLAIN_CONSTANTS[kind])
        if kind in _PLAIN_CONSTANTS
        else None
    )


def _is_archived_model(path: Path) -> bool:
    if not path.is_file() or not zipfile.is_zipfile(path):
        return False
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return any(name.endswith(SUFFIX) for name in archive.namelist())
    return False
