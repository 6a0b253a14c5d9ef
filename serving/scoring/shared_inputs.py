"""One user against many candidates: inputs that every row of a request has in common.

In a *shared call* those inputs come once, and `dense`, `ids` and `lengths` hold only the rest.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from embedding_backend.bags import Bags, FeatureLayout
from embedding_backend.base.arrays import Array, Floats, Int64s
from embedding_backend.base.errors import InputError
from embedding_backend.base.inputs import as_floats, as_integers, one_row
from embedding_backend.store.schema import Schema
from serving.repository.layout import ModelInfo
from serving.scoring.onnx_cpu import checked_dense

INPUTS = ("shared_dense", "shared_ids", "shared_lengths")


@dataclass(frozen=True, slots=True)
class Request:
    """Inputs that have passed every check, of one request or of several joined.

    In a shared call `owners` is set: row n takes `shared`'s row `owners[n]`, and so does `dense`
    if the model shares it.
    """

    dense: Floats
    bags: Bags
    shared: Bags | None = None
    owners: Int64s | None = None


class Sharing:
    def __init__(self, schema: Schema, info: ModelInfo, whole: FeatureLayout) -> None:
        self._info, self._whole = info, whole
        self._is_shared = np.array([f.name in info.shared_features for f in schema.features])

        def layout(chosen: Array) -> FeatureLayout:
            features = (f for f, keep in zip(schema.features, chosen, strict=True) if keep)
            return FeatureLayout(Schema(schema.tables, tuple(features)))

        self.own = layout(~self._is_shared)
        self.shared = layout(self._is_shared) if info.shared_features else None

    def prepare(
        self,
        dense: ArrayLike | None,
        ids: ArrayLike,
        lengths: ArrayLike | None,
        given: Mapping[str, ArrayLike],
    ) -> Request:
        """`given` holds those of INPUTS that the caller sent, each as one flat row."""
        bags = self.own.bags(ids, lengths)
        needs = {"shared_dense": self._info.shared_dense, "shared_ids": self.shared is not None}
        for name in INPUTS:
            if name in given and not needs.get(name, needs["shared_ids"]):
                raise InputError(f"{name}: this model's spec does not share that input")
            if needs.get(name) and name not in given:
                raise InputError(f"{name}: missing; a shared call to this model needs it")
        if not self._info.shared_dense:
            values = checked_dense(self._info, dense, bags.rows)
        elif dense is not None:
            raise InputError("dense: a shared call sends shared_dense in its place")
        rows = {
            name: one_row(name, (as_floats if "dense" in name else as_integers)(value, name))
            for name, value in given.items()
        }
        try:
            if self._info.shared_dense:
                values = checked_dense(self._info, rows["shared_dense"], 1)
            shared = None
            if self.shared is not None:
                shared = self.shared.bags(rows["shared_ids"], rows.get("shared_lengths"))
        except InputError as error:
            raise InputError(f"shared_{error}") from error
        return Request(values, bags, shared, np.zeros(bags.rows, np.int64))

    def unfolded(self, tensors: Mapping[str, Array]) -> dict[str, Array]:
        """The shared inputs of a Triton request, whose K values came padded as [N, ceil(K / N)]."""
        counts = {"shared_dense": self._info.dense_features}
        if self.shared is not None:
            counts["shared_lengths"] = len(self.shared.names)
            if "shared_lengths" not in tensors:
                counts["shared_ids"] = self.shared.ids_per_row
        given = {name: tensors[name] for name in INPUTS if name in tensors}
        for name, tensor in given.items():
            count, rows = counts.get(name, tensor.size), len(tensor)
            if tensor.shape[1] != -(-count // rows):
                raise InputError(
                    f"{name}: expected its {count} values once, padded to shape "
                    f"{[rows, -(-count // rows)]}, got {list(tensor.shape)}"
                )
            given[name], padding = np.split(tensor.reshape(-1), [count])
            if padding.any():  # which is how values sent for each row would look
                raise InputError(f"{name}: expected its {count} values once, and then only zeros")
        return given

    def join(self, requests: Sequence[Request]) -> Request:
        shared = [request.shared for request in requests if request.shared is not None]
        return Request(
            np.concatenate([request.dense for request in requests]),
            self.own.join([request.bags for request in requests]),
            self.shared.join(shared) if self.shared else None,
            np.arange(len(requests)).repeat([request.bags.rows for request in requests]),
        )

    def broadcast(self, request: Request) -> Request:
        """The same rows as an ordinary request."""
        own, shared, owners = request.bags, request.shared, request.owners
        if owners is None:
            return request
        dense = request.dense[owners] if self._info.shared_dense else request.dense
        if shared is None:
            return Request(dense, own)
        bounds = np.empty((2, own.rows, len(self._is_shared)), np.int64)  # into both ids, joined
        for side, cut in enumerate((slice(None, -1), slice(1, None))):
            bounds[side][:, ~self._is_shared] = own.offsets[cut].reshape(own.rows, -1)
            common = shared.offsets[cut].reshape(shared.rows, -1) + len(own.ids)
            bounds[side][:, self._is_shared] = common[owners]
        starts, sizes = bounds[0].ravel(), (bounds[1] - bounds[0]).ravel()
        offsets = np.concatenate([[0], sizes.cumsum()])
        picks = (starts - offsets[:-1]).repeat(sizes) + np.arange(offsets[-1])
        ids = np.concatenate([own.ids, shared.ids])[picks]
        if own.regular and shared.regular:
            return Request(dense, self._whole.regular(own.rows, ids))
        tables = np.concatenate([own.tables, shared.tables])[picks]
        return Request(dense, Bags(own.rows, ids, tables, offsets.astype(np.int32), False))

    def from_rows(self, dense: Array, ids: Int64s) -> Request:
        """A shared call made of ordinary rows with no lengths: the first row's user, for all."""
        columns = self._is_shared.repeat(self._whole.default_sizes)
        given = {"shared_ids": ids[0, columns]} if self.shared else {}
        if self._info.shared_dense:
            return self.prepare(None, ids[:, ~columns], None, {**given, "shared_dense": dense[0]})
        return self.prepare(dense, ids[:, ~columns], None, given)
