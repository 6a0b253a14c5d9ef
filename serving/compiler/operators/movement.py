"""Operators that only move elements, or make shapes and constants. They add no step.

Each is the same NumPy operation on a constant's elements, or on the slots of a per-row value.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from embedding_backend.base.arrays import Array
from serving.compiler.operators.node import Node, axis_within_rows, operator
from serving.compiler.plan import check_size
from serving.compiler.values import PerRow, Rows, Unsupported, Value

_TO_THE_END = (1 << 31) - 1  # Exporters write this, or more, for an open end of a slice.
_movement = functools.partial(operator, takes_constants=True)
_on_any_axis = functools.partial(_movement, takes_any_batch_axis=True)


def move(value: Value, how: Callable[[Array], Any]) -> Value:
    if isinstance(value, PerRow):
        return value.moved(how(value.slots))
    return np.asarray(how(value), value.dtype)


@_movement("Constant")
def _constant(node: Node) -> Value:
    ((kind, value),) = node.attributes.items()
    if kind == "value":
        return np.asarray(value)
    if kind.startswith(("value_float", "value_int")):
        return np.array(value, np.float32 if "float" in kind else np.int64)
    raise Unsupported(f"has a {kind}")


@_on_any_axis("Identity")
def _identity(node: Node) -> Value:
    return node.inputs[0]


@_movement("Dropout")
def _dropout(node: Node) -> Value:
    if node.constant(2):
        raise Unsupported("is in training mode")
    return node.inputs[0]


@_on_any_axis("Shape")
def _shape(node: Node) -> Value:
    sizes = np.array(_sizes(node.inputs[0]), object)
    return sizes[node.attributes.get("start") : node.attributes.get("end")]


def _sizes(value: Value) -> list[Any]:
    """Return a value's shape in the whole batch."""
    sizes: list[Any] = list(value.shape)
    if isinstance(value, PerRow):
        sizes[value.batch_axis] = Rows(sizes[value.batch_axis])
    return sizes


@_movement("ConstantOfShape")
def _constant_of_shape(node: Node) -> Value:
    element = node.attributes.get("value", np.zeros(1, np.float32)).reshape(())
    return _expanded(node, element, node.constant(0).tolist())


@_movement("Expand")
def _expand(node: Node) -> Value:
    return _expanded(node, node.inputs[0], node.constant(1).tolist())


def _expanded(node: Node, value: Value, sizes: list[Any]) -> Value:
    sizes = [1] * (value.ndim - len(sizes)) + sizes
    first = sizes[0] if sizes else None
    if isinstance(value, PerRow):
        keeps_rows = first.factor == value.shape[0] if isinstance(first, Rows) else first == 1
        if not keeps_rows or len(sizes) > value.ndim:
            raise Unsupported("broadcasts along the batch's axis")
    elif isinstance(first, Rows) and value.ndim == len(sizes) and value.shape[0] != 1:
        raise Unsupported("has a fixed number of rows")
    shape = np.broadcast_shapes(value.shape, tuple(_for_one_row(sizes)))
    check_size(shape)
    result = move(value, lambda elements: np.broadcast_to(elements, shape))
    is_new_batch = isinstance(first, Rows) and not isinstance(result, PerRow)
    return node.plan.constant(np.asarray(result)) if is_new_batch else result


def _for_one_row(sizes: Sequence[Any]) -> list[int]:
    """Return a shape as it is in a batch of one row."""
    if any(isinstance(size, Rows) for size in sizes[1:]):
        raise Unsupported("moves the batch's axis")
    return [size.factor if isinstance(size, Rows) else size for size in sizes]


@_on_any_axis("Reshape")
def _reshape(node: Node) -> Value:
    value, sizes = node.inputs[0], node.constant(1).tolist()
    if not node.attributes.get("allowzero"):
        own = _sizes(value)
        sizes = [own[axis] if size == 0 else size for axis, size in enumerate(sizes)]
    return _reshaped(value, sizes)


@_on_any_axis("Flatten")
def _flatten(node: Node) -> Value:
    sizes, axis = _sizes(node.inputs[0]), node.attributes.get("axis", 1)
    return _reshaped(node.inputs[0], [math.prod(sizes[:axis]), math.prod(sizes[axis:])])


def _reshaped(value: Value, sizes: list[Any]) -> Value:
    """Reshape a value. The elements before the batch's axis must stay before it."""
    if not isinstance(value, PerRow):
        return value.reshape(sizes)
    with_rows = [axis for axis, size in enumerate(sizes) if isinstance(size, Rows)]
    if len(axes := with_rows or [axis for axis, size in enumerate(sizes) if size == -1]) != 1:
        raise Unsupported("has a fixed number of rows")
    slots = value.slots.reshape([size.factor if isinstance(size, Rows) else size for size in sizes])
    if math.prod(slots.shape[: axes[0]]) != math.prod(value.shape[: value.batch_axis]):
        raise Unsupported("mixes rows")
    return PerRow(slots, value.dtype, axes[0])


