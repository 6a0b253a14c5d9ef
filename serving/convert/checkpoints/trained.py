"""The reader of checkpoints written by `ctrserve train`."""

from pathlib import Path

from torch import nn

from embedding_backend.formats.parts import TablePart, table_of
from embedding_backend.formats.safetensors import read_arrays
from serving.convert.source import Source
from serving.convert.weights import DenseWeights, Linear
from serving.training.checkpoint import load_net, table_keys


def read_trained(path: Path) -> Source:
    net, names = load_net(path)
    arrays = read_arrays(path)
    tables = []
    for name in names:
        ids, rows, counts = (arrays[key] for key in table_keys(name))
        tables.append(table_of(name, [TablePart(rows, ids, counts)]))
    weights = DenseWeights(_layers(net.bottom), (), _layers(net.top))
    return Source("DLRM from ctrserve train", tuple(tables), weights, transform="log1p")


def _layers(layers: nn.ModuleList) -> tuple[Linear, ...]:
    states = (layer.state_dict() for layer in layers)
    return tuple(Linear(state["weight"].numpy(), state["bias"].numpy()) for state in states)
