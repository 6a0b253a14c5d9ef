"""From tensors by name to checked requests, for a model with the packed signature."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from embedding_backend.bags import FeatureLayout
from embedding_backend.base.arrays import Array
from embedding_backend.base.errors import InputError
from embedding_backend.store.schema import Schema
from serving.protocol.packed import DENSE, IDS, LENGTHS, OWN_LENGTHS, SHARED_INPUTS, missing_input
from serving.repository.layout import ModelInfo, version_signature
from serving.scoring.request import Request, checked_dense
from serving.scoring.shared_inputs import SharedInputs


class PackedInputs:
    """A version's rules for its inputs. A fault names the input, the row and the cause."""

    def __init__(self, info: ModelInfo, schema: Schema, layout: FeatureLayout) -> None:
        self.signature = version_signature(info, schema)
        self.shared = SharedInputs(self.signature, info, schema, layout) if info.shares else None
        self._info, self._layout = info, layout
        self._required = self.signature.required_inputs

    def check(self, tensors: Mapping[str, ArrayLike]) -> Request:
        """Check a request as `Engine.predict` takes it."""
        is_shared_call = not tensors.keys().isdisjoint(SHARED_INPUTS)
        if is_shared_call and self.shared is None:
            name = next(name for name in SHARED_INPUTS if name in tensors)
            raise InputError(f"{name}: this model's spec shares no input")
        for name in self._required:
            if name not in tensors:
                raise missing_input(name, self.signature)
        if is_shared_call and self.shared is not None:
            return self.shared.check(tensors)
        bags = self._layout.bags(tensors[IDS], tensors.get(LENGTHS))
        return Request(checked_dense(self._info, tensors.get(DENSE), bags.rows), bags)

    def check_from_wire(
        self, tensors: dict[str, Array], parameters: Mapping[str, object], max_ids_per_row: int
    ) -> Request:
        """Check a request as Triton delivers it. Triton has checked its types and fixed sizes."""
        if IDS not in tensors:  # Once a model has an optional input, Triton only counts them.
            raise missing_input(IDS, self.signature)
        ids_per_row = tensors[IDS].shape[-1]
        if not len(tensors[IDS]):
            raise InputError("ids: the request has no rows")
        _check_length(ids_per_row, max_ids_per_row)
        shared = self.shared.without_padding(tensors, parameters) if self.shared else {}
        if OWN_LENGTHS in tensors:
            if LENGTHS in tensors or not shared:
                raise InputError(
                    "own_lengths: it takes the place of lengths, in a shared call only"
                )
            tensors = tensors | {LENGTHS: tensors[OWN_LENGTHS]}
        request = self.check(tensors | shared if shared else tensors)
        if request.shared_bags is not None:
            _check_length(ids_per_row + len(request.shared_bags.ids), max_ids_per_row)
        return request

    def join(self, requests: Sequence[Request]) -> Request:
        """Join requests into one ordinary request. Any shared calls among them are broadcast."""
        if self.shared:
            requests = [self.shared.broadcast(request) for request in requests]
        if len(requests) == 1:
            return requests[0]
        bags = self._layout.join([request.bags for request in requests])
        return Request(np.concatenate([request.dense for request in requests]), bags)


def _check_length(ids_per_row: int, limit: int) -> None:
    if ids_per_row > limit:
        raise InputError(
            f"ids: each row has {ids_per_row} ids, over the limit of {limit} "
            "(max_ids_per_row in the model's config)"
        )
