"""From a plan's steps to the fewer *operations* of a GPU, each of which is one launch.

A small kernel costs a launch and a trip through memory, however little it computes. So two kinds
of steps are fused:

- A function of one float, or of a float and a constant, joins the operation that made that float.
  This gives a layer its activation.
- Dot products join the copy that gathers them. This makes a DLRM's interaction one operation.
"""

import collections
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from embedding_backend.base.arrays import Array, Floats, Int64s
from serving.compiler.kernels.dots import Dots
from serving.compiler.kernels.elementwise import Elementwise
from serving.compiler.kernels.linear import Linear
from serving.compiler.kernels.pick import Pick
from serving.compiler.kernels.reduce import Reduce
from serving.compiler.kernels.step import SLOTS_PER_BUFFER, Step
from serving.compiler.plan import Buffer, Plan
from serving.compiler.values import FLOAT

NO_SLOT = -1

# Functions to apply in turn to a float32 result, each with its second operand if it has one.
Epilogue = list[tuple[str, float]]


@dataclass
class Map:
    """A function, applied element by element."""

    output: int  # a buffer, which the operation fills in order
    function: str
    operands: Int64s  # slots, [operands, elements]
    epilogue: Epilogue = field(default_factory=list)

    @property
    def reads(self) -> Int64s:
        return self.operands


@dataclass
class Layer:
    """A linear layer. Each row of the batch gives it `height` evenly spaced rows."""

    output: int
    source: int  # the first slot
    height: int
    weight: Floats  # [inputs, columns]
    bias: Floats
    epilogue: Epilogue

    @property
    def reads(self) -> Int64s:
        return np.array([self.source])


@dataclass
class Interaction:
    """Dot products of pairs of vectors. Where `right` is NO_SLOT, the left element is copied."""

    output: int
    left: Int64s  # each vector's first slot
    right: Int64s
    length: int

    @property
    def reads(self) -> Int64s:
        return np.append(self.left, self.right[self.right != NO_SLOT])


@dataclass
class Reduction:
    """A sum or a maximum over the middle axis of a row's [outer, count, inner] elements."""

    output: int
    function: str
    source: int  # the first slot
    shape: tuple[int, int, int]

    @property
    def reads(self) -> Int64s:
        return np.array([self.source])


Operation = Map | Layer | Interaction | Reduction


