"""A model's signature: the name, type and shape of each of its inputs and outputs.

A version's signature follows from its manifest, and is written into Triton's config. Clients read
it back from the server. Shapes leave out the batch, unless the model is unbatched.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from embedding_backend.base.arrays import Array

ANY_SIZE = -1  # in a shape

# Triton's names for the types that models take and give.
TEXT = "BYTES"
NUMPY_TYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    TEXT: np.dtype(object),
}
_TEXT_IN_CONFIG = "STRING"
_DATATYPES = {dtype: name for name, dtype in NUMPY_TYPES.items()}


@dataclass(frozen=True)
class TensorSpec:
    """The type and the shape of one input or output."""

    datatype: str  # as Triton names it, such as FP32
    shape: tuple[int, ...]  # of one row
    optional: bool = False  # whether a request may leave this input out

    @property
    def width(self) -> int:
        """The size of the last dimension, or ANY_SIZE."""
        return self.shape[-1]

    @property
    def row_bytes(self) -> int:
        """The size of one row, of a tensor with no dimension of ANY_SIZE."""
        return math.prod(self.shape) * NUMPY_TYPES[self.datatype].itemsize

    def config_entry(self, name: str, *, ragged: bool = False) -> str:
        """Write it as in a config. Requests are joined even if a `ragged` input's sizes differ."""
        dims = ", ".join(map(str, self.shape))
        datatype = self.datatype.replace(TEXT, _TEXT_IN_CONFIG)
        entry = f"name: {quoted(name)} data_type: TYPE_{datatype} dims: [ {dims} ]"
        if ragged:
            entry += " allow_ragged_batch: true"
        if self.optional:
            entry += " optional: true"
        return f"{{ {entry} }}"


@dataclass(frozen=True)
class Signature:
    """A model's inputs and outputs by name, in the order of its config."""

    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]
    batched: bool = True

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """Read the signature in a Triton config, given as the JSON of either protocol."""
        batched = int(config.get("max_batch_size", 0)) > 0
        return cls(_specs(config.get("input", ())), _specs(config.get("output", ())), batched)

    @property
    def required_inputs(self) -> list[str]:
        return [name for name, spec in self.inputs.items() if not spec.optional]

    def without_output(self, name: str) -> "Signature":
        return replace(self, outputs={n: spec for n, spec in self.outputs.items() if n != name})

    def __str__(self) -> str:
        """List the tensors in a fixed order, as in `dense FP32 [13], ids INT64 [-1], score ...`."""
        listing = ", ".join(
            f"{name} {specs[name].datatype} {list(specs[name].shape)}"
            for specs in (self.inputs, self.outputs)
            for name in sorted(specs)
        )
        return listing if self.batched else f"{listing} (unbatched)"


def quoted(text: str) -> str:
    """Write any text as a string of a config, in which it stays text."""
    plain = range(ord(" "), ord("~") + 1)
    escaped = (chr(b) if b in plain else f"\\{b:03o}" for b in text.replace("\\", "\\\\").encode())
    return '"' + "".join(escaped).replace('"', '\\"') + '"'


def datatype_of(array: Array) -> str:
    """Triton's name for an array's type."""
    return _DATATYPES[array.dtype]


def json_inputs(tensors: Mapping[str, Array]) -> list[dict[str, Any]]:
    """The `inputs` of an HTTP request in plain JSON."""
    return [
        {"name": name, "datatype": datatype_of(array), "shape": array.shape, "data": array.tolist()}
        for name, array in tensors.items()
    ]


def _specs(tensors: Iterable[Mapping[str, Any]]) -> dict[str, TensorSpec]:
    return {
        tensor["name"]: TensorSpec(
            datatype=tensor.get("data_type", "")
            .removeprefix("TYPE_")
            .replace(_TEXT_IN_CONFIG, TEXT),
            shape=tuple(int(size) for size in tensor.get("dims", ())),  # gRPC's JSON has text
            optional=tensor.get("optional", False),
        )
        for tensor in tensors
    }
