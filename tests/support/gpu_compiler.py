"""Compiling kernels for a GPU that is not here, with the arguments that real launches give them.

That takes a process of its own, because one that has the interpreter on cannot compile.
"""

import contextlib
import importlib
import os
import pickle
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from embedding_backend.gpu.device import COMPILER_OPTIONS, Gpu

ARCHITECTURES = (80, 90)  # A100, and H100 and H200


@dataclass(frozen=True)
class Pointer:
    """All that Triton's compiler asks of a tensor."""

    dtype: object
    misalignment: int

    def data_ptr(self):
        return self.misalignment


@contextlib.contextmanager
def noting_launches():
    """Yield a list of the distinct launches within the block. None of them is run."""
    launches = []

    def note(_self, kernel, _grid, **arguments):
        for name, value in arguments.items():
            if isinstance(value, torch.Tensor):
                arguments[name] = Pointer(value.dtype, value.data_ptr() % 16)
        if (launch := (kernel.fn.__module__, kernel.fn.__name__, arguments)) not in launches:
            launches.append(launch)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Gpu, "launch", note)
        yield launches


def compile_launches(launches):
    """Return for each architecture and launch: that number, a name, the arguments and the PTX."""
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, "-c", f"import {__name__} as own; own.serve()"],
        input=pickle.dumps(launches),
        capture_output=True,
        env=environment,
        cwd=Path(__file__).parents[2],
    )
    assert done.returncode == 0, done.stderr.decode()[-3000:]
    return pickle.loads(done.stdout)


class _AbsentDriver:
    def __init__(self, architecture):
        self._architecture = architecture

    def get_current_device(self):
        return self._architecture  # A kernel keeps what it has compiled by device.

    def get_current_stream(self, _device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self._architecture, 32)


def serve():
    launches, report = pickle.load(sys.stdin.buffer), []
    for architecture in ARCHITECTURES:
        triton.runtime.driver.set_active(_AbsentDriver(architecture))
        for module, name, arguments in launches:
            kernel = getattr(importlib.import_module(module), name)
            compiled = kernel.warmup(**arguments, grid=(1,), **COMPILER_OPTIONS)
            assert compiled.asm["cubin"]
            assert compiled.metadata.shared <= 160 << 10, "an A100 has no more shared memory"
            report.append((architecture, name, arguments, compiled.asm["ptx"]))
    pickle.dump(report, sys.stdout.buffer)
