"""Responses that carry an error in place of outputs."""

from collections.abc import Callable
from typing import Any

import triton_python_backend_utils as pb_utils

Answer = Callable[[list[Any]], list[Any]]  # from a batch's requests to their responses


def error_response(message: str, code: Any) -> Any:
    """Make the response to one request. An error that two responses share crashes Triton."""
    return pb_utils.InferenceResponse([], pb_utils.TritonError(message, code))
