"""The reference dense executor: ONNX Runtime on the CPU."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

from embedding_backend.base.arrays import Array, Floats, ceil_divide
from embedding_backend.base.errors import FormatError
from serving.protocol.packed import SCORE
from serving.scoring.dense import REQUEST_OF_ROW, GraphError, is_out_of_memory

CPU_PROVIDER = "CPUExecutionProvider"
CHUNK_ROWS = 512  # for each thread; a larger batch's activations fall out of the processor's cache

RUN_ERRORS = (Fail, InvalidArgument, RuntimeException)  # Operators differ in which they raise.
OFFSETS_CHECK = "ctrserve/offsets_check"  # starts the name of a node that fails on bad offsets
EMPTY_CHECK = "ctrserve/empty_check"  # the same, of one that fails on an empty sequence
INDEX_CHECK = "ctrserve/index_check"  # is in the name of one that fails on a bad index
DIVISOR_CHECK = "ctrserve/divisor_check"  # the same, of one that fails on an integer divisor of 0
_FAILED_NODE = re.compile(r"while running (\w+) node.*Status Message: (.*)", re.DOTALL)
_DEVICE_FAILURE = re.compile(r"(CUDA|CUBLAS|CUDNN) (failure|error)", re.IGNORECASE)


def failure_on_values(error: Exception) -> str | None:
    """Say how a node failed, or return None if the cause was memory or the device."""
    found = _FAILED_NODE.search(str(error))
    if found is None or is_out_of_memory(error) or _DEVICE_FAILURE.search(found[2]):
        return None
    if f"Name:'{OFFSETS_CHECK}" in found[0]:
        return (
            "its check of the bags: offsets must start at 0, never fall, and stay within the ids; "
            "lengths must not be negative, and must add up to the number of ids"
        )
    if f"Name:'{EMPTY_CHECK}" in found[0]:
        return "a GRU or an LSTM, which cannot take an empty sequence"
    if INDEX_CHECK in found[0]:
        return "a Gather or a Scatter, since an index is out of range"
    if DIVISOR_CHECK in found[0]:
        return "a Div or a Mod, since an integer is divided by zero"
    return f"{found[1]}: {found[2].strip()}"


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
        if is_out_of_memory(error):  # The graph is not at fault, and may load later.
            raise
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
        return self._run(rows, feed, first_row=0)

    def _run(self, rows: int, feed: dict[str, Array], first_row: int) -> Floats:
        if rows >= 2 * self._chunk_rows:
            return self._run_in_parts(rows, feed, first_row, rows // self._chunk_rows)
        try:
            scores: Floats = self._session.run([SCORE], feed)[0]
            return scores
        except RUN_ERRORS as error:
            if (cause := failure_on_values(error)) is None:
                raise
            if rows == 1:
                raise GraphError(cause, first_row) from error
        return self._run_in_parts(rows, feed, first_row, 2)  # Halving finds the first bad row.

    def _run_in_parts(
        self, rows: int, feed: dict[str, Array], first_row: int, parts: int
    ) -> Floats:
        scores, step = [], ceil_divide(rows, parts)
        for start in range(0, rows, step):
            stop = min(start + step, rows)
            part = {name: values[start:stop] for name, values in feed.items()}
            if REQUEST_OF_ROW in part:
                first, last = part[REQUEST_OF_ROW][[0, -1]]
                part[REQUEST_OF_ROW] = part[REQUEST_OF_ROW] - first
                part |= {name: feed[name][first : last + 1] for name in self._per_request}
            scores.append(self._run(stop - start, part, first_row + start))
        return np.concatenate(scores)
