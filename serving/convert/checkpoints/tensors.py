"""A model's tensors, taken one by one, so that any left over can be refused."""

import re
from collections.abc import Mapping

from embedding_backend.base.arrays import Floats
from embedding_backend.base.errors import InputError
from embedding_backend.formats.parts import TablePart, table_of
from embedding_backend.formats.pytorch import quantised
from embedding_backend.formats.pytorch.tensor import Tensor
from embedding_backend.formats.source import SourceTable, short_list
from embedding_backend.formats.stored import StoredArray, as_float32
from serving.convert.weights import Linear


class Tensors:
    """The tensors of one model that have not been taken yet."""

    def __init__(self, tensors: Mapping[str, Tensor], model: str) -> None:
        self._model = model
        self.remaining = dict(tensors)
        self.quantised_types: set[str] = set()  # of the tables that have been taken

    def array(self, key: str) -> StoredArray:
        """Take a tensor, and leave it in its file."""
        if key not in self.remaining:
            raise InputError(f"the tensor {key} is missing")
        tensor = self.remaining.pop(key)
        # A table's fault is raised only when it is read, since the spec may replace the table.
        if not tensor.is_matrix:
            tensor.check(key)
        return tensor.array(key)

    def take(self, key: str) -> Floats:
        """Take a floating-point tensor, and read it into memory."""
        array = self.array(key)
        if not array.is_float or not array.shape:
            raise InputError(f"{key} should be floating-point weights, but is {array}")
        return as_float32(array.whole())

    def linear(self, stem: str) -> Linear:
        return Linear(self.take(stem + "weight"), self.take(stem + "bias"))

    def table(self, name: str, key: str) -> SourceTable:
        """Take a tensor as a direct table, which streams when it is written."""
        return table_of(name, [TablePart(self.array(key))])

    def quantised_table(self, name: str, key: str, width: int, kind: str | None) -> SourceTable:
        """Take a table of FBGEMM's rows, with any scales that are kept apart from it."""
        table, row_type = quantised.table(name, key, self.remaining, width, kind)
        self.quantised_types.add(row_type)
        for suffix in ("", *quantised.SCALE_SUFFIXES):
            self.remaining.pop(key + suffix, None)
        return table

    def drop(self, pattern: re.Pattern[str]) -> None:
        """Leave out the tensors whose names match."""
        self.remaining = {key: t for key, t in self.remaining.items() if not pattern.fullmatch(key)}

    def finish(self) -> None:
        """Refuse the model if any tensor is left."""
        if self.remaining:
            raise InputError(
                f"it has more tensors than {self._model}, and leaving them out would change its "
                f"scores: {short_list(self.remaining)}. Pass the model to serving.convert_module "
                "instead, or if its scores do not depend on them, save it without them"
            )
