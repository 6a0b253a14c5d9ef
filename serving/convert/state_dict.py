"""The reader of torch.save files, which gives their tensors by name and runs no code in them."""

import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from embedding_backend.base.arrays import Array
from embedding_backend.base.errors import InputError
from embedding_backend.formats.stored import StoredArray

State = Mapping[str, StoredArray]

_NESTING_KEYS = ("state_dict", "model_state_dict", "model")
_BOOKKEEPING = (
    "numpy.core.multiarray.scalar",
    "numpy.core.multiarray._reconstruct",
    "numpy._core.multiarray.scalar",
    "numpy._core.multiarray._reconstruct",
    "numpy.dtype",
    "numpy.ndarray",
    "argparse.Namespace",
)


class _Skipped:
    """A stand-in for the metrics and arguments that training scripts save beside the weights."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def is_torch_file(path: Path) -> bool:
    """Tell whether a file starts as a zip archive or a pickle does."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(4)
    return start == b"PK\x03\x04" or start[:1] == b"\x80"


def load_state_dict(path: Path) -> State:
    """Return a file's tensors by name. They are memory-mapped, unless it predates torch 1.6."""
    with path.open("rb") as file:
        mappable = zipfile.is_zipfile(file)
    allowed: list[Any] = [(_Skipped, name) for name in _BOOKKEEPING]
    try:
        with torch.serialization.safe_globals(allowed), warnings.catch_warnings(action="ignore"):
            state = torch.load(path, map_location="cpu", weights_only=True, mmap=mappable)
    except Exception as error:  # a damaged pickle can raise anything
        objects = re.search(r"GLOBAL (\S+)", str(error))
        cause = "it is truncated, or not a file that torch.save wrote"
        if objects:
            cause = f"it holds {objects[1]} objects, and loading those could run code"
        raise InputError(
            f"{path} cannot be read as a state dict: {cause}. Write it with "
            "torch.save(model.state_dict(), path), or pass the model to serving.convert_module"
        ) from error
    for key in _NESTING_KEYS:
        if isinstance(state, Mapping) and isinstance(state.get(key), Mapping):
            state = state[key]
    if not isinstance(state, Mapping):
        raise InputError(f"{path} holds a {type(state).__name__}, not a state dict")
    tensors = {str(key): value for key, value in state.items() if isinstance(value, torch.Tensor)}
    return {key: stored_tensor(path, key, tensor) for key, tensor in tensors.items()}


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
