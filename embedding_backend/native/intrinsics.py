"""Operations that numba lacks: prefetch, reads by address, and explicit vectors.

LLVM does not vectorise a copy whose width is known only at run time, so the kernels use explicit
vectors. LLVM splits a wide one into whatever registers the processor has. Addresses are int64, and
need no alignment.
"""

import mmap
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

CACHE_LINE = 64  # bytes

_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_F32 = ir.FloatType()


class _Vector(types.Type):  # type: ignore[misc]
    """Some float32 lanes held in registers."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(name=f"float32x{lanes}")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: _Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(_F32, vector.lanes))


def _intrinsic(typer: Callable[..., Any]) -> Callable[..., Any]:
    compiled: Callable[..., Any] = intrinsic(prefer_literal=True)(typer)
    return compiled


def _load(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def _splat(builder: Any, value: Any, lanes: int) -> Any:
    """Emit a vector that has `value` in every lane."""
    empty = ir.Constant(ir.VectorType(value.type, lanes), None)
    first = builder.insert_element(empty, value, _I32(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(_I32, lanes), None))


@_intrinsic
def prefetch(_typing: Any, address: Any) -> Any:
    """Start fetching a cache line. Any address is safe."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [_I8.as_pointer(), _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        read, keep, data = _I32(0), _I32(3), _I32(1)
        builder.call(function, [builder.inttoptr(args[0], _I8.as_pointer()), read, keep, data])

    return types.void(types.int64), emit


@_intrinsic
def read_ahead(_typing: Any, page: Any, size: Any) -> Any:
    """Ask the operating system to start reading some pages of a mapped file."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        kind = ir.FunctionType(_I32, [_I64, _I64, _I32])
        madvise = cgutils.get_or_insert_function(builder.module, kind, "madvise")
        builder.call(madvise, [*args, _I32(mmap.MADV_WILLNEED)])

    return types.void(types.int64, types.int64), emit


@_intrinsic
def address(_typing: Any, array: Any) -> Any:
    """Return the address at which an array's data starts."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(signature.args[0])(context, builder, args[0]).data
        return builder.ptrtoint(data, _I64)

    return types.int64(array), emit


@_intrinsic
def peek(_typing: Any, address: Any, dtype: Any) -> Any:
    """Read the number at an address, as in `peek(address, np.uint32)`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _load(builder, args[0], context.get_value_type(signature.return_type))

    return dtype.instance_type(types.int64, dtype), emit


@_intrinsic
def poke(_typing: Any, address: Any, value: Any) -> Any:
    """Write a number to an address, in as many bytes as its type has."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        builder.store(args[1], builder.inttoptr(args[0], args[1].type.as_pointer()), align=1)

    return types.void(types.int64, value), emit


@_intrinsic
def same_bytes(_typing: Any, one: Any, other: Any, count: Any) -> Any:
    """Tell whether the `count` bytes at two addresses are equal."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(_I32, [_I8.as_pointer(), _I8.as_pointer(), _I64])
        memcmp = cgutils.get_or_insert_function(builder.module, kind, "memcmp")
        pointers = [builder.inttoptr(address, _I8.as_pointer()) for address in args[:2]]
        return builder.icmp_signed("==", builder.call(memcmp, [*pointers, args[2]]), _I32(0))

    return types.boolean(types.int64, types.int64, types.int64), emit


@_intrinsic
def copy_bytes(_typing: Any, target: Any, source: Any, count: Any) -> Any:
    """Copy `count` bytes from one address to another, as memcpy does."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        to, origin = (builder.inttoptr(address, _I8.as_pointer()) for address in args[:2])
        cgutils.raw_memcpy(builder, to, origin, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


@_intrinsic
def matches(_typing: Any, address: Any, key: Any, lanes: Any) -> Any:
    """Compare `lanes` int64s at an address with `key`. Returns a bit for each that is equal."""
    count = lanes.literal_value

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        keys = _load(builder, args[0], ir.VectorType(_I64, count))
        equal = builder.icmp_signed("==", keys, _splat(builder, args[1], count))
        return builder.zext(builder.bitcast(equal, ir.IntType(count)), _I64)

    return types.int64(types.int64, types.int64, lanes), emit


@_intrinsic
def lowest_bit(_typing: Any, bits: Any) -> Any:
    """Return the position of the lowest set bit."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(0))

    return types.int64(types.int64), emit


def _loader(element: Any, widen: Callable[[Any, Any, Any], Any]) -> Callable[..., Any]:
    def load(_typing: Any, address: Any, like: Any) -> Any:
        def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
            stored = _load(builder, args[0], ir.VectorType(element, like.lanes))
            return widen(builder, stored, ir.VectorType(_F32, like.lanes))

        return like(types.int64, like), emit

    return _intrinsic(load)


# load_*(address, like): as many values as the vector `like` has lanes, widened to float32.
load_fp32 = _loader(_F32, lambda _builder, stored, _kind: stored)
load_fp16 = _loader(ir.HalfType(), lambda builder, stored, kind: builder.fpext(stored, kind))
load_uint8 = _loader(_I8, lambda builder, stored, kind: builder.uitofp(stored, kind))


@_intrinsic
def zeros(_typing: Any, lanes: Any) -> Any:
    """Return a vector of zeros. `lanes` must be a constant."""
    vector = _Vector(lanes.literal_value)

    def emit(context: Any, _builder: Any, _signature: Any, _args: Any) -> Any:
        return ir.Constant(context.get_value_type(vector), None)

    return vector(lanes), emit


@_intrinsic
def write_fp32(_typing: Any, address: Any, vector: Any) -> Any:
    """Write a vector's lanes to an address."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        builder.store(args[1], builder.inttoptr(args[0], args[1].type.as_pointer()), align=1)

    return types.void(types.int64, vector), emit


def _arithmetic(instruction: str) -> Callable[..., Any]:
    def operate(_typing: Any, left: Any, right: Any) -> Any:
        is_vector = isinstance(right, _Vector)

        def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
            other = args[1] if is_vector else _splat(builder, args[1], left.lanes)
            return getattr(builder, instruction)(args[0], other)

        return left(left, right if is_vector else types.float32), emit

    return _intrinsic(operate)


# Each takes a vector, and a vector or a number. It rounds once and is never fused, as in NumPy.
add, multiply, divide = _arithmetic("fadd"), _arithmetic("fmul"), _arithmetic("fdiv")
