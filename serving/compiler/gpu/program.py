"""A plan on a GPU: its weights and tables, and the launches that run it on given tensors."""

import collections
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
from torch import Tensor

from embedding_backend.base.arrays import TensorType
from embedding_backend.gpu.arena import Arena
from embedding_backend.gpu.batch import header_words
from embedding_backend.gpu.device import Gpu, Launch, in_turn
from serving.compiler.gpu.launches import Memory, binder, flat, upload
from serving.compiler.gpu.operations import FusedPlan, buffers_read
from serving.compiler.plan import Plan


class GpuProgram:
    """A plan for the target `GPU`. Make it and bind it while the GPU is active.

    All its runs share their intermediate values' memory, so they must follow each other. The
    inputs that are given `once` have one row, which stands for every row.
    """

    def __init__(self, plan: Plan, gpu: Gpu, once: Collection[str] = ()) -> None:
        self._gpu, self._arena = gpu, Arena(gpu.zeros)
        self._plan = fused = FusedPlan(plan, once)
        self._constants = {
            number: upload(gpu, buffer.constant)
            for number, buffer in enumerate(fused.buffers)
            if buffer.constant is not None
        }
        self._binders = [binder(gpu, operation, fused) for operation in fused.operations]
        self._homes = _homes(fused)
        self._header_of_one_row = upload(gpu, np.array(header_words(0, 1, 0), np.int64))

    def bind(
        self, header: Tensor, rows: int, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]
    ) -> Launch:
        """Return the work that fills `outputs`, for up to `rows` rows. `header` says how many.

        Each tensor must be contiguous, and start on a multiple of 16 bytes.
        """
        plan, buffers = self._plan, self._plan.buffers
        types: dict[int, TensorType] = {
            home: (buffers[home].dtype, (buffers[home].size * (1 if home in plan.once else rows),))
            for home in self._homes.values()
        }
        rooms = self._arena.lay_out(types)[1]
        tensors = {number: flat(rooms[home]) for number, home in self._homes.items()}
        tensors |= {number: flat(inputs[name]) for name, number in plan.inputs.items()}
        tensors |= {number: flat(outputs[name]) for name, number in plan.outputs.items()}
        tensors |= self._constants
        places = np.zeros((len(buffers), 2), np.int64)
        for number, tensor in tensors.items():
            places[number] = tensor.data_ptr(), plan.row_stride(number) * tensor.element_size()
        memory = Memory(header, rows, tensors, upload(self._gpu, places))
        of_one_row = replace(memory, header=self._header_of_one_row, rows=1)
        work = [
            bind(of_one_row if operation.output in plan.once else memory)
            for operation, bind in zip(plan.operations, self._binders, strict=True)
        ]
        return partial(_run, work, memory)


def _run(work: list[Launch], _memory: Memory) -> None:
    """Launch a run. Holding its memory keeps the tensors alive that kernels find by address."""
    in_turn(work)


def _homes(plan: FusedPlan) -> dict[int, int]:
    """Give each intermediate buffer a home: its own, or that of a like one that is done with."""
    last_reader = {n: place for place, own in enumerate(plan.operations) for n in buffers_read(own)}
    homes: dict[int, int] = {}
    vacant: dict[object, list[int]] = collections.defaultdict(list)

    def form(number: int) -> object:
        return plan.buffers[number].dtype, plan.buffers[number].size, number in plan.once

    for place, operation in enumerate(plan.operations):
        if (output := operation.output) not in plan.outputs.values():
            homes[output] = vacant[form(output)].pop() if vacant[form(output)] else output
        for number in buffers_read(operation):
            if number in homes and last_reader[number] == place:
                vacant[form(number)].append(homes[number])
    return homes
