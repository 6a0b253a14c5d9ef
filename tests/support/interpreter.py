"""The host as a stand-in for a GPU, with kernels in Triton's interpreter."""

import contextlib
import dataclasses

import torch
from triton.runtime.interpreter import InterpretedFunction, TensorHandle, interpreter_builder

from embedding_backend.gpu.device import Gpu
from embedding_backend.native.memory import aligned_copy

_set_attribute, _call = TensorHandle.set_attr, InterpretedFunction.__call__
_called_modules = set()


def _check_hint(values, key, hint):
    """Hold `tl.multiple_of` to its word. On a GPU, a wide access that relies on it would fault."""
    if key == "tt.divisibility":
        assert not (values.data % hint[-1]).any(), f"not all are multiples of {hint[-1]}"
    _set_attribute(values, key, hint)


def _call_quickly(function, *arguments, **options):
    """Call a kernel's helper. Triton adapts its whole language at each call, but once will do."""
    if function.fn.__module__ in _called_modules:
        return function.rewrite()(*arguments, **options)
    _called_modules.add(function.fn.__module__)
    return _call(function, *arguments, **options)


TensorHandle.set_attr, InterpretedFunction.__call__ = _check_hint, _call_quickly
# The interpreter would otherwise test each sum for overflow, and then ignore the answer.
interpreter_builder.options = dataclasses.replace(
    interpreter_builder.options, sanitize_overflow=False
)


class Interpreter(Gpu):
    """Kernels and everything above them are the real code."""

    name, uuid, capability = "the interpreter", "interpreter", (9, 0)

    def __init__(self):
        self.device = torch.device("cpu")
        self._forked = []

    def active(self):
        return contextlib.nullcontext()

    def free_bytes(self):
        return 1 << 30

    def pinned(self, count, dtype):
        return self.zeros(count, dtype)

    def pinned_copy(self, array, *, large_pages):
        return aligned_copy(array)

    def capture(self, launch):
        return launch  # like a graph, it keeps the buffers and grids that it first saw

    def fork(self, launch):
        """Run it as late as a GPU might, so that later work spoils whatever the two share."""
        self._forked.append(launch)

    def join(self):
        while self._forked:
            self._forked.pop(0)()

    def mark(self):
        """Kernels run as they are launched, so there is nothing to wait for."""

    wait_for_mark = synchronize = mark
