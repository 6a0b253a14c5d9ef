"""Tied tables, whose weights are also in the dense graph, where a delta would not reach them."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from embedding_backend.base.arrays import Array
from embedding_backend.store import codecs
from embedding_backend.store.manifest import table_file
from embedding_backend.store.schema import Table
from serving.repository.conversion_notes import read_notes
from serving.repository.layout import DENSE_GRAPH, check_graphs

_COMPARED_ROWS = 4096
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)


def tied_tables(folder: Path, tables: Sequence[Table]) -> tuple[str, ...]:
    """Name a version's tied tables: those in its notes, or with none, those found in its graph."""
    if (notes := read_notes(folder)) is not None:
        return notes.tied_tables
    check_graphs(folder)
    return copied_into_graph(folder, tables)


def copied_into_graph(folder: Path, tables: Sequence[Table]) -> tuple[str, ...]:
    """Name the tables whose first rows are also the rows, or the columns, of a graph's constant."""
    if not (folder / DENSE_GRAPH).exists():
        return ()
    model = onnx.load(folder / DENSE_GRAPH)
    tensors = [*model.graph.initializer]
    for nodes in (model.graph.node, *(function.node for function in model.functions)):
        tensors += _constants(nodes)
    constants = [numpy_helper.to_array(t) for t in tensors if t.data_type in _FLOATS and t.dims]
    tied = []
    for number, table in enumerate(tables):
        size = min(table.rows, _COMPARED_ROWS) * table.row_bytes
        stored = np.fromfile(folder / table_file(number, "rows"), np.uint8, size)
        stored = stored.reshape(-1, table.row_bytes)
        matrices = (matrix for array in constants for matrix in _as_rows(array, table.width))
        if any(_is_copy(matrix, stored, table) for matrix in matrices):
            tied.append(table.name)
    return tuple(tied)


def _constants(nodes: Sequence[onnx.NodeProto]) -> Iterator[TensorProto]:
    """Yield the tensors that some nodes hold, in their attributes and in their subgraphs."""
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        yield attribute.t
        yield from attribute.g.initializer
        yield from _constants(attribute.g.node)


def _as_rows(array: Array, width: int) -> Iterator[Array]:
    """Yield each way to read a constant as rows of this width: as it is, and transposed."""
    array = array.squeeze()
    if array.ndim == 1 and width == 1:
        yield array[:, None]
    elif array.ndim == 2:
        yield from (matrix for matrix in (array, array.T) if matrix.shape[1] == width)


def _is_copy(matrix: Array, stored: Array, table: Table) -> bool:
    """Tell whether most rows are equal once rounded alike. Compacted deltas may have changed some.

    Rows that are all the same, such as zeros, prove nothing.
    """
    count = min(len(matrix), len(stored))
    matrix, stored = matrix[:count], stored[:count]
    with np.errstate(all="ignore"):  # A constant need not fit the table's type.
        same = (codecs.encode(table.dtype, matrix.astype(np.float32)) == stored).all(axis=1)
        rounded = codecs.decode(table.dtype, stored, table.width).astype(matrix.dtype)
    same |= (rounded == matrix).all(axis=1)
    return 2 * int(same.sum()) > count and len(np.unique(stored[same], axis=0)) > 1
