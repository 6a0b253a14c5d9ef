"""Values that a graph computes from constants alone, read some rows at a time.

A table may be cast, dequantised, masked, transposed or joined on its way to a Gather. Those steps
are applied to each chunk of rows, so that the whole table is never in memory.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import NodeProto, ValueInfoProto, helper

from embedding_backend.base.arrays import Array, Int64s
from serving.convert.named.graph import EditedGraph, is_repeatable
from serving.convert.named.sessions import open_graph
from serving.scoring.named_graphs import Graph
from serving.scoring.onnx_edits import attribute, is_op

Rows = slice | Int64s

_ELEMENTWISE = (
    *("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Sqrt", "Pow", "Exp", "Log", "Tanh", "Sigmoid"),
    *("Relu", "Clip", "Min", "Max", "Where", "Cast", "QuantizeLinear", "DequantizeLinear"),
)
_SCATTERED_ROWS = 32  # read between two releases, since each may map megabytes around it


class Constant:
    """A constant value. `taken` lists the rows that have been read by number."""

    def __init__(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], read: Callable[[Rows], Array]
    ) -> None:
        self.shape, self.dtype, self._read = shape, dtype, read
        self.taken: list[Int64s] = []

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def take(self, rows: Rows) -> Array:
        """Return some rows: a range, or those with the given numbers."""
        if not isinstance(rows, slice):
            self.taken.append(rows)
        return self._read(rows)

    def whole(self) -> Array:
        return self._read(slice(None))


class Constants:
    """The constant values of a graph, by name. `release` frees the pages of mapped files."""

    def __init__(self, graph: EditedGraph, release: Callable[[], None]) -> None:
        self._graph, self._release = graph, release
        self._values: dict[str, Constant] = {}
        self._makers: dict[str, NodeProto] = {}
        self.update()

    def __contains__(self, name: str) -> bool:
        return name in self._makers or name in self._graph.constants

    def __getitem__(self, name: str) -> Constant:
        name = self.origin(name)
        if name not in self._values:
            self._values[name] = self._streamed(name) or self._of_array(self._array(name))
        return self._values[name]

    def update(self) -> None:
        """Take note of the graph's new nodes."""
        for node in self._graph.nodes:
            if is_repeatable(node) and all(not name or name in self for name in node.input):
                self._makers.update(dict.fromkeys(node.output, node))

    def origin(self, name: str) -> str:
        """Return the value of which a constant is a plain copy."""
        while is_op(node := self._makers.get(name), "Identity"):
            name = node.input[0]  # type: ignore[union-attr]
        return name

    def fits_fp16(self, name: str) -> bool:
        """Tell whether float16 holds a constant exactly, since it has 8 bits or is cast from it."""
        node = self._makers.get(self.origin(name))
        if self[name].dtype in (np.float16, np.int8, np.uint8):
            return True
        return node is not None and is_op(node, "Cast") and self.fits_fp16(node.input[0])

    def _of_array(self, array: Array) -> Constant:
        def read(rows: Rows) -> Array:
            if not array.ndim:
                return array
            if isinstance(rows, slice):
                values = np.array(array[rows], order="C")
                self._release()
                return values
            parts = []
            for part in np.array_split(rows, len(rows) // _SCATTERED_ROWS + 1):
                parts.append(array[part])
                self._release()
            return np.concatenate(parts)

        return Constant(array.shape, array.dtype, read)

    def _view(self, name: str) -> Array | None:
        """Return a value that is a stored constant, or only another view of one."""
        name = self.origin(name)
        node = self._makers.get(name)
        if node is None:
            return self._graph.constants[name]
        if not is_op(node, "Transpose", "Reshape", "Squeeze", "Unsqueeze", "Flatten"):
            return None
        if (data := self._view(node.input[0])) is None:
            return None
        if node.op_type == "Transpose":
            return data.transpose(attribute(node, "perm"))
        shape = self._graph.types().get(name)
        known = shape is not None and shape.shape is not None and all(shape.shape)
        return data.reshape(shape.shape) if known else None  # type: ignore[union-attr, arg-type]

    def _array(self, name: str) -> Array:
        if (view := self._view(name)) is not None:
            return view
        node = self._makers[name]
        if is_op(node, "Shape") and not node.attribute:
            return np.array(self[node.input[0]].shape, np.int64)
        return self._runner(node, name)({n: self[n].whole() for n in node.input if n})

    def _streamed(self, name: str) -> Constant | None:
        """Return a value whose rows each come from one row of its node's inputs."""
        node = self._makers.get(name)
        if (
            node is None
            or not is_op(node, "Concat", *_ELEMENTWISE)
            or attribute(node, "block_size")
        ):
            return None
        inputs = {n: self[n] for n in node.input if n}
        rank = max(len(value.shape) for value in inputs.values())
        if not rank:
            return None
        axis = attribute(node, "axis", 1) % max(2, rank) if rank > 1 else 0
        if node.op_type == "Concat" and axis == 0:
            return _stacked([self[n] for n in node.input])
        count = max(value.shape[0] for value in inputs.values() if len(value.shape) == rank)
        has_row_scales = node.op_type.endswith("Linear") and axis == 0
        by_row = {
            n
            for n, value in inputs.items()
            if value.shape[:1] == (count,) and (len(value.shape) == rank or has_row_scales)
        }
        fixed = {n: value.whole() for n, value in inputs.items() if n not in by_row}
        run = self._runner(node, name)

        def read(rows: Rows) -> Array:
            return run(fixed | {n: inputs[n].take(rows) for n in by_row})

        first = read(slice(2))
        return Constant((count, *first.shape[1:]), first.dtype, read)

    def _runner(self, node: NodeProto, output: str) -> Callable[[dict[str, Array]], Array]:
        """Return a function that gives one of a node's outputs, for arrays of any shape."""
        if is_op(node, "Cast"):
            dtype = np.dtype(helper.tensor_dtype_to_np_dtype(attribute(node, "to")))
            if dtype.kind in "fV":  # ONNX Runtime cannot be given NumPy's bfloat16.
                return lambda feed: feed[node.input[0]].astype(dtype)

        @functools.cache
        def session(types: tuple[tuple[str, int], ...]) -> Graph:
            inputs = [helper.make_tensor_value_info(name, kind, None) for name, kind in types]
            return open_graph(self._graph.part([ValueInfoProto(name=output)], inputs))

        def run(feed: dict[str, Array]) -> Array:
            types = ((n, helper.np_dtype_to_tensor_dtype(a.dtype)) for n, a in feed.items())
            return session(tuple(types)).run(feed)[output]

        return run


def _stacked(parts: list[Constant]) -> Constant:
    """Return the rows of several values, one after the other."""
    starts = np.cumsum([0, *(part.shape[0] for part in parts)])
    shape = (int(starts[-1]), *parts[0].shape[1:])

    def read(rows: Rows) -> Array:
        if isinstance(rows, slice):
            first, stop, _ = rows.indices(shape[0])
            ranges = (slice(max(0, first - start), max(0, stop - start)) for start in starts)
            return np.concatenate(
                [part.take(own) for part, own in zip(parts, ranges, strict=False)]
            )
        values = np.empty((len(rows), *shape[1:]), parts[0].dtype)
        for part, start in zip(parts, starts, strict=False):
            if (own := (rows >= start) & (rows < start + part.shape[0])).any():
                values[own] = part.take(rows[own] - start)
        return values

    return Constant(shape, parts[0].dtype, read)
