"""The element-wise functions of `operators/elementwise.py`, for a GPU.

Those that are exact there give the same bits here. A bool is a uint8 that is 0 or 1.
"""

import triton.language as tl

from embedding_backend.gpu.common import jit


@jit
def apply(FUNCTION: tl.constexpr, x: tl.tensor, y: tl.tensor, z: tl.tensor) -> tl.tensor:
    """Apply a function that is no cast. It ignores the operands that it does not take."""
    if FUNCTION == "copy":
        result = x
    elif FUNCTION == "Add":
        result = x + y
    elif FUNCTION == "Sub":
        result = x - y
    elif FUNCTION == "Mul":
        result = x * y
    elif FUNCTION == "Neg":
        result = x * -1  # Triton's own minus leaves 0 without a sign.
    elif FUNCTION == "Abs":
        result = tl.abs(x)
    elif FUNCTION == "square":
        result = x * x
    elif FUNCTION == "cube":
        result = x * x * x
    elif FUNCTION == "divide" or FUNCTION == "divide_by_constant":
        result = tl.div_rn(x, y)
    elif FUNCTION == "quotient":
        result = x // y  # Triton rounds towards 0, as ONNX does.
    elif FUNCTION == "modulo":
        result = x % y + tl.where(x % y < 0, y, 0)
    elif FUNCTION == "maximum":
        result = tl.where((x < y) | (y != y), y, x)
    elif FUNCTION == "minimum":
        result = tl.where((x > y) | (y != y), y, x)
    elif FUNCTION == "Floor":
        result = tl.floor(x)
    elif FUNCTION == "Ceil":
        result = tl.ceil(x)
    elif FUNCTION == "Sqrt":
        result = tl.sqrt_rn(x)
    elif FUNCTION == "Reciprocal":
        result = _reciprocal(x)
    elif FUNCTION == "Exp":
        result = tl.exp(x)
    elif FUNCTION == "Log":
        result = tl.log(x)
    elif FUNCTION == "Sigmoid":
        result = _reciprocal(tl.exp(-x) + 1)
    elif FUNCTION == "Tanh":
        result = _tanh(x)
    elif FUNCTION == "PRelu":
        result = tl.where(x < 0, x * y, x)
    elif FUNCTION == "scale_and_shift":
        result = tl.fma(x, y, z)
    elif FUNCTION == "Where":
        result = tl.where(x != 0, y, z)
    else:
        result = _condition(FUNCTION, x, y).to(tl.uint8)
    return result


@jit
def _condition(FUNCTION: tl.constexpr, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    if FUNCTION == "Equal":
        holds = x == y
    elif FUNCTION == "Less":
        holds = x < y
    elif FUNCTION == "LessOrEqual":
        holds = x <= y
    elif FUNCTION == "Greater":
        holds = x > y
    elif FUNCTION == "GreaterOrEqual":
        holds = x >= y
    elif FUNCTION == "IsNaN":
        holds = x != x
    elif FUNCTION == "Not":
        holds = x == 0
    elif FUNCTION == "And":
        holds = (x & y) != 0
    else:
        tl.static_assert(FUNCTION == "Or", "a GPU has no such function")
        holds = (x | y) != 0
    return holds


@jit
def cast(x: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    if tl.uint8 == TYPE:
        result = (x != 0).to(TYPE)
    elif x.dtype.is_floating() and TYPE.is_int():
        # As on x86, whatever does not fit becomes the lowest integer.
        lowest = tl.full(x.shape, -(1 << (TYPE.primitive_bitwidth - 1)), TYPE)
        fits = tl.abs(x) < -lowest.to(x.dtype)
        result = tl.where(fits, tl.where(fits, x, 0).to(TYPE), lowest)
    else:
        result = x.to(TYPE)
    return result


@jit
def with_epilogue(x: tl.tensor, constants: tl.tensor, EPILOGUE: tl.constexpr) -> tl.tensor:
    """Apply some functions in turn. The nth constant is the nth one's second operand."""
    for number in tl.static_range(len(EPILOGUE)):
        y = tl.full(x.shape, tl.load(constants + number), tl.float32)
        x = apply(EPILOGUE[number], x, y, y)
    return x


@jit
def _reciprocal(x: tl.tensor) -> tl.tensor:
    return tl.div_rn(tl.full(x.shape, 1, tl.float32), x)


@jit
def _tanh(x: tl.tensor) -> tl.tensor:
    square = x * x
    series = (((square * (62 / 2835) - 17 / 315) * square + 2 / 15) * square - 1 / 3) * square + 1
    elsewhere = _reciprocal(tl.exp(x * 2) + 1) * -2 + 1  # This would cancel near zero.
    return tl.where(tl.abs(x) < 0.25, x * series, elsewhere)
