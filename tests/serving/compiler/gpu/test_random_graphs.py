"""Graphs that are compiled for a GPU, against ONNX Runtime on the CPU."""

import os

import pytest

from serving.compiler.lowering import lower
from serving.compiler.targets import GPU
from tests.support.compiled import assert_same_outputs, model_of, reference
from tests.support.gpu_programs import run_on_gpu
from tests.support.random_graphs import RandomGraph

GRAPHS = int(os.environ.get("CTRSERVE_TEST_RANDOM_GRAPHS", "8"))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter is NumPy.
@pytest.mark.parametrize("seed", range(GRAPHS))
def test_a_random_graph_gives_the_outputs_of_onnx_runtime(seed):
    graph = RandomGraph(seed)
    model = model_of(graph.builder, graph.inputs(1, awkward=False), graph.outputs)
    inputs, once = graph.inputs(3, awkward=False), [[], ["x"], [], ["ids"]][seed % 4]
    repeated = inputs | {name: inputs[name][[0, 0, 0]] for name in once}
    outputs = run_on_gpu(lower(model, GPU), inputs, once=once)
    assert_same_outputs(outputs, reference(model, repeated))
