"""A linear layer with constant weights, and the ReLU after it if there is one.

The weights are packed in *panels* of a few vectors of columns, each [inputs, columns]. The full
way takes six rows through a panel at once. The sparse way lists each row's inputs that are not 0,
and reads only their weights. That pays after a ReLU, and for a row or two, whose time goes in
reading weights.

Both ways start from the bias and add the products in the order of the inputs. Since the weights are
finite, leaving out a zero changes no sum. So a row's result does not depend on the way that its
tile took.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from embedding_backend.base.arrays import Floats, ceil_divide
from embedding_backend.native.intrinsics import CACHE_LINE
from serving.compiler.kernels.code import F32, I8, I64, WORD, Expr, Function, Variable
from serving.compiler.kernels.step import Layout, new_kernel
from serving.compiler.targets import Target
from serving.compiler.values import FLOAT

BLOCK_ROWS = 6
# How many inputs a pass over the rows takes. Their weights stay in the first-level cache.
_FULL_DEPTH, _SPARSE_DEPTH = 128, 64
_SPARSE_VECTORS = 8  # of columns at once, which keeps both multipliers busy
_SPARSE_PERCENT = 58  # The sparse way is quicker if fewer inputs than this are not 0.
_FEW_ROWS = 2  # With so few, it is always quicker.
_SAMPLED_ROWS = 4
_ROWS_TO_PREFETCH = 8  # With fewer, a pass is too short to hide the fetch for the next.
_LISTED_AT_ONCE = 8

# A row's list is its length, and then a byte for each input that is not 0.
LIST_BYTES = WORD + _SPARSE_DEPTH + _LISTED_AT_ONCE
# For each byte, the positions of its set bits, and then those of the others.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_POSITIONS = np.argsort(1 - _BITS, axis=1, kind="stable").astype(np.uint8)


class _Parameters(NamedTuple):
    source: Any
    source_stride: Any
    output: Any
    output_stride: Any
    lists: Any
    height: Any
    inputs: Any
    vectors: Any  # of columns
    weights: Any
    bias: Any
    relu: Any
    positions: Any


@dataclass
class Linear:
    """Each row of the batch gives the layer a matrix of `height` evenly spaced rows."""

    source: int  # the first slot
    height: int
    weight: Floats  # [inputs, columns]
    bias: Floats
    lists: int  # a slot, with LIST_BYTES for each of its rows
    output: int  # Each of its rows is padded to whole vectors.
    relu: bool = False
    kernel = "linear"

    def parameters(self, layout: Layout) -> Sequence[int]:
        (inputs, columns), panel = self.weight.shape, layout.target.panel_columns
        panels = layout.new_table((ceil_divide(columns, panel), inputs, panel), FLOAT)
        for packed, first in zip(panels, range(0, columns, panel), strict=True):
            packed[:, : columns - first] = self.weight[:, first : first + panel]
        source, source_stride = layout.place(self.source)
        output, output_stride = layout.place(self.output)
        return _Parameters(
            source,
            source_stride // self.height,
            output,
            output_stride // self.height,
            layout.place(self.lists)[0],
            self.height,
            inputs,
            ceil_divide(columns, layout.target.lanes),
            panels.ctypes.data,
            layout.keep(np.pad(self.bias, (0, -columns % panel))),
            self.relu,
            layout.keep(_POSITIONS),
        )


def emit(module: Any, target: Target) -> None:
    sparse, full = _emit_sparse(module, target), _emit_full(module, target)
    with new_kernel(module, target, Linear.kernel) as f:
        address, workspace, batch_rows = f.arguments
        p = f.load_fields(address, _Parameters)
        rows = batch_rows * p.height
        done = Variable(f.integer(0))  # vectors of columns
        with (
            f.when(p.vectors >= _SPARSE_VECTORS),
            f.when((rows <= _FEW_ROWS) | _is_sparse(f, p, workspace, rows)),
        ):
            done.value = p.vectors - p.vectors % _SPARSE_VECTORS
            f.call(sparse, address, workspace, rows, done.value)
        f.call(full, address, workspace, rows, done.value)


def _is_sparse(f: Function, p: _Parameters, workspace: Expr, rows: Expr) -> Expr:
    """Judge by the first rows whether enough inputs are 0."""
    sampled, count = rows.at_most(_SAMPLED_ROWS), Variable(f.integer(0))
    with f.loop(0, sampled) as row, f.loop(0, p.inputs, f.target.lanes) as first:
        values = f.load_floats(workspace + p.source + row * p.source_stride + first * 4)
        count.value += (~values.equals(0)).as_bits().intrinsic("ctpop")
    most: Expr = sampled * p.inputs * _SPARSE_PERCENT
    counted: Expr = count.value * 100
    return counted < most


def _emit_full(module: Any, target: Target) -> Function:
    """Add the function that computes the columns from a given vector on, the full way."""
    sizes = [(r + 1, v + 1) for r in range(BLOCK_ROWS) for v in range(target.panel_vectors)]
    blocks = {size: _emit_block(module, target, *size) for size in sizes}
    with Function(module, target, "linear_full", 4) as f:
        address, workspace, rows, first_vector = f.arguments
        p = f.load_fields(address, _Parameters)
        # Between them, the blocks of rows prefetch the next pass's weights. This is each one's
        # share, in bytes for each input.
        share = (f.integer(4 * target.panel_columns * BLOCK_ROWS) / rows + 1).at_most(CACHE_LINE)
        with (
            f.loop(first_vector, p.vectors, target.panel_vectors) as vector,
            f.loop(0, p.inputs, _FULL_DEPTH) as first,
            f.loop(0, rows, BLOCK_ROWS) as row,
        ):
            rows_here = (rows - row).at_most(BLOCK_ROWS)
            vectors_here = (p.vectors - vector).at_most(target.panel_vectors)
            for (block_rows, vectors), block in reversed(blocks.items()):
                with f.when(rows_here.equals(block_rows) & vectors_here.equals(vectors)):
                    f.call(block, address, workspace, row, vector, first, share)
    return f


def _emit_block(module: Any, target: Target, rows: int, vectors: int) -> Function:
    """Add the function that takes so many rows through so many vectors of one panel."""
    vector_bytes, panel_bytes = 4 * target.lanes, 4 * target.panel_columns
    with Function(module, target, f"linear_block_{rows}x{vectors}", 6) as f:
        address, workspace, row, vector, first, share = f.arguments
        p = f.load_fields(address, _Parameters)
        depth = (p.inputs - first).at_most(_FULL_DEPTH)
        weights = _weights_at(f, p, vector, first)
        coming = weights + depth * (panel_bytes + row / BLOCK_ROWS * share)
        sources = [
            workspace + p.source + (row + n) * p.source_stride + first * 4 for n in range(rows)
        ]
        sums = [_Sums(f, p, workspace, row + n, vector, vectors, first) for n in range(rows)]
        with f.loop(0, depth) as k:
            f.prefetch(coming + k * share)
            own = [
                f.load_floats(weights + k * panel_bytes + n * vector_bytes) for n in range(vectors)
            ]
            for source, row_sums in zip(sources, sums, strict=True):
                row_sums.add(f.load(source + k * 4, F32), own)
        for row_sums in sums:
            row_sums.store(first + depth)
    return f


def _emit_sparse(module: Any, target: Target) -> Function:
    """Add the function that computes the columns before a given vector, the sparse way."""
    vector_bytes, panel_bytes = 4 * target.lanes, 4 * target.panel_columns
    panel_starts = range(0, _SPARSE_VECTORS, target.panel_vectors)
    with Function(module, target, "linear_sparse", 4) as f:
        address, workspace, rows, stop_vector = f.arguments
        p = f.load_fields(address, _Parameters)
        with f.loop(0, p.inputs, _SPARSE_DEPTH) as first:
            depth = (p.inputs - first).at_most(_SPARSE_DEPTH)
            sources, lists = workspace + p.source + first * 4, workspace + p.lists
            with f.loop(0, rows) as row:
                _list_inputs(f, p, sources + row * p.source_stride, depth, lists + row * LIST_BYTES)
            # Each row prefetches a share of the next pass's weights: so many bytes of each panel.
            lines = (depth * (panel_bytes // CACHE_LINE) + rows - 1) / rows
            share = (rows >= _ROWS_TO_PREFETCH).choose(lines * CACHE_LINE, 0)
            with f.loop(0, stop_vector, _SPARSE_VECTORS) as vector:
                panels = [_weights_at(f, p, vector + start, first) for start in panel_starts]
                to_next_pass = (vector + _SPARSE_VECTORS < stop_vector).choose(
                    _weights_at(f, p, vector + _SPARSE_VECTORS, first),
                    _weights_at(f, p, f.integer(0), first + depth),
                ) - panels[0]
                with f.loop(0, rows) as row:
                    sums = _Sums(f, p, workspace, row, vector, _SPARSE_VECTORS, first)
                    with f.loop(row * share, (row + 1) * share, CACHE_LINE) as line:
                        for panel in panels:
                            f.prefetch(panel + to_next_pass + line)
                    source, entries = (
                        sources + row * p.source_stride,
                        lists + row * LIST_BYTES + WORD,
                    )
                    with f.loop(entries, entries + f.load(entries - WORD)) as entry:
                        k = f.load(entry, I8).convert("zext", I64)
                        own = [(panel + k * panel_bytes).in_register() for panel in panels]
                        offsets = range(0, panel_bytes, vector_bytes)
                        weights = [f.load_floats(at + offset) for at in own for offset in offsets]
                        sums.add(f.load(source + k * 4, F32), weights)
                    sums.store(first + depth)
    return f


def _list_inputs(f: Function, p: _Parameters, source: Expr, depth: Expr, own_list: Expr) -> None:
    """List which of a row's next `depth` inputs are not 0. NaN is listed."""
    count = Variable(f.integer(0))
    with f.loop(0, depth, _LISTED_AT_ONCE) as k:
        present = (f.integer(1) << (depth - k).at_most(_LISTED_AT_ONCE)) - 1
        bits = (~f.load(source + k * 4, F32, _LISTED_AT_ONCE).equals(0)).as_bits() & present
        in_every_byte = k * 0x0101_0101_0101_0101
        f.store(own_list + WORD + count.value, f.load(p.positions + bits * WORD) + in_every_byte)
        count.value += bits.intrinsic("ctpop")
    f.store(own_list, count.value)


