"""A server's reply, and its check against the model's signature."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from embedding_backend.base.errors import Error
from serving.protocol import packed
from serving.protocol.signature import ANY_SIZE, NUMPY_TYPES, TEXT, Signature, TensorSpec


class WrongReply(Error):
    """The server reported success, but what it sent cannot be the answer."""


@dataclass(frozen=True)
class InferenceReply:
    """One output tensor of a reply, as either protocol gives it."""

    request_id: str
    output: str
    datatype: str
    shape: tuple[int, ...]
    data: bytes


def check_reply(signature: Signature, reply: InferenceReply, request_id: str, rows: int) -> None:
    """Raise `WrongReply` unless this could be the main output for a request of so many rows."""
    name = packed.main_output(signature)
    spec = signature.outputs[name]
    if reply.request_id != request_id:
        raise WrongReply("the reply is to another request")
    if (reply.output, reply.datatype) != (name, spec.datatype):
        raise WrongReply(f"expected {name} {spec.datatype}, got {reply.output} {reply.datatype}")
    dtype = NUMPY_TYPES[spec.datatype]
    if reply.shape != (rows, spec.width) or len(reply.data) != dtype.itemsize * rows * spec.width:
        raise WrongReply(f"{name} does not have the shape [rows, {spec.width}]")
    values = np.frombuffer(reply.data, dtype)
    least, most = values.min(), values.max()
    if not (np.isfinite(least) and np.isfinite(most)):
        raise WrongReply(f"{name} holds NaN or infinity")
    if name == packed.SCORE and not 0 <= least <= most <= 1:
        raise WrongReply("a score is outside 0 to 1")


def check_named_reply(
    specs: Mapping[str, TensorSpec],
    reply: Sequence[InferenceReply],
    request_id: str,
    batch: tuple[int, ...],
) -> None:
    """Raise `WrongReply` unless these could be a named model's outputs, which have any range.

    `batch` is the request's rows, or empty if the model is unbatched.
    """
    if (names := sorted(got.output for got in reply)) != sorted(specs):
        raise WrongReply(f"expected {', '.join(sorted(specs))}, got {', '.join(names)}")
    for got in reply:
        name, spec = got.output, specs[got.output]
        if got.request_id != request_id:
            raise WrongReply("the reply is to another request")
        if got.datatype != spec.datatype:
            raise WrongReply(f"expected {name} {spec.datatype}, got {got.datatype}")
        shape, dtype = batch + spec.shape, NUMPY_TYPES[spec.datatype]
        fits = len(shape) == len(got.shape) and all(
            own in (ANY_SIZE, size) for own, size in zip(shape, got.shape, strict=True)
        )
        whole = spec.datatype == TEXT or len(got.data) == dtype.itemsize * math.prod(got.shape)
        if not (fits and whole):
            raise WrongReply(f"{name} does not have the shape that the model declares")
        if dtype.kind == "f" and np.isnan(np.frombuffer(got.data, dtype)).any():
            raise WrongReply(f"{name} holds NaN")
