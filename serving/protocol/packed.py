"""The packed signature, in which all of a row's ids travel in one tensor.

This is the one place that spells out its tensors; docs/requests.md says what each holds. In a
*shared call*, the inputs that all rows have in common come once, as `shared_*`.
"""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from embedding_backend.base.arrays import Array, ceil_divide
from embedding_backend.base.errors import InputError
from embedding_backend.base.inputs import as_floats, as_integers
from embedding_backend.base.validation import suggestion
from serving.protocol.signature import ANY_SIZE, NUMPY_TYPES, Signature, TensorSpec

DENSE = "dense"
IDS = "ids"
LENGTHS = "lengths"
SHARED_DENSE = "shared_dense"
SHARED_IDS = "shared_ids"
SHARED_LENGTHS = "shared_lengths"
OWN_LENGTHS = "own_lengths"  # takes the place of LENGTHS on the wire, if features are shared
SHARED_INPUTS = (SHARED_DENSE, SHARED_IDS, SHARED_LENGTHS)

SCORE = "score"
EMBEDDINGS = "embeddings"  # takes the place of SCORE in a model with no dense part
DELTA = "delta"
DEFAULTED = "defaulted"  # only with on_outage=default
COUNT_SPEC = TensorSpec("INT32", (1,))  # of DELTA and DEFAULTED
# An internal request parameter. With it, each row of DELTA goes on with every feature's numbers of
# known and of unknown ids. For a named model, DELTA is then one row, with those of every table.
# An output of their own would have to be in every model's signature.
COUNT_IDS = "count_ids"

NOT_PACKED = "this model takes its own inputs by name: call `infer`, not `predict`"

_INPUT_DATATYPES = {
    DENSE: "FP32",
    IDS: "INT64",
    LENGTHS: "INT32",
    SHARED_DENSE: "FP32",
    SHARED_IDS: "INT64",
    SHARED_LENGTHS: "INT32",
    OWN_LENGTHS: "INT32",
}
_ARGUMENTS = (DENSE, IDS, LENGTHS, *SHARED_INPUTS)  # of `predict`, in order


def packed_signature(
    *,
    dense_features: int,
    features: int,
    shared_features: int,
    shared_dense: bool,
    output: str,
    output_width: int,
) -> Signature:
    """Make the signature of a model with so many dense values and features."""
    inputs = {}

    def add(name: str, width: int, *, optional: bool = True) -> None:
        inputs[name] = TensorSpec(_INPUT_DATATYPES[name], (width,), optional)

    if dense_features:
        add(DENSE, dense_features, optional=shared_dense)
    add(IDS, ANY_SIZE, optional=False)
    add(LENGTHS, features)
    if shared_dense:
        add(SHARED_DENSE, ANY_SIZE)
    if shared_features:
        add(SHARED_IDS, ANY_SIZE)
        add(SHARED_LENGTHS, ANY_SIZE)
        add(OWN_LENGTHS, features - shared_features)
    return Signature(inputs, {output: TensorSpec("FP32", (output_width,)), DELTA: COUNT_SPEC})


def is_packed(signature: Signature) -> bool:
    return signature.inputs.keys() >= {IDS, LENGTHS} and main_output(signature) in signature.outputs


def main_output(signature: Signature) -> str:
    """The name of the output that `predict` returns."""
    return SCORE if SCORE in signature.outputs else EMBEDDINGS


def dense_features(signature: Signature) -> int:
    """How many dense values a row has."""
    return signature.inputs[DENSE].width if DENSE in signature.inputs else 0


def feature_count(signature: Signature) -> int:
    return signature.inputs[LENGTHS].width


def example_row(signature: Signature) -> dict[str, Array]:
    """One row that a model accepts whatever its bags are: zeros, and the id 1 for each feature."""
    row: dict[str, Array] = {}
    if width := dense_features(signature):
        row[DENSE] = np.zeros((1, width), np.float32)
    for name in (IDS, LENGTHS):
        row[name] = np.ones((1, feature_count(signature)), NUMPY_TYPES[_INPUT_DATATYPES[name]])
    return row


