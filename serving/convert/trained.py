"""The reader of checkpoints written by `ctrserve train`."""

from collections.abc import Iterator
from pathlib import Path

from torch import nn

from embedding_backend.formats.source import SourceTable
from embedding_backend.store.schema import Table
from embedding_backend.store.writer import Chunk, chunk_rows
from serving.convert.source import Source
from serving.convert.weights import DenseWeights, Linear
from serving.training.checkpoint import TrainedTable, load_checkpoint


def read_trained(path: Path) -> Source:
    checkpoint = load_checkpoint(path)
    net = checkpoint.net
    tables = tuple(
        SourceTable(
            Table(table.name, net.width, hashed=True, rows=len(table.ids)),
            _chunks(table),
            str(path),
        )
        for table in checkpoint.tables
    )
    weights = DenseWeights(_layers(net.bottom), (), _layers(net.top))
    return Source("DLRM from ctrserve train", tables, weights, transform="log1p")


def _chunks(table: TrainedTable) -> Iterator[Chunk]:
    step = chunk_rows(table.rows.shape[1])
    for start in range(0, len(table.ids), step):
        part = slice(start, start + step)
        yield Chunk(table.rows[part], table.ids[part], table.counts[part])


def _layers(layers: nn.ModuleList) -> tuple[Linear, ...]:
    states = (layer.state_dict() for layer in layers)
    return tuple(Linear(state["weight"].numpy(), state["bias"].numpy()) for state in states)
