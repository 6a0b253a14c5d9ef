"""Operators that work element by element.

A `function` gives the library a kernel for each of its signatures, which `apply` then uses. With
`plain_operator` in its place, it is also the ONNX operator of its name, which has no attributes.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from embedding_backend.base.arrays import Array
from serving.compiler.kernels import maths
from serving.compiler.kernels.code import BIT, STORED, Expr
from serving.compiler.operators.node import Node, broadcast, operator
from serving.compiler.plan import Plan
from serving.compiler.values import (
    BOOL,
    DOUBLE,
    DTYPES,
    FLOAT,
    INT32,
    INT64,
    DType,
    PerRow,
    Unsupported,
    Value,
    dtype_of,
)

Emit = Callable[..., Expr]
Signatures = dict[tuple[DType, ...], DType]  # from the operands' types to the result's

FLOATS, INTEGERS, BOOLS = (FLOAT,), (INT64, INT32), (BOOL,)
NUMBERS = (FLOAT, DOUBLE, *INTEGERS)


@dataclass(frozen=True)
class ElementFunction:
    emit: Emit
    signatures: Signatures
    exact: bool  # whether it gives ONNX Runtime's very bits
    jumps: bool  # whether a tiny change of an operand can make a large one of the result
    scalar: bool  # whether processors have no vector instruction for it


FUNCTIONS: dict[str, ElementFunction] = {}
# What exporters compute on shapes that hold the number of rows.
_ON_SHAPES: dict[str, Callable[..., Any]] = {
    "Mul": np.multiply,
    "Equal": np.equal,
    "Where": np.where,
}


def function(
    name: str,
    signatures: Signatures,
    *,
    exact: bool = True,
    jumps: bool = False,
    scalar: bool = False,
) -> Callable[[Emit], Emit]:
    """Register a function of vectors."""

    def register(emit: Emit) -> Emit:
        FUNCTIONS[name] = ElementFunction(emit, signatures, exact, jumps, scalar)
        return emit

    return register


def plain_operator(name: str, signatures: Signatures, **traits: bool) -> Callable[[Emit], Emit]:
    """Register a function of vectors, and the operator that applies it to a node's inputs."""

    @operator(name)
    def lower(node: Node) -> Value:
        if node.attributes:
            raise Unsupported(f"has the attribute {min(node.attributes)}")
        return apply(node.plan, name, *node.inputs)

    return function(name, signatures, **traits)


def of(operands: int, dtypes: Sequence[DType], result: DType | None = None) -> Signatures:
    """Return signatures in which all operands have one of these types, as the result does."""
    return {(dtype,) * operands: dtype if result is None else result for dtype in dtypes}


def apply(plan: Plan, name: str, *operands: Value | float) -> Value:
    """Apply a function, with broadcasting. A number stands for a float32 constant."""
    values = [o if isinstance(o, PerRow | np.ndarray) else np.array(o, FLOAT) for o in operands]
    own, dtypes = FUNCTIONS[name], tuple(map(dtype_of, values))
    if dtypes not in own.signatures:
        raise Unsupported(f"has values of type {', '.join(sorted({d.name for d in dtypes}))}")
    if not any(isinstance(value, PerRow) for value in values):
        if name not in _ON_SHAPES:
            raise Unsupported("computes with the number of rows, or with constants alone")
        return np.asarray(
            _ON_SHAPES[name](*values), object if dtypes[-1] == own.signatures[dtypes] else BOOL
        )
    if own.jumps and not all(map(plan.is_exact, values)):
        raise Unsupported("rounds or compares a value whose last bits are not ONNX Runtime's")
    return plan.elementwise(name, broadcast(plan, values), own.signatures[dtypes], exact=own.exact)


