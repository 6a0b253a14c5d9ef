"""A small named model with a history of any length, a checked index and two outputs."""

import numpy as np
import onnx
from onnx import numpy_helper, parser

from serving.convert.named.pipeline import convert_graph, read_graph_source
from serving.scoring.onnx_cpu import CPU_PROVIDER, open_session
from tests.support.shared_calls import sharing

# `hour` indexes a constant that is no table, so the graph itself fails on one that is too large.
GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
ranker (int64[b] user, int32[b, l] history, int64[b, 1] hour, float[b, 2] price)
    => (float[b] click, float[b, 4] delta) {
    one = Constant<value_ints = [1]>()
    users = Gather(user_table, user)
    items = Gather(item_table, history)
    interest = ReduceSum<keepdims = 0>(items, one)
    delta = Mul(users, interest)
    hourly = GatherElements(hours, hour)
    terms = Concat<axis = 1>(delta, hourly, price)
    logit = ReduceSum<keepdims = 0>(terms, one)
    click = Sigmoid(logit)
}
"""
ROWS = {"user_table": 300, "item_table": 200}
SHARED = ("history", "hour")


class Ranker:
    """The model's file in `folder`, converted as repo/ranker."""

    def __init__(self, folder, shared=(), **options):
        rng = np.random.default_rng(0)
        shapes = {name: (rows, 4) for name, rows in ROWS.items()} | {"hours": (24, 1)}
        self.weights = {
            n: rng.normal(0, 0.3, shape).astype(np.float32) for n, shape in shapes.items()
        }
        model = parser.parse_model(GRAPH)
        model.graph.initializer.extend(
            numpy_helper.from_array(a, n) for n, a in self.weights.items()
        )
        onnx.save(model, path := folder / "ranker.onnx")
        self._session = open_session(path, 1, [CPU_PROVIDER])
        spec = sharing(*shared)
        source = read_graph_source(path, spec)
        self.version = convert_graph(source, spec, folder / "repo", "ranker", **options).folder

    def request(self, rows, length=3, seed=0):
        rng = np.random.default_rng([seed, rows, length])
        return {
            "user": rng.integers(-300, 300, rows),
            "history": rng.integers(-200, 200, (rows, length), np.int32),
            "hour": rng.integers(24, size=(rows, 1)),
            "price": rng.random((rows, 2), np.float32),
        }

    def shared_call(self, rows, length=3, seed=0):
        request = self.request(rows, length, seed)
        return request | {name: request[name][:1] for name in SHARED}

    def check(self, outputs, request):
        """Compare outputs with ONNX Runtime's for the source graph, on every row."""
        rows = max(map(len, request.values()))
        request = {name: np.repeat(a, rows // len(a), axis=0) for name, a in request.items()}
        assert list(outputs) == ["click", "delta"]
        for output, expected in zip(
            outputs.values(), self._session.run(None, request), strict=True
        ):
            assert (output.shape, output.dtype) == (expected.shape, expected.dtype)
            np.testing.assert_allclose(output, expected, atol=1e-5)
