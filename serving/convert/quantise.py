"""The int8 dense part. Its scales are fixed at conversion, so no score depends on its batch.

Expect a modest gain: without VNNI, int8 multiplies at most twice as fast, and the rest of a request
does not shrink.
"""

import logging
import math
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto
from onnxruntime import quantization

from embedding_backend.base.arrays import Floats
from embedding_backend.base.errors import InputError
from serving.logs.criteo import Log
from serving.protocol.packed import DENSE, EMBEDDINGS, SCORE, by_name
from serving.quality import auc
from serving.scoring.engine import Engine
from serving.scoring.onnx_cpu import CPU_PROVIDER, open_session
from serving.scoring.onnx_edits import compute_in

MAX_ROWS = 16_384  # of the log; ranges settle long before
MIN_ROWS = 100
_BATCH = 512
# Narrower layers cost little and lose most: the first sees counts, and the last gives the logit.
_SMALLEST_SIDE = 16


@dataclass(frozen=True)
class Int8Report:
    """What int8 did to the calibration rows' scores."""

    rows: int
    largest_change: float
    mean_change: float
    auc_change: float  # NaN without labels of both kinds


def quantise(folder: Path, graph: Path, log: Iterable[Log]) -> tuple[onnx.ModelProto, Int8Report]:
    """Give the graph of the version in `folder` int8 products, calibrated on a log's start."""
    feeds, labels = _feeds(Engine.load(folder, cache=0, dense_executor="onnxruntime"), log)
    model = onnx.load(graph)
    shapes = {tensor.name: tensor.dims for tensor in model.graph.initializer}
    for number, node in enumerate(model.graph.node):
        node.name = f"{node.op_type}_{number}"
    products = [
        node
        for node in model.graph.node
        if node.op_type in ("Gemm", "MatMul")
        and min(shapes.get(node.input[1]) or [0]) >= _SMALLEST_SIDE
    ]
    if not products:
        raise InputError("the dense part has no layer wide enough to quantise")
    outputs = {node.output[0] for node in products}
    relus = [n for n in model.graph.node if n.op_type == "Relu" and n.input[0] in outputs]
    with tempfile.TemporaryDirectory() as scratch, _quiet():
        quantization.quantize_static(
            model,
            Path(scratch, "int8.onnx"),
            _CalibrationReader(iter(feeds)),
            quant_format=quantization.QuantFormat.QOperator,
            nodes_to_quantize=[node.name for node in products + relus],
            activation_type=quantization.QuantType.QUInt8,
            per_channel=True,
            reduce_range=True,  # 7-bit weights: on processors without VNNI, 8 bits saturate
        )
        result = onnx.load(Path(scratch, "int8.onnx"))
    # In float32 a logarithm's last bit depends on its place in the batch, and that bit could tip a
    # later rounding to int8 by a whole step.
    compute_in(result, ("Log",), TensorProto.DOUBLE)
    before = _scores(graph, feeds)
    after = _scores(result.SerializeToString(), feeds)
    change = np.abs(after - before)
    auc_change = math.nan if labels is None else auc(labels, after) - auc(labels, before)
    return result, Int8Report(len(change), float(change.max()), float(change.mean()), auc_change)


@dataclass(frozen=True)
class _CalibrationReader:
    """The calibration batches, in the form that ONNX Runtime's quantiser reads."""

    feeds: Iterator[dict[str, Floats]]

    def get_next(self) -> dict[str, Floats] | None:
        return next(self.feeds, None)


def _feeds(engine: Engine, log: Iterable[Log]) -> tuple[list[dict[str, Floats]], Floats | None]:
    """Return the graph's inputs for a log's first rows, in batches, and the rows' labels."""
    feeds = []
    labels = []
    rows = 0
    for part in (batch for chunk in log for batch in chunk.batches(_BATCH)):
        try:
            request = engine.inputs.check(by_name(part.dense, part.ids, part.lengths))
        except InputError as error:
            raise InputError(f"--calibrate: {error} (row 0 is data row {rows + 1})") from error
        feed = {EMBEDDINGS: engine.tables.reference(request.bags)}
        if request.dense.size:
            feed[DENSE] = request.dense
        feeds.append(feed)
        if part.labels is not None:
            labels.append(part.labels)
        rows += len(part)
        if rows >= MAX_ROWS:
            break
    if rows < MIN_ROWS:
        raise InputError(f"--calibrate has {rows} rows; ranges need at least {MIN_ROWS}")
    return feeds, np.concatenate(labels) if labels else None


def _scores(graph: Path | bytes, feeds: list[dict[str, Floats]]) -> Any:
    session = open_session(graph, 1, [CPU_PROVIDER])
    return np.concatenate([session.run([SCORE], feed)[0][:, 0] for feed in feeds])


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence the advice that the quantiser logs for its own users on the root logger."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
