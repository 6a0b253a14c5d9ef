"""Operators that combine a row's elements: matrix products, reductions and normalisations."""

import math
import re
from collections.abc import Sequence

import numpy as np

from embedding_backend.base.arrays import Array
from serving.compiler.operators.elementwise import FLOATS, INTEGERS, apply
from serving.compiler.operators.movement import move
from serving.compiler.operators.node import Node, axis_within_rows, operator
from serving.compiler.plan import Plan
from serving.compiler.values import FLOAT, PerRow, Unsupported, Value

# The functions that the library can reduce with, and on which types.
REDUCTIONS = {"Add": FLOATS + INTEGERS, "maximum": FLOATS}
_FEWEST_DOTS = 4  # So many sums along the last axis are quicker as dot products with ones.


def _floats(value: Value) -> PerRow:
    if not isinstance(value, PerRow):
        raise Unsupported("has a constant first input")
    if value.dtype != FLOAT:
        raise Unsupported(f"has values of type {value.dtype}")
    return value


@operator("Gemm")
def _gemm(node: Node) -> Value:
    value, weight, addend = _floats(node.inputs[0]), node.constant(1), node.optional(2)
    if node.attributes.get("transA"):
        raise Unsupported("works along the batch's axis")
    if node.attributes.get("alpha", 1) != 1 or node.attributes.get("beta", 1) != 1:
        raise Unsupported("has an alpha or a beta other than 1")
    weight = weight.T if node.attributes.get("transB") else weight
    bias = np.zeros(weight.shape[1], FLOAT)
    if isinstance(addend, PerRow):
        return apply(node.plan, "Add", node.plan.linear(value, weight, bias), addend)
    if addend is not None:
        bias = np.broadcast_to(addend, (1, len(bias)))[0]
    return node.plan.linear(value, weight, bias)


@operator("MatMul")
def _matrix_product(node: Node) -> Value:
    plan, (left, right) = node.plan, node.inputs
    if not isinstance(left, PerRow) and left.ndim == 2 and right.ndim > 2:  # W @ x is (x' @ W')'.
        return _swapped(_times_constant(plan, _floats(_swapped(right)), left.T))
    left = _floats(left)
    if not isinstance(right, PerRow):
        return _times_constant(plan, left, right)
    if left.ndim != right.ndim or left.ndim < 3 or left.shape[0] != right.shape[0]:
        raise Unsupported("works along the batch's axis")
    columns = np.swapaxes(right.slots, -1, -2)
    return plan.dots(left.moved(left.slots[..., None, :]), right.moved(columns[..., None, :, :]))


def _times_constant(plan: Plan, value: PerRow, weight: Array) -> Value:
    axis_within_rows(value, -1)
    if weight.ndim > 2:
        raise Unsupported("has a stack of constant matrices")
    matrix = weight.reshape(len(weight), -1)
    product = plan.linear(value, matrix, np.zeros(matrix.shape[1], FLOAT))
    return product if weight.ndim == 2 else product.moved(product.slots[..., 0])


@operator("Einsum")
def _einsum(node: Node) -> Value:
    """Compile a product of two tensors, in which each label is in the result or is summed over."""
    equation = node.attributes["equation"].decode().replace(" ", "")
    if not (found := re.fullmatch(r"(\w+),(\w+)->(\w+)", equation)):
        raise Unsupported("is no product of two tensors with named axes")
    *terms, result = found.groups()
    pairs = zip(terms, node.inputs, strict=True)
    (labels, left), (others, right) = sorted(pairs, key=lambda p: not isinstance(p[1], PerRow))
    summed = [label for label in labels if label not in result]
    repeats = any(len(set(term)) < len(term) for term in found.groups())
    if repeats or not summed or set(summed) != set(others) - set(result):
        raise Unsupported("is no product of two tensors with named axes")
    batch = result[0]
    if labels[0] != batch or others.find(batch) != (0 if isinstance(right, PerRow) else -1):
        raise Unsupported("works along the batch's axis")
    if isinstance(right, PerRow) and right.shape[0] != left.shape[0]:
        raise Unsupported("broadcasts along the batch's axis")
    if any(left.shape[labels.index(s)] != right.shape[others.index(s)] for s in summed):
        raise Unsupported("broadcasts an axis that it sums over")

    def arranged(value: Value, own: str, kept: Sequence[str]) -> Value:
        """Give a value an axis for each of `kept`, and one last axis for all that is summed."""
        order = [own.index(label) for label in (*kept, *summed) if label in own]
        sizes = [value.shape[own.index(label)] if label in own else 1 for label in kept]
        return move(value, lambda elements: elements.transpose(order).reshape(*sizes, -1))

    plan, columns = node.plan, [label for label in others if label in result]
    if isinstance(right, PerRow) or set(columns) & set(labels):
        vectors = arranged(right, others, result)
        vectors = vectors if isinstance(vectors, PerRow) else plan.constant(vectors)
        return plan.dots(_floats(arranged(left, labels, result)), vectors)
    rows = [label for label in labels if label in result]
    weight = np.asarray(arranged(right, others, columns))
    matrix = weight.reshape(-1, weight.shape[-1]).T
    product = plan.linear(
        _floats(arranged(left, labels, rows)), matrix, np.zeros(matrix.shape[1], FLOAT)
    )
    slots = product.slots.reshape(product.shape[:-1] + weight.shape[:-1])
    return product.moved(slots.transpose([(rows + columns).index(label) for label in result]))


