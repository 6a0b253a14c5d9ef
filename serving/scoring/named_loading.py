"""Loading a named model's graphs on a device, and warming them."""

from pathlib import Path

import numpy as np

from embedding_backend.base.errors import DeviceError, Error, FormatError, InputError, StoreError
from embedding_backend.tables import Tables
from serving.protocol.named import Tensors, rows_of, take_rows
from serving.protocol.options import EngineOptions
from serving.repository.layout import DENSE_GRAPH
from serving.repository.named_info import INDEX_GRAPH, NamedInfo
from serving.scoring.load_checks import FP16_TOLERANCE, TOLERANCE
from serving.scoring.named_graphs import Graph
from serving.scoring.named_scorer import NamedScorer
from serving.scoring.onnx_cpu import CPU_PROVIDER, open_session

_WARM_ROWS = (1, 256)


def load_named(
    folder: Path, tables: Tables, info: NamedInfo, options: EngineOptions
) -> NamedScorer:
    """Load and warm a version. On a GPU, the dense graph runs there, and must match the CPU's."""
    index = Graph(open_session(folder / INDEX_GRAPH, 1, [CPU_PROVIDER]))
    dense = Graph(open_session(folder / DENSE_GRAPH, options.threads, [CPU_PROVIDER]))
    strings = None
    if info.encodings:
        from serving.scoring.named_strings import StringInputs  # Other models skip its kernels.

        strings = StringInputs(folder, info)
    scorer = NamedScorer(tables, info, index, dense, options.threads, strings)
    expected = _warm_up(scorer, folder)
    if tables.gpu is None or tables.gpu.device.type == "cpu":  # The latter is the interpreter.
        return scorer
    if options.dense_fp16 or options.dense_mode != "synchronised":
        raise InputError("dense_fp16 and dense_mode are for packed models, and this one is named")

    from serving.scoring.onnx_cuda import cuda_session  # Only now, since it imports torch.

    dense = Graph(cuda_session(folder / DENSE_GRAPH, tables.gpu, "synchronised"))
    scorer = NamedScorer(tables, info, index, dense, None, strings)
    in_fp16 = any(table.dtype == "fp16" for table in tables.schema.tables)
    tolerance = FP16_TOLERANCE if in_fp16 else TOLERANCE
    for name, output in _warm_up(scorer, folder).items():
        if output.dtype.kind == "f" and not np.allclose(
            output, expected[name], tolerance, tolerance, equal_nan=True
        ):
            raise DeviceError(
                f"{tables.device} failed the check at load: its output {name} differs from the "
                f"CPU's by over {tolerance:.0e}. Serve it on the CPU"
            )
    return scorer


def _warm_up(scorer: NamedScorer, folder: Path) -> Tensors:
    """Score the version's example, at several sizes if it is batched. Returns the last outputs."""
    requests = [scorer.example]
    if scorer.signature.batched:
        rows = rows_of(scorer.example)
        requests = [take_rows(scorer.example, np.arange(size) % rows) for size in _WARM_ROWS]
    for request in requests:
        (result,) = scorer.score([request], dry_run=True).results
        if isinstance(result, StoreError):
            raise result
        if isinstance(result, Error):
            raise FormatError(f"{folder} fails on its own example: {result}")
    assert not isinstance(result, Error)
    return result.outputs
