"""A thin layer over llvmlite, in which a kernel reads as Python that has explicit vectors.

Addresses are 64-bit integers, and need no alignment. Every float operation rounds once, as written.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, TypeVar

from llvmlite import ir

from serving.compiler.targets import Target
from serving.compiler.values import BOOL, DOUBLE, FLOAT, INT32, INT64

BIT, I8, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()
STORED = {FLOAT: F32, DOUBLE: F64, INT64: I64, INT32: I32, BOOL: I8}
WORD = 8  # bytes in a parameter of a step

_Operator = Callable[["Expr", Any], "Expr"]
Fields = TypeVar("Fields", bound=tuple[Any, ...])


def _arithmetic(on_integers: str, on_floats: str = "") -> _Operator:
    def operate(self: "Expr", other: Any) -> "Expr":
        instruction = getattr(self.builder, on_floats if self.is_float else on_integers)
        return self.wrap(instruction(self.ir, self.like(other).ir))

    return operate


def _comparison(sign: str) -> _Operator:
    def compare(self: "Expr", other: Any) -> "Expr":
        instruction = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return self.wrap(instruction(sign, self.ir, self.like(other).ir))

    return compare


class Expr:
    """A scalar or a vector in a kernel. Integers are signed, and no comparison with NaN holds."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.ir = builder, value
        self.lanes: int = getattr(value.type, "count", 0)  # 0 for a scalar
        self.element = value.type.element if self.lanes else value.type
        self.is_float: bool = self.element in (F32, F64)

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__ = _arithmetic("sub", "fsub")
    __truediv__ = _arithmetic("sdiv", "fdiv")  # For integers, it rounds towards zero.
    __mod__ = _arithmetic("srem")  # The result has the sign of the dividend.
    __and__, __or__, __xor__ = _arithmetic("and_"), _arithmetic("or_"), _arithmetic("xor")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("ashr")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    equals = _comparison("==")

    def __neg__(self) -> "Expr":
        return self.wrap((self.builder.fneg if self.is_float else self.builder.neg)(self.ir))

    def __invert__(self) -> "Expr":
        return self.wrap(self.builder.not_(self.ir))

    def wrap(self, value: Any) -> "Expr":
        return Expr(self.builder, value)

    def like(self, other: Any) -> "Expr":
        """Return an expression as it is, or a number as a constant of this one's type."""
        if isinstance(other, Expr):
            return other
        scalar = self.element(float(other) if self.is_float else int(other))
        return self.wrap(self.ir.type([scalar] * self.lanes) if self.lanes else scalar)

    def choose(self, if_true: Any, if_false: Any) -> "Expr":
        """Choose by this condition, lane by lane. One of the two may be a number."""
        model = if_true if isinstance(if_true, Expr) else if_false
        return self.wrap(
            self.builder.select(self.ir, model.like(if_true).ir, model.like(if_false).ir)
        )

    def at_most(self, limit: Any) -> "Expr":
        """Apply an upper limit. NaN stays."""
        return (self > self.like(limit)).choose(limit, self)

    def at_least(self, limit: Any) -> "Expr":
        """Apply a lower limit. NaN stays."""
        return (self < self.like(limit)).choose(limit, self)

    def times_plus(self, factor: Any, addend: Any) -> "Expr":
        """Multiply and add, with one rounding."""
        return self.intrinsic("fma", self.like(factor), self.like(addend))

    def convert(self, instruction: str, element: Any) -> "Expr":
        """Apply one of LLVM's casts to each lane."""
        kind = ir.VectorType(element, self.lanes) if self.lanes else element
        return self.wrap(getattr(self.builder, instruction)(self.ir, kind))

    def as_bits(self) -> "Expr":
        """Turn a vector of conditions into an integer, with a bit for each lane."""
        return self.wrap(self.builder.bitcast(self.ir, ir.IntType(self.lanes))).convert("zext", I64)

    def in_register(self) -> "Expr":
        """Keep an address whole. Intel's cores split an instruction that adds two registers."""
        kind = ir.FunctionType(I64, [I64])
        return self.wrap(self.builder.asm(kind, "", "=r,0", [self.ir], side_effect=False))

    def splat(self, lanes: int) -> "Expr":
        empty = ir.VectorType(self.element, lanes)(None)
        first = self.wrap(self.builder.insert_element(empty, self.ir, I32(0)))
        return first.shuffle(first, [0] * lanes)

    def shuffle(self, other: "Expr", picks: Sequence[int]) -> "Expr":
        """Pick lanes of two vectors, which are numbered end to end."""
        mask = ir.VectorType(I32, len(picks))([I32(pick) for pick in picks])
        return self.wrap(self.builder.shuffle_vector(self.ir, other.ir, mask))

    def intrinsic(self, name: str, *others: "Expr") -> "Expr":
        """Call one of LLVM's functions whose arguments and result all have this one's type."""
        suffix = (f"v{self.lanes}" if self.lanes else "") + self.element.intrinsic_name
        arguments = [self.ir, *(other.ir for other in others)]
        return self.wrap(_call(self.builder, f"llvm.{name}.{suffix}", self.ir.type, arguments))


