"""Memory that batches of every size share, and the tensors that are laid out in it."""

import math
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

import torch
from torch import Tensor

from embedding_backend.base.arrays import TensorType, ceil_divide

Key = TypeVar("Key", bound=Hashable)

_ALIGNMENT = 128  # Triton compiles a kernel anew for a pointer that is less aligned.


def for_rows(rows: int, part: TensorType) -> TensorType:
    """Return the type of a tensor that has such a part for each of so many rows."""
    dtype, (first, *others) = part
    return dtype, (rows * first, *others)


class Arena:
    """One block of memory, from which each size of batch takes all its tensors.

    A size that does not fit gets a new block. Earlier sizes keep the old one, so no graph that was
    recorded on it goes stale. Only one batch runs at a time, so they may overlap.
    """

    def __init__(self, allocate: Callable[[int, torch.dtype], Tensor]) -> None:
        self._allocate = allocate
        self._block = allocate(0, torch.uint8)

    def lay_out(self, types: Mapping[Key, TensorType]) -> tuple[Tensor, dict[Key, Tensor]]:
        """Return the bytes that hold a tensor of each type, and those tensors."""
        spans, end = {}, 0
        for key, (dtype, shape) in types.items():
            size = dtype.itemsize * math.prod(shape)
            spans[key] = slice(end, end + size)
            end += ceil_divide(size, _ALIGNMENT) * _ALIGNMENT
        if end > len(self._block):
            self._block = self._allocate(max(end, 2 * len(self._block)), torch.uint8)
        return self._block[:end], {
            key: self._block[spans[key]].view(getattr(torch, dtype.name)).view(shape)
            for key, (dtype, shape) in types.items()
        }
