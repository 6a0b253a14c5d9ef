"""An index that is out of range is refused on a GPU, whose own kernels would accept it."""

import numpy as np
import onnx
import pytest
from onnx import parser

from embedding_backend import InputError
from loadtests.fixtures.models import random_weights
from serving import Engine
from serving.convert.graph import build_graph
from serving.convert.pipeline import convert
from serving.convert.source import Source
from serving.scoring.index_checks import with_index_checks
from serving.scoring.named_graphs import Graph, GraphFailure
from serving.scoring.onnx_cpu import CPU_PROVIDER, open_session
from tests.support.batches import checked
from tests.support.devices import HAS_PROVIDER, ON_GPU, engine_on, gpu
from tests.support.dlrm import HOURLY, Dlrm, hourly_graph
from tests.support.ranker import Ranker

OUR_CAUSE = "a Gather or a Scatter, since an index is out of range"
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
    edited = with_index_checks(onnx.load_from_string(model.SerializeToString()), fixed_sizes=False)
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
    assert with_index_checks(graph_of(third, "float[n, 3] x"), fixed_sizes=False) is None
    with pytest.raises(GraphFailure, match=OUR_CAUSE):
        with_checks(graph_of(third, "float[n, m] x")).run({"x": np.ones((1, 2), np.float32)})


def test_fixed_inputs_may_still_make_a_size_that_depends_on_their_values():
    nodes = "z = NonZero(x) i = Constant<value_int = 2>() y = Gather<axis = 1>(z, i)"
    edited = with_index_checks(graph_of(nodes, "float[n, 3] x"), fixed_sizes=True)
    with pytest.raises(GraphFailure, match=OUR_CAUSE):
        on_cpu(edited).run({"x": np.float32([[1, 0, 1]])})


def test_a_dlrm_needs_no_check():
    graph = build_graph(random_weights((3, 8), 4, (1,)), 4, "log1p")
    assert with_index_checks(graph, fixed_sizes=True) is None


@pytest.mark.parametrize("mode", ["synchronised", "graph"])
def test_a_packed_request_fails_alone_with_the_cpus_message(tmp_path, caplog, mode):
    dlrm = Dlrm()
    source = Source("own", dlrm.source().tables).with_graph(hourly_graph())
    folder = convert(source, dlrm.spec, tmp_path, "hourly").folder
    engine = engine_on("gpu", folder, "100%", dense_mode=mode)
    assert ("runs synchronised" in caplog.text) == (mode == "graph")
    ids = dlrm.request(np.random.default_rng(0), 3)[1]
    good, bad = (np.float32([[1, 0, 0], [hour, 0, 0], [2, 0, 0]]) for hour in (23, 24))
    with pytest.raises(InputError, match="row 1 has no score") as on_the_cpu:
        Engine.load(folder).predict(bad, ids)
    batch = engine.scorer.score([checked(engine, dense, ids) for dense in (bad, good)])
    assert str(batch.results[0]) == str(on_the_cpu.value)
    np.testing.assert_array_equal(batch.results[1][:, 0], HOURLY[[1, 23, 2]])
    with pytest.raises(GraphFailure, match=OUR_CAUSE):  # It was not the provider that refused.
        Graph(engine.scorer.executor._session).run(
            {"dense": bad, "embeddings": np.zeros((3, 32), np.float32)}
        )


def test_a_named_request_is_refused_with_its_input_and_row(tmp_path):
    ranker = Ranker(tmp_path)
    engine, request = engine_on("gpu", ranker.version, "100%"), ranker.request(2)
    request["hour"][1] = 24
    with pytest.raises(InputError, match=f"hour: row 1 has no score.*{OUR_CAUSE}"):
        engine.infer(request)
