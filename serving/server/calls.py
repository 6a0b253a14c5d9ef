"""What the backend needs of a signature: to check a request, to score a batch, and to reply."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from embedding_backend.base.errors import InputError
from serving.protocol.named import Tensors
from serving.protocol.options import ModelOptions
from serving.protocol.packed import COUNT_IDS
from serving.scoring.scorer import ScoredBatch

# Gives the outputs of a request that did not fail, from its place in the batch and itself.
Replies = Callable[[int, Any], Tensors]


class Calls(Protocol):
    """The requests to one model. Each `request` is Triton's own object."""

    def check(self, request: Any, tensors: Tensors) -> Any:
        """Check a request's tensors as Triton delivers them, or raise an InputError."""

    def score(self, checked: Sequence[Any]) -> tuple[ScoredBatch, Replies]:
        """Score checked requests as one batch."""


def counts_ids(request: Any) -> bool:
    """Tell whether a request sets COUNT_IDS. Parsing its parameters would slow the smallest."""
    return f'"{COUNT_IDS}":true' in request.parameters()


def check_reply_size(subject: str, rows: int, row_bytes: int, options: ModelOptions) -> None:
    limit = options.max_reply_mib << 20
    if rows * row_bytes > limit and rows > 1:
        raise InputError(
            f"{subject}: the reply to {rows} rows would have {rows * row_bytes:,} bytes, over the "
            f"limit of {options.max_reply_mib} MiB (max_reply_mib in the model's config); send at "
            f"most {max(1, limit // row_bytes)} rows a request"
        )
