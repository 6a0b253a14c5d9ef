"""The named signature, in which a model has the inputs and outputs of its own graph.

Callers give and get the graph's own shapes. On the wire, Triton wants an axis after the batch, so
[B] travels as [B, 1], and a scalar of an unbatched model as [1].

In a *shared call*, some inputs have one row that stands for every row. Triton refuses that if it
batches a model's requests itself, so a model with shared inputs declares its rows as one more axis.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from embedding_backend.base.arrays import Array
from embedding_backend.base.errors import FormatError, InputError
from embedding_backend.base.validation import suggestion
from serving.protocol.packed import COUNT_SPEC, DEFAULTED, DELTA
from serving.protocol.settings import MAX_ROWS
from serving.protocol.signature import ANY_SIZE, NUMPY_TYPES, Signature, TensorSpec
from serving.protocol.values import as_datatype

# Parameters of a config, which tell clients what Triton's own description of a model does not.
NAMED_PARAMETERS = "named_"
SIGNATURE_PARAMETER = f"{NAMED_PARAMETERS}signature"
EXAMPLE_PARAMETER = f"{NAMED_PARAMETERS}example"

Tensors = dict[str, Array]


@dataclass(frozen=True)
class NamedTensor:
    """An input or an output of a graph."""

    name: str
    datatype: str  # as Triton names it
    shape: tuple[int, ...]  # the graph's own, with the batch if it has one

    def __str__(self) -> str:
        return f"{self.name} {self.datatype} {list(self.shape)}"

    def fits(self, shape: tuple[int, ...]) -> bool:
        if len(shape) != len(self.shape):
            return False
        if shape[1:] == self.shape[1:] and self.shape[:1] == (ANY_SIZE,):  # the usual case
            return True
        return all(own in (ANY_SIZE, size) for own, size in zip(self.shape, shape, strict=True))


@dataclass(frozen=True)
class StoredValues:
    """An array as JSON holds it."""

    shape: tuple[int, ...]
    values: list[Any]

    @classmethod
    def of(cls, array: Array) -> Self:
        return cls(array.shape, array.reshape(-1).tolist())


@dataclass(frozen=True)
class NamedSignature:
    """A graph's inputs and outputs. If it is `batched`, the rows lead every one of them."""

    inputs: tuple[NamedTensor, ...]
    outputs: tuple[NamedTensor, ...]
    batched: bool
    shared: tuple[str, ...] = ()  # the inputs that may be given as one row
    rows_input: str = ""  # if there are any: another input, which has a row for every row

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, str]) -> Self | None:
        """Read the signature in a config's parameters. A packed model has none."""
        if SIGNATURE_PARAMETER not in parameters:
            return None
        signature: Self = _decode(parameters, SIGNATURE_PARAMETER, cls)
        return signature

    def as_parameters(self, example: Mapping[str, StoredValues]) -> dict[str, str]:
        return {SIGNATURE_PARAMETER: _encode(self), EXAMPLE_PARAMETER: _encode(example)}

    def example_in(self, parameters: Mapping[str, str]) -> Tensors:
        """Return the request in a config's parameters, which the model is known to accept."""
        return self.restore(_decode(parameters, EXAMPLE_PARAMETER, dict[str, StoredValues]))

    def restore(self, stored: Mapping[str, StoredValues]) -> Tensors:
        """Turn a stored request into arrays."""
        tensors = {}
        for tensor in self.inputs:
            values = np.array(stored[tensor.name].values, NUMPY_TYPES[tensor.datatype])
            tensors[tensor.name] = values.reshape(stored[tensor.name].shape)
        return tensors

    def retyped(self, datatypes: Mapping[str, str]) -> Self:
        """Return the signature in which some inputs have other types."""
        inputs = (replace(t, datatype=datatypes.get(t.name, t.datatype)) for t in self.inputs)
        return replace(self, inputs=tuple(inputs))

    def own_output(self, name: str) -> str:
        """Return the name of one of ctrserve's outputs, which moves aside for the graph's names."""
        taken = {tensor.name for tensor in (*self.inputs, *self.outputs)}
        while name in taken:
            name += "_"
        return name

    def on_wire(self) -> Signature:
        """Return the signature as Triton's config declares it."""

        def specs(tensors: tuple[NamedTensor, ...]) -> dict[str, TensorSpec]:
            return {t.name: self._spec(t.datatype, self._accepted(t).shape) for t in tensors}

        outputs = specs(self.outputs) | {self.own_output(DELTA): self.count_spec}
        return Signature(specs(self.inputs), outputs, self.joins_requests)

    @property
    def joins_requests(self) -> bool:
        """Whether Triton batches the model's requests."""
        return self.batched and not self.shared

    def max_rows(self, max_batch_size: int) -> int:
        """Return the most rows in a request under a config, or 0 if the model is unbatched."""
        return MAX_ROWS if self.batched and self.shared else max_batch_size

    @property
    def count_spec(self) -> TensorSpec:
        """The type and the shape of the outputs DELTA and DEFAULTED."""
        return self._spec(COUNT_SPEC.datatype, (ANY_SIZE,) * self.batched)

    @property
    def reply_row_bytes(self) -> int:
        """The least that a row of a batched model's outputs takes."""
        return sum(
            math.prod(max(1, size) for size in t.shape[1:]) * NUMPY_TYPES[t.datatype].itemsize
            for t in self.outputs
        )

    def to_wire(self, array: Array) -> Array:
        return np.ascontiguousarray(array[..., None] if array.ndim == self.batched else array)

    def from_wire(self, tensor: NamedTensor, array: Array) -> Array:
        added = len(tensor.shape) == self.batched and array.shape[self.batched :] == (1,)
        return array.reshape(array.shape[:-1]) if added else array

    def check(self, given: Mapping[str, ArrayLike]) -> Tensors:
        """Convert a caller's values to the graph's types. A fault names the input and the cause."""
        self.check_names(given)
        tensors = {}
        for tensor in self.inputs:
            array = as_datatype(given[tensor.name], tensor.datatype, tensor.name)
            if not tensor.fits(array.shape) and not self._accepted(tensor).fits(array.shape):
                raise InputError(
                    f"{tensor.name}: expected shape {list(tensor.shape)}, in which -1 is any size, "
                    f"got {list(array.shape)}"
                )
            tensors[tensor.name] = array
        if self.batched or self.shared:
            self._check_rows(tensors)
        return tensors

    def rows(self, request: Mapping[str, Array]) -> int:
        """Return the number of rows in a request, if the model is batched or has shared inputs."""
        return len(request[self.rows_input]) if self.shared else rows_of(request)

    def given_once(self, request: Mapping[str, Array]) -> list[str]:
        """Name the inputs whose one row stands for several in a checked request."""
        return [name for name in self.shared if len(request[name]) != self.rows(request)]

    def repeated(self, request: Tensors) -> Tensors:
        """Return a checked request with every row of every input."""
        once = self.given_once(request)
        return request | {name: request[name].repeat(self.rows(request), axis=0) for name in once}

    def as_shared_call(self, request: Tensors) -> Tensors:
        """Keep only the first row of each shared input."""
        return request | {name: request[name][:1] for name in self.shared}

    def part(self, request: Tensors, rows: slice | Array) -> Tensors:
        """Return some rows of a batched model's checked request. What was given once stays so."""
        once = self.given_once(request)
        return {name: array if name in once else array[rows] for name, array in request.items()}

    def check_names(self, given: Mapping[str, object]) -> None:
        """Refuse a request that lacks an input, or has one too many."""
        for tensor in self.inputs:
            if tensor.name not in given:
                raise InputError(f"{tensor.name}: missing; this model takes {tensor}")
        if len(given) > len(self.inputs):
            names = [tensor.name for tensor in self.inputs]
            name = next(str(name) for name in given if name not in names)
            raise InputError(f"{name}: this model has no such input; {suggestion(name, names)}")

    def _accepted(self, tensor: NamedTensor) -> NamedTensor:
        """Leave a shared input's number of rows open, even if the graph's batch is fixed."""
        is_shared = tensor.name in self.shared
        return replace(tensor, shape=(ANY_SIZE, *tensor.shape[1:])) if is_shared else tensor

    def _spec(self, datatype: str, shape: tuple[int, ...]) -> TensorSpec:
        rows = (ANY_SIZE,) if self.batched and not self.joins_requests else ()
        return TensorSpec(datatype, rows + (shape[self.batched :] or (1,)))

    def _check_rows(self, tensors: Tensors) -> None:
        first, rows = self.rows_input or next(iter(tensors)), self.rows(tensors)
        for name in tensors if self.batched else self.shared:
            if (own := len(tensors[name])) == rows or (own == 1 and name in self.shared):
                continue
            advice = "; give it one row, or all" if name in self.shared else ""
            if own == 1 and self.shared:
                advice = f"; only {', '.join(self.shared)} may be given as one row"
            raise InputError(f"{name}: it has {own} rows, but {first} has {rows}{advice}")
        if self.batched and not rows:
            raise InputError(f"{first}: the request has no rows")


def defaulted_output(parameters: Mapping[str, str]) -> tuple[str, TensorSpec]:
    """Return the name and the spec of the output DEFAULTED, for a model of either signature."""
    if (named := NamedSignature.from_parameters(parameters)) is None:
        return DEFAULTED, COUNT_SPEC
    return named.own_output(DEFAULTED), named.count_spec


def rows_of(tensors: Mapping[str, Array]) -> int:
    """Return the number of rows in the inputs or the outputs of a batched model."""
    return len(next(iter(tensors.values())))


def take_rows(tensors: Mapping[str, Array], rows: slice | Array) -> Tensors:
    return {name: array[rows] for name, array in tensors.items()}


def _encode(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _decode(parameters: Mapping[str, str], key: str, kind: Any) -> Any:
    try:
        return msgspec.json.decode(parameters.get(key, ""), type=kind)
    except msgspec.DecodeError as error:
        raise FormatError(
            f"the parameter {key} in the model's config is damaged: {error}"
        ) from error