function("copy", of(1, DTYPES))(lambda x: x)
plain_operator("Add", of(2, NUMBERS))(lambda x, y: x + y)
plain_operator("Sub", of(2, NUMBERS))(lambda x, y: x - y)
plain_operator("Mul", of(2, NUMBERS))(lambda x, y: x * y)
plain_operator("Neg", of(1, NUMBERS))(lambda x: -x)
plain_operator("Abs", of(1, NUMBERS))(
    lambda x: x.intrinsic("fabs") if x.is_float else x.at_least(-x)
)
plain_operator("Floor", of(1, FLOATS), jumps=True)(lambda x: x.intrinsic("floor"))
plain_operator("Ceil", of(1, FLOATS), jumps=True)(lambda x: x.intrinsic("ceil"))
plain_operator("Sqrt", of(1, FLOATS), exact=False)(lambda x: x.intrinsic("sqrt"))
plain_operator("Reciprocal", of(1, FLOATS), exact=False)(lambda x: x.like(1) / x)
plain_operator("Exp", of(1, FLOATS), exact=False)(maths.exp)
plain_operator("Log", of(1, FLOATS), exact=False)(maths.log)

plain_operator("Equal", of(2, DTYPES, BOOL), jumps=True)(lambda x, y: x.equals(y))
plain_operator("Less", of(2, NUMBERS, BOOL), jumps=True)(lambda x, y: x < y)
plain_operator("LessOrEqual", of(2, NUMBERS, BOOL), jumps=True)(lambda x, y: x <= y)
plain_operator("Greater", of(2, NUMBERS, BOOL), jumps=True)(lambda x, y: x > y)
plain_operator("GreaterOrEqual", of(2, NUMBERS, BOOL), jumps=True)(lambda x, y: x >= y)
plain_operator("IsNaN", of(1, FLOATS, BOOL))(lambda x: ~x.equals(x))
plain_operator("Not", of(1, BOOLS))(lambda x: ~x)
plain_operator("And", of(2, BOOLS))(lambda x, y: x & y)
plain_operator("Or", of(2, BOOLS))(lambda x, y: x | y)
plain_operator("Where", {(BOOL, d, d): d for d in DTYPES})(lambda c, x, y: c.choose(x, y))


@plain_operator("Sigmoid", of(1, FLOATS), exact=False)
def _sigmoid(x: Expr) -> Expr:
    return x.like(1) / (maths.exp(-x) + 1)


@plain_operator("Tanh", of(1, FLOATS), exact=False)
def _tanh(x: Expr) -> Expr:
    near_zero = x * maths.polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835])
    elsewhere = x.like(1) - x.like(2) / (maths.exp(x * 2) + 1)  # This would cancel near zero.
    return (x.intrinsic("fabs") < 0.25).choose(near_zero, elsewhere)


@plain_operator("PRelu", of(2, FLOATS))
def _parametric_relu(x: Expr, slope: Expr) -> Expr:
    return (x < 0).choose(x * slope, x)


@function("scale_and_shift", of(3, FLOATS), exact=False)
def _scale_and_shift(x: Expr, scale: Expr, shift: Expr) -> Expr:
    return x.times_plus(scale, shift)


@operator("LeakyRelu")
def _leaky_relu(node: Node) -> Value:
    return apply(node.plan, "PRelu", node.inputs[0], node.attributes.get("alpha", 0.01))


# ONNX Runtime's results are wrong for some int64 values from 2^31 up. Being right here would make a
# score depend on its executor.
_LIMITED = (FLOAT, DOUBLE, INT32)


@function("maximum", of(2, _LIMITED))
def _maximum(x: Expr, y: Expr) -> Expr:
    return y.equals(y).choose(x.at_least(y), y)


@function("minimum", of(2, _LIMITED))
def _minimum(x: Expr, y: Expr) -> Expr:
    return y.equals(y).choose(x.at_most(y), y)


def _of_all_inputs(name: str) -> Callable[[Node], Value]:
    return lambda node: functools.reduce(functools.partial(apply, node.plan, name), node.inputs)


operator("Max")(_of_all_inputs("maximum"))
operator("Min")(_of_all_inputs("minimum"))
operator("Sum")(_of_all_inputs("Add"))


@operator("Relu")
def _relu(node: Node) -> Value:
    (value,) = node.inputs
    ends_layer = node.maker in ("Gemm", "MatMul") and node.is_only_reader
    if ends_layer and isinstance(value, PerRow) and (step := node.plan.linear_that_made(value)):
        step.relu = True
        return value
    return apply(node.plan, "maximum", value, np.zeros((), dtype_of(value)))