def _swapped(value: Value) -> Value:
    return move(value, lambda elements: np.swapaxes(elements, -1, -2))


def _reduce(plan: Plan, function: str, value: Value, axes: Sequence[int]) -> PerRow:
    """Reduce some axes, which are kept with the size 1."""
    if not isinstance(value, PerRow):
        raise Unsupported("has a constant first input")
    if value.dtype not in REDUCTIONS[function]:
        raise Unsupported(f"has values of type {value.dtype}")
    if value.dtype != FLOAT and not plan.is_mask(value):  # It would round above 2^53.
        raise Unsupported("sums integers, which ONNX Runtime does in floating point")
    own = sorted({axis_within_rows(value, axis) for axis in axes})
    kept = [1 if axis in own else size for axis, size in enumerate(value.shape)]
    together = np.moveaxis(value.slots, own, range(own[0], own[0] + len(own)))
    outer, count = math.prod(value.shape[: own[0]]), math.prod(value.shape[axis] for axis in own)
    terms = value.moved(together.reshape(outer, count, -1))
    is_float_sum = function == "Add" and value.dtype == FLOAT
    if count == 1:
        result = terms
    elif is_float_sum and terms.shape[2] == 1 and outer >= _FEWEST_DOTS:
        ones = plan.constant(np.ones((1, count), FLOAT))
        result = plan.dots(terms.moved(terms.slots[..., 0]), ones)
    else:
        result = plan.reduce(function, terms, exact=not is_float_sum)
    return result.moved(result.slots.reshape(kept))


def _mean(plan: Plan, value: Value, axes: Sequence[int]) -> Value:
    total = _reduce(plan, "Add", _floats(value), axes)
    return apply(plan, "divide", total, math.prod(value.shape) / math.prod(total.shape))


def _axes(node: Node) -> list[int]:
    axes: list[int] | None = node.integers(1, "axes")
    if not axes:
        raise Unsupported("names no axes")
    return axes


def _as_asked(node: Node, reduced: Value) -> Value:
    """Drop the axes of a reduction, unless its node keeps them."""
    if node.attributes.get("keepdims", 1):
        return reduced
    return move(reduced, lambda elements: elements.squeeze(tuple(_axes(node))))


@operator("ReduceSum")
def _reduce_sum(node: Node) -> Value:
    return _as_asked(node, _reduce(node.plan, "Add", node.inputs[0], _axes(node)))


@operator("ReduceMean")
def _reduce_mean(node: Node) -> Value:
    return _as_asked(node, _mean(node.plan, node.inputs[0], _axes(node)))


@operator("ReduceL2")
def _reduce_length(node: Node) -> Value:
    plan, value = node.plan, node.inputs[0]
    squares = _reduce(plan, "Add", apply(plan, "Mul", value, value), _axes(node))
    return _as_asked(node, apply(plan, "Sqrt", squares))


@operator("Softmax")
def _softmax(node: Node) -> Value:
    plan, value = node.plan, _floats(node.inputs[0])
    if node.opset >= 13:
        axes = [node.attributes.get("axis", -1)]
    else:  # It took all the axes from the given one on.
        axes = list(range(value.ndim)[node.attributes.get("axis", 1) :])
    powers = apply(plan, "Exp", apply(plan, "Sub", value, _reduce(plan, "maximum", value, axes)))
    return apply(plan, "divide", powers, _reduce(plan, "Add", powers, axes))


@operator("BatchNormalization")
def _batch_normalisation(node: Node) -> Value:
    value = _floats(node.inputs[0])
    if node.attributes.get("training_mode") or node.output_count > 1 or value.ndim < 2:
        raise Unsupported("works along the batch's axis")
    by_channel = (-1, *[1] * (value.ndim - 2))
    scale, bias, mean, variance = (node.constant(n).reshape(by_channel) for n in range(1, 5))
    with np.errstate(all="ignore"):
        factor = scale / np.sqrt(variance + np.float32(node.attributes.get("epsilon", 1e-5)))
        return apply(node.plan, "scale_and_shift", value, factor, bias - mean * factor)


@operator("LayerNormalization")
def _layer_normalisation(node: Node) -> Value:
    plan, value, bias = node.plan, _floats(node.inputs[0]), node.optional(2)
    axes = range(value.ndim)[node.attributes.get("axis", -1) :]
    centred = apply(plan, "Sub", value, _mean(plan, value, axes))
    variance = _mean(plan, apply(plan, "Mul", centred, centred), axes)
    spread = apply(plan, "Sqrt", apply(plan, "Add", variance, node.attributes.get("epsilon", 1e-5)))
    standard = apply(plan, "divide", centred, spread)
    return apply(plan, "scale_and_shift", standard, node.inputs[1], 0.0 if bias is None else bias)
