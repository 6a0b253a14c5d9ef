"""A --dense graph whose rows affect each other, or that already ends in a sigmoid."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from onnxruntime.quantization import quantize_dynamic

from embedding_backend.base.errors import InputError
from serving import Engine
from serving.convert.graph import Builder, matrix
from serving.convert.operators import dynamic_quantiser

ROWS = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)
LOGIT, PROBABILITY = (f'[dense]\noutput = "{kind}"\n' for kind in ("logit", "probability"))
TOTAL = "total = ReduceSum<keepdims=1>(embeddings, one)"
QUANTISE = "q, s, z = DynamicQuantizeLinear(total) rounded = DequantizeLinear(q, s, z)"


@pytest.fixture
def convert(tmp_path, run):
    """Convert a table under a graph, which is a model or the text of its nodes."""
    np.save(tmp_path / "item.npy", ROWS)

    def convert(model, spec, functions=""):
        if isinstance(model, str):
            model = onnx.parser.parse_model(
                '<ir_version: 8, opset_import: ["" : 15, "own" : 1, "com.microsoft" : 1]> '
                "g (float[N,3] embeddings) => (float[N,1] y) "
                "<int64[1] one = {1}, bool yes = {1}, float step = {0.004}, uint8 zero = {0}, "
                "float four = {4}, float tiny = {0.001}, float[1] unit = {1}, "
                "float[1] mean = {0}, float[1] var = {2}, "
                f"int8[3,1] bytes = {{1, 2, 3}}> {{ {TOTAL} {model} }} {functions}"
            )
        onnx.save(model, tmp_path / "own.onnx")
        return run(tmp_path / "item.npy", "--dense", tmp_path / "own.onnx", spec=spec)

    return convert


def function(body):
    return f'<domain: "own", opset_import: ["" : 15]> F (total) => (out) {{ {body} }}'


def branches(body):
    first, second = (f"{name} () => (float[N,1] out) {{ {body} }}" for name in "ab")
    return f"y = If<then_branch = {first}, else_branch = {second}>(yes)"


def test_quantize_dynamic_is_refused_by_name_even_if_scores_are_small(tmp_path, repo, convert):
    graph = Builder("own")
    logit = graph.op("MatMul", "embeddings", np.float32([[0.1], [0.05], [-0.1]]))
    graph.op("Sigmoid", graph.op("Add", logit, np.float32([-4])), output="score")
    onnx.save(graph.model([matrix("embeddings", 3)]), tmp_path / "float.onnx")
    quantize_dynamic(tmp_path / "float.onnx", tmp_path / "int8.onnx")
    with pytest.raises(InputError, match=r"dynamic quantisation .* --dense-dtype int8"):
        convert(onnx.load(tmp_path / "int8.onnx"), PROBABILITY)
    assert not repo.exists()


@pytest.mark.parametrize(
    ("body", "functions"),
    [
        ("y = com.microsoft.DynamicQuantizeMatMul(embeddings, bytes, step)", ""),
        (branches(f"{QUANTISE} out = Identity(rounded)"), ""),
        ("y = own.F(total)", function(f"{QUANTISE} out = Identity(rounded)")),
    ],
    ids=["fused", "subgraph", "function"],
)
def test_dynamic_quantisation_is_found_wherever_it_is(convert, body, functions):
    with pytest.raises(InputError, match="dynamic quantisation"):
        convert(body, LOGIT, functions)


def test_dynamic_quantisation_of_a_constant_is_harmless(repo, convert):
    convert(f"{QUANTISE.replace('total', 'unit')} y = Mul(total, rounded)", LOGIT)
    scores = Engine.load(repo / "m").predict(None, [[0]])
    assert_allclose(scores, [[1 / (1 + np.exp(-ROWS[0].sum()))]], atol=1e-6)


@pytest.mark.parametrize(
    ("name", "operator"),
    [("quantised_dynamic", "DynamicQuantizeLinear"), ("quantised_tables", None), ("fp16", None)],
)
def test_real_exports(reference_data, name, operator):
    assert (
        dynamic_quantiser(onnx.load(reference_data / "exports" / name / "model.onnx")) == operator
    )


SMALL = "low = Sub(mixed, four) y = Sigmoid(low)"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (  # It moves scores near 2% by less than 1e-4.
            f"m = ReduceMean(total) t = Mul(m, tiny) mixed = Add(total, t) {SMALL}",
            "alone and in a batch.*across the batch's rows",
        ),
        (  # Only an outlying row moves the others.
            f"m = ReduceMax(total) scale = Max(m, four) mixed = Div(total, scale) {SMALL}",
            "alone and in a batch.*across the batch's rows",
        ),
        (
            "mixed, m, v = BatchNormalization<training_mode=1>(total, unit, unit, mean, var) "
            + SMALL,
            "alone and in a batch.*evaluation mode",
        ),
        (f"r = RandomUniformLike(total) mixed = Add(total, r) {SMALL}", "on each run"),
    ],
    ids=["slight", "outlier", "training", "random"],
)
def test_rows_that_affect_each_other_are_refused_with_the_cause(convert, body, cause):
    with pytest.raises(InputError, match=cause):
        convert(body, PROBABILITY)


@pytest.mark.parametrize(
    ("body", "functions", "error"),
    [
        ("h = Cast<to=10>(total) p = Sigmoid(h) y = Cast<to=1>(p)", "", 2e-3),
        (
            "p = Sigmoid(total) q = QuantizeLinear(p, step, zero) "
            "y = DequantizeLinear(q, step, zero)",
            "",
            4e-3,
        ),
        ("p = Sigmoid(total) y = Clip(p, tiny)", "", 1e-3),
        (
            "o = Sub(total, total) both = Concat<axis=1>(o, total) p = Softmax(both) "
            "y = Gather<axis=1>(p, one)",
            "",
            1e-6,
        ),
        (branches("out = Sigmoid(total)"), "", 1e-6),
        ("y = own.F(total)", function("out = Sigmoid(total)"), 1e-6),
    ],
    ids=["float16", "quantised", "clipped", "softmax", "subgraph", "function"],
)
def test_a_sigmoid_is_never_applied_twice(repo, convert, body, functions, error):
    with pytest.raises(InputError, match='its output is "probability", not "logit"'):
        convert(body, LOGIT, functions)
    convert(body, PROBABILITY, functions)
    scores = Engine.load(repo / "m").predict(None, np.arange(40)[:, None])
    assert_allclose(scores[:, 0], 1 / (1 + np.exp(-ROWS.sum(axis=1))), atol=error, rtol=0)


def test_a_logit_that_looks_like_a_probability_gets_a_warning(convert):
    written_out = "n = Neg(total) e = Exp(n) d = Add(e, unit) y = Reciprocal(d)"
    assert "from 0 to 1 even for extreme rows" in convert(written_out, LOGIT)
    assert "warning" not in convert("y = Identity(total)", LOGIT)
