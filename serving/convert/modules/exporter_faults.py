"""Mends for operators that rankers use, and that the exporter or ONNX Runtime gets wrong."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import onnx
import torch
from onnx import helper
from torch import Tensor, nn
from torch.onnx import symbolic_helper, utils
from torch.onnx._internal.torchscript_exporter import (
    _type_utils,
    symbolic_opset10,
    symbolic_opset14,
)
from torch.overrides import TorchFunctionMode

OPSET = 18  # the first with bitwise operators, and in which a scatter can take a maximum

_BITWISE = ("and", "or", "xor")
# How an operator's first input is tested against each of the others, which then takes its place.
_EXCEEDS = {"Max": ("Less",), "Min": ("Greater",), "Clip": ("Less", "Greater")}


@contextlib.contextmanager
def mended_calls() -> Iterator[None]:
    """Replace some calls in a module's code by equal ones that export rightly."""
    # An RNN checks a packed sequence by reading its size into Python.
    with mock.patch.object(nn.RNNBase, "check_forward_args"), _EqualCalls():
        yield


@contextlib.contextmanager
def mended_exporter() -> Iterator[None]:
    """Give the exporter other translations of some operators, for the length of the block."""
    translations: dict[str, Callable[..., Any]] = {
        "aten::scaled_dot_product_attention": _attention,
        "aten::unflatten": _unflatten,
        "aten::floor_divide": symbolic_opset10._floor_divide,  # Its own rounds to zero.
    }
    for name in _BITWISE:
        for operator in (f"aten::__{name}_", f"aten::bitwise_{name}"):
            translations[operator] = _bitwise(name.title())
    with contextlib.ExitStack() as stack:
        for operator, translation in translations.items():
            utils.register_custom_op_symbolic(operator, translation, OPSET)
            stack.callback(utils.unregister_custom_op_symbolic, operator, OPSET)
        yield


def mend_integer_bounds(model: onnx.ModelProto) -> None:
    """Write Max, Min and Clip of int64 as comparisons. ONNX Runtime misorders ids from 2^31 on."""
    inferred = onnx.shape_inference.infer_shapes(model).graph
    integers = {
        value.name
        for value in (*inferred.input, *inferred.value_info, *inferred.output)
        if value.type.tensor_type.elem_type == onnx.TensorProto.INT64
    }
    nodes = []
    for node in model.graph.node:
        tests = _EXCEEDS.get(node.op_type, ())
        if len(node.input) - 1 > len(tests) or not tests or node.output[0] not in integers:
            nodes.append(node)
            continue
        value, output = node.input[0], node.output[0]
        for test, bound in zip(tests, node.input[1:], strict=False):
            if bound:
                exceeds, bounded = f"{output}/{test}", f"{output}/not{test}"
                nodes.append(helper.make_node(test, [value, bound], [exceeds]))
                nodes.append(helper.make_node("Where", [exceeds, bound, value], [bounded]))
                value = bounded
        nodes.append(helper.make_node("Identity", [value], [output]))
    del model.graph.node[:]
    model.graph.node.extend(nodes)


class _EqualCalls(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        match getattr(func, "__name__", ""), args:
            case "__rshift__" | "bitwise_right_shift", (Tensor() as ids, int(bits)) if bits < 63:
                return torch.div(ids, 1 << bits, rounding_mode="floor")  # It would round to zero.
            case "index_add" | "index_add_" as name, (total, 0, index, rows) if not kwargs:
                # It would keep one of the rows that have the same index.
                places = index.long()[(..., *[None] * (rows.ndim - 1))].expand_as(rows)
                return getattr(total, name.replace("index", "scatter"))(0, places, rows)
            case "softmax", (Tensor(ndim=0) as value, *_):
                return torch.ones_like(value)
            case "__setitem__", (rows, Tensor(dtype=torch.bool) as mask, int() | float() as fill):
                # It would line the mask up with the last axes, and not the first.
                rows.masked_fill_(mask[(..., *[None] * (rows.ndim - mask.ndim))], fill)
                return None
        return func(*args, **kwargs or {})


def _bitwise(operator: str) -> Callable[..., Any]:
    """Translate an operator that hashes ids. The exporter knows it only for booleans."""

    def translation(graph: Any, *operands: Any) -> Any:
        kinds = [operand.type().dtype() for operand in operands]
        kind = torch.promote_types(*kinds)
        element = _type_utils.JitScalarType.from_dtype(kind).onnx_type()
        cast = [graph.op("Cast", operand, to_i=element) for operand in operands]
        return graph.op(operator if kind == torch.bool else f"Bitwise{operator}", *cast)

    return translation


def _unflatten(graph: Any, value: Any, axis: Any, sizes: Any) -> Any:
    """Split an axis. The exporter loses the rank here, and so fixes self-attention's length."""
    rank, place = value.type().dim(), int(axis.node().t("value"))
    shape = [
        graph.op("Gather", graph.op("Shape", value), _constant(graph, [n], torch.int64))
        for n in range(rank)
    ]
    shape[place] = sizes
    return graph.op("Reshape", value, graph.op("Concat", *shape, axis_i=0))


def _constant(graph: Any, values: Any, dtype: torch.dtype) -> Any:
    return graph.op("Constant", value_t=torch.tensor(values, dtype=dtype))


def _attention(graph: Any, query: Any, key: Any, value: Any, mask: Any, *options: Any) -> Any:
    """Give zeros for a query whose keys are all masked, as torch does. The export gives NaN."""
    result = symbolic_opset14.scaled_dot_product_attention(graph, query, key, value, mask, *options)
    if symbolic_helper._is_none(mask):
        return result
    floats = graph.op("Cast", mask, to_i=torch.onnx.TensorProtoDataType.FLOAT)
    largest = graph.op("ReduceMax", floats, _constant(graph, [-1], torch.int64))
    masked = _constant(graph, 0 if mask.type().dtype() == torch.bool else -torch.inf, torch.float32)
    zero = graph.op("CastLike", _constant(graph, 0, torch.float32), result)
    return graph.op("Where", graph.op("Equal", largest, masked), zero, result)
