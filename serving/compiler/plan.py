"""A plan: the buffers and the steps that compute a graph's outputs for one row."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from embedding_backend.base.arrays import Array, Floats, Int64s, ceil_divide
from serving.compiler.kernels.dots import Dots
from serving.compiler.kernels.elementwise import Elementwise, run_starts
from serving.compiler.kernels.linear import LIST_BYTES, Linear
from serving.compiler.kernels.pick import Pick
from serving.compiler.kernels.reduce import Reduce
from serving.compiler.kernels.step import SLOTS_PER_BUFFER, Step
from serving.compiler.targets import Target
from serving.compiler.values import BOOL, DTYPES, FLOAT, DType, PerRow, Unsupported, Value

MOST_ELEMENTS = 1 << 20  # in one row of a tensor, since each has a slot while it is compiled
_MOST_ELEMENTS_IN_ALL = 1 << 24  # This keeps offsets within a workspace to 31 bits.
_SHORTEST_RUNS = 4  # If runs are shorter than this on average, picking elements is quicker.
_NOT_COMPUTED = -1
_KEEP_MASKS = ("copy", "to_int32", "to_int64")


@dataclass
class Buffer:
    """Room for `size` elements of each row, from step `first` to step `last`."""

    dtype: DType
    size: int
    exact: bool  # whether ONNX Runtime would compute the very same bits
    first: int
    last: int
    constant: Array | None = None  # its elements, if they are the same in every row
    is_mask: bool = False  # whether it holds bools that have been cast to integers
    is_converted: bool = False  # whether its numbers come from a cast to or from floats


@dataclass
class _Products:
    """Dot products that are computed only once they are read, so that unread ones cost nothing."""

    left: Int64s
    right: Int64s
    length: int
    slots: Int64s  # where each one is, once it has been computed


def kernel_name(function: str, dtypes: Sequence[DType]) -> str:
    return "_".join([function, *(dtype.name for dtype in dtypes)])


def check_size(shape: Sequence[int]) -> int:
    """Return the number of elements in a row's part of a tensor, unless it is none or too many."""
    if not 0 < (size := math.prod(shape)) <= MOST_ELEMENTS:
        raise Unsupported(f"has {size:,} values in a row")
    return size


