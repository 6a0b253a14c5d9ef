"""Small graphs for the compiler's tests, and their outputs from both executors."""

import numpy as np
from onnx import helper

from serving.compiler.lowering import lower
from serving.compiler.program import Program
from serving.compiler.targets import host_targets
from serving.convert.graph import IR_VERSION, OPSET
from serving.scoring.onnx_cpu import CPU_PROVIDER, open_session

TARGETS = {target.name: target for target in host_targets()}


def model_of(graph, inputs, outputs, opset=OPSET):
    """Finish a `Builder`'s graph. `inputs` are arrays by name, whose first axis is left open."""
    declared = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(array.dtype), ["rows", *array.shape[1:]]
        )
        for name, array in inputs.items()
    ]
    results = list(map(helper.make_empty_tensor_value_info, outputs))
    return helper.make_model(
        helper.make_graph(graph.nodes, "test", declared, results, graph.constants),
        opset_imports=[helper.make_opsetid("", opset)],
        ir_version=IR_VERSION,
    )


def compiled(model, target=None, threads=1):
    return Program(lower(model, TARGETS[target] if target else host_targets()[0]), threads)


def reference(model, inputs):
    session = open_session(model.SerializeToString(), 1, [CPU_PROVIDER])
    names = [value.name for value in session.get_outputs()]
    return dict(zip(names, session.run(names, inputs), strict=True))


def assert_same_outputs(outputs, expected):
    """Floats must agree to within rounding, as must the places of NaN and of each infinity."""
    assert outputs.keys() == expected.keys()
    for name, wanted in expected.items():
        assert (outputs[name].dtype, outputs[name].shape) == (wanted.dtype, wanted.shape), name
        if wanted.dtype.kind == "f":
            scale = np.abs(wanted[np.abs(wanted) < 1e30]).max(initial=1)
            np.testing.assert_allclose(outputs[name], wanted, 1e-5, 3e-5 * scale, err_msg=name)
        else:
            np.testing.assert_array_equal(outputs[name], wanted, err_msg=name)