class Variable:
    """A value that loops and branches may change."""

    def __init__(self, first: Expr) -> None:
        self._first = first
        with first.builder.goto_entry_block():
            self._place = first.builder.alloca(first.ir.type)
        self.value = first

    @property
    def value(self) -> Expr:
        return self._first.wrap(self._first.builder.load(self._place))

    @value.setter
    def value(self, new: Any) -> None:
        self._first.builder.store(self._first.like(new).ir, self._place)


class Function:
    """A function under construction. Its arguments and its result are 64-bit integers.

    Leaving its `with` block ends it, with the result 0.
    """

    def __init__(self, module: Any, target: Target, name: str, arguments: int) -> None:
        self.module, self.target = module, target
        self._function = ir.Function(module, ir.FunctionType(I64, [I64] * arguments), name)
        self._function.attributes.add("noinline")
        self._function.attributes.add("nounwind")
        self._builder = ir.IRBuilder(self._function.append_basic_block())
        self.arguments = [Expr(self._builder, value) for value in self._function.args]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.leave(0)

    def leave(self, result: Any) -> None:
        self._builder.ret(self.integer(result).ir)

    def integer(self, value: Any) -> Expr:
        return self.arguments[0].like(value)

    def vector(self, element: Any, values: Sequence[float]) -> Expr:
        kind = ir.VectorType(element, len(values))
        return Expr(self._builder, kind([element(value) for value in values]))

    def load(self, address: Expr, element: Any = I64, lanes: int = 0) -> Expr:
        kind = ir.VectorType(element, lanes) if lanes else element
        return address.wrap(self._builder.load(self._pointer(address, kind), align=1))

    def load_floats(self, address: Expr) -> Expr:
        return self.load(address, F32, self.target.lanes)

    def load_fields(self, address: Expr, fields: type[Fields]) -> Fields:
        """Read a named tuple of parameters."""
        count = len(fields.__annotations__)
        values: list[Any] = [self.load(address + WORD * number) for number in range(count)]
        return fields(*values)

    def store(self, address: Expr, value: Expr) -> None:
        self._builder.store(value.ir, self._pointer(address, value.ir.type), align=1)

    def copy(self, target: Expr, source: Expr, size: Expr) -> None:
        arguments = [self._pointer(target, I8), self._pointer(source, I8), size.ir, BIT(0)]
        _call(self._builder, "llvm.memcpy.p0.p0.i64", ir.VoidType(), arguments)

    def prefetch(self, address: Expr) -> None:
        """Start fetching a line into the second-level cache. Any address is safe."""
        read, second_level, data = I32(0), I32(2), I32(1)
        arguments = [self._pointer(address, I8), read, second_level, data]
        _call(self._builder, "llvm.prefetch.p0", ir.VoidType(), arguments)

    def call(self, function: "Function | Expr", *arguments: Any) -> Expr:
        """Call a function of this module, or the one at an address."""
        if isinstance(function, Expr):
            callee = self._pointer(function, ir.FunctionType(I64, [I64] * len(arguments)))
        else:
            callee = function._function
        values = [self.integer(argument).ir for argument in arguments]
        return Expr(self._builder, self._builder.call(callee, values))

    @contextlib.contextmanager
    def loop(self, start: Any, stop: Any, step: Any = 1) -> Iterator[Expr]:
        """Run the block for each value of a rising range."""
        builder, counter = self._builder, Variable(self.integer(start))
        test, body, after = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        value = counter.value
        builder.cbranch((value < stop).ir, body, after)
        builder.position_at_end(body)
        yield value
        counter.value = value + step
        builder.branch(test)
        builder.position_at_end(after)

    @contextlib.contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        with self._builder.if_then(condition.ir):
            yield

    def _pointer(self, address: Expr, kind: Any) -> Any:
        return self._builder.inttoptr(address.ir, kind.as_pointer())


def _call(builder: Any, name: str, result: Any, arguments: Sequence[Any]) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    function = builder.module.globals.get(name) or ir.Function(builder.module, kind, name)
    return builder.call(function, arguments)
