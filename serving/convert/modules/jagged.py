"""TorchRec's jagged tensors, as plain tensors that a trace can follow.

TorchRec splits them by lengths that it has read into Python, and with fbgemm's operators.
"""

import contextlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from serving.convert.example import unsupported_module
from serving.convert.modules.plain_lookups import checked_offsets

_JAGGED = "torchrec.sparse.jagged_tensor"  # It is loaded if the user's module needs it.


def is_jagged(value: object) -> bool:
    library = sys.modules.get(_JAGGED)
    return bool(library and isinstance(value, library.KeyedJaggedTensor | library.JaggedTensor))


def tensors_of(name: str, jagged: Any) -> dict[str, Tensor]:
    """Return the inputs that stand for a KeyedJaggedTensor or a JaggedTensor."""
    _require_one_batch_size(jagged)
    parts = {"values": jagged.values(), "lengths": jagged.lengths()}
    if jagged.weights_or_none() is not None:
        parts["weights"] = jagged.weights()
    return {f"{name}_{part}": tensor for part, tensor in parts.items()}


def from_tensors(name: str, like: Any, inputs: Mapping[str, Tensor]) -> Any:
    """Undo `tensors_of`, with the keys of `like`."""
    parts = {part: inputs[f"{name}_{part}"] for part in ("values", "lengths")}
    keys = {"keys": like.keys()} if hasattr(like, "keys") else {}
    weights = None if like.weights_or_none() is None else inputs[f"{name}_weights"]
    return type(like)(**keys, **parts, weights=weights)


def joined(features: Mapping[str, Any]) -> Any:
    """Make a KeyedJaggedTensor of some JaggedTensors."""
    parts = features.values()
    is_weighted = all(part.weights_or_none() is not None for part in parts)
    return sys.modules[_JAGGED].KeyedJaggedTensor(
        list(features),
        torch.cat([part.values() for part in parts]),
        torch.cat([part.weights() for part in parts]) if is_weighted else None,
        torch.cat([part.lengths() for part in parts]),
    )


@contextlib.contextmanager
def traceable() -> Iterator[None]:
    """Replace the parts of TorchRec that cannot be traced, for the length of the block."""
    if (library := sys.modules.get(_JAGGED)) is None:
        yield
        return
    with (
        mock.patch.object(library, "_to_offsets", _offsets),
        mock.patch.object(library.JaggedTensor, "to_padded_dense", _padded),
        mock.patch.object(library.KeyedTensor, "regroup", staticmethod(_regrouped)),
        mock.patch.multiple(
            library.KeyedJaggedTensor,
            sync=lambda self: self,
            to_dict=_by_key,
            __getitem__=lambda self, key: _by_key(self)[key],
            from_jt_dict=staticmethod(joined),
        ),
    ):
        yield


def _require_one_batch_size(jagged: Any) -> None:
    if hasattr(jagged, "keys") and jagged.variable_stride_per_key():
        raise unsupported_module(
            "its KeyedJaggedTensor has a batch size for each key; give every key the same rows"
        )


def _offsets(lengths: Tensor) -> Tensor:
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0).to(lengths.dtype)])


def _by_key(keyed: Any) -> dict[str, Any]:
    _require_one_batch_size(keyed)
    keys, values, weights = keyed.keys(), keyed.values(), keyed.weights_or_none()
    offsets = checked_offsets(keyed.offsets().long(), values.size(0))
    lengths = (offsets[1:] - offsets[:-1]).reshape(len(keys), -1)
    starts = _offsets(lengths.sum(1))
    features = {}
    for number, key in enumerate(keys):
        own = (0, starts[number], starts[number + 1] - starts[number])
        features[key] = sys.modules[_JAGGED].JaggedTensor(
            values.narrow(*own),
            None if weights is None else weights.narrow(*own),
            lengths[number].to(keyed.lengths().dtype),
        )
    return features


def _padded(jagged: Any, desired_length: int | None = None, padding_value: float = 0.0) -> Tensor:
    values, offsets = jagged.values(), jagged.offsets().long()
    starts, ends = offsets[:-1].unsqueeze(1), offsets[1:].unsqueeze(1)
    length: Any = (ends - starts).max() if desired_length is None else desired_length
    places = starts + torch.arange(length)
    padding = values.new_full((1, *values.shape[1:]), padding_value)
    return torch.cat([padding, values])[(places + 1) * (places < ends)]


def _regrouped(keyed_tensors: Sequence[Any], groups: Sequence[Sequence[str]]) -> list[Tensor]:
    by_key = {key: part for keyed in keyed_tensors for key, part in keyed.to_dict().items()}
    return [torch.cat([by_key[key] for key in group], dim=1) for group in groups]
