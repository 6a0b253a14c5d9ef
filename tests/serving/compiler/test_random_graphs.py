"""Compiled graphs against ONNX Runtime, on every vector width that this processor has."""

import os
import re
from pathlib import Path

import numpy as np
import pytest

from serving.compiler.operators import OPERATORS
from tests.support.compiled import TARGETS, assert_same_outputs, compiled, model_of, reference
from tests.support.random_graphs import RandomGraph

GRAPHS = int(os.environ.get("CTRSERVE_TEST_RANDOM_GRAPHS", "120"))
ROWS = (1, 2, 3, 5, 6, 7, 13, 50, 301)


@pytest.mark.parametrize("seed", range(GRAPHS))
def test_a_random_graph_gives_the_outputs_of_onnx_runtime(seed):
    graph = RandomGraph(seed)
    model = model_of(graph.builder, graph.inputs(1, awkward=False), graph.outputs)
    programs = [compiled(model, target) for target in TARGETS]
    assert programs
    # The second request also shows that the first one's NaNs have left no trace in the workspace.
    for awkward in (True, False):
        inputs = graph.inputs(graph.pick(ROWS), awkward)
        expected = reference(model, inputs)
        for program in programs:
            outputs = program.run(inputs)
            assert_same_outputs(outputs, expected)
            alone = program.run({name: array[-1:] for name, array in inputs.items()})
            for name, output in alone.items():
                np.testing.assert_array_equal(output, outputs[name][-len(output) :], err_msg=name)


def test_the_random_graphs_have_every_operator():
    used = {node.op_type for seed in range(GRAPHS) for node in RandomGraph(seed).builder.nodes}
    assert used == {*OPERATORS, "If"}


def test_the_manual_lists_every_operator():
    manual = (Path(__file__).parents[3] / "docs/cpu.md").read_text()
    assert set(re.findall(r"(?<=[,|] )[A-Z]\w+(?=,| \|)", manual)) >= OPERATORS.keys()
