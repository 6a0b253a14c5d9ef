"""A bad index or integer divisor is refused on a GPU, whose own kernels would accept it."""

import numpy as np
import onnx
import pytest
from onnx import parser

from embedding_backend import InputError
from loadtests.fixtures.models import random_weights
from serving import Engine
from serving.convert.graph import Builder, build_graph, matrix
from serving.convert.own_graph import OwnGraph
from serving.convert.pipeline import convert
from serving.convert.source import Source
from serving.scoring.named_graphs import Graph, GraphFailure
from serving.scoring.onnx_cpu import CPU_PROVIDER, open_session
from serving.scoring.value_checks import with_value_checks
from tests.support.batches import checked
from tests.support.devices import HAS_PROVIDER, ON_GPU, engine_on, gpu
from tests.support.dlrm import HOURLY, Dlrm, hourly_graph
from tests.support.ranker import Ranker

OUR_CAUSE = "a Gather or a Scatter, since an index is out of range"
OUR_CAUSE_FOR_ZERO = "a Div or a Mod, since an integer is divided by zero"
INTEGERS = "int64[n] x, int64[n] i"
# Each takes `x` [2, 3] and `i` [2, 1]. The number is the size that `i` must stay within.
NODES = {
    "y = Gather(x, i)": 2,
    "y = Gather<axis = -1>(x, i)": 3,
    "j = Cast<to = 6>(i) y = GatherElements<axis = 1>(x, j)": 3,
    "y = GatherND(x, i)": 2,
    "y = GatherND<batch_dims = 1>(x, i)": 3,
    "z = Sub(i, i) j = Concat<axis = 1>(z, i) y = GatherND(x, j)": 3,
    "u = Cast<to = 1>(i) y = ScatterElements<axis = 1>(x, i, u)": 3,
    "y = ScatterND(x, i, x)": 2,
    "j = ReduceSum<keepdims = 0>(i) y = Gather(x, j)": 2,
    """s = ReduceSum<keepdims = 0>(x) yes = Cast<to = 9>(s) y = If(yes) <
        then_branch = a () => (float[n, 1, 3] p) { p = Gather(x, i) },
        else_branch = b () => (float[n, 3] q) { q = Identity(x) } >""": 2,
}


def graph_of(nodes, inputs="float[n, m] x, int64[n, 1] i", opset=17):
    text = f'<ir_version: 8, opset_import: ["" : {opset}]> g ({inputs}) => (y) {{ {nodes} }}'
    return parser.parse_model(text)


def on_cpu(model):
    return Graph(open_session(model.SerializeToString(), 1, [CPU_PROVIDER]))


def with_checks(model):
    """Load a graph with its checks: in the CUDA provider, where there is one."""
    edited = with_value_checks(onnx.load_from_string(model.SerializeToString()), fixed_sizes=False)
    if not (ON_GPU and HAS_PROVIDER):
        return on_cpu(edited)
    from serving.scoring.onnx_cuda import cuda_session

    return Graph(cuda_session(edited.SerializeToString(), gpu(), "synchronised"))


@pytest.mark.parametrize(("nodes", "size"), NODES.items(), ids=range(len(NODES)))
def test_the_check_refuses_what_the_cpu_does_and_changes_nothing_else(nodes, size):
    model, x = graph_of(nodes), np.arange(6, dtype=np.float32).reshape(2, 3)
    graph, reference = with_checks(model), on_cpu(model)
    for good in (size - 1, 1 - size):
        values = {"x": x, "i": np.array([[0], [good]])}
        np.testing.assert_array_equal(graph.run(values)["y"], reference.run(values)["y"])
    for bad in (size, -size - 1, 1 << 30):
        with pytest.raises(GraphFailure, match=OUR_CAUSE):
            graph.run({"x": x, "i": np.array([[0], [bad]])})


@pytest.mark.parametrize("opset", [9, 13, 21])
def test_the_lowest_index_and_no_index_at_all_are_good(opset):
    graph = with_checks(graph_of("y = Gather(x, i)", "float[n] x, int64[m] i", opset))
    for indices in ([-2], []):
        outputs = graph.run({"x": np.float32([5, 6]), "i": np.array(indices, np.int64)})
        assert outputs["y"].tolist() == [5] * len(indices)


