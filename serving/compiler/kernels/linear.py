"""A linear layer with constant weights, and the ReLU after it if there is one.

The weights are packed in *panels* of a few vectors of columns, each [inputs, columns]. A ReLU
leaves many inputs 0, so the others are listed, and only their weights are read. There are two ways:

- *By block*, six rows go through a panel at once, with the inputs that any of them needs. Rows tend
  to have their zeros in the same places, so that still skips many.
- *By row*, each has its own list. It then reads a weight for every multiplication, which pays if
  the rows' zeros are many and in different places, or if there are too few rows to share weights.

Both start from the bias and add the products in the order of the inputs. Since the weights are
finite, leaving out a zero changes no sum. So a row's result depends neither on the way nor on the
other rows.
"""

import contextlib
import functools
import math
import operator
from collections.abc import Iterator, Sequence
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
# How many inputs a pass over the rows takes. A list has a byte for each, so 256 is the most.
_BLOCK_DEPTH = 256
_ROW_DEPTH = 64  # Their weights stay in the first-level cache.
_ROW_VECTORS = 8  # of columns at once, which keeps both multipliers busy
_BLOCK_PERCENT = 85  # A block that needs more of the inputs than this takes them all, unlisted.
_NO_LIST = 0  # as a list's address
_FEW_ROWS = 2  # With so few, going by row is always quicker.
_ROWS_TO_PREFETCH = 8  # With fewer, a pass is too short to hide the fetch for the next.
_LISTED_AT_ONCE = 8

# A list is its length, and then a byte for each input. A block's has the room of all its rows'.
LIST_BYTES = WORD + _ROW_DEPTH + _LISTED_AT_ONCE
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
    by_row, by_block = _emit_by_row(module, target), _emit_by_block(module, target)
    with new_kernel(module, target, Linear.kernel) as f:
        address, workspace, batch_rows = f.arguments
        p = f.load_fields(address, _Parameters)
        rows = batch_rows * p.height
        of_a_row, of_a_block = _inputs_not_zero(f, p, workspace, rows)
        is_by_row = (rows <= _FEW_ROWS) | (of_a_row * target.row_cost_percent < of_a_block * 100)
        done = Variable(f.integer(0))  # vectors of columns
        with f.when((p.vectors >= _ROW_VECTORS) & is_by_row):
            done.value = p.vectors - p.vectors % _ROW_VECTORS
            f.call(by_row, address, workspace, rows, done.value)
        with f.when(done.value < p.vectors):
            f.call(by_block, address, workspace, rows, done.value, of_a_block)


def _inputs_not_zero(f: Function, p: _Parameters, workspace: Expr, rows: Expr) -> tuple[Expr, Expr]:
    """Count the inputs that are not 0 in the first block: for a mean row, and in any of them."""
    sampled = rows.at_most(BLOCK_ROWS)
    in_each, in_any = Variable(f.integer(0)), Variable(f.integer(0))
    with f.loop(0, p.inputs, f.target.lanes) as first:
        seen = Variable(f.integer(0))
        with f.loop(0, sampled) as row:
            bits = (~f.load_floats(_source_at(p, workspace, row, first)).equals(0)).as_bits()
            in_each.value += bits.intrinsic("ctpop")
            seen.value |= bits
        in_any.value += seen.value.intrinsic("ctpop")
    return in_each.value / sampled, in_any.value


def _emit_by_block(module: Any, target: Target) -> Function:
    """Add the function that computes the columns from a given vector on, block by block."""
    sizes = [(r + 1, v + 1) for r in range(BLOCK_ROWS) for v in range(target.panel_vectors)]
    blocks = {size: _emit_block(module, target, *size) for size in sizes}
    with Function(module, target, "linear_by_block", 5) as f:
        address, workspace, rows, first_vector, of_a_block = f.arguments
        p = f.load_fields(address, _Parameters)
        lists, skips = workspace + p.lists, of_a_block * 100 < p.inputs * _BLOCK_PERCENT
        # Between them, the blocks prefetch the next pass's weights. This is each one's share, in
        # bytes for each input.
        share = (f.integer(4 * target.panel_columns * BLOCK_ROWS) / rows + 1).at_most(CACHE_LINE)
        with f.loop(0, p.inputs, _BLOCK_DEPTH) as first:
            depth = (p.inputs - first).at_most(_BLOCK_DEPTH)
            with f.loop(0, skips.choose(rows, 0), BLOCK_ROWS) as row:
                own_rows = [(row + n).at_most(rows - 1) for n in range(BLOCK_ROWS)]
                sources = [_source_at(p, workspace, own, first) for own in own_rows]
                _list_inputs(f, p, sources, depth, lists + row * LIST_BYTES)
            with f.loop(first_vector, p.vectors, target.panel_vectors) as vector:
                coming = (vector + target.panel_vectors < p.vectors).choose(
                    _weights_at(f, p, vector + target.panel_vectors, first),
                    _weights_at(f, p, first_vector, first + depth),
                )
                vectors_here = (p.vectors - vector).at_most(target.panel_vectors)
                with f.loop(0, rows, BLOCK_ROWS) as row:
                    rows_here = (rows - row).at_most(BLOCK_ROWS)
                    own_share = coming + row / BLOCK_ROWS * depth * share
                    own_list = skips.choose(lists + row * LIST_BYTES, _NO_LIST)
                    place = (address, workspace, row, vector, first)
                    for (height, width), block in reversed(blocks.items()):
                        with f.when(rows_here.equals(height) & vectors_here.equals(width)):
                            f.call(block, *place, own_list, own_share, share)
    return f


