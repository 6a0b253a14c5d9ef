"""A server's reply, and its check against the model's signature."""

from dataclasses import dataclass

import numpy as np

from embedding_backend.base.errors import Error
from serving.protocol import packed
from serving.protocol.signature import NUMPY_TYPES, Signature


class WrongReply(Error):
    """The server reported success, but what it sent cannot be the answer."""


@dataclass(frozen=True)
class InferenceReply:
    """A reply's one output tensor, as either protocol gives it."""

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