def _weights_at(f: Function, p: _Parameters, vector: Expr, first: Expr) -> Expr:
    """Return the address of the weights of input `first`, in the panel that starts at `vector`."""
    vectors_before = vector * p.inputs + first * f.target.panel_vectors
    address: Expr = p.weights + vectors_before * (4 * f.target.lanes)
    return address


class _Sums:
    """Some vectors of one row of the output, which stay in registers during a pass."""

    def __init__(
        self,
        f: Function,
        p: _Parameters,
        workspace: Expr,
        row: Expr,
        vector: Expr,
        vectors: int,
        first_input: Expr,
    ) -> None:
        self._f, self._p = f, p
        vector_bytes = 4 * f.target.lanes
        self._output = workspace + p.output + row * p.output_stride + vector * vector_bytes
        start = first_input.equals(0).choose(p.bias + vector * vector_bytes, self._output)
        self._sums = [Variable(f.load_floats(start + n * vector_bytes)) for n in range(vectors)]

    def add(self, value: Expr, weights: Sequence[Expr]) -> None:
        in_every_lane = value.splat(self._f.target.lanes)
        for total, weight in zip(self._sums, weights, strict=True):
            total.value = in_every_lane.times_plus(weight, total.value)

    def store(self, inputs_done: Expr) -> None:
        f, lanes = self._f, self._f.target.lanes
        rectifies = inputs_done.equals(self._p.inputs) & (self._p.relu > 0)
        floor = rectifies.choose(f.vector(F32, [0] * lanes), -math.inf)
        for number, total in enumerate(self._sums):
            f.store(self._output + number * 4 * lanes, total.value.at_least(floor))
