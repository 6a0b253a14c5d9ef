"""The host as a stand-in for a GPU, with kernels in Triton's interpreter."""

import contextlib

import torch
from triton.runtime.interpreter import TensorHandle

from embedding_backend.gpu.device import Gpu
from embedding_backend.native.memory import aligned_copy

_set_attribute = TensorHandle.set_attr


def _check_hint(values, key, hint):
    """Hold `tl.multiple_of` to its word. On a GPU, a wide access that relies on it would fault."""
    if key == "tt.divisibility":
        assert not (values.data % hint[-1]).any(), f"not all are multiples of {hint}: {values.data}"
    _set_attribute(values, key, hint)


TensorHandle.set_attr = _check_hint


class Interpreter(Gpu):
    """Kernels and everything above them are the real code."""

    name, uuid = "the interpreter", "interpreter"

    def __init__(self):
        self.device = torch.device("cpu")

    def active(self):
        return contextlib.nullcontext()

    def free_bytes(self):
        return 1 << 30

    def pinned(self, count, dtype):
        return self.zeros(count, dtype)

    def pinned_copy(self, array):
        return aligned_copy(array)

    def capture(self, launches):
        return launches  # like a graph, it keeps the buffers and grids that it first saw

    def mark(self):
        """Kernels run as they are launched, so there is nothing to wait for."""

    wait_for_mark = synchronize = mark
