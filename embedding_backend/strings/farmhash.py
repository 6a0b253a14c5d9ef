"""FarmHash's Fingerprint64, which is TensorFlow's hash of strings and never changes.

This follows `farmhashna::Hash64` in Google's farmhash.cc (MIT licence), and keeps its names so that
the two can be compared. Every number is a uint64, since numba makes a float of a mixed sum.
"""

import numpy as np
from numpy import uint64

from embedding_backend.native.intrinsics import peek
from embedding_backend.native.jit import helper

_K0, _K1, _K2 = uint64(0xC3A5C85C97CB3127), uint64(0xB492B66FBE98F273), uint64(0x9AE16A3B2F90404F)
_SEED = uint64(81)
_BLOCK = 64  # bytes

_Pair = tuple[uint64, uint64]


@helper
def fingerprint64(start: int, length: int) -> uint64:
    """Return the hash of the `length` bytes at an address."""
    if length <= 16:
        return _up_to_16(start, length)
    if length <= _BLOCK:
        return _up_to_64(start, length)
    return _longer(start, length)


@helper
def _word(at: int) -> uint64:
    return uint64(peek(at, np.uint64))


@helper
def _rotate(value: uint64, bits: int) -> uint64:
    return (value >> uint64(bits)) | (value << uint64(64 - bits))


@helper
def _shift_mix(value: uint64) -> uint64:
    return value ^ (value >> uint64(47))


@helper
def _combine(u: uint64, v: uint64, mul: uint64) -> uint64:
    return _shift_mix((v ^ _shift_mix((u ^ v) * mul)) * mul) * mul


@helper
def _up_to_16(start: int, length: int) -> uint64:
    end, mul = start + length, _K2 + uint64(2 * length)
    if length >= 8:
        a, b = _word(start) + _K2, _word(end - 8)
        return _combine(_rotate(b, 37) * mul + a, (_rotate(a, 25) + b) * mul, mul)
    if length >= 4:
        a, b = uint64(peek(start, np.uint32)), uint64(peek(end - 4, np.uint32))
        return _combine(uint64(length) + (a << uint64(3)), b, mul)
    if length > 0:
        a, b = uint64(peek(start, np.uint8)), uint64(peek(start + length // 2, np.uint8))
        y = a + (b << uint64(8))
        z = uint64(length) + (uint64(peek(end - 1, np.uint8)) << uint64(2))
        return _shift_mix((y * _K2) ^ (z * _K0)) * _K2
    return _K2


@helper
def _up_to_64(start: int, length: int) -> uint64:
    end, mul = start + length, _K2 + uint64(2 * length)
    a, b = _word(start) * (_K1 if length <= 32 else _K2), _word(start + 8)
    c, d = _word(end - 8) * mul, _word(end - 16) * _K2
    y = _rotate(a + b, 43) + _rotate(c, 30) + d
    z = _combine(y, a + _rotate(b + _K2, 18) + c, mul)
    if length <= 32:
        return z
    e, f = _word(start + 16) * mul, _word(start + 24)
    g, h = (y + _word(end - 32)) * mul, (z + _word(end - 24)) * mul
    return _combine(_rotate(e + f, 43) + _rotate(g, 30) + h, e + _rotate(f + a, 18) + g, mul)


@helper
def _weak_hash_32(at: int, a: uint64, b: uint64) -> _Pair:
    last = _word(at + 24)
    c = a + _word(at)
    a = c + _word(at + 8) + _word(at + 16)
    return a + last, _rotate(b + c + last, 21) + _rotate(a, 44) + c


@helper
def _longer(start: int, length: int) -> uint64:
    x, y = _SEED * _K2 + _word(start), _SEED * _K1 + uint64(113)
    z = _shift_mix(y * _K2 + uint64(113)) * _K2
    v0 = v1 = w0 = w1 = uint64(0)
    mul, weight = _K1, uint64(1)
    last = start + length - _BLOCK
    for at in range(start, start + length, _BLOCK):
        if at >= last:  # The last block may overlap the one before it, and is mixed differently.
            at, mul, weight = last, _K1 + ((z & uint64(0xFF)) << uint64(1)), uint64(9)
            w0 += uint64((length - 1) % _BLOCK)
            v0 += w0
            w0 += v0
        x = (_rotate(x + y + v0 + _word(at + 8), 37) * mul) ^ (w1 * weight)
        y = _rotate(y + v1 + _word(at + 48), 42) * mul + v0 * weight + _word(at + 40)
        z = _rotate(z + w0, 33) * mul
        v0, v1 = _weak_hash_32(at, v1 * mul, x + w0)
        w0, w1 = _weak_hash_32(at + 32, z + w1, y + _word(at + 16))
        x, z = z, x
    return _combine(_combine(v0, w0, mul) + _shift_mix(y) * _K0 + z, _combine(v1, w1, mul) + x, mul)