def test_a_constant_index_is_checked_only_against_a_size_that_is_open():
    third = "i = Constant<value_int = 2>() y = Gather<axis = 1>(x, i)"
    assert with_value_checks(graph_of(third, "float[n, 3] x"), fixed_sizes=False) is None
    with pytest.raises(GraphFailure, match=OUR_CAUSE):
        with_checks(graph_of(third, "float[n, m] x")).run({"x": np.ones((1, 2), np.float32)})


def test_fixed_inputs_may_still_make_a_size_that_depends_on_their_values():
    nodes = "z = NonZero(x) i = Constant<value_int = 2>() y = Gather<axis = 1>(z, i)"
    edited = with_value_checks(graph_of(nodes, "float[n, 3] x"), fixed_sizes=True)
    with pytest.raises(GraphFailure, match=OUR_CAUSE):
        on_cpu(edited).run({"x": np.float32([[1, 0, 1]])})


@pytest.mark.parametrize("op", ["Div", "Mod", "Mod<fmod = 1>"])
@pytest.mark.parametrize("dtype", ["int32", "int64", "uint8", "uint64"])
def test_an_integer_divisor_of_zero_is_refused_and_no_other_is_changed(op, dtype):
    model, limits = graph_of(f"y = {op}(x, d)", f"{dtype}[n] x, {dtype}[m] d"), np.iinfo(dtype)
    graph, x = with_checks(model), np.array([limits.max, limits.min, 7, 100], dtype)
    good = {"x": x, "d": np.array([limits.max, limits.min or 1, 1, 3], dtype)}
    np.testing.assert_array_equal(graph.run(good)["y"], on_cpu(model).run(good)["y"], strict=True)
    for bad in ([0], [1, 2, 0, 3]):
        with pytest.raises(GraphFailure, match=OUR_CAUSE_FOR_ZERO):
            graph.run({"x": x, "d": np.array(bad, dtype)})


def test_a_division_in_a_branch_is_checked_by_its_own_type_and_only_when_it_runs():
    nodes = """y = If(whole) <
        then_branch = a () => (p) { t = Div(i, i) p = Cast<to = 1>(t) },
        else_branch = b () => (q) { f = Cast<to = 1>(i) t = Div(f, f) q = Identity(t) } >"""
    graph, i = with_checks(graph_of(nodes, "bool whole, int64[n] i")), np.array([2, 0])
    np.testing.assert_array_equal(graph.run({"whole": np.array(False), "i": i})["y"], [1, np.nan])
    with pytest.raises(GraphFailure, match=OUR_CAUSE_FOR_ZERO):
        graph.run({"whole": np.array(True), "i": i})


@pytest.mark.parametrize("nodes", ["y = Div(x, x)", "d = Constant<value_int = 7>() y = Mod(i, d)"])
def test_a_float_or_constant_divisor_needs_no_check(nodes):
    assert with_value_checks(graph_of(nodes), fixed_sizes=False) is None


