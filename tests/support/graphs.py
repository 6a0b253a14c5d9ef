"""Small whole ONNX graphs, written as text, to convert and to compare with."""

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

from serving import Engine


def weights(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


TABLE = weights(50, 4)
NUMBERS = {
    **{f"i{n}": np.int64(n) for n in range(4)},
    **{f"a{n}": np.int64([n]) for n in range(4)},
    "last": np.int64([-1]),
}


def make_graph(
    nodes, inputs="int64[N] ids", outputs="float[N,4] y", *, opset=17, after="", **given
):
    """Make a model, with those constants that its text names.

    It has `item` [50, 4], the scalars i0 to i3, and the lists a0 to a3 and `last`.
    """
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : {opset}, "own" : 1, "com.microsoft" : 1, '
        f'"ai.onnx.ml" : 2]> g ({inputs}) => ({outputs}) {{ {nodes} }} {after}'
    )
    words = set(nodes.translate(str.maketrans("(),", "   ")).split())
    for name, array in ({"item": TABLE} | NUMBERS | given).items():
        if name in words:
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    return model


def source_outputs(model, request):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    names = [value.name for value in session.get_outputs()]
    return dict(zip(names, session.run(None, request), strict=True))


class Converted:
    """A graph, what its conversion printed, and an engine on the newest version."""

    def __init__(self, model, printed, folder):
        self.model, self.printed = model, " ".join(printed.split())
        self.engine = Engine.load(folder, device="cpu", cache="10%")
        self.tables = {table.name: table for table in self.engine.tables.schema.tables}
        self.batched = self.engine.named.signature.batched

    def infer(self, **request):
        return self.engine.infer(request)["y"]

    def check(self, tolerance=1e-6, **request):
        """Compare with ONNX Runtime on the whole graph."""
        request = {name: np.asarray(values) for name, values in request.items()}
        served = self.engine.infer(request)
        for name, expected in source_outputs(self.model, request).items():
            assert (served[name].shape, served[name].dtype) == (expected.shape, expected.dtype)
            np.testing.assert_allclose(served[name], expected, atol=tolerance, rtol=tolerance)

    @property
    def unknown(self):
        return sum(table["unknown"] for table in self.engine.tables.stats().values())
