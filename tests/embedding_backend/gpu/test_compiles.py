"""Every kernel compiles for A100 and H100, with the arguments that real lookups give it."""

import json
import os
import subprocess
import sys

import pytest
import torch

from embedding_backend.gpu.launches import Launches
from tests.support.devices import open_on
from tests.support.models import Twin, random_table

# A process of its own, because one that has the interpreter on cannot compile.
COMPILE = """
import importlib, json, sys
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

report = []
for module, name, pointers, constants in json.load(sys.stdin):
    kernel = getattr(importlib.import_module(module), name)
    signature = pointers | dict.fromkeys(constants, "constexpr")
    aligned = {(kernel.arg_names.index(key),): [["tt.divisibility", 16]] for key in pointers}
    compiled = triton.compile(
        ASTSource(kernel, {key: signature[key] for key in kernel.arg_names}, constants, aligned),
        target=GPUTarget("cuda", int(sys.argv[1]), 32),
        options={"num_warps": 4, "enable_fp_fusion": False},
    )
    ptx = compiled.asm["ptx"]
    size = len(compiled.asm["cubin"])
    report.append([name, constants, size, "ld.global.v4" in ptx, "fma." in ptx])
print(json.dumps(report))
"""
TYPES = {"int64": "*i64", "int32": "*i32", "int16": "*i16", "uint8": "*u8", "float32": "*fp32"}


@pytest.fixture(scope="module")
def launched(mixed, tmp_path_factory):
    calls = {}

    def note(_self, kernel, _grid, **arguments):
        pointers = {
            name: TYPES[str(value.dtype).removeprefix("torch.")]
            for name, value in arguments.items()
            if isinstance(value, torch.Tensor)
        }
        constants = {name: value for name, value in arguments.items() if name not in pointers}
        call = [kernel.fn.__module__, kernel.fn.__name__, pointers, constants]
        calls[json.dumps(call)] = call

    wide = Twin([random_table("wide", 100, 128)]).write(tmp_path_factory.mktemp("wide"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Launches, "launch", note)
        patch.setattr("embedding_backend.gpu.setup.check_lookup", lambda *_: None)
        for folder, strategy in ((wide, "adaptive"), (mixed[1], "custom"), (wide, "epoch-lfu")):
            tables = open_on("gpu", folder, "30%", eviction=strategy, cuda_graphs=False)
            tables.pool([[1] * tables.layout.ids_per_row])
    return list(calls.values())


@pytest.mark.parametrize("architecture", [80, 90])
def test_kernels_compile(launched, architecture):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, "-c", COMPILE, str(architecture)],
        input=json.dumps(launched),
        capture_output=True,
        text=True,
        env=environment,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    report = json.loads(done.stdout)
    assert {row[0] for row in report} == {
        "probe",
        "search",
        "arrange",
        "fetch",
        "pool",
        "touch",
        "bid",
        "settle",
        "fill",
    }
    for name, constants, size, wide_loads, fused in report:
        assert size > 0
        assert not fused, "a fused multiply-add would round differently from the CPU"
        if constants.get("WIDTH") == 128 or constants.get("LONGEST") == 512:
            assert wide_loads, f"{name} does not read rows 16 bytes at a time"
