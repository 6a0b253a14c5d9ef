"""Where the GPU code runs in tests: on a GPU if there is one, else in Triton's interpreter."""

import collections
import contextlib
import os
from dataclasses import fields

import onnxruntime
import pytest

from embedding_backend import open_tables
from embedding_backend.options import TableOptions
from embedding_backend.tables import Tables
from embedding_backend.tiers import open_tiers
from serving import Engine
from serving.scoring.onnx_cpu import CPU_PROVIDER, open_session

ON_GPU = os.environ.get("TRITON_INTERPRET") != "1"
HAS_PROVIDER = "CUDAExecutionProvider" in onnxruntime.get_available_providers()
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a CUDA GPU")


def gpu():
    from embedding_backend.gpu.device import Gpu
    from tests.support.interpreter import Interpreter

    return Gpu("cuda:0") if ON_GPU else Interpreter()


def open_on(device, folder, cache=None, *, check_at_load=False, **options):
    """`device` is "cpu", or "gpu" for the GPU code wherever it can run.

    The interpreter takes seconds over the check at load, so there it runs only on request.
    """
    if device == "cpu" or ON_GPU:
        return open_tables(folder, "cpu" if device == "cpu" else "cuda", cache, **options)
    from embedding_backend.gpu import setup

    tiers = open_tiers(folder, TableOptions(cache, **options))
    with pytest.MonkeyPatch.context() as patch:
        if not check_at_load:
            patch.setattr(setup, "check_lookup", lambda *_: None)
        return Tables(tiers.store, setup.gpu_lookup(tiers, gpu()), "interpreter")


def engine_on(device, folder, cache=None, *, check_at_load=False, **options):
    """Load an engine as `open_on` opens tables.

    In the interpreter, ONNX Runtime's CPU provider stands in for CUDA's, on the same bindings.
    """
    if device == "gpu" and ON_GPU and not HAS_PROVIDER and "dense_executor" not in options:
        pytest.skip("needs onnxruntime-gpu")
    if device == "cpu" or ON_GPU:
        return Engine.load(folder, "cpu" if device == "cpu" else "cuda", cache, **options)
    of_tables = {f.name: options[f.name] for f in fields(TableOptions) if f.name in options}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("serving.scoring.engine.choose_device", lambda _: "cuda:0")
        patch.setattr(
            "serving.scoring.engine.open_with_options",
            lambda version, *_: open_on("gpu", version, cache, **of_tables),
        )
        patch.setattr(
            "serving.scoring.onnx_cuda.cuda_session",
            lambda graph, *_: open_session(graph, 1, [CPU_PROVIDER]),
        )
        if not check_at_load:
            patch.setattr("serving.scoring.load_checks.LoadChecks.run", lambda *_: None)
            patch.setattr("serving.scoring.named_loading._warm_up", lambda *_: [])
            patch.setattr("serving.scoring.named_gpu.warm_up", lambda *_: None)
        return Engine.load(folder, **{"warm_rows": 2} | options)


@contextlib.contextmanager
def replays_counted():
    """Yield a count of the "captures" of CUDA graphs within the block, and of their "replays"."""
    counts, kind = collections.Counter(), type(gpu())
    capture = kind.capture

    def counted_capture(self, launch):
        replay = capture(self, launch)
        counts["captures"] += 1
        return lambda: (counts.update(["replays"]), replay())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kind, "capture", counted_capture)
        yield counts
