"""A request that has passed every check, and the check of its dense values."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from embedding_backend.bags import Bags
from embedding_backend.base.arrays import Floats, Int64s, any_true
from embedding_backend.base.errors import InputError
from embedding_backend.base.inputs import as_floats
from serving.protocol.packed import DENSE
from serving.repository.layout import ModelInfo


@dataclass(slots=True)
class Request:
    """The checked inputs of one request, or of several that were joined.

    In a shared call, row n takes row `request_of_row[n]` of `shared_bags`, and of `dense` too if
    the model shares that.
    """

    dense: Floats
    bags: Bags
    shared_bags: Bags | None = None
    request_of_row: Int64s | None = None  # only in a shared call


def checked_dense(info: ModelInfo, dense: ArrayLike | None, rows: int) -> Floats:
    """Return `dense` as float32 [rows, D]. A fault names the row and the cause."""
    shape = (rows, info.dense_features)
    if dense is None:
        if info.dense_features:
            raise InputError(f"dense: missing; this model takes {info.dense_features} values a row")
        return np.empty(shape, np.float32)
    values = as_floats(dense, DENSE)
    if values.shape != shape:
        raise InputError(
            f"dense: expected shape {list(shape)} to go with the {rows} rows of ids, "
            f"got {list(values.shape)}"
        )
    bad = ~np.isfinite(values) if info.transform == "none" else np.isinf(values)
    if info.transform == "log3p":
        bad |= values <= -3
    if any_true(bad):
        row, column = np.argwhere(bad)[0]
        value = values[row, column]
        if np.isnan(value):
            cause = "is NaN, and this model has no transform that defines a missing value"
        elif np.isinf(value):
            cause = f"is infinite ({value})"
        else:
            cause = f"is {value}, and the log3p transform needs values above -3"
        raise InputError(f"dense: row {row}, column {column} {cause}")
    return values
