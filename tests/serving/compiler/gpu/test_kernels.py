"""Each kernel for a GPU against its NumPy twin, and what is fused."""

import numpy as np
import pytest

from loadtests.fixtures.models import random_weights
from serving.compiler.gpu.launches import FEWEST_ROWS_FOR_LARGE_TILES
from serving.compiler.gpu.operations import FusedPlan
from serving.compiler.lowering import lower
from serving.compiler.operators.elementwise import FUNCTIONS, apply
from serving.compiler.plan import Plan
from serving.compiler.targets import GPU
from serving.compiler.values import BOOL, DTYPES, FLOAT, INT64
from serving.convert.graph import build_graph
from tests.support.gpu_programs import run_on_gpu

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter is NumPy.


def cast(x, dtype):
    if x.dtype.kind == "f" and dtype.kind == "i":
        lowest = np.iinfo(dtype).min
        return np.where(np.abs(x) < -float(lowest), x.astype(dtype), lowest)
    return x.astype(dtype)


TWINS = {
    "copy": np.copy,
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Abs": np.abs,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Sqrt": np.sqrt,
    "Reciprocal": np.reciprocal,
    "Exp": np.exp,
    "Log": np.log,
    "Equal": np.equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "IsNaN": np.isnan,
    "Not": np.logical_not,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Where": np.where,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Tanh": np.tanh,
    "PRelu": lambda x, slope: np.where(x < 0, x * slope, x),
    "scale_and_shift": lambda x, scale, shift: (x.astype(float) * scale + shift).astype(FLOAT),
    "maximum": lambda x, y: np.where((x < y) | (y != y), y, x),
    "minimum": lambda x, y: np.where((x > y) | (y != y), y, x),
    "square": np.square,
    "cube": lambda x: x * x * x,
    "divide": np.divide,
    "divide_by_constant": np.divide,
    "quotient": lambda x, y: (x - np.fmod(x, y)) // y,
    "modulo": np.mod,
} | {f"to_{dtype}": lambda x, dtype=dtype: cast(x, dtype) for dtype in DTYPES}
FLOATS = (0.0, -0.0, 1e-40, 0.1, -0.3, 1.0, 2.5, -7.0, 60.0, 3e9, -1e19, np.inf, -np.inf, np.nan)
rng = np.random.default_rng(0)


def values_of(dtype):
    if dtype.kind == "i":
        limits = np.iinfo(dtype)
        return np.array([0, 1, -1, 7, -7, 1000, (1 << 24) + 1, limits.max, limits.min], dtype)
    return np.array([False, True] if dtype == BOOL else FLOATS, dtype)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def result_of(build, *arrays, padded_rows=None):
    """Run the steps that `build` adds to a plan, given a value for each array."""
    plan, inputs = Plan(GPU, 1), {str(number): array for number, array in enumerate(arrays)}
    values = [plan.add_input(name, a.dtype, (1, *a.shape[1:])) for name, a in inputs.items()]
    plan.add_output("result", build(plan, *values))
    return run_on_gpu(plan, inputs, padded_rows)["result"]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_matches_its_twin_for_every_type(name):
    function = FUNCTIONS[name]
    for dtypes, result_dtype in function.signatures.items():
        choices = [values_of(dtype) for dtype in dtypes]
        if name in ("quotient", "modulo"):
            choices[1] = choices[1][choices[1] > 0]
        operands = [grid.reshape(len(grid), -1) for grid in np.meshgrid(*choices, indexing="ij")]
        result = result_of(lambda plan, *values: apply(plan, name, *values), *operands)
        expected = TWINS[name](*operands)
        assert result.dtype == expected.dtype == result_dtype
        if not function.exact:
            np.testing.assert_allclose(result, expected, 1e-5, 1e-30)
            continue
        np.testing.assert_array_equal(result, expected, f"for {dtypes}")
        is_zero = expected == 0
        np.testing.assert_array_equal(np.signbit(result[is_zero]), np.signbit(expected[is_zero]))