def _emit_block(module: Any, target: Target, rows: int, vectors: int) -> Function:
    """Add the function that takes so many rows through so many vectors of one panel."""
    vector_bytes, panel_bytes = 4 * target.lanes, 4 * target.panel_columns
    with Function(module, target, f"linear_block_{rows}x{vectors}", 8) as f:
        address, workspace, row, vector, first, own_list, coming, share = f.arguments
        p = f.load_fields(address, _Parameters)
        panel = _weights_at(f, p, vector, first)
        sources = [_source_at(p, workspace, row + n, first).in_register() for n in range(rows)]
        sums = [_Sums(f, p, workspace, row + n, vector, vectors, first) for n in range(rows)]

        def add_products(k: Expr) -> None:
            f.prefetch(coming + k * share)
            at = (panel + k * panel_bytes).in_register()
            weights = [f.load_floats(at + n * vector_bytes) for n in range(vectors)]
            for source, row_sums in zip(sources, sums, strict=True):
                row_sums.add(f.load(source + k * 4, F32), weights)

        depth = (p.inputs - first).at_most(_BLOCK_DEPTH)
        with f.when(own_list.equals(_NO_LIST)), f.loop(0, depth) as k:
            add_products(k)
        with f.when(~own_list.equals(_NO_LIST)), _listed(f, own_list) as k:
            add_products(k)
        for row_sums in sums:
            row_sums.store(first + depth)
    return f


def _emit_by_row(module: Any, target: Target) -> Function:
    """Add the function that computes the columns before a given vector, row by row."""
    vector_bytes, panel_bytes = 4 * target.lanes, 4 * target.panel_columns
    panel_starts = range(0, _ROW_VECTORS, target.panel_vectors)
    with Function(module, target, "linear_by_row", 4) as f:
        address, workspace, rows, stop_vector = f.arguments
        p = f.load_fields(address, _Parameters)
        with f.loop(0, p.inputs, _ROW_DEPTH) as first:
            depth = (p.inputs - first).at_most(_ROW_DEPTH)
            lists = workspace + p.lists
            with f.loop(0, rows) as row:
                sources = [_source_at(p, workspace, row, first)]
                _list_inputs(f, p, sources, depth, lists + row * LIST_BYTES)
            # Each row prefetches a share of the next pass's weights: so many bytes of each panel.
            lines = (depth * (panel_bytes // CACHE_LINE) + rows - 1) / rows
            share = (rows >= _ROWS_TO_PREFETCH).choose(lines * CACHE_LINE, 0)
            with f.loop(0, stop_vector, _ROW_VECTORS) as vector:
                panels = [_weights_at(f, p, vector + start, first) for start in panel_starts]
                to_next_pass = (vector + _ROW_VECTORS < stop_vector).choose(
                    _weights_at(f, p, vector + _ROW_VECTORS, first),
                    _weights_at(f, p, f.integer(0), first + depth),
                ) - panels[0]
                with f.loop(0, rows) as row:
                    sums = _Sums(f, p, workspace, row, vector, _ROW_VECTORS, first)
                    with f.loop(row * share, (row + 1) * share, CACHE_LINE) as line:
                        for panel in panels:
                            f.prefetch(panel + to_next_pass + line)
                    source = _source_at(p, workspace, row, first)
                    with _listed(f, lists + row * LIST_BYTES) as k:
                        own = [(panel + k * panel_bytes).in_register() for panel in panels]
                        offsets = range(0, panel_bytes, vector_bytes)
                        weights = [f.load_floats(at + offset) for at in own for offset in offsets]
                        sums.add(f.load(source + k * 4, F32), weights)
                    sums.store(first + depth)
    return f


def _list_inputs(
    f: Function, p: _Parameters, sources: Sequence[Expr], depth: Expr, own_list: Expr
) -> None:
    """List those of the next `depth` inputs that are not 0 in some row."""
    count = Variable(f.integer(0))
    with f.loop(0, depth, _LISTED_AT_ONCE) as k:
        zeros = (f.load(source + k * 4, F32, _LISTED_AT_ONCE).equals(0) for source in sources)
        present = (f.integer(1) << (depth - k).at_most(_LISTED_AT_ONCE)) - 1
        bits = (~functools.reduce(operator.and_, zeros)).as_bits() & present
        in_every_byte = k * 0x0101_0101_0101_0101
        f.store(own_list + WORD + count.value, f.load(p.positions + bits * WORD) + in_every_byte)
        count.value += bits.intrinsic("ctpop")
    f.store(own_list, count.value)


@contextlib.contextmanager
def _listed(f: Function, own_list: Expr) -> Iterator[Expr]:
    """Run the block for each input in a list."""
    with f.loop(own_list + WORD, own_list + WORD + f.load(own_list)) as entry:
        yield f.load(entry, I8).convert("zext", I64)


def _source_at(p: _Parameters, workspace: Expr, row: Expr, first: Expr) -> Expr:
    """Return the address of a row's input `first`."""
    address: Expr = workspace + p.source + row * p.source_stride + first * 4
    return address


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
