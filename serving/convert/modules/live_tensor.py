"""A live module's tensor, as an array that is read a block at a time."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from embedding_backend.base.arrays import Array
from embedding_backend.base.errors import InputError
from embedding_backend.formats.stored import StoredArray


def stored_tensor(path: Path, name: str, tensor: torch.Tensor) -> StoredArray:
    """Wrap a tensor as an array that reads as float32, or int64 if it is not floating-point."""
    if tensor.is_meta or tensor.is_quantized or tensor.layout != torch.strided:
        found = "on the meta device, with no data" if tensor.is_meta else "quantised or sparse"
        raise InputError(f"{path}: {name} is {found}; save the model's ordinary weights")
    if tensor.numel() * tensor.element_size() > tensor.untyped_storage().nbytes():
        raise InputError(f"{path}: {name} has the shape {list(tensor.shape)}, but fewer values")
    floating = tensor.is_floating_point()

    def blocks(step: int) -> Iterator[Array]:
        for start in range(0, len(tensor), step):
            block = tensor.detach()[start : start + step]
            yield block.to("cpu", torch.float32 if floating else torch.int64).numpy()

    return StoredArray(
        path, np.dtype(np.float32 if floating else np.int64), tuple(tensor.shape), blocks
    )