def test_any_byte_but_zero_is_true():
    x = np.uint8([[0, 1, 2, 255]]).view(BOOL)
    both = result_of(lambda plan, x, y: apply(plan, "And", x, y), x, np.ones((1, 4), BOOL))
    assert both.view(np.uint8).tolist() == [[0, 1, 1, 1]]


@pytest.mark.parametrize(
    ("rows", "height", "inputs", "columns", "padded_rows"),
    [
        (1, 1, 1, 1, 16),
        (17, 1, 13, 70, 32),
        (5, 3, 200, 33, 8),
        (130, 1, 67, 65, FEWEST_ROWS_FOR_LARGE_TILES),
    ],
)
def test_a_layer_and_its_epilogue(rows, height, inputs, columns, padded_rows):
    x, weight, bias = normal(rows, height, 2 + inputs), normal(inputs, columns), normal(columns)
    x[:, :, :2] = x[1:2, :, -1] = np.nan  # One is next to the inputs, and one spoils its own row.

    def layer(plan, x):
        product = plan.linear(x.moved(x.slots[..., 2:]), weight, bias)
        return apply(plan, "Mul", apply(plan, "maximum", product, 0.0), 0.5)

    expected = np.maximum(x[..., 2:].astype(float) @ weight + bias, 0) / 2
    result = result_of(layer, x, padded_rows=padded_rows)
    np.testing.assert_allclose(result, expected, 1e-5, 3e-6 * inputs**0.5)  # Plain TF32 would fail.


@pytest.mark.parametrize(("length", "skipped"), [(16, 0), (16, 1), (6, 0), (130, 2)])
def test_an_interaction_among_vectors_of_two_buffers(length, skipped):
    bottom, pooled = normal(5, length), normal(5, skipped + 3 * length)
    left, right = np.triu_indices(4, 1)

    def interaction(plan, bottom, pooled):
        vectors = np.append(bottom.slots, pooled.slots[:, skipped:]).reshape(1, 4, length)
        products = plan.dots(bottom.moved(vectors[:, left]), bottom.moved(vectors[:, right]))
        return bottom.moved(np.append(bottom.slots, products.slots)[None])

    vectors = np.hstack([bottom, pooled[:, skipped:]]).reshape(5, 4, length).astype(float)
    expected = np.hstack([bottom, (vectors[:, left] * vectors[:, right]).sum(axis=2)])
    np.testing.assert_allclose(result_of(interaction, bottom, pooled), expected, 1e-5, 1e-5)


@pytest.mark.parametrize(
    ("function", "twin", "dtype"),
    [("Add", np.sum, FLOAT), ("Add", np.sum, INT64), ("maximum", np.max, FLOAT)],
)
@pytest.mark.parametrize("shape", [(1, 150, 1), (3, 5, 7)])
def test_a_reduction(function, twin, dtype, shape):
    x = (normal(3, *shape) * 10 - 50).astype(dtype)
    result = result_of(lambda plan, x: plan.reduce(function, x.moved(x.slots[0]), exact=False), x)
    np.testing.assert_allclose(result, twin(x, axis=2).reshape(-1, shape[2]), 1e-5)


def test_outputs_that_are_an_input_or_each_other_are_all_written():
    plan, x = Plan(GPU, 1), normal(3, 4)
    value = plan.add_input("x", FLOAT, (1, 4))
    doubled = apply(plan, "Add", value, value)
    outputs = {"x": value, "a": doubled, "b": doubled, "c": apply(plan, "Neg", doubled)}
    for name, output in outputs.items():
        plan.add_output(name, output)
    results = run_on_gpu(plan, {"x": x})
    np.testing.assert_array_equal(list(results.values()), [x, 2 * x, 2 * x, -2 * x])


def test_a_dlrm_has_one_launch_for_each_layer_and_one_for_its_interaction():
    graph = build_graph(random_weights((13, 32, 16), 26, (32, 1)), 26, "none")
    kinds = [type(operation).__name__ for operation in FusedPlan(lower(graph, GPU)).operations]
    assert kinds == ["Layer", "Layer", "Interaction", "Layer", "Layer"]