def in_a_function_of_another_opset(op):
    return parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17, "own" : 1]>
        g (int64[n] x, int64[n] i) => (y) {{ y = own.f(x, i) }}
        <domain: "own", opset_import: ["" : 13]> f (a, b) => (c) {{ c = {op}(a, b) }}""")


def out_of_order(op):
    return graph_of(f"y = {op}(a, b) a = Identity(x) b = Identity(i)", INTEGERS)


def in_the_standard_domain_by_name(op):
    model = graph_of(f"y = {op}(x, i)", INTEGERS)
    model.graph.node[0].domain = "ai.onnx"
    return model


def after_a_domain_that_is_not_imported(op):
    encoder = "ai.onnx.ml.LabelEncoder<keys_int64s = [6, 7], values_int64s = [6, 7]>"
    return graph_of(f"a = {encoder}(x) y = {op}(a, i)", INTEGERS)


@pytest.mark.parametrize("fixed_sizes", [True, False])
@pytest.mark.parametrize(
    ("op", "bad", "cause"), [("Div", 0, OUR_CAUSE_FOR_ZERO), ("Gather", 2, OUR_CAUSE)]
)
@pytest.mark.parametrize(
    "written",
    [
        in_a_function_of_another_opset,
        out_of_order,
        in_the_standard_domain_by_name,
        after_a_domain_that_is_not_imported,
    ],
)
def test_a_graph_that_only_the_runtime_accepts_is_checked(written, op, bad, cause, fixed_sizes):
    graph = on_cpu(with_value_checks(written(op), fixed_sizes=fixed_sizes))
    good = {"x": np.array([6, 7]), "i": np.array([1, -1])}
    assert graph.run(good)["y"].tolist() == on_cpu(written(op)).run(good)["y"].tolist()
    with pytest.raises(GraphFailure, match=cause):
        graph.run(good | {"i": np.array([1, bad])})


def test_a_dlrm_needs_no_check():
    graph = build_graph(random_weights((3, 8), 4, (1,)), 4, "log1p")
    assert with_value_checks(graph, fixed_sizes=True) is None


def publish_own(graph, repository):
    dlrm = Dlrm()
    source = Source("own", dlrm.source().tables).with_graph(graph)
    return convert(source, dlrm.spec, repository, "own").folder


def scores_beside_a_failure(engine, folder, good, bad, cause):
    """Check that `bad` fails in its second row as on a CPU. Returns the scores of `good`."""
    ids = Dlrm().request(np.random.default_rng(0), 3)[1]
    with pytest.raises(InputError, match="row 1 has no score") as on_the_cpu:
        Engine.load(folder).predict(bad, ids)
    batch = engine.scorer.score([checked(engine, dense, ids) for dense in (bad, good)])
    assert str(batch.results[0]) == str(on_the_cpu.value)
    with pytest.raises(GraphFailure, match=cause):  # It was not the provider that refused.
        Graph(engine.scorer.executor._session).run(
            {"dense": bad, "embeddings": np.zeros((3, 32), np.float32)}
        )
    return batch.results[1][:, 0]


@pytest.mark.parametrize("mode", ["synchronised", "graph"])
def test_a_packed_request_fails_alone_with_the_cpus_message(tmp_path, caplog, mode):
    folder = publish_own(hourly_graph(), tmp_path)
    engine = engine_on("gpu", folder, "100%", dense_mode=mode)
    assert ("runs synchronised" in caplog.text) == (mode == "graph")
    good, bad = (np.float32([[1, 0, 0], [hour, 0, 0], [2, 0, 0]]) for hour in (23, 24))
    scores = scores_beside_a_failure(engine, folder, good, bad, OUR_CAUSE)
    np.testing.assert_array_equal(scores, HOURLY[[1, 23, 2]])


def test_a_packed_request_that_divides_by_zero_fails_alone_with_the_cpus_message(tmp_path):
    graph = Builder("own")
    first = graph.op("Gather", "dense", np.array([0]), axis=1)
    divisor = graph.op("Sub", np.array(1000), graph.op("Cast", first, to=onnx.TensorProto.INT64))
    rest = graph.op("Mod", np.array(1), divisor)
    graph.op("Cast", rest, to=onnx.TensorProto.FLOAT, output="score")
    own = OwnGraph(graph.model([matrix("dense", 3), matrix("embeddings", 32)]), "g", "probability")
    folder = publish_own(own, tmp_path)
    engine = engine_on("gpu", folder, "100%")
    good, bad = (np.float32([[2, 0, 0], [n, 0, 0], [3, 0, 0]]) for n in (999, 1000))
    scores = scores_beside_a_failure(engine, folder, good, bad, OUR_CAUSE_FOR_ZERO)
    assert scores.tolist() == [1, 0, 1]


def test_a_named_request_is_refused_with_its_input_and_row(tmp_path):
    ranker = Ranker(tmp_path)
    engine, request = engine_on("gpu", ranker.version, "100%"), ranker.request(2)
    request["hour"][1] = 24
    with pytest.raises(InputError, match=f"hour: row 1 has no score.*{OUR_CAUSE}"):
        engine.infer(request)
