"""A benchmark's DLRM, trained on real clicks, since training decides how many activations are 0."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

from embedding_backend.base.arrays import Array, Floats
from embedding_backend.store.writer import Chunk
from loadtests.bench.workloads import DENSE, TABLES, BenchModel
from serving.convert.weights import DenseWeights, Linear
from serving.logs.criteo import read_log
from serving.protocol import packed
from serving.training.dlrm import DenseNet, log1p_transform

_BATCH, _DENSE_RATE, _SPARSE_RATE = 64, 1e-3, 0.04


@dataclass(frozen=True, kw_only=True)
class TrainedModel(BenchModel):
    """Its requests are rows of the log that it was trained on."""

    layers: DenseWeights
    table_rows: Floats  # [tables, rows, width]
    log: dict[str, Array]

    def weights(self) -> DenseWeights:
        return self.layers

    def chunks(self, table: int) -> Iterator[Chunk]:
        yield Chunk(self.table_rows[table], None)

    def requests(self, count: int, rows: int, seed: int = 0) -> list[dict[str, Array]]:
        picks = np.random.default_rng(seed).integers(len(self.log[packed.IDS]), size=(count, rows))
        return [{name: values[own] for name, values in self.log.items()} for own in picks]


def trained(shape: BenchModel, path: Path) -> TrainedModel:
    """Make one pass over a labelled Criteo log, whose ids are taken modulo the tables' rows."""
    torch.manual_seed(0)
    log = read_log(path)
    dense, ids = np.nan_to_num(log.dense).astype(np.float32), log.ids % shape.rows
    table = nn.Embedding(TABLES * shape.rows, shape.bottom[-1], sparse=True)
    nn.init.normal_(table.weight, std=0.05)
    net = DenseNet(DENSE, TABLES, shape.bottom, shape.top)
    optimisers = (
        torch.optim.Adam(net.parameters(), _DENSE_RATE),
        torch.optim.Adagrad(table.parameters(), _SPARSE_RATE),
    )
    columns = (dense, ids + shape.rows * np.arange(TABLES), np.asarray(log.labels, np.float32))
    with torch.sparse.check_sparse_tensor_invariants(False):  # type: ignore[no-untyped-call]
        for batch in torch.randperm(len(log)).split(_BATCH):  # type: ignore[no-untyped-call]
            values, rows, labels = (torch.from_numpy(column)[batch] for column in columns)
            logits = net(log1p_transform(values), table(rows).flatten(1))[:, 0]
            torch.autograd.backward(nn.functional.binary_cross_entropy_with_logits(logits, labels))
            for optimiser in optimisers:
                optimiser.step()
                optimiser.zero_grad()
    state = {name: tensor.numpy() for name, tensor in net.state_dict().items()}

    def mlp(name: str, count: int) -> tuple[Linear, ...]:
        return tuple(
            Linear(state[f"{name}.{n}.weight"], state[f"{name}.{n}.bias"]) for n in range(count)
        )

    return TrainedModel(
        **asdict(shape),
        layers=DenseWeights(mlp("bottom", len(shape.bottom)), (), mlp("top", len(shape.top))),
        table_rows=table.weight.detach().numpy().reshape(TABLES, shape.rows, -1),
        log={packed.DENSE: dense, packed.IDS: ids},
    )
