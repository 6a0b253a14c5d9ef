"""A program: a plan laid out in memory, which each thread runs in one native call."""

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from embedding_backend.base.arrays import Array, Int64s, ceil_divide, picker
from embedding_backend.base.threads import run_together
from embedding_backend.native.intrinsics import CACHE_LINE
from embedding_backend.native.memory import aligned_zeros
from serving.compiler.kernels import runner
from serving.compiler.kernels.linear import BLOCK_ROWS
from serving.compiler.kernels.step import OVERRUN, SLOTS_PER_BUFFER, Layout
from serving.compiler.library import open_library
from serving.compiler.plan import Plan
from serving.compiler.values import PerRow

# A tile's values should stay in the second-level cache. But each tile reads all the weights, so
# with more weights than that cache holds, tiles grow.
_TILE_BYTES = 256 << 10
_WEIGHTS_PER_TILE_BYTE = 4
_MOST_TILE_ROWS = 48 * BLOCK_ROWS
_WORK_FOR_A_THREAD = 8_000_000  # multiplications; with fewer, waking it takes longer than they do
_WORK_OF_AN_ELEMENT = 8  # A step takes about so many multiplications' time to write one.


class ShapeMismatch(ValueError):
    """The inputs do not have the types and shapes that the program was compiled for."""


class Program:
    """A compiled graph. Threads may share it."""

    def __init__(self, plan: Plan, threads: int = 1) -> None:
        self._fewest_rows = plan.fewest_rows
        self._pick_inputs = picker(list(plan.inputs))
        self._input_dtypes = [value.dtype for value in plan.inputs.values()]
        self._outputs = [(n, v.shape[0], v.shape[1:], v.dtype) for n, v in plan.outputs.items()]
        self._constants = [
            (n, b.constant) for n, b in enumerate(plan.buffers) if b.constant is not None
        ]

        elements = sum(buffer.size for buffer in plan.buffers if buffer.constant is None)
        work = plan.multiplications + _WORK_OF_AN_ELEMENT * elements
        self._threads, self._rows_for_a_thread = threads, ceil_divide(_WORK_FOR_A_THREAD, work)

        room = max(
            _TILE_BYTES, sum(step.weight.nbytes for step in plan.linears) // _WEIGHTS_PER_TILE_BYTE
        )
        tile_rows = min(_MOST_TILE_ROWS, ceil_divide(room, _lay_out(plan, 1, 0)[1]))
        self._tile_rows = ceil_divide(tile_rows, BLOCK_ROWS) * BLOCK_ROWS
        self._layout, self._workspace_bytes = _lay_out(plan, self._tile_rows, OVERRUN)
        self._idle_workspaces: list[tuple[Array, int]] = []
        # Threads that load at once may each open a library, so the cache alone does not keep it.
        self._library = library = open_library(plan.target)
        self._header = self._link(plan, library.get_function_address)
        self._native = runner.PROTOTYPE(library.get_function_address(runner.NAME))

    def run(self, values: Mapping[str, Array]) -> dict[str, Array]:
        """Compute the outputs by name. `values` has the graph's inputs, and may have others."""
        inputs = self._pick_inputs(values)
        rows, outputs = len(inputs[0]), {}
        for name, part, rest, dtype in self._outputs:
            outputs[name] = np.empty((rows * part, *rest), dtype)
        if rows < self._fewest_rows or not (
            self._run_all((*inputs, *outputs.values()), rows)
            or self._run_all((*self._plain(inputs), *outputs.values()), rows)
        ):
            raise ShapeMismatch
        return outputs

    def _plain(self, inputs: Sequence[Array]) -> list[Array]:
        """Make inputs contiguous, and give them NumPy's own object for their type."""
        return [
            np.ascontiguousarray(array).view(dtype) if array.dtype == dtype else array
            for array, dtype in zip(inputs, self._input_dtypes, strict=True)
        ]

    def _run_all(self, arrays: tuple[Array, ...], rows: int) -> bool:
        """Compute every row. Returns whether the arrays were fit for that."""
        if self._threads == 1 or rows < 2 * self._rows_for_a_thread:
            return self._run_part(arrays, rows, 0, rows)
        step = ceil_divide(rows, min(self._threads, rows // self._rows_for_a_thread))
        parts = [
            functools.partial(self._run_part, arrays, rows, start, min(start + step, rows))
            for start in range(0, rows, step)
        ]
        return all(run_together(parts, self._threads))

    def _run_part(self, arrays: tuple[Array, ...], rows: int, start: int, stop: int) -> bool:
        try:
            workspace = self._idle_workspaces.pop()
        except IndexError:
            workspace = self._new_workspace()
        refused = self._native(self._header, arrays, workspace[1], rows, start, stop)
        self._idle_workspaces.append(workspace)
        return not refused

    def _new_workspace(self) -> tuple[Array, int]:
        memory = aligned_zeros(self._workspace_bytes, np.uint8)
        for number, elements in self._constants:
            start = self._layout.offsets[number]
            memory[start : start + elements.nbytes].view(elements.dtype)[:] = elements
        return memory, memory.ctypes.data

    def _link(self, plan: Plan, address_of: Callable[[str], int]) -> int:
        """Write the tables that the runner reads, and return the address of their header."""
        layout = self._layout

        def table(rows: object) -> int:
            return layout.keep(np.array(rows, np.int64))

        def tensor(value: PerRow) -> runner.Tensor:
            place = layout.place(value.slots.flat[0])
            return runner.Tensor(*place, id(value.dtype), value.ndim, table(value.shape))

        tensors = [tensor(value) for value in (*plan.inputs.values(), *plan.outputs.values())]
        steps = [(address_of(s.kernel), table(s.parameters(layout))) for s in plan.steps]
        assert all(kernel for kernel, _ in steps)
        return table(
            runner.Header(
                table(tensors),
                len(plan.inputs),
                len(tensors),
                table(steps),
                len(steps),
                self._tile_rows,
                id(np.ndarray),
            )
        )


def _lay_out(plan: Plan, rows: int, padding: int) -> tuple[Layout, int]:
    """Place each buffer in the first gap that is free for all its life. Also returns the size."""
    outputs = {value.slots.flat[0] // SLOTS_PER_BUFFER for value in plan.outputs.values()}
    offsets: Int64s = np.zeros(len(plan.buffers), np.int64)
    row_bytes = np.array([b.size * b.dtype.itemsize * (b.constant is None) for b in plan.buffers])
    end = 0
    for number, buffer in enumerate(plan.buffers):
        if buffer.constant is not None:
            offsets[number], end = end, end + _lines(buffer.constant.nbytes + padding)
    first_free = end
    live: list[tuple[int, int, int]] = []  # Each is a buffer's start, its end, and its last step.
    for number, buffer in enumerate(plan.buffers):
        if row_bytes[number]:
            size, start = _lines(rows * int(row_bytes[number]) + padding), first_free
            live = sorted(other for other in live if other[2] >= buffer.first)
            for other_start, other_end, _ in live:
                if start + size > other_start:
                    start = max(start, other_end)
            live.append(
                (start, start + size, len(plan.steps) if number in outputs else buffer.last)
            )
            offsets[number], end = start, max(end, start + size)
    item_bytes = np.array([buffer.dtype.itemsize for buffer in plan.buffers])
    return Layout(plan.target, offsets, row_bytes, item_bytes), end


def _lines(size: int) -> int:
    return ceil_divide(size, CACHE_LINE) * CACHE_LINE