@_movement("Squeeze")
def _squeeze(node: Node) -> Value:
    value, axes = node.inputs[0], node.integers(1, "axes")
    if not axes and isinstance(value, PerRow):
        if node.plan.fewest_rows == 1:
            raise Unsupported("names no axes, so it would drop the batch's at one row")
        return value.moved(value.slots.reshape(len(value.slots), *value.slots[0].squeeze().shape))
    own = tuple(axis_within_rows(value, axis) for axis in axes) if axes else None
    return move(value, lambda elements: elements.squeeze(own))


@_movement("Unsqueeze")
def _unsqueeze(node: Node) -> Value:
    value, axes = node.inputs[0], node.integers(1, "axes")
    own = tuple(axis_within_rows(value, axis, value.ndim + len(axes)) for axis in axes)
    return move(value, lambda elements: np.expand_dims(elements, own))


@_on_any_axis("Transpose")
def _transpose(node: Node) -> Value:
    (value,) = node.inputs
    order = list(node.attributes.get("perm", range(value.ndim)[::-1]))
    if not isinstance(value, PerRow):
        return value.transpose(order)
    return PerRow(value.slots.transpose(order), value.dtype, order.index(value.batch_axis))


@_movement("Tile")
def _tile(node: Node) -> Value:
    value, repeats = node.inputs[0], node.constant(1).tolist()
    if isinstance(repeats[0], Rows):
        if isinstance(value, PerRow) or value.shape[0] != 1:
            raise Unsupported("repeats the batch")
        return node.plan.constant(np.tile(value, _for_one_row(repeats)))
    if repeats[0] != 1:
        axis_within_rows(value, 0)
    return move(value, lambda elements: np.tile(elements, _for_one_row(repeats)))


@_movement("Slice")
def _slice(node: Node) -> Value:
    value, starts, ends = node.inputs[0], node.integers(1, "starts"), node.integers(2, "ends")
    axes = node.integers(3, "axes") or range(len(starts))
    steps = node.integers(4, "steps") or [1] * len(starts)
    slices = [slice(None)] * value.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if step < 1:
            raise Unsupported("runs backwards")
        if not (start == 0 and step == 1 and end >= _TO_THE_END):
            slices[axis_within_rows(value, axis)] = slice(start, end, step)
    return move(value, lambda elements: elements[tuple(slices)])


@_movement("Split")
def _split(node: Node) -> list[Value]:
    value = node.inputs[0]
    axis = axis_within_rows(value, node.attributes.get("axis", 0))
    size = value.shape[axis]
    even = [math.ceil(size / node.output_count)] * node.output_count
    edges = np.cumsum(node.integers(1, "split") or even)[:-1]
    return [
        move(value, lambda elements, part=part: elements.take(part, axis))  # type: ignore[misc]
        for part in np.split(np.arange(size), edges)
    ]


@_movement("Concat")
def _concat(node: Node) -> Value:
    parts = node.inputs
    per_row = [part for part in parts if isinstance(part, PerRow)]
    if not per_row:
        return np.concatenate(parts, node.attributes["axis"])  # type: ignore[arg-type]
    if len(per_row) < len(parts):
        raise Unsupported("has a fixed number of rows")
    axis = axis_within_rows(parts[0], node.attributes["axis"]) if len(parts) > 1 else 0
    return per_row[0].moved(np.concatenate([part.slots for part in per_row], axis))


@_on_any_axis("Gather")
def _gather(node: Node) -> Value:
    value, indices = node.inputs[0], node.constant(1)
    axis = axis_within_rows(value, node.attributes.get("axis", 0))
    result = move(value, lambda elements: elements.take(indices, axis))
    if isinstance(result, PerRow) and axis < result.batch_axis:
        return replace(result, batch_axis=result.batch_axis + indices.ndim - 1)
    return result


@operator("GatherElements")
def _gather_elements(node: Node) -> Value:
    value, indices = node.inputs
    picks = node.plan.as_constant(indices) if isinstance(indices, PerRow) else None
    if picks is None or not isinstance(value, PerRow):
        raise Unsupported("has indices that are not the same for every row")
    axis = axis_within_rows(value, node.attributes.get("axis", 0))
    if np.delete(picks.shape, axis).tolist() != np.delete(value.shape, axis).tolist():
        raise Unsupported("takes only a part of the other axes")
    return value.moved(np.take_along_axis(value.slots, picks, axis))