@operator("Clip")
def _clip(node: Node) -> Value:
    value = node.inputs[0]
    # A limit that is left out is the type's own, so an infinity never passes.
    limits = (np.finfo if value.dtype.kind == "f" else np.iinfo)(dtype_of(value))
    for place, key, name in ((1, "min", "maximum"), (2, "max", "minimum")):
        default = np.array(node.attributes.get(key, getattr(limits, key)), dtype_of(value))
        limit = default if node.constant(place) is None else node.constant(place).reshape(())
        if np.isnan(limit):
            raise Unsupported("has a limit that is NaN")
        value = apply(node.plan, name, value, limit)
    return value


function("square", of(1, FLOATS))(lambda x: x * x)
function("cube", of(1, FLOATS), exact=False)(lambda x: x * x * x)


@operator("Pow")
def _power(node: Node) -> Value:
    value, exponent = node.inputs[0], node.constant(1)
    if exponent.size == 1 and exponent.ndim <= value.ndim and exponent.item() in (1, 2, 3):
        name = ("copy", "square", "cube")[int(exponent.item()) - 1]
        return apply(node.plan, name, value)
    raise Unsupported("has an exponent other than 1, 2 or 3")


function("divide_by_constant", of(2, FLOATS))(lambda x, y: x / y)
# Any other division is not exact, since ONNX Runtime may rewrite (1 / x) * y as y / x.
function("divide", of(2, FLOATS), exact=False)(lambda x, y: x / y)


@function("quotient", of(2, INTEGERS), scalar=True)
def _quotient(x: Expr, y: Expr) -> Expr:
    return x / y


@function("modulo", of(2, INTEGERS), scalar=True)
def _modulo(x: Expr, y: Expr) -> Expr:
    rest = x % y
    return (rest < 0).choose(rest + y, rest)


@operator("Div")
def _divide(node: Node) -> Value:
    x, y = node.inputs
    if x.dtype.kind == "f":
        return apply(node.plan, "divide" if isinstance(y, PerRow) else "divide_by_constant", x, y)
    return apply(node.plan, "quotient", x, _positive_divisor(node))


@operator("Mod")
def _mod(node: Node) -> Value:
    if node.attributes.get("fmod"):
        raise Unsupported("takes the dividend's sign")
    return apply(node.plan, "modulo", node.inputs[0], _positive_divisor(node))


def _positive_divisor(node: Node) -> Array:
    """Return an integer divisor, with which no division can trap."""
    divisor: Array = node.constant(1)
    if not (divisor > 0).all():
        raise Unsupported("has a divisor that is not positive")
    return divisor


def _convert(x: Expr, dtype: DType) -> Expr:
    element = STORED[dtype]
    if dtype == BOOL:
        return ~x.equals(0)
    if dtype.kind == "f":
        if x.is_float:
            return x.convert("fpext" if dtype == DOUBLE else "fptrunc", element)
        return x.convert("uitofp" if x.element == BIT else "sitofp", element)
    if x.is_float:  # As on x86, whatever does not fit becomes the lowest integer.
        fits = x.intrinsic("fabs") < math.ldexp(1, element.width - 1)
        return fits.choose(x.convert("fptosi", element), np.iinfo(dtype).min)
    if x.element == BIT:
        return x.convert("zext", element)
    return x.convert("sext" if element.width > x.element.width else "trunc", element)


for _dtype in DTYPES:
    _signatures: Signatures = {(other,): _dtype for other in DTYPES if other != _dtype}
    function(f"to_{_dtype}", _signatures, jumps=_dtype.kind != "f")(
        functools.partial(_convert, dtype=_dtype)
    )


@operator("Cast")
def _cast(node: Node) -> Value:
    (value,) = node.inputs
    dtype = onnx.helper.tensor_dtype_to_np_dtype(node.attributes["to"])
    if dtype == dtype_of(value):
        return value
    if dtype not in DTYPES:
        raise Unsupported(f"gives values of type {dtype}")
    # ONNX Runtime merges casts, even across nodes that do nothing. Values that do not fit differ.
    if dtype == INT32 and isinstance(value, PerRow) and node.plan.is_converted(value):
        raise Unsupported("follows a Cast that ONNX Runtime may leave out")
    return apply(node.plan, f"to_{dtype}", value)
