"""The dense part: its input rules, and ONNX Runtime on a CPU."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import ArrayLike
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from embedding_backend.base.arrays import Array, Floats
from embedding_backend.base.errors import FormatError, InputError
from embedding_backend.base.inputs import as_floats
from serving.repository.layout import ModelInfo

CPU_PROVIDER = "CPUExecutionProvider"
CHUNK_ROWS = 512  # per thread: a larger batch's activations fall out of the processor's cache


def checked_dense(info: ModelInfo, dense: ArrayLike | None, rows: int) -> Floats:
    """`dense` as float32 [rows, D]; a fault names the row and the cause."""
    shape = (rows, info.dense_features)
    if dense is None:
        if info.dense_features:
            raise InputError(f"dense: missing; this model takes {info.dense_features} values a row")
        return np.empty(shape, np.float32)
    values = as_floats(dense, "dense")
    if values.shape != shape:
        raise InputError(
            f"dense: expected shape {list(shape)} to go with the {rows} rows of ids, "
            f"got {list(values.shape)}"
        )
    bad = ~np.isfinite(values) if info.transform == "none" else np.isinf(values)
    if info.transform == "log3p":
        bad |= values <= -3
    if bad.any():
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


def open_session(graph: Path | bytes, threads: int, providers: Sequence[Any]) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    # A spinning worker would take the core that Triton needs for the next request.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.log_severity_level = 4  # its errors reach us as exceptions
    try:
        session = onnxruntime.InferenceSession(graph, options, providers=providers)
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        name = graph if isinstance(graph, Path) else "the dense part"
        raise FormatError(f"ONNX Runtime cannot load {name}: {error}") from error
    session.disable_fallback()
    return session


class CpuDense:
    """float32 [B, D] and [B, sum of widths] to probabilities [B, 1]."""

    def __init__(self, graph: Path, threads: int) -> None:
        self._session = open_session(graph, threads, [CPU_PROVIDER])
        self._names = [value.name for value in self._session.get_inputs()]
        self._chunk = CHUNK_ROWS * threads

    def __call__(self, dense: Floats, embeddings: Floats) -> Floats:
        return self.run({"dense": dense, "embeddings": embeddings}, {})

    def run(self, each: dict[str, Array], once: dict[str, Array]) -> Floats:
        """`each` has a row per row. In a shared call its `owners` index the rows of `once`.

        A row that the graph refuses, as a user's may an index out of range, scores NaN.
        """
        rows = len(each["embeddings"])
        pieces = rows // self._chunk
        if pieces < 2:
            given = each | once
            try:
                scores: Floats = self._session.run(["score"], {n: given[n] for n in self._names})[0]
            except InvalidArgument:
                if rows == 1:
                    return np.full((1, 1), np.nan, np.float32)
                pieces = 2
            else:
                return scores
        parts, step = [], -(-rows // pieces)
        for start in range(0, rows, step):
            part = {name: values[start : start + step] for name, values in each.items()}
            first, last = part["owners"][[0, -1]] if once else (0, 0)
            if once:
                part["owners"] = part["owners"] - first
            parts.append(self.run(part, {name: v[first : last + 1] for name, v in once.items()}))
        return np.concatenate(parts)
