"""The peers that ctrserve is compared with: TorchRec, and the whole model as one ONNX graph.

They are what a competent user would serve instead. Each joins its batches, and uses one thread.
"""

import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch import Tensor, nn

from embedding_backend.base.arrays import Floats, Int64s
from loadtests.bench.workloads import DENSE, MODELS, NAMES, TABLES, BenchModel
from serving.convert.graph import OPSET
from serving.convert.reference import torch_model
from serving.convert.weights import Linear

ScoreFunction = Callable[[Floats, Int64s], Floats]
_CONFIG = """\
backend: "python"
max_batch_size: 8192
input [
  {{ name: "dense" data_type: TYPE_FP32 dims: [ {dense} ] }},
  {{ name: "ids" data_type: TYPE_INT64 dims: [ {ids} ] }}
]
output [ {{ name: "score" data_type: TYPE_FP32 dims: [ 1 ] }} ]
instance_group [ {{ kind: KIND_CPU }} ]
dynamic_batching {{ }}
parameters {{ key: "bench_model" value {{ string_value: "{bench_model}" }} }}
"""
_EMPTY = """\
import numpy as np
import triton_python_backend_utils as pb_utils

SCORE = np.zeros((1, 1), np.float32)


class TritonPythonModel:
    def execute(self, requests):
        return [pb_utils.InferenceResponse([pb_utils.Tensor("score", SCORE)]) for _ in requests]
"""


def publish_peers(repository: Path, model_name: str) -> None:
    """Write the models `torchrec` and `onnx` for one of `MODELS`, and `empty`, a no-op."""
    own = f"from {__name__} import PeerBackend as TritonPythonModel\n"
    config = _CONFIG.format(dense=DENSE, ids=sum(MODELS[model_name].bags), bench_model=model_name)
    for name, source in (("torchrec", own), ("onnx", own), ("empty", _EMPTY)):
        (repository / name / "1").mkdir(parents=True)
        (repository / name / "1/model.py").write_text(source)
        (repository / name / "config.pbtxt").write_text(config)
    export_whole(MODELS[model_name], repository / "onnx/1/whole.onnx")


class PeerBackend:
    """The Triton Python model of both peers. It runs the ONNX graph if its version has one."""

    def initialize(self, args: dict[str, str]) -> None:
        import triton_python_backend_utils

        self._triton: Any = triton_python_backend_utils
        name = json.loads(args["model_config"])["parameters"]["bench_model"]["string_value"]
        graph = Path(args["model_repository"], "1/whole.onnx")
        self._score = _onnx(graph) if graph.exists() else _torchrec(MODELS[name])

    def execute(self, requests: list[Any]) -> list[Any]:
        tensors = [{t.name(): t.as_numpy() for t in request.inputs()} for request in requests]
        dense, ids = (np.concatenate([t[name] for t in tensors]) for name in ("dense", "ids"))
        parts = np.split(self._score(dense, ids), np.cumsum([len(t["ids"]) for t in tensors[:-1]]))
        return [self._triton.InferenceResponse([self._triton.Tensor("score", p)]) for p in parts]


def _rows(model: BenchModel, table: int) -> Tensor:
    return torch.from_numpy(np.concatenate([chunk.rows for chunk in model.chunks(table)]))


def _torchrec(model: BenchModel) -> ScoreFunction:
    """Build the model in TorchRec, with the same weights and rows as ours."""
    import torchrec
    from torchrec.models import dlrm

    torch.set_num_threads(1)
    configs = [
        torchrec.EmbeddingBagConfig(t.rows, t.width, t.name, feature_names=[t.name])
        for t in model.tables
    ]
    bags = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    sizes = (bags, DENSE, list(model.bottom), list(model.top))
    weights = model.weights()
    module = (
        dlrm.DLRM_DCN(*sizes, len(weights.cross), model.cross_rank)
        if weights.cross
        else dlrm.DLRM(*sizes)
    )
    layers: dict[str, Linear] = {"over_arch.model.1": weights.top[-1]}
    for stem, mlp in (
        ("dense_arch.model", weights.bottom),
        ("over_arch.model.0", weights.top[:-1]),
    ):
        layers |= {f"{stem}._mlp.{n}._linear": layer for n, layer in enumerate(mlp)}
    arrays = {
        f"{stem}.{key}": w for stem, layer in layers.items() for key, w in vars(layer).items()
    }
    for n, cross in enumerate(weights.cross):
        parts = {"V_kernels": cross.down, "W_kernels": cross.up.weight, "bias": cross.up.bias}
        arrays |= {f"inter_arch.crossnet.{key}.{n}": array for key, array in parts.items()}
    state = {key: torch.from_numpy(array) for key, array in arrays.items()}
    for n, table in enumerate(model.tables):
        key = f"sparse_arch.embedding_bag_collection.embedding_bags.{table.name}.weight"
        state[key] = _rows(model, n)
    module.load_state_dict(state, assign=True)
    module.eval()
    bag_sizes = np.array(model.bags)
    cuts = np.cumsum(model.bags)[:-1]

    @torch.inference_mode()
    def score(dense: Floats, ids: Int64s) -> Floats:
        one_hot = ids.shape[1] == TABLES
        values = (
            ids.T.ravel() if one_hot else np.concatenate(np.split(ids, cuts, axis=1), axis=None)
        )
        sparse = torchrec.KeyedJaggedTensor(
            list(NAMES),
            torch.from_numpy(values),
            lengths=torch.from_numpy(bag_sizes.repeat(len(ids))),
            length_per_key=(bag_sizes * len(ids)).tolist(),
        )
        scores: Floats = (
            module(torch.from_numpy(dense).clamp(min=0).log1p(), sparse).sigmoid().numpy()
        )
        return scores

    return score


class WholeModel(nn.Module):
    """The model with all its tables joined into one, so that its graph has a single Gather."""

    def __init__(self, model: BenchModel) -> None:
        super().__init__()
        self.rows = nn.Parameter(torch.cat([_rows(model, table) for table in range(TABLES)]))
        self.starts = torch.from_numpy(np.arange(TABLES).repeat(model.bags) * model.rows)
        self.bags = model.bags
        self.rest = torch_model(model.weights(), "none", torch.float32)

    def forward(self, dense: Tensor, ids: Tensor) -> Tensor:
        vectors = nn.functional.embedding(ids + self.starts, self.rows)
        if max(self.bags) > 1:
            vectors = torch.stack(
                [bag.sum(1) for bag in torch.split(vectors, list(self.bags), 1)], 1
            )
        return self.rest(dense.clamp(min=0).log1p(), vectors.flatten(1))


def export_whole(model: BenchModel, path: Path) -> None:
    example = tuple(map(torch.from_numpy, model.requests(1, 3)[0].values()))
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            WholeModel(model),
            example,
            str(path),
            input_names=["dense", "ids"],
            dynamic_axes={"dense": [0], "ids": [0]},
            opset_version=OPSET,
            dynamo=False,
        )


def _onnx(graph: Path) -> ScoreFunction:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    return lambda dense, ids: session.run(None, {"dense": dense, "ids": ids})[0]