class Plan:
    """A plan under construction. Methods that add a step return its output."""

    def __init__(self, target: Target, fewest_rows: int) -> None:
        self.target, self.fewest_rows = target, fewest_rows  # It holds for no smaller batch.
        self.buffers: list[Buffer] = []
        self.steps: list[Step] = []
        self.inputs: dict[str, PerRow] = {}
        self.outputs: dict[str, PerRow] = {}
        self._products: dict[int, _Products] = {}  # by buffer
        self._elements = 0

    @property
    def linears(self) -> list[Linear]:
        return [step for step in self.steps if isinstance(step, Linear)]

    @property
    def multiplications(self) -> int:
        """Those of one row's matrix products, counting the ones by 0."""
        in_dots = sum(len(s.left) * s.length for s in self.steps if isinstance(s, Dots))
        return in_dots + sum(step.weight.size * step.height for step in self.linears)

    def add_input(self, name: str, dtype: DType, shape: tuple[int, ...]) -> PerRow:
        self.inputs[name] = self._new(dtype, shape, exact=True)
        return self.inputs[name]

    def add_output(self, name: str, value: PerRow) -> None:
        self.outputs[name] = self._whole(value)

    def constant(self, array: Array) -> PerRow:
        """Return the tensor in which every row's part is `array`."""
        if array.dtype == object:
            raise Unsupported("computes with the number of rows")
        is_one_value = not any(array.strides)  # as a broadcast scalar is
        elements = array.flat[:1] if is_one_value else array.reshape(-1)
        value = self._new(array.dtype, array.shape, exact=True)
        self.buffers[-1].constant = elements
        return value.moved(np.full(array.shape, value.slots.flat[0])) if is_one_value else value

    def as_constant(self, value: PerRow) -> Array | None:
        """Return one row's part of a tensor that `constant` made, or None for any other."""
        first, *others = self._buffers_of(value.slots)
        elements = self.buffers[first].constant
        return None if others or elements is None else elements[value.slots % SLOTS_PER_BUFFER]

    def is_exact(self, value: Value) -> bool:
        if not isinstance(value, PerRow):
            return True
        return all(self.buffers[number].exact for number in self._buffers_of(value.slots))

    def is_mask(self, value: PerRow) -> bool:
        buffers = self._buffers_of(value.slots)
        return value.dtype == BOOL or all(self.buffers[number].is_mask for number in buffers)

    def is_converted(self, value: PerRow) -> bool:
        return any(self.buffers[number].is_converted for number in self._buffers_of(value.slots))

    def elementwise(
        self, function: str, operands: Sequence[PerRow], dtype: DType, *, exact: bool
    ) -> PerRow:
        """Apply a function of the library to operands of one shape."""
        picked = [self._picked(self._computed(operand)) for operand in operands]
        slots = np.stack([operand.slots.reshape(-1) for operand in picked])
        exact = exact and all(map(self.is_exact, operands))
        output = self._new(dtype, operands[0].shape, exact=exact)
        self.buffers[-1].is_mask = all(map(self.is_mask, operands)) and function in _KEEP_MASKS
        is_cast = function.startswith("to_") and operands[0].dtype != BOOL
        self.buffers[-1].is_converted = dtype != BOOL and (
            (is_cast and "f" in (dtype.kind, operands[0].dtype.kind))
            or any(map(self.is_converted, operands))
        )
        kernel = kernel_name(function, [operand.dtype for operand in operands])
        self._add(Elementwise(kernel, function, slots, _first(output)), slots)
        return output

    def reduce(self, function: str, value: PerRow, *, exact: bool) -> PerRow:
        """Reduce [outer, count, inner] to [outer, inner], with a function of the library."""
        source, (outer, count, inner) = self._in_order(value), value.shape
        output = self._new(value.dtype, (outer, inner), exact=exact and self.is_exact(value))
        kernel = kernel_name(f"reduce_{function}", [value.dtype])
        step = Reduce(kernel, function, _first(source), (outer, count, inner), _first(output))
        self._add(step, source.slots)
        return output

    def linear(self, value: PerRow, weight: Floats, bias: Floats) -> PerRow:
        """Multiply the last axis by `weight` [inputs, columns], and add `bias` [columns]."""
        if not np.isfinite(weight).all():
            raise Unsupported("has weights that are not finite")
        (inputs, columns), lanes = weight.shape, self.target.lanes
        if value.shape[-1] != inputs:
            raise Unsupported(f"takes {inputs} values, and is given {value.shape[-1]}")
        source = self._evenly_spaced(value.moved(value.slots.reshape(-1, inputs)))
        rows = len(source.slots)
        lists = self._new(BOOL, (rows, LIST_BYTES), exact=False)
        padded = (*value.shape[:-1], ceil_divide(columns, lanes) * lanes)
        output = self._new(FLOAT, padded, exact=False)
        without_minus_zero = bias + np.float32(0)  # Adding a zero product would change that.
        step = Linear(
            _first(source), rows, weight, without_minus_zero, _first(lists), _first(output)
        )
        self._add(step, source.slots)
        return output.moved(output.slots[..., :columns])

    def linear_that_made(self, value: PerRow) -> Linear | None:
        """Return the linear step whose output holds a tensor, if there is one."""
        number, *others = self._buffers_of(value.slots)
        makers = [step for step in self.linears if step.output == number * SLOTS_PER_BUFFER]
        return makers[0] if makers and not others else None

    def dots(self, left: PerRow, right: PerRow) -> PerRow:
        """Return the dot products along the last axis. The other axes are broadcast."""
        length = left.shape[-1]
        if right.shape[-1] != length:
            raise Unsupported(f"multiplies vectors of {length} and {right.shape[-1]} values")
        starts = np.broadcast_arrays(*(self._vectors(side).slots[..., 0] for side in (left, right)))
        output = self._new(FLOAT, starts[0].shape, exact=False)
        self.buffers[-1].size = 0  # It only lends its slots to the products.
        self._products[len(self.buffers) - 1] = _Products(
            starts[0].ravel(), starts[1].ravel(), length, np.full(starts[0].size, _NOT_COMPUTED)
        )
        return output

    def _computed(self, value: PerRow) -> PerRow:
        """Compute any dot products that a tensor is still waiting for."""
        slots = value.slots
        for number in self._products.keys() & self._buffers_of(slots):
            products, own = self._products[number], slots // SLOTS_PER_BUFFER == number
            wanted = slots[own] % SLOTS_PER_BUFFER
            missing = wanted[products.slots[wanted] == _NOT_COMPUTED]
            missing = missing[np.sort(np.unique(missing, return_index=True)[1])]  # each one once
            # A step takes its left vectors from one buffer, and its right ones from one.
            sides = np.stack([products.left[missing], products.right[missing]]) // SLOTS_PER_BUFFER
            kinds = sides[0] * len(self.buffers) + sides[1]
            for chosen in (missing[kinds == kind] for kind in np.unique(kinds)):
                left, right = products.left[chosen], products.right[chosen]
                output = self._new(FLOAT, chosen.shape, exact=False)
                self._add(
                    Dots(left, right, products.length, _first(output)), np.append(left, right)
                )
                products.slots[chosen] = output.slots
            slots = slots.copy()
            slots[own] = products.slots[wanted]
        return value.moved(slots)

    def _picked(self, value: PerRow) -> PerRow:
        """Copy a tensor if its elements are scattered over one buffer of floats."""
        slots = value.slots.reshape(-1)
        is_scattered = (len(run_starts(slots[None])) - 1) * _SHORTEST_RUNS > len(slots)
        if not is_scattered or value.dtype != FLOAT or len(self._buffers_of(slots)) > 1:
            return value
        output = self._new(FLOAT, value.shape, exact=self.is_exact(value))
        self.buffers[-1].is_converted = self.is_converted(value)
        self._add(Pick(slots, _first(output)), slots)
        return output

    def _copy(self, value: PerRow) -> PerRow:
        picked = self._picked(value)
        if picked is not value:
            return picked
        return self.elementwise("copy", [value], value.dtype, exact=True)

    def _in_order(self, value: PerRow) -> PerRow:
        """Return a tensor whose elements follow each other in one buffer."""
        value = self._computed(value)
        return value if (np.diff(value.slots.reshape(-1)) == 1).all() else self._copy(value)

    def _whole(self, value: PerRow) -> PerRow:
        """Return a tensor that is all of one buffer, in order, and is no constant."""
        value = self._in_order(value)
        buffer = self.buffers[_first(value) // SLOTS_PER_BUFFER]
        is_whole = buffer.size == value.slots.size and buffer.constant is None
        return value if is_whole else self._copy(value)

    def _vectors(self, value: PerRow) -> PerRow:
        """Return a tensor whose last axis is in order."""
        value = self._computed(value)
        return value if (np.diff(value.slots) == 1).all() else self._copy(value)

    def _evenly_spaced(self, value: PerRow) -> PerRow:
        """Return a matrix whose rows, over a whole tile, are in order and equally far apart."""
        value = self._vectors(value)
        buffer = self.buffers[_first(value) // SLOTS_PER_BUFFER]
        spacing = np.diff(value.slots[:, 0]) * len(value.slots)
        fits = (spacing == buffer.size).all() and buffer.constant is None
        return value if fits else self._copy(value)

    def _new(self, dtype: DType, shape: tuple[int, ...], *, exact: bool) -> PerRow:
        size = check_size(shape)
        if dtype not in DTYPES:
            raise Unsupported(f"has values of type {dtype}")
        self._elements += size
        if self._elements > _MOST_ELEMENTS_IN_ALL:
            raise Unsupported(f"brings a row's values to over {_MOST_ELEMENTS_IN_ALL:,}")
        first_slot = len(self.buffers) * SLOTS_PER_BUFFER
        self.buffers.append(Buffer(dtype, size, exact, len(self.steps), len(self.steps)))
        return PerRow(first_slot + np.arange(size).reshape(shape), dtype)

    def _add(self, step: Step, reads: Int64s) -> None:
        for number in self._buffers_of(reads):
            self.buffers[number].last = len(self.steps)
        self.steps.append(step)

    @staticmethod
    def _buffers_of(slots: Int64s) -> list[int]:
        numbers: list[int] = np.flatnonzero(np.bincount(slots.ravel() // SLOTS_PER_BUFFER)).tolist()
        return numbers


def _first(value: PerRow) -> int:
    return int(value.slots.flat[0])
