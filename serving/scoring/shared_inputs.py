"""Shared calls, which score one user against many candidates.

The inputs that every row has in common come once, and `dense`, `ids` and `lengths` hold the rest,
which are each row's *own*.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from embedding_backend.bags import Bags, FeatureLayout
from embedding_backend.base.arrays import Array, Floats, Int64s
from embedding_backend.base.errors import InputError
from embedding_backend.store.schema import Schema
from serving.protocol import packed
from serving.protocol.packed import (
    DENSE,
    IDS,
    LENGTHS,
    SHARED_DENSE,
    SHARED_IDS,
    SHARED_INPUTS,
    SHARED_LENGTHS,
)
from serving.protocol.signature import Signature
from serving.repository.layout import ModelInfo
from serving.scoring.dense import SHARED_EMBEDDINGS
from serving.scoring.request import Request, checked_dense


class SharedInputs:
    """A model's rules for shared calls: how to check them, join them and broadcast them."""

    def __init__(
        self, signature: Signature, info: ModelInfo, schema: Schema, whole: FeatureLayout
    ) -> None:
        self._signature, self._info, self._whole = signature, info, whole
        self._is_shared = np.array([f.name in info.shared_features for f in schema.features])
        self._own = whole
        self._shared: FeatureLayout | None = None
        if info.shared_features:
            self._own = _layout_of(schema, ~self._is_shared)
            self._shared = _layout_of(schema, self._is_shared)

    def check(self, tensors: Mapping[str, ArrayLike]) -> Request:
        """Check a shared call, whose shared inputs are each one flat row."""
        bags = self._own.bags(tensors[IDS], tensors.get(LENGTHS))
        for name in SHARED_INPUTS:
            declared = name in self._signature.inputs
            if name in tensors and not declared:
                raise InputError(f"{name}: this model's spec does not share that input")
            if declared and name not in tensors and name != SHARED_LENGTHS:
                raise InputError(f"{name}: missing; a shared call to this model needs it")
        if not self._info.shared_dense:
            dense = checked_dense(self._info, tensors.get(DENSE), bags.rows)
        elif DENSE in tensors:
            raise InputError("dense: a shared call sends shared_dense in its place")
        given = {
            name: packed.one_row(name, packed.as_input(name, tensors[name]))
            for name in SHARED_INPUTS
            if name in tensors
        }
        try:
            if self._info.shared_dense:
                dense = checked_dense(self._info, given[SHARED_DENSE], 1)
            shared_bags = None
            if self._shared is not None:
                shared_bags = self._shared.bags(given[SHARED_IDS], given.get(SHARED_LENGTHS))
        except InputError as error:  # Its message starts with the name of the ordinary input.
            raise InputError(f"shared_{error}") from error
        return Request(dense, bags, shared_bags, np.zeros(bags.rows, np.int64))

    def without_padding(
        self, tensors: Mapping[str, Array], parameters: Mapping[str, object]
    ) -> dict[str, Array]:
        """Return the shared inputs of a Triton request as flat rows.

        Each has as many values as the request's `parameters` say, or else as the model takes.
        """
        counts = {SHARED_DENSE: self._info.dense_features}
        if self._shared is not None:
            counts[SHARED_LENGTHS] = len(self._shared.names)
            if SHARED_LENGTHS not in tensors:  # Otherwise the lengths say where the ids end.
                counts[SHARED_IDS] = self._shared.ids_per_row
        flat = {}
        for name in SHARED_INPUTS:
            if name in tensors:
                parameter = packed.count_parameter(name)
                count = parameters.get(parameter, counts.get(name, tensors[name].size))
                if type(count) is not int or count < 0:
                    raise InputError(f"{parameter} must be a whole number, not {count!r}")
                flat[name] = packed.without_padding(name, tensors[name], count)
        return flat

    def join(self, requests: Sequence[Request]) -> Request:
        """Join shared calls into one, in which each keeps its own shared inputs."""
        if len(requests) == 1:
            return requests[0]
        shared_bags = [r.shared_bags for r in requests if r.shared_bags is not None]
        return Request(
            np.concatenate([request.dense for request in requests]),
            self._own.join([request.bags for request in requests]),
            self._shared.join(shared_bags) if self._shared else None,
            np.arange(len(requests)).repeat([request.bags.rows for request in requests]),
        )

    def broadcast(self, request: Request) -> Request:
        """Turn a shared call into an ordinary request, by repeating what is shared in every row."""
        own, shared, request_of_row = request.bags, request.shared_bags, request.request_of_row
        if request_of_row is None:
            return request
        dense = request.dense[request_of_row] if self._info.shared_dense else request.dense
        if shared is None:
            return Request(dense, own)

        def bag_edges(own_edges: Array, shared_edges: Array) -> Int64s:
            """One edge of each bag, in the model's order, within own and shared ids end to end."""
            edges = np.empty((own.rows, len(self._is_shared)), np.int64)
            edges[:, ~self._is_shared] = own_edges.reshape(own.rows, -1)
            by_request = shared_edges.reshape(shared.rows, -1) + len(own.ids)
            edges[:, self._is_shared] = by_request[request_of_row]
            return edges.ravel()

        starts = bag_edges(own.offsets[:-1], shared.offsets[:-1])
        sizes = bag_edges(own.offsets[1:], shared.offsets[1:]) - starts
        offsets = np.concatenate([[0], sizes.cumsum()])
        sources = (starts - offsets[:-1]).repeat(sizes) + np.arange(offsets[-1])
        ids = np.concatenate([own.ids, shared.ids])[sources]
        if own.regular and shared.regular:
            return Request(dense, self._whole.regular(own.rows, ids))
        tables = np.concatenate([own.tables, shared.tables])[sources]
        bags = Bags(self._whole, own.rows, ids, tables, offsets.astype(np.int32), regular=False)
        return Request(dense, bags)

    @property
    def layouts(self) -> dict[str, FeatureLayout]:
        """The layout of each input of vectors, in the graph for shared calls."""
        return ({SHARED_EMBEDDINGS: self._shared} if self._shared else {}) | {
            packed.EMBEDDINGS: self._own
        }

    def from_rows(self, dense: Floats, ids: Int64s) -> Request:
        """Make a shared call of ordinary rows with no lengths, sharing the first row's user."""
        is_shared_column = self._is_shared.repeat(self._whole.default_sizes)
        tensors: dict[str, ArrayLike] = {IDS: ids[:, ~is_shared_column]}
        if self._shared is not None:
            tensors[SHARED_IDS] = ids[0, is_shared_column]
        tensors |= {SHARED_DENSE: dense[0]} if self._info.shared_dense else {DENSE: dense}
        return self.check(tensors)


def _layout_of(schema: Schema, chosen: Array) -> FeatureLayout:
    features = tuple(f for f, keep in zip(schema.features, chosen, strict=True) if keep)
    return FeatureLayout(Schema(schema.tables, features))
