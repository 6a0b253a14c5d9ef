"""Checking a named model's requests, quickly when they are like one that has passed."""

import operator
from collections.abc import Mapping

from numpy.typing import ArrayLike

from embedding_backend.base.arrays import picker
from serving.protocol.named import NamedSignature, Tensors
from serving.protocol.signature import TEXT

MOST_FORMS = 1024

_FORM = operator.attrgetter("__class__", "dtype", "shape")


class NamedChecks:
    """`NamedSignature.check`, with a memory of the *forms* that passed: arrays' types and shapes.

    If no array needs converting, the check depends on nothing else. With dozens of inputs it would
    take longer than scoring a row.
    """

    def __init__(self, signature: NamedSignature) -> None:
        self._signature = signature
        self._names = [tensor.name for tensor in signature.inputs]
        self._pick = picker(self._names)
        self._has_text = any(tensor.datatype == TEXT for tensor in signature.inputs)
        self._passed: set[tuple[object, ...]] = set()

    def check(self, given: Mapping[str, ArrayLike]) -> Tensors:
        try:
            arrays = self._pick(given)
            if len(arrays) == len(given) and tuple(map(_FORM, arrays)) in self._passed:
                return dict(zip(self._names, arrays, strict=True))
        except (KeyError, AttributeError, TypeError):  # An input is missing, or is no array.
            pass
        request = self._signature.check(given)
        if not self._has_text:
            if len(self._passed) >= MOST_FORMS:
                self._passed.clear()
            self._passed.add(tuple(map(_FORM, request.values())))
        return request
