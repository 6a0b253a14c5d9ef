"""Each operation's kernel, tables, tile and grid. Grids depend only on a batch's padded rows."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from embedding_backend.base.arrays import Array, ceil_divide
from embedding_backend.gpu.batch import padded_size
from embedding_backend.gpu.cache import VECTOR_BYTES
from embedding_backend.gpu.device import Gpu, Launch
from serving.compiler.gpu import kernels
from serving.compiler.gpu.operations import (
    NO_SLOT,
    Epilogue,
    FusedPlan,
    Interaction,
    Layer,
    Map,
    Operation,
    Reduction,
    buffer_of,
)
from serving.compiler.kernels.step import SLOTS_PER_BUFFER
from serving.compiler.values import BOOL, DOUBLE, FLOAT, INT32, INT64


class _Tile(NamedTuple):
    rows: int
    columns: int
    depth: int  # inputs in each pass
    warps: int


# Few rows need small tiles, to keep every multiprocessor busy.
SMALL_TILE, LARGE_TILE = _Tile(16, 32, 64, 4), _Tile(128, 64, 32, 8)
FEWEST_ROWS_FOR_LARGE_TILES = 1024
MAP_BLOCK = 512  # elements per program
SUM_TILE, LONGEST_SUM = 2048, 64  # terms per program, and per output in each pass
_SMALLEST_SIDE = 16  # of a matrix product
_WEIGHT_PADDING = 64  # a multiple of every tile's columns and depth

_TYPES = {FLOAT: tl.float32, DOUBLE: tl.float64, INT64: tl.int64, INT32: tl.int32, BOOL: tl.uint8}


@dataclass(frozen=True)
class Memory:
    """Where one run of a program finds its values."""

    header: Tensor
    rows: int  # padded
    tensors: Mapping[int, Tensor]  # flat, by buffer
    places: Tensor  # the same, as kernels read it

    def starting_at(self, slot: int) -> Tensor:
        return self.tensors[buffer_of(slot)][slot % SLOTS_PER_BUFFER :]


Binder = Callable[[Memory], Launch]


def upload(gpu: Gpu, array: Array) -> Tensor:
    return flat(torch.from_numpy(np.array(array, order="C")).to(gpu.device))


def flat(tensor: Tensor) -> Tensor:
    """Return a tensor as kernels take it: with one axis, and bytes in place of bools."""
    return tensor.view(-1).view(torch.uint8 if tensor.dtype == torch.bool else tensor.dtype)


def binder(gpu: Gpu, operation: Operation, plan: FusedPlan) -> Binder:
    """Upload an operation's tables. Returns what makes its launch, given a run's memory."""
    match operation:
        case Layer():
            return _layer(gpu, operation, plan)
        case Interaction():
            return _interaction(gpu, operation, plan)
        case Map():
            return _map(gpu, operation, plan)
        case Reduction():
            return _reduction(gpu, operation, plan)


def take_rows(gpu: Gpu, header: Tensor, source: Tensor, source_rows: Tensor, out: Tensor) -> Launch:
    """Return the launch that gives each row of `out` the row of `source` that it names."""
    return partial(
        gpu.launch,
        kernels.take_rows,
        (ceil_divide(out.numel(), MAP_BLOCK),),
        header=header,
        source=flat(source),
        source_rows=source_rows,
        out=flat(out),
        SIZE=out[0].numel(),
        BLOCK=MAP_BLOCK,
    )


def _layer(gpu: Gpu, layer: Layer, plan: FusedPlan) -> Binder:
    inputs, columns = layer.weight.shape
    more_inputs, more_columns = -inputs % _WEIGHT_PADDING, -columns % _WEIGHT_PADDING
    fixed = {
        "weight": upload(gpu, np.pad(layer.weight.T, ((0, more_columns), (0, more_inputs)))),
        "bias": upload(gpu, np.pad(layer.bias, (0, more_columns))),
        "HEIGHT": layer.height,
        "STRIDE": plan.buffers[buffer_of(layer.source)].size // layer.height,
        "INPUTS": inputs,
        "PADDED_INPUTS": inputs + more_inputs,
        "COLUMNS": columns,
        **_epilogue(gpu, layer.epilogue),
    }

    def bind(memory: Memory) -> Launch:
        rows = memory.rows * layer.height
        tile = LARGE_TILE if rows >= FEWEST_ROWS_FOR_LARGE_TILES else SMALL_TILE
        tile_columns = min(tile.columns, padded_size(columns, _SMALLEST_SIDE))
        return partial(
            gpu.launch,
            kernels.linear,
            (ceil_divide(rows, tile.rows), ceil_divide(columns, tile_columns)),
            header=memory.header,
            source=memory.starting_at(layer.source),
            out=memory.tensors[layer.output],
            TILE_ROWS=tile.rows,
            TILE_COLUMNS=tile_columns,
            DEPTH=min(tile.depth, padded_size(inputs, _SMALLEST_SIDE)),
            num_warps=tile.warps,
            **fixed,
        )

    return bind


def _interaction(gpu: Gpu, interaction: Interaction, plan: FusedPlan) -> Binder:
    is_product = interaction.right != NO_SLOT
    starts = np.append(interaction.left[is_product], interaction.right[is_product])
    numbers, elements = np.divmod(starts, SLOTS_PER_BUFFER)
    strides = [plan.row_stride(number) for number in np.unique(numbers)]
    aligned_to = math.gcd(*strides, *np.unique(elements).tolist()) * FLOAT.itemsize
    fixed = {
        "lefts": upload(gpu, interaction.left),
        "rights": upload(gpu, interaction.right),
        "LENGTH": interaction.length,
        "ALIGN": math.gcd(VECTOR_BYTES, aligned_to),
        **_sum_tile(interaction.length),
    }
    launch = partial(_by_element, gpu, kernels.interact, interaction, plan, fixed)
    return lambda memory: launch(memory, places=memory.places)


def _map(gpu: Gpu, step: Map, plan: FusedPlan) -> Binder:
    fixed = {
        "operands": upload(gpu, step.operands),
        "FUNCTION": "cast" if step.function.startswith("to_") else step.function,
        "TYPES": tuple(_TYPES[plan.buffers[buffer_of(slots[0])].dtype] for slots in step.operands),
        "BLOCK": MAP_BLOCK,
        **_epilogue(gpu, step.epilogue),
    }
    launch = partial(_by_element, gpu, kernels.elementwise, step, plan, fixed)
    return lambda memory: launch(memory, places=memory.places)


def _reduction(gpu: Gpu, reduction: Reduction, plan: FusedPlan) -> Binder:
    _, count, inner = reduction.shape
    fixed = {
        "FUNCTION": reduction.function,
        "STRIDE": plan.row_stride(buffer_of(reduction.source)),
        "COUNT": count,
        "INNER": inner,
        **_sum_tile(count),
    }
    launch = partial(_by_element, gpu, kernels.reduce, reduction, plan, fixed)
    return lambda memory: launch(memory, source=memory.starting_at(reduction.source))


def _by_element(
    gpu: Gpu,
    kernel: Any,
    operation: Operation,
    plan: FusedPlan,
    fixed: Mapping[str, Any],
    memory: Memory,
    **sources: Tensor,
) -> Launch:
    """Return the launch of a kernel that has a lane for each element of its output."""
    size, out = plan.buffers[operation.output].size, memory.tensors[operation.output]
    grid = (ceil_divide(memory.rows * size, fixed["BLOCK"]),)
    arguments = {"header": memory.header, "out": out, "SIZE": size, **sources, **fixed}
    return partial(gpu.launch, kernel, grid, **arguments)


def _sum_tile(terms: int) -> dict[str, int]:
    depth = min(LONGEST_SUM, padded_size(terms))
    return {"BLOCK": min(MAP_BLOCK, SUM_TILE // depth), "DEPTH": depth}


def _epilogue(gpu: Gpu, epilogue: Epilogue) -> dict[str, Any]:
    constants = np.array([constant for _, constant in epilogue] or [0], FLOAT)
    names = tuple(tl.constexpr(name) for name, _ in epilogue)  # Triton 3.6 takes no bare string.
    return {"constants": upload(gpu, constants), "EPILOGUE": names}
