"""The exponential and the logarithm of float32 vectors, to within a few units in the last place."""

import math
from collections.abc import Sequence

import numpy as np

from serving.compiler.kernels.code import F32, I32, Expr

_LN2_HIGH = float(np.float32(math.log(2)))
_LN2_LOW = math.log(2) - _LN2_HIGH
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127
_ROUNDER = 1.5 * 2**_MANTISSA_BITS  # Adding this leaves the nearest integer in a float's low bits.
_SMALLEST_NORMAL = 2.0 ** (1 - _EXPONENT_BIAS)


def exp(x: Expr) -> Expr:
    """Write x as n * ln(2) + r, and multiply the Taylor series of exp(r) by 2^n."""
    x = x.at_least(-104).at_most(89)  # Beyond these, the results are 0 and infinity.
    rounded = x.times_plus(1 / math.log(2), _ROUNDER)
    n = rounded - _ROUNDER
    r = n.times_plus(-_LN2_LOW, n.times_plus(-_LN2_HIGH, x))
    series = polynomial(r, [1 / math.factorial(power) for power in range(8)])
    exponent = rounded.convert("bitcast", I32) - _bits(_ROUNDER)
    half = exponent >> 1  # 2^n itself may be too large or too small for a float.
    return series * _power_of_two(half) * _power_of_two(exponent - half)


def log(x: Expr) -> Expr:
    """Write x as m * 2^n with m near 1, and sum the series of ln(m) = 2 atanh((m-1) / (m+1))."""
    is_subnormal = x < _SMALLEST_NORMAL
    bits = is_subnormal.choose(x * 2**_MANTISSA_BITS, x).convert("bitcast", I32)
    exponent = (bits - _bits(math.sqrt(0.5))) >> _MANTISSA_BITS
    m = (bits - (exponent << _MANTISSA_BITS)).convert("bitcast", F32)
    n = is_subnormal.choose(exponent - _MANTISSA_BITS, exponent).convert("sitofp", F32)
    s = (m - 1) / (m + 1)
    series = s * polynomial(s * s, [2 / odd for odd in range(1, 10, 2)])
    result = n.times_plus(_LN2_HIGH, n.times_plus(_LN2_LOW, series))
    otherwise = x.equals(0).choose(-math.inf, (x < 0).choose(math.nan, x))
    return ((x > 0) & (x < math.inf)).choose(result, otherwise)


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Evaluate a polynomial, whose coefficients start with the constant."""
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.times_plus(x, coefficient)
    return result


def _power_of_two(exponent: Expr) -> Expr:
    return ((exponent + _EXPONENT_BIAS) << _MANTISSA_BITS).convert("bitcast", F32)


def _bits(value: float) -> int:
    return int(np.float32(value).view(np.int32))
