"""Taking BYTES tensors from Triton as they were sent, with no Python object for each string.

Triton's stub makes such a tensor's array with `deserialize_bytes_tensor(raw).reshape(dims)`, which
takes longer than all the rest of a request. Replacing that function is no public interface, so a
stub that does not call it still works, and only takes longer. A process serves just one model.
"""

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from embedding_backend.base.arrays import Array
from serving.protocol.values import WireText

log = logging.getLogger(__name__)

_HOOK = "deserialize_bytes_tensor"
_STUB = Path("/proc/self/exe")


@dataclass(frozen=True, slots=True)
class _Unshaped:
    raw: Array

    def reshape(self, dims: Sequence[int]) -> Array:
        holder = np.empty((), object)  # The stub takes only an array.
        holder[()] = WireText(self.raw, tuple(dims))
        return holder


def take_text_raw() -> None:
    """Have Triton hand over BYTES tensors raw, for `unwrapped`; or say that it cannot."""
    if hasattr(pb_utils, _HOOK) and f"{_HOOK}\0".encode() in _STUB.read_bytes():
        setattr(pb_utils, _HOOK, _Unshaped)
    else:
        _warn_of_slow_way()


def unwrapped(array: Array) -> Any:
    """Return an input's array, or the `WireText` that it holds."""
    if array.dtype.hasobject and getattr(pb_utils, _HOOK, None) is _Unshaped:
        if array.ndim == 0:  # Triton has no scalars of its own.
            return array.item()
        _warn_of_slow_way()  # The stub names the function, and yet did not call it.
    return array


@functools.cache  # so that it is said once
def _warn_of_slow_way() -> None:
    log.warning(
        "warning: this Triton does not call %s, so strings take the slow way, with a Python "
        "object for each. Their ids are the same.",
        _HOOK,
    )
