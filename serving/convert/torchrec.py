"""State dicts of TorchRec's DLRM and DLRM_DCN, read without TorchRec."""

import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

from embedding_backend.arrays import Floats
from embedding_backend.errors import InputError
from embedding_backend.store.schema import Table
from embedding_backend.store.writer import Chunk, chunk_rows
from serving.convert.source import Source, SourceTable
from serving.convert.weights import Cross, DenseWeights, Linear

_TABLE = re.compile(r"sparse_arch\.embedding_bag_collection\.embedding_bags\.(.+)\.weight")
_FIRST_LAYER = "dense_arch.model._mlp.0._linear.weight"
_NESTING_KEYS = ("state_dict", "model_state_dict", "model")


def load_state_dict(path: Path) -> dict[str, torch.Tensor]:
    """A torch.save file's tensors, memory-mapped. No code in the file runs."""
    if path.is_dir():
        raise InputError(f"{path} is a folder; name the file that torch.save wrote")
    with path.open("rb") as file:
        mappable = zipfile.is_zipfile(file)
    try:
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=mappable)
    except Exception as error:  # a damaged pickle can raise anything
        objects = re.search(r"Unsupported global: GLOBAL (\S+)", str(error))
        cause = f"it holds {objects[1]} objects" if objects else "it is truncated, or not torch's"
        raise InputError(
            f"{path} cannot be read as a state dict: {cause}. "
            "Write it with torch.save(model.state_dict(), path)"
        ) from error
    for key in _NESTING_KEYS:
        if isinstance(state, Mapping) and isinstance(state.get(key), Mapping):
            state = state[key]
    if not isinstance(state, Mapping):
        raise InputError(f"{path} holds a {type(state).__name__}, not a state dict")
    return {str(key): value for key, value in state.items() if isinstance(value, torch.Tensor)}


def read_torchrec(path: Path) -> Source:
    return from_state_dict(load_state_dict(path), path)


def from_state_dict(state: Mapping[str, torch.Tensor], path: Path) -> Source:
    # DLRMTrain, DistributedDataParallel and torch.compile each put a prefix before every key.
    prefixes = [key.removesuffix(_FIRST_LAYER) for key in state if key.endswith(_FIRST_LAYER)]
    if len(prefixes) != 1:
        raise InputError(
            f"{path} is not a TorchRec DLRM or DLRM_DCN: it should have one {_FIRST_LAYER}, "
            f"and its tensors are {_some(list(state))}"
        )
    left = {key.removeprefix(prefixes[0]): tensor for key, tensor in state.items()}

    def take(key: str) -> Floats:
        if key not in left:
            raise InputError(f"{path} lacks the tensor {key}")
        return _floats(key, left.pop(key))

    def numbers(pattern: str) -> Iterator[int]:
        number = 0
        while pattern.format(number) in left:
            yield number
            number += 1

    def mlp(stem: str) -> tuple[Linear, ...]:
        layer = stem + "._mlp.{}._linear."
        return tuple(linear(layer.format(number)) for number in numbers(layer + "weight"))

    def linear(stem: str) -> Linear:
        return Linear(take(stem + "weight"), take(stem + "bias"))

    net = "inter_arch.crossnet."
    cross = tuple(
        Cross(
            take(f"{net}V_kernels.{n}"), Linear(take(f"{net}W_kernels.{n}"), take(f"{net}bias.{n}"))
        )
        for n in numbers(net + "V_kernels.{}")
    )
    bottom = mlp("dense_arch.model")
    top = (*mlp("over_arch.model.0"), linear("over_arch.model.1."))
    tables = tuple(
        _table(match[1], left.pop(key)) for key in list(left) if (match := _TABLE.fullmatch(key))
    )
    if left:
        raise InputError(
            f"{path} has tensors that neither DLRM nor DLRM_DCN has, and leaving them out would "
            f"change its scores: {_some(list(left))}"
        )
    kind = "DLRM_DCN" if cross else "DLRM"
    return Source(f"TorchRec {kind}", tables, DenseWeights(bottom, cross, top))


def _table(name: str, weight: torch.Tensor) -> SourceTable:
    if weight.ndim != 2:
        raise InputError(f"table {name!r} has shape {list(weight.shape)}, not [rows, width]")
    table = Table(name, weight.shape[1], hashed=False, rows=len(weight))
    parts = weight.split(chunk_rows(table.width))  # type: ignore[no-untyped-call]
    return SourceTable(table, (Chunk(_floats(name, part)) for part in parts))


def _floats(name: str, tensor: torch.Tensor) -> Floats:
    if not tensor.is_floating_point() or tensor.is_meta:
        found = "no data (it is on the meta device)" if tensor.is_meta else tensor.dtype
        raise InputError(f"{name} should hold floating-point weights, but holds {found}")
    return tensor.detach().to(torch.float32).contiguous().numpy()


def _some(keys: list[str]) -> str:
    return ", ".join(keys[:3]) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "") or "none"
