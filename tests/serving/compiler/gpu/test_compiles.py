"""Every kernel of a dense part compiles for A100 and H100."""

import re

import numpy as np
import torch

from serving.compiler.gpu.launches import FEWEST_ROWS_FOR_LARGE_TILES, take_rows
from serving.compiler.operators.elementwise import FUNCTIONS, apply
from serving.compiler.plan import Plan
from serving.compiler.targets import GPU
from serving.compiler.values import FLOAT, INT64
from tests.support.devices import gpu
from tests.support.gpu_compiler import compile_launches, noting_launches
from tests.support.gpu_programs import run_on_gpu


def plan_with_every_kernel():
    """One epilogue has all the functions of floats, since a kernel for each would take minutes."""
    plan = Plan(GPU, 1)
    x, ids = plan.add_input("x", FLOAT, (1, 8, 16)), plan.add_input("ids", INT64, (1, 8))
    flat = x.moved(x.slots.reshape(1, -1))
    plan.add_output("layer", plan.linear(flat, np.ones((128, 64), FLOAT), np.ones(64, FLOAT)))
    plan.add_output("sums", plan.reduce("Add", x, exact=False))
    rest = apply(plan, "to_float32", apply(plan, "modulo", ids, np.array(7)))
    value = apply(plan, "Where", apply(plan, "Less", rest, 3.0), plan.dots(x, x), rest)
    for name, function in FUNCTIONS.items():
        for dtypes in ((FLOAT,), (FLOAT, FLOAT)):
            if function.signatures.get(dtypes, INT64) == FLOAT:
                value = plan.elementwise(
                    name,
                    [value, plan.constant(np.broadcast_to(np.float32(2), (1, 8)))][: len(dtypes)],
                    FLOAT,
                    exact=True,
                )
    plan.add_output("functions", plan.elementwise("to_int64", [value], INT64, exact=False))
    return plan


def test_kernels_compile():
    inputs = {"x": np.ones((1, 8, 16), FLOAT), "ids": np.ones((1, 8), INT64)}
    with noting_launches() as launches:
        for padded_rows in (16, FEWEST_ROWS_FOR_LARGE_TILES):
            run_on_gpu(plan_with_every_kernel(), inputs, padded_rows)
        numbers, values = torch.zeros(8, dtype=torch.int64), torch.zeros(8, 4)
        take_rows(gpu(), numbers, values, numbers, values)()
    names = {name for _, name, _ in launches}
    assert names == {"linear", "interact", "elementwise", "reduce", "take_rows"}
    assert max(len(arguments.get("EPILOGUE", ())) for *_, arguments in launches) > 15
    for _, name, _, ptx in compile_launches(launches):
        assert not re.search(r"cvt\.r[mp]i\.ftz", ptx), "Floor or Ceil reads a tiny value as 0"
        if name == "linear":
            assert ".tf32.tf32" in ptx, "it does not use tensor cores"
        if name == "interact":
            assert "ld.global.v4" in ptx, "it does not read vectors 16 bytes at a time"