def by_name(*arguments: ArrayLike | None) -> dict[str, ArrayLike]:
    """Name the arguments of `predict`, which come in its order, and leave out those not given.

    Dense values of no columns count as not given, since a model that takes none has no such input.
    """
    return from_mapping(dict(zip(_ARGUMENTS, arguments, strict=False)))


def from_mapping(given: Mapping[str, ArrayLike | None]) -> dict[str, ArrayLike]:
    """Return what `by_name` does, for the arguments of `predict` given by name."""
    tensors = {}
    for name, values in given.items():
        if name not in _ARGUMENTS:
            raise InputError(
                f"{name}: this model has no such input; {suggestion(name, _ARGUMENTS)}"
            )
        if values is None:
            continue
        if name in (DENSE, SHARED_DENSE):
            values = as_floats(values, name)
            if values.shape[-1:] == (0,):
                continue
        tensors[name] = values
    return tensors


def missing_input(name: str, signature: Signature) -> InputError:
    width = signature.inputs[name].width
    hint = "" if width == ANY_SIZE else f"; this model takes {width} values a row"
    return InputError(f"{name}: missing{hint}")


def to_wire(
    given: Mapping[str, ArrayLike], signature: Signature
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Convert a caller's values to the tensors that Triton takes.

    Returns those that have a row for each row, and those that `padded_to_rows` must be applied to.
    """
    if IDS not in given:
        raise InputError(f"{IDS}: missing")
    per_row, shared = {}, {}
    # IDS goes first, since Triton takes the number of rows from the first input.
    for name, values in {IDS: given[IDS], **given}.items():
        array = as_input(name, values)
        if _INPUT_DATATYPES[name] == "INT32":
            # Saturated, not wrapped, so that the server refuses a length that int32 cannot hold.
            array = np.clip(array, -(1 << 31), (1 << 31) - 1).astype(np.int32)
        if name in SHARED_INPUTS:
            shared[name] = one_row(name, array)
        else:
            per_row[name] = array
    # A model that shares only its dense values has no OWN_LENGTHS: every feature is a row's own.
    if shared and LENGTHS in per_row and OWN_LENGTHS in signature.inputs:
        per_row[OWN_LENGTHS] = per_row.pop(LENGTHS)
    return per_row, shared


def as_input(name: str, values: ArrayLike) -> Array:
    """Convert a caller's values for an input to float32, or else to int64."""
    convert = as_floats if _INPUT_DATATYPES[name] == "FP32" else as_integers
    return convert(values, name)


def one_row(name: str, array: Array) -> Array:
    """Reshape a shared input, which a caller may give as [K] or [1, K], to [1, K]."""
    if array.shape[:-1] not in ((), (1,)) or not array.ndim:
        raise InputError(f"{name}: expected one row of values, got shape {list(array.shape)}")
    return array.reshape(1, -1)


def padded_to_rows(values: Array, rows: int) -> Array:
    """Pad a shared input's K values with zeros to [rows, ceil(K / rows)].

    Triton requires all the inputs of a request to have the same leading dimension.
    """
    padded = np.zeros((rows, ceil_divide(values.size, rows)), values.dtype)
    padded.reshape(-1)[: values.size] = values.reshape(-1)
    return padded


def count_parameter(name: str) -> str:
    """The request parameter that may say how many values a shared input had before its padding.

    Without it, the server cannot tell values that are missing from zeros.
    """
    return f"{name}_count"


def without_padding(name: str, tensor: Array, count: int) -> Array:
    """Undo `padded_to_rows`, for a shared input that has `count` values."""
    shape = (len(tensor), ceil_divide(count, len(tensor)))
    if tensor.shape != shape:
        raise InputError(
            f"{name}: expected its {count} values once, padded to shape {list(shape)}, "
            f"got {list(tensor.shape)}"
        )
    values, padding = np.split(tensor.reshape(-1), [count])
    if padding.any():  # This is how values that were sent for each row would look.
        raise InputError(f"{name}: expected its {count} values once, and then only zeros")
    return values
