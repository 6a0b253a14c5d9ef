"""Putting a named model's dense graphs on a GPU, and checking them against the CPU's."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from embedding_backend.base.arrays import Int64s
from embedding_backend.base.errors import DeviceError, Error
from embedding_backend.gpu.device import Gpu
from embedding_backend.tables import Tables
from serving.protocol.named import Tensors, rows_of, take_rows
from serving.scoring import onnx_cuda
from serving.scoring.compiled import Plans
from serving.scoring.compiled_gpu import CompiledGpuExecutor
from serving.scoring.gpu_warm_up import warm_every_size
from serving.scoring.index_checks import with_index_checks
from serving.scoring.load_checks import FP16_TOLERANCE, TOLERANCE
from serving.scoring.named_scorer import NamedScorer
from serving.scoring.named_stage import Stage
from serving.scoring.onnx_edits import load_graph


def cuda_opener(gpu: Gpu) -> Callable[[Path], Any]:
    """Return what loads a dense graph in ONNX Runtime's CUDA provider."""

    def open_dense(graph: Path) -> Any:
        checked = with_index_checks(load_graph(graph), fixed_sizes=False)
        edited = graph if checked is None else checked.SerializeToString()
        return onnx_cuda.cuda_session(edited, gpu, "synchronised")

    return open_dense


def with_pipeline(stage: Stage, plans: Plans, tables: Tables, example: Tensors) -> Stage:
    """Give a stage its dense graph in compiled kernels. `example` has two rows or more."""
    bags = stage.bags(stage.indices(example))
    lookups = {
        lookup.vectors: (own.layout, own.rows // rows_of(example))
        for lookup, own in zip(stage.lookups, bags, strict=True)
    }
    return replace(stage, pipeline=CompiledGpuExecutor(plans, tables, lookups))


def compare(
    tables: Tables, outputs: Sequence[Tensors], expected: Sequence[Tensors], *, compiled: bool
) -> None:
    """Refuse a GPU whose outputs are not the CPU's. Compiled ones' integers must be equal."""
    in_fp16 = not compiled and any(table.dtype == "fp16" for table in tables.schema.tables)
    tolerance = FP16_TOLERANCE if in_fp16 else TOLERANCE
    for on_gpu, on_cpu in zip(outputs, expected, strict=True):
        for name in on_gpu.keys() & on_cpu.keys():  # A shared call may have failed on either.
            output = on_gpu[name]
            if output.dtype.kind == "f":
                agrees = np.allclose(output, on_cpu[name], tolerance, tolerance, equal_nan=True)
            else:
                agrees = not compiled or np.array_equal(output, on_cpu[name])
            if not agrees:
                raise DeviceError(
                    f"{tables.device} failed the check at load: its output {name} differs from the "
                    f"CPU's by over {tolerance:.0e}. Serve it on the CPU"
                )


def warm_up(scorer: NamedScorer, tables: Tables, most_rows: int, expected: Tensors | None) -> None:
    """Score every size of batch. If the example's outputs are `expected`, check each against them.

    Compiled kernels need that, since large batches have kernels of their own.
    """

    def run(rows: Int64s) -> None:
        request = take_rows(scorer.example, rows)
        if scorer.signature.shared and expected is None:
            scorer.score([scorer.signature.as_shared_call(request)], dry_run=True)
        (result,) = scorer.score([request], dry_run=True).results
        if expected is not None:
            if isinstance(result, Error):
                raise result
            compare(tables, [result.outputs], [take_rows(expected, rows)], compiled=True)

    if scorer.signature.batched:
        warm_every_size(most_rows, rows_of(scorer.example), run)
