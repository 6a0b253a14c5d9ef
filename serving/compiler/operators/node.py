"""What an operator is given, and the table of operators."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from serving.compiler.plan import Plan, check_size
from serving.compiler.values import PerRow, Unsupported, Value


@dataclass(frozen=True)
class Node:
    """One node of a graph. An optional input that was left out is None in `given`."""

    plan: Plan
    given: Sequence[Value | None]
    attributes: dict[str, Any]
    opset: int
    output_count: int
    maker: str  # the operator whose output is its first input, or "" if there is none
    is_only_reader: bool  # of its first input

    @property
    def inputs(self) -> list[Value]:
        return [value for value in self.given if value is not None]

    def optional(self, place: int) -> Value | None:
        return self.given[place] if place < len(self.given) else None

    def constant(self, place: int) -> Any:
        """Return an input that must be the same for every request, or None if it was left out."""
        if isinstance(value := self.optional(place), PerRow):
            raise Unsupported(f"has an input {place} that is not constant")
        return value

    def integers(self, place: int, attribute: str) -> Any:
        """Return a list that older opsets have as an attribute, or None if it was left out."""
        value = self.constant(place)
        return self.attributes.get(attribute) if value is None else value.reshape(-1).tolist()


Lower = Callable[[Node], Value | list[Value]]


@dataclass(frozen=True)
class Operator:
    lower: Lower
    takes_constants: bool  # If not, ONNX Runtime computes a node whose inputs are all constant.
    takes_any_batch_axis: bool


OPERATORS: dict[str, Operator] = {}


def operator(
    name: str, *, takes_constants: bool = False, takes_any_batch_axis: bool = False
) -> Callable[[Lower], Lower]:
    """Register the function that compiles an ONNX operator. It may raise `Unsupported`."""

    def register(lower: Lower) -> Lower:
        assert name not in OPERATORS
        OPERATORS[name] = Operator(lower, takes_constants, takes_any_batch_axis)
        return lower

    return register


def axis_within_rows(value: Value, axis: int, rank: int | None = None) -> int:
    """Return an axis counted from the front, and refuse that of the batch."""
    axis = range(value.ndim if rank is None else rank)[axis]
    if isinstance(value, PerRow) and axis == value.batch_axis:
        raise Unsupported("works along the batch's axis")
    return axis


def broadcast(plan: Plan, values: Sequence[Value]) -> list[PerRow]:
    """Give some values one shape. At least one is per row, and all of those must line up."""
    rank = max(value.ndim for value in values)
    parts = {value.shape[0] for value in values if isinstance(value, PerRow)}
    for value in values:
        if isinstance(value, PerRow):
            lines_up = value.ndim == rank and len(parts) == 1
        else:
            lines_up = value.ndim < rank or value.shape[0] == 1
        if not lines_up:
            raise Unsupported("broadcasts along the batch's axis")
    shape = np.broadcast_shapes(*(value.shape for value in values))
    check_size(shape)
    return [
        value.moved(np.broadcast_to(value.slots, shape))
        if isinstance(value, PerRow)
        else plan.constant(np.broadcast_to(value, shape))
        for value in values
    ]
