"""Kernels against NumPy, at sizes and values that random graphs seldom reach."""

import threading

import numpy as np
import pytest

from serving.compiler import program as program_module
from serving.compiler.kernels.dots import Dots
from serving.compiler.lowering import lower
from serving.compiler.program import ShapeMismatch
from serving.convert.graph import Builder
from tests.support.compiled import TARGETS, compiled, model_of

every_target = pytest.mark.parametrize("target", TARGETS)
rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def one_node(kind, x, *constants, target=None, threads=1):
    graph = Builder()
    graph.op(kind, "x", *constants, output="y")
    return compiled(model_of(graph, {"x": x}, ["y"]), target, threads)


@every_target
@pytest.mark.parametrize(
    ("kind", "exact"),
    [
        ("Exp", np.exp),
        ("Log", np.log),
        ("Tanh", np.tanh),
        ("Sigmoid", lambda x: 1 / (1 + np.exp(-x))),
    ],
)
def test_functions_are_accurate_over_every_magnitude(target, kind, exact):
    any_bits = np.arange(0, 1 << 32, 1 << 14).astype(np.uint32).view(np.float32)
    x = np.concatenate([any_bits, np.linspace(-110, 90, 1 << 16, dtype=np.float32)]).reshape(-1, 64)
    with np.errstate(all="ignore"):
        expected = exact(x.astype(np.float64)).astype(np.float32)
    smallest = np.finfo(np.float32).tiny
    np.testing.assert_allclose(
        one_node(kind, x, target=target).run({"x": x})["y"], expected, 6e-7, smallest
    )


def test_a_bias_of_minus_zero_gives_the_same_sign_both_ways():
    x = np.concatenate([normal(9, 70), np.zeros((1, 70), np.float32)])
    program = one_node("Gemm", x, np.ones((70, 256), np.float32), np.full(256, -0.0, np.float32))
    for rows in (x, x[-1:]):
        assert not np.signbit(program.run({"x": rows})["y"][-1]).any()


@every_target
@pytest.mark.parametrize(
    ("inputs", "columns"), [(1, 129), (64, 128), (65, 200), (257, 17), (700, 300)]
)
def test_a_linear_layer_gives_the_same_bits_every_way(target, inputs, columns):
    weight, full = normal(inputs, columns), normal(6, inputs)
    zeros_anywhere = np.where(rng.random(full.shape) < 0.1, full, np.float32(0))
    zeros_in_common = np.where(rng.random(inputs) < 0.4, full, np.float32(0))
    rows = np.concatenate([full, zeros_anywhere, zeros_in_common, np.zeros_like(full), full[:5]])
    rows[13, -1] = np.nan
    program = one_node("MatMul", full, weight, target=target)
    alone = np.concatenate([program.run({"x": row[None]})["y"] for row in rows])
    np.testing.assert_allclose(alone, rows.astype(np.float64) @ weight, atol=1e-5 * inputs**0.5)
    # A tile's first rows choose its way: by block with no lists, by row, or by block with lists.
    for first in (full, zeros_anywhere, zeros_in_common):
        outputs = program.run({"x": np.concatenate([first, rows])})["y"]
        np.testing.assert_array_equal(outputs[len(first) :], alone)


def test_only_the_products_that_are_read_are_computed():
    graph, (first, second) = Builder(), np.triu_indices(27, 1)
    output = graph.products("x", "x", 16, 27, 27, first * 27 + second)
    plan = lower(model_of(graph, {"x": normal(1, 27 * 16)}, [output]), next(iter(TARGETS.values())))
    assert [len(step.left) for step in plan.steps if isinstance(step, Dots)] == [351]


def test_any_number_of_threads_and_callers_gives_the_same_bits(monkeypatch):
    monkeypatch.setattr(program_module, "_WORK_FOR_A_THREAD", 1)
    weight, batches = normal(50, 140), [normal(rows, 50) for rows in (1, 2, 7, 100, 1001)]
    alone, shared = (one_node("MatMul", batches[0], weight, threads=n) for n in (1, 3))
    results = {}

    def score(x):
        results[len(x)] = [shared.run({"x": x})["y"] for _ in range(20)]

    callers = [threading.Thread(target=score, args=(x,)) for x in batches]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join()
    for x in batches:
        np.testing.assert_array_equal(results[len(x)], [alone.run({"x": x})["y"]] * 20)


def test_an_array_of_any_layout_is_read_rightly():
    x = rng.integers(100, size=(6, 8))
    program, unaligned = one_node("Neg", x), np.frombuffer(b"0" + x.tobytes(), np.int64, offset=1)
    for given in (
        np.asfortranarray(x),
        x.repeat(2, 1)[:, ::2],
        x.astype("q"),
        unaligned.reshape(6, 8),
        x.view(np.ma.MaskedArray),
    ):
        np.testing.assert_array_equal(program.run({"x": given})["y"], -x)


@pytest.mark.parametrize(
    "y",
    [
        normal(3, 4),
        normal(2, 5),
        normal(2, 4, 1),
        normal(8),
        np.zeros((2, 4)),
        normal(2, 4).astype(">f4"),
    ],
)
def test_an_array_of_another_shape_or_type_is_never_read(y):
    graph, x = Builder(), normal(2, 4)
    program = compiled(model_of(graph, {"x": x, "y": x}, [graph.op("Add", "x", "y")]))
    with pytest.raises(ShapeMismatch):
        program.run({"x": x, "y": y})
