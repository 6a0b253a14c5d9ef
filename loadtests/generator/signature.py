"""A model's tensors as the server describes them, and the check of a reply against them."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from embedding_backend.base.errors import Error, InputError


class WrongReply(Error):
    """The server reported success, but what it sent cannot be the answer."""


@dataclass(frozen=True)
class Reply:
    request_id: str
    output: str
    datatype: str
    shape: tuple[int, ...]
    data: bytes


@dataclass(frozen=True)
class Signature:
    dense: int  # values a row
    features: int
    output: str
    width: int
    max_rows: int

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """From Triton's model configuration, as JSON."""
        tensors = (*config.get("input", ()), *config.get("output", ()))
        sizes = {tensor["name"]: int(tensor["dims"][-1]) for tensor in tensors}
        output = "score" if "score" in sizes else "embeddings"
        if not {"ids", "lengths", output} <= sizes.keys():
            raise InputError(
                f"{config.get('name')} is not a ctrserve model: its tensors are {', '.join(sizes)}"
            )
        most = int(config["max_batch_size"])
        return cls(sizes.get("dense", 0), sizes["lengths"], output, sizes[output], most)

    def check(self, reply: Reply, request_id: str, rows: int) -> None:
        if reply.request_id != request_id:
            raise WrongReply("the reply is to another request")
        if (reply.output, reply.datatype) != (self.output, "FP32"):
            raise WrongReply(f"expected {self.output} FP32, got {reply.output} {reply.datatype}")
        if reply.shape != (rows, self.width) or len(reply.data) != 4 * rows * self.width:
            raise WrongReply(f"{self.output} does not have the shape [rows, {self.width}]")
        values = np.frombuffer(reply.data, np.float32)
        least, most = values.min(), values.max()
        if not (np.isfinite(least) and np.isfinite(most)):
            raise WrongReply(f"{self.output} holds NaN or infinity")
        if self.output == "score" and not 0 <= least <= most <= 1:
            raise WrongReply("a score is outside 0 to 1")
