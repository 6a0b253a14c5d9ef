"""Refusing a module whose Python code is steered by its input's values.

A trace keeps only the path that the example took, and each number that Python took from a tensor.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from embedding_backend.base.errors import InputError
from serving.convert.dataflow import FROM_IDS, DataFlow, Unfollowable
from serving.convert.example import unsupported_module
from serving.convert.modules.call import as_tensors, first_line
from serving.convert.traced_run import steering_source
from serving.protocol.named import Tensors

Function = Callable[[Mapping[str, Tensor]], dict[str, Tensor]]

_LOOKS = ("__bool__", "__int__", "__index__", "__float__", "item", "tolist")
_SIZES = ("aten::size", "aten::numel")
_SIZED_BY_VALUES = ("nonzero", "argwhere", "masked_select", "unique", "bincount")


class Branch(InputError):
    """A module's code takes another path for some values of its input."""

    def __init__(self) -> None:
        super().__init__(
            "this module cannot be converted: its code has a branch on its input's values, and "
            "only the example's side of it would be served. Write the branch with torch.where"
        )


class _FollowedRun:
    """A run in which the branches at the positions in `inverted` go the other way."""

    def __init__(self, function: Function, request: Tensors, inverted: tuple[int, ...]) -> None:
        self._function, self._request = function, request
        self.flow = DataFlow(inverted=inverted, admits_nan=True)
        self.graph: tuple[int, ...] = ()

    def with_inverted(self, inverted: tuple[int, ...]) -> "_FollowedRun":
        return _FollowedRun(self._function, self._request, inverted)

    def run(self) -> None:
        inputs = as_tensors(self._request)
        for name, tensor in inputs.items():
            # As ids, the values that `item()` gives can only be compared.
            self.flow.mark(tensor, FROM_IDS, hash(name))
        with self.flow.following():
            outputs = self._function(inputs)
        self.graph = tuple(map(self.flow.recipe, outputs.values()))


def require_one_path(function: Function, request: Tensors) -> None:
    """Refuse a function that a trace would freeze. A branch that only raises or logs may stay."""
    usual = _FollowedRun(function, request, ())
    try:
        usual.run()
    except InputError:
        raise
    except Unfollowable as error:
        raise unsupported_module(str(error)) from error
    except Exception as error:
        if usual.flow.gave_item:
            raise _read_in_python("item()") from error
        raise unsupported_module(f"it cannot be traced: {first_line(error)}") from error
    if steering_source(usual) is not None:
        raise Branch
    for escape in usual.flow.escapes:
        if not escape.is_in_torch:
            raise _read_in_python(escape.how)


class SizeLooks(TorchFunctionMode):
    """A mode for tracing, which refuses a look by Python at a size that depends on values.

    `if len(ids[ids > 0])` is one. Only in a trace is a size a tensor, whose origin can be seen.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in (*_LOOKS, "__len__", "__iter__"):
            maker = torch._C._get_value_trace(args[0].detach()).node()  # type: ignore[attr-defined]
            sized = [n for n in _ancestors([maker]) if n.kind() in _SIZES or name not in _LOOKS]
            if any(map(_is_sized_by_values, _ancestors(sized))):
                raise Branch
        return func(*args, **kwargs or {})


def _ancestors(nodes: Iterable[Any], stop_at: Collection[str] = ()) -> set[Any]:
    """Return some nodes of a trace, with all that they are computed from, up to some kinds."""
    found, waiting = set(), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found and node.kind() not in stop_at:
            found.add(node)
            waiting += [value.node() for value in node.inputs()]
    return found


def _is_sized_by_values(node: Any) -> bool:
    if node.kind() == "aten::index":
        kinds = (value.type() for value in node.inputsAt(1).node().inputs())
        return any(kind.kind() == "TensorType" and kind.scalarType() == "Bool" for kind in kinds)
    if node.kind() in ("aten::slice", "aten::arange"):
        bounds = [value.node() for value in node.inputs()][node.kind() == "aten::slice" :]
        return any(other.kind() == "prim::Param" for other in _ancestors(bounds, _SIZES))
    if node.kind() == "aten::where":
        return bool(node.inputsSize() == 1)
    return any(name in node.kind() for name in _SIZED_BY_VALUES)


def _read_in_python(how: str) -> InputError:
    return unsupported_module(
        f"its code reads its input's values, through {how}, and only the example's would be "
        "served. Keep them in tensors; write a check as `assert (ids >= 0).all()`"
    )
