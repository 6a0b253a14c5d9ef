"""How far rounding alone may move a module's outputs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from serving.convert.modules.call import ModuleCall
from serving.convert.modules.plain_lookups import PlainLookups
from serving.convert.named.analysis import CheckedRequest, largest_difference

_SUMS = ("linear", "matmul", "__matmul__", "mm", "bmm", "einsum", "sum", "mean")


def rounding_slack(call: ModuleCall, requests: Sequence[CheckedRequest]) -> float:
    """Return four times the change in a module's outputs when its sums round in another way."""
    with _Nudged(), PlainLookups():  # A bag's rows are then moved before they are added up.
        return 4 * largest_difference(call.outputs, requests)


class _Nudged(TorchFunctionMode):
    """A mode that moves the result of each lookup and sum, up or down, by its last bit."""

    def __init__(self) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(0)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "linear" and args:  # Large terms may cancel, so those are moved too.
            args = (self._nudged(args[0]), *args[1:])
        result = func(*args, **kwargs or {})
        return self._nudged(result) if name in ("embedding", *_SUMS) else result

    def _nudged(self, values: Any) -> Any:
        if not isinstance(values, Tensor) or not values.is_floating_point():
            return values
        signs = 2 * torch.randint(2, values.shape, generator=self._generator) - 1
        moved = values * (1 + signs.to(values.dtype) * torch.finfo(values.dtype).eps)
        # A whole number may be a count or an id, and every runtime gets those exactly.
        return torch.where(values == values.round(), values, moved)
