"""Loading a named model's dense graphs on a GPU, and checking them against the CPU's."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from embedding_backend.base.arrays import Int64s
from embedding_backend.base.errors import DeviceError, Error
from embedding_backend.gpu.device import Gpu
from embedding_backend.tables import Tables
from serving.protocol.named import Tensors, take_rows
from serving.scoring import onnx_cuda
from serving.scoring.gpu_warm_up import warm_every_size
from serving.scoring.load_checks import FP16_TOLERANCE, TOLERANCE
from serving.scoring.named_scorer import NamedReply, NamedScorer
from serving.scoring.onnx_edits import load_graph
from serving.scoring.value_checks import with_value_checks


def cuda_opener(gpu: Gpu) -> Callable[[Path], Any]:
    """Return what loads a dense graph in ONNX Runtime's CUDA provider."""

    def open_dense(graph: Path) -> Any:
        checked = with_value_checks(load_graph(graph), fixed_sizes=False)
        edited = graph if checked is None else checked.SerializeToString()
        return onnx_cuda.cuda_session(edited, gpu, "synchronised")

    return open_dense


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


def warm_up(
    scorer: NamedScorer,
    tables: Tables,
    example: Tensors,
    most_rows: int,
    reference: NamedScorer | None,
) -> None:
    """Score a batched model at every size of batch and of shared call, on an example's rows.

    With a `reference`, each is checked against it. Compiled kernels need that, since large batches
    have kernels of their own.
    """
    signature = scorer.signature

    def warm(sample: Tensors) -> None:
        (expected,) = reference.score([sample], dry_run=True).results if reference else [None]

        def run(rows: Int64s) -> None:
            (result,) = scorer.score([signature.part(sample, rows)], dry_run=True).results
            if isinstance(expected, NamedReply):
                if isinstance(result, Error):
                    raise result
                compare(
                    tables, [result.outputs], [take_rows(expected.outputs, rows)], compiled=True
                )

        warm_every_size(most_rows, signature.rows(sample), run)

    # ONNX Runtime keeps the memory of its largest run, which repeated inputs would make huge.
    if reference or not signature.shared:
        warm(example)
    if signature.shared:
        warm(signature.as_shared_call(example))
