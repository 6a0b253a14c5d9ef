"""The one native call of a request, which takes tiles of rows through all of a program's steps.

It is given a tuple of NumPy arrays, the inputs and then the outputs, and reads their headers
itself. Asking Python for each address and shape would take longer than scoring a row. It changes no
Python object, and its caller holds the tuple, so it needs no interpreter lock.
"""

import ctypes
from typing import Any, NamedTuple

from serving.compiler.kernels.code import I32, I64, WORD, Expr, Function
from serving.compiler.targets import Target

NAME = "run"
# It takes a `Header`, the arrays, a workspace, the batch's rows, and the range of them to compute.
# It returns 1 and does nothing if an array is not as its `Tensor` says.
PROTOTYPE = ctypes.CFUNCTYPE(
    ctypes.c_int64, ctypes.c_int64, ctypes.py_object, *[ctypes.c_int64] * 4
)

_TYPE, _TUPLE_ITEMS = object.__basicsize__ - WORD, tuple.__basicsize__
# The fields of NumPy's PyArrayObject, which its inline accessors have made part of its ABI.
_DATA, _RANK, _SHAPE, _, _, _DTYPE, _FLAGS = (object.__basicsize__ + WORD * n for n in range(7))
_C_CONTIGUOUS = 1


class Header(NamedTuple):
    tensors: Any
    input_count: Any
    tensor_count: Any
    steps: Any  # for each, the addresses of its kernel and of its parameters
    step_count: Any
    tile_rows: Any
    array_type: Any  # the address of numpy.ndarray


class Tensor(NamedTuple):
    offset: Any
    row_bytes: Any
    dtype: Any  # the address of NumPy's object
    rank: Any
    shape: Any  # of one row's part


def emit(module: Any, target: Target) -> None:
    with Function(module, target, NAME, 6) as f:
        address, arrays, workspace, rows, start, stop = f.arguments
        header = f.load_fields(address, Header)

        def tensor_and_array(number: Expr) -> tuple[Tensor, Expr]:
            tensor = f.load_fields(header.tensors + number * (WORD * len(Tensor._fields)), Tensor)
            return tensor, f.load(arrays + _TUPLE_ITEMS + number * WORD)

        with f.loop(0, header.tensor_count) as number:
            _check(f, header, *tensor_and_array(number), rows)
        with f.loop(start, stop, header.tile_rows) as first:
            count = (stop - first).at_most(header.tile_rows)
            with f.loop(0, header.input_count) as number:
                tensor, array = tensor_and_array(number)
                given = f.load(array + _DATA) + first * tensor.row_bytes
                f.copy(workspace + tensor.offset, given, count * tensor.row_bytes)
            steps_end = header.steps + header.step_count * (2 * WORD)
            with f.loop(header.steps, steps_end, 2 * WORD) as step:
                f.call(f.load(step), f.load(step + WORD), workspace, count)
            with f.loop(header.input_count, header.tensor_count) as number:
                tensor, array = tensor_and_array(number)
                wanted = f.load(array + _DATA) + first * tensor.row_bytes
                f.copy(wanted, workspace + tensor.offset, count * tensor.row_bytes)


def _check(f: Function, header: Header, tensor: Tensor, array: Expr, rows: Expr) -> None:
    def require(condition: Expr) -> None:
        with f.when(~condition):
            f.leave(1)

    require(f.load(array + _TYPE).equals(header.array_type))
    require(f.load(array + _DTYPE).equals(tensor.dtype))
    require((f.load(array + _FLAGS, I32) & _C_CONTIGUOUS) > 0)
    require(f.load(array + _RANK, I32).convert("sext", I64).equals(tensor.rank))
    with f.loop(0, tensor.rank * WORD, WORD) as axis:
        size = f.load(tensor.shape + axis) * axis.equals(0).choose(rows, 1)
        require(f.load(f.load(array + _SHAPE) + axis).equals(size))