class FusedPlan:
    """A plan's `operations`, and by name the buffers of its `inputs` and `outputs`.

    Each output has a buffer of its own, which an operation writes.

    The inputs that are given `once` have one row, which stands for every row. So has whatever is
    computed from them alone. The attribute of that name lists all those buffers.
    """

    def __init__(self, plan: Plan, once: Collection[str] = ()) -> None:
        self.buffers: list[Buffer] = list(plan.buffers)
        self.operations = [_operation(step) for step in plan.steps]
        self.inputs = {name: buffer_of(value.slots.flat[0]) for name, value in plan.inputs.items()}
        self.outputs = {n: buffer_of(value.slots.flat[0]) for n, value in plan.outputs.items()}
        self._fuse()
        self.once = {number for name, number in self.inputs.items() if name in once}
        for operation in self.operations if self.once else ():
            if not any(map(self.row_stride, buffers_read(operation))):
                self.once.add(operation.output)
        self._copy_outputs()

    def row_stride(self, number: int) -> int:
        """Return the elements from one row of a buffer to the next."""
        is_one_row = number in self.once or self.buffers[number].constant is not None
        return 0 if is_one_row else self.buffers[number].size

    def depending_on(self, inputs: Collection[str]) -> dict[str, Array]:
        """Say for each output which of a row's elements may depend on these inputs."""
        starts = np.cumsum([0, *(buffer.size for buffer in self.buffers)])
        depends = np.zeros(starts[-1], bool)  # for the elements of all buffers, end to end

        def at(slots: Int64s) -> Array:
            places: Array = starts[slots // SLOTS_PER_BUFFER] + slots % SLOTS_PER_BUFFER
            return places

        for name in inputs:
            depends[at(self._slots(self.inputs[name]))] = True
        for own in self.operations:
            if isinstance(own, Map):
                result = depends[at(own.operands)].any(axis=0)
            else:
                result = any(depends[at(self._slots(n))].any() for n in buffers_read(own))
            depends[at(self._slots(own.output))] = result
        return {name: depends[at(self._slots(number))] for name, number in self.outputs.items()}

    def _copy_outputs(self) -> None:
        """Copy each output that is an input or another output, or that is computed only once."""
        taken = {*self.inputs.values(), *self.once}
        for name, number in self.outputs.items():
            if number in taken:
                self.outputs[name] = len(self.buffers)
                self.operations.append(Map(len(self.buffers), "copy", self._slots(number)[None]))
                self.buffers.append(self.buffers[number])
            taken.add(number)

    def _slots(self, number: int) -> Int64s:
        return number * SLOTS_PER_BUFFER + np.arange(self.buffers[number].size)

    def _fuse(self) -> None:
        readers = collections.Counter(n for own in self.operations for n in buffers_read(own))
        readers.update(self.outputs.values())
        makers: dict[int, Operation] = {}  # by output, in the order in which they run
        for operation in self.operations:
            if isinstance(operation, Map):
                # The operations whose outputs only this one reads, and which it may thus absorb.
                own = [
                    makers[n] for n in buffers_read(operation) if n in makers and readers[n] == 1
                ]
                operation, absorbed = (
                    self._as_epilogue(operation, own)
                    or _with_products(operation, own)
                    or (operation, [])
                )
                for output in absorbed:
                    del makers[output]
            makers[operation.output] = operation
        self.operations = list(makers.values())

    def _as_epilogue(
        self, step: Map, makers: list[Operation]
    ) -> tuple[Operation, list[int]] | None:
        """Add a function to the epilogue of its operand's maker, if it can be one."""
        if len(makers) != 1 or not isinstance(maker := makers[0], Map | Layer):
            return None
        (first, *others), earlier = step.operands, maker.output
        is_of_floats = self.buffers[earlier].dtype == self.buffers[step.output].dtype == FLOAT
        constants = [self._one_constant(slots) for slots in others] or [0.0]
        takes_all_in_order = np.array_equal(first, self._slots(earlier))
        if not (is_of_floats and takes_all_in_order) or len(constants) > 1 or constants[0] is None:
            return None
        maker.epilogue.append((step.function, constants[0]))
        maker.output = step.output
        return maker, [earlier]

    def _one_constant(self, slots: Int64s) -> float | None:
        """Return the value of some slots, if they are all the same element of a constant."""
        number, element = divmod(int(slots[0]), SLOTS_PER_BUFFER)
        constant = self.buffers[number].constant
        return None if constant is None or (slots != slots[0]).any() else float(constant[element])


def buffer_of(slot: int | np.int64) -> int:
    return int(slot // SLOTS_PER_BUFFER)


def buffers_read(operation: Operation) -> list[int]:
    numbers: list[int] = np.unique(operation.reads // SLOTS_PER_BUFFER).tolist()
    return numbers


def _operation(step: Step) -> Operation:
    match step:
        case Elementwise():
            return Map(buffer_of(step.output), step.function, step.operands)
        case Pick():
            return Map(buffer_of(step.output), "copy", step.source.reshape(1, -1))
        case Linear():
            relu = [("maximum", 0.0)] if step.relu else []
            output = buffer_of(step.output)
            return Layer(output, step.source, step.height, step.weight, step.bias, relu)
        case Dots():
            return Interaction(buffer_of(step.output), step.left, step.right, step.length)
        case Reduce():
            return Reduction(buffer_of(step.output), step.function, step.source, step.shape)
    raise TypeError(f"a GPU has no kernel for the step {step.kernel}")


def _with_products(step: Map, makers: list[Operation]) -> tuple[Operation, list[int]] | None:
    """Make a copy compute the dot products that it gathers, if it gathers any."""
    products = [maker for maker in makers if isinstance(maker, Interaction)]
    if step.function != "copy" or not products:
        return None
    products = [own for own in products if own.length == products[0].length]
    buffers, elements = np.divmod(step.operands[0], SLOTS_PER_BUFFER)
    left, right = step.operands[0].copy(), np.full(len(elements), NO_SLOT)
    for own in products:
        here = buffers == own.output
        left[here], right[here] = own.left[elements[here]], own.right[elements[here]]
    return Interaction(step.output, left, right, products[0].length), [p.output for p in products]
