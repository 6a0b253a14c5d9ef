"""The three models that are served, with their requests and their updates."""

from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from embedding_backend.base.resources import cpu_limit
from embedding_backend.store.delta_file import Changes
from loadtests.bench.workloads import DENSE, SHARED_FEATURES, TABLES, BenchModel
from loadtests.fixtures.models import random_weights
from loadtests.fixtures.traces import zipf_rows
from serving.convert.named.pipeline import convert_graph, read_graph_source
from serving.convert.spec import InputSettings, Spec
from serving.convert.weights import DenseWeights
from serving.protocol import packed
from serving.protocol.named import Tensors
from serving.repository.layout import find_version
from serving.scoring.engine import Engine
from serving.updates.publish import publish

DLRM, RANKER, NAMED = "dlrm", "ranker", "named"

_RANKER = BenchModel(2000, (32, 16), (32, 1))
_ROWS, _WIDTH, _HISTORY, _HIDDEN = 2000, 16, 5, 32  # of the named model
_SHARED = ("user", "history")
_NAMED_GRAPH = f"""
<ir_version: 8, opset_import: ["" : 17]>
named (int64[B] user, int64[B, {_HISTORY}] history, float[B, {DENSE}] context)
  => (float[B, 1] click) {{
    axes = Constant<value_ints = [1]>()
    taste = Gather(users, user)
    seen = Gather(items, history)
    pooled = ReduceSum<keepdims = 0>(seen, axes)
    joined = Concat<axis = 1>(taste, pooled, context)
    linear = Gemm(joined, weight, bias)
    hidden = Relu(linear)
    logit = MatMul(hidden, head)
    click = Sigmoid(logit)
}}
"""
_OVERLAY_LIMIT = 1 << 30


class _Retrained(BenchModel):
    """A DLRM of the same shape, with other dense weights."""

    def weights(self) -> DenseWeights:
        return random_weights((DENSE, *self.bottom), TABLES, self.top, seed=1)


class Models:
    """A repository with a packed DLRM, a small DLRM that shares inputs, and a small named model."""

    def __init__(self, folder: Path, dlrm: BenchModel) -> None:
        self.repository, self.dlrm = folder / "repository", dlrm
        dlrm.publish(self.repository, DLRM)
        _RANKER.publish(self.repository, RANKER, shared=True)
        onnx.save(_named_model(), path := folder / "named.onnx")
        spec = Spec(inputs={name: InputSettings(shared=True) for name in _SHARED})
        convert_graph(read_graph_source(path, spec), spec, self.repository, NAMED)

    def reference(self, name: str) -> Engine:
        """Load a model's newest state on the CPU, with no cache and no compiled dense part."""
        return Engine.load(
            self.repository / name, "cpu", threads=cpu_limit(), dense_executor="onnxruntime"
        )

    def request(self, name: str, rows: int, seed: int) -> Tensors:
        """Make the inputs of a request.

        The ranker's is a shared call, and so is the named model's if the seed is odd.
        """
        if name == DLRM:
            return self.dlrm.requests(1, rows, seed)[0]
        if name == RANKER:
            (whole,) = _RANKER.requests(1, rows, seed)
            return {
                packed.SHARED_DENSE: whole[packed.DENSE][0],
                packed.SHARED_IDS: whole[packed.IDS][0, :SHARED_FEATURES],
                packed.IDS: whole[packed.IDS][:, SHARED_FEATURES:],
            }
        rng = np.random.default_rng(seed)
        users = 1 if seed % 2 else rows
        return {
            "user": zipf_rows(rng, _ROWS, (users,)),
            "history": zipf_rows(rng, _ROWS, (users, _HISTORY)),
            "context": rng.random((rows, DENSE), np.float32),
        }

    def add_delta(self) -> None:
        """Publish new values for every other row of two of the DLRM's tables, cached or not."""
        rng, ids = np.random.default_rng(0), np.arange(0, self.dlrm.rows, 2)
        delta = {}
        for number in (0, TABLES - 1):
            rows = rng.random((len(ids), self.dlrm.tables[number].width), np.float32)
            delta[number] = Changes(ids, rows.view(np.uint8), deleted=ids[:0])
        model = self.repository / DLRM
        publish(model, find_version(model), delta, _OVERLAY_LIMIT)

    def add_version(self) -> None:
        """Publish a version of the DLRM that has other dense weights."""
        _Retrained(self.dlrm.rows, self.dlrm.bottom, self.dlrm.top).publish(self.repository, DLRM)


def _named_model() -> onnx.ModelProto:
    model, rng = onnx.parser.parse_model(_NAMED_GRAPH), np.random.default_rng(0)
    shapes = {
        "users": (_ROWS, _WIDTH),
        "items": (_ROWS, _WIDTH),
        "weight": (2 * _WIDTH + DENSE, _HIDDEN),
        "bias": (_HIDDEN,),
        "head": (_HIDDEN, 1),
    }
    for name, shape in shapes.items():
        values = rng.normal(0, 0.25, shape).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    return model
