"""The reference dense executor: ONNX Runtime on the CPU."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from embedding_backend.base.arrays import Array, Floats, ceil_divide
from embedding_backend.base.errors import FormatError
from serving.protocol.packed import SCORE
from serving.scoring.dense import REQUEST_OF_ROW

CPU_PROVIDER = "CPUExecutionProvider"
CHUNK_ROWS = 512  # for each thread; a larger batch's activations fall out of the processor's cache


def open_session(graph: Path | bytes, threads: int, providers: Sequence[Any]) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    # A spinning worker would take the core that Triton needs for the next request.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.log_severity_level = 4  # Its errors reach us as exceptions.
    try:
        session = onnxruntime.InferenceSession(graph, options, providers=providers)
    except Exception as error:  # ONNX Runtime's errors share no narrower base.
        name = graph if isinstance(graph, Path) else "the dense part"
        raise FormatError(f"ONNX Runtime cannot load {name}: {error}") from error
    session.disable_fallback()
    return session


class OnnxCpuExecutor:
    """A `DenseExecutor` for any graph. The inputs in `per_request` have a row for each request."""

    def __init__(self, graph: Path, threads: int, per_request: Collection[str] = ()) -> None:
        self._session = open_session(graph, threads, [CPU_PROVIDER])
        self._names = [value.name for value in self._session.get_inputs()]
        self._per_request = per_request
        self._chunk_rows = CHUNK_ROWS * threads

    def run(self, rows: int, inputs: Mapping[str, Array], vectors: Mapping[str, Array]) -> Floats:
        feed = {name: vectors[name] if name in vectors else inputs[name] for name in self._names}
        return self._run(rows, feed)

    def _run(self, rows: int, feed: dict[str, Array]) -> Floats:
        if rows >= 2 * self._chunk_rows:
            return self._run_in_parts(rows, feed, rows // self._chunk_rows)
        try:
            scores: Floats = self._session.run([SCORE], feed)[0]
        except InvalidArgument:
            # A user's graph may refuse a row, for an index out of range. Halving finds which.
            if rows == 1:
                return np.full((1, 1), np.nan, np.float32)
            return self._run_in_parts(rows, feed, 2)
        return scores

    def _run_in_parts(self, rows: int, feed: dict[str, Array], parts: int) -> Floats:
        scores, step = [], ceil_divide(rows, parts)
        for start in range(0, rows, step):
            stop = min(start + step, rows)
            part = {name: values[start:stop] for name, values in feed.items()}
            if REQUEST_OF_ROW in part:
                first, last = part[REQUEST_OF_ROW][[0, -1]]
                part[REQUEST_OF_ROW] = part[REQUEST_OF_ROW] - first
                part |= {name: feed[name][first : last + 1] for name in self._per_request}
            scores.append(self._run(stop - start, part))
        return np.concatenate(scores)
