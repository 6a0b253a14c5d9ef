"""A small random DLRM that can be published, and scored in torch."""

import numpy as np
import torch
from onnx import TensorProto

from embedding_backend.formats.source import SourceTable
from embedding_backend.store.schema import Feature
from loadtests.fixtures.models import random_weights
from serving.convert.graph import Builder, matrix
from serving.convert.own_graph import OwnGraph
from serving.convert.reference import torch_model
from serving.convert.source import Source
from serving.convert.spec import Spec
from tests.support.models import Twin, random_table

DENSE_FEATURES, WIDTH = 3, 8
FEATURES = (
    Feature("user", "user"),
    Feature("item", "item"),
    Feature("history", "item", "sum", bag=3),
    Feature("tags", "tags", "mean", bag=2),
)
HOURLY = np.linspace(0.1, 0.9, 24, dtype=np.float32)


def hourly_graph(operator="Gather"):
    """A user's graph that reads the first dense value as an index into HOURLY."""
    graph = Builder("own")
    first = graph.op("Gather", "dense", np.array([0]), axis=1)
    table = HOURLY if operator == "Gather" else HOURLY[:, None]
    graph.op(operator, table, graph.op("Cast", first, to=TensorProto.INT64), output="score")
    return OwnGraph(graph.model([matrix("dense", 3), matrix("embeddings", 32)]), "g", "probability")


class Dlrm:
    def __init__(self, seed=0, transform="none", cross_rank=0):
        tables = [
            random_table("user", 3000, WIDTH, hashed=True, seed=seed),
            random_table("item", 2000, WIDTH, seed=seed),
            random_table("tags", 12, WIDTH, seed=seed),
        ]
        self.twin, self.spec = Twin(tables, FEATURES), Spec(transform, features=FEATURES)
        self.weights = random_weights(
            (DENSE_FEATURES, 16, WIDTH), len(FEATURES), (24, 1), cross_rank=cross_rank, seed=seed
        )

    def source(self):
        tables = (SourceTable(data.table, [data.chunk()]) for data in self.twin.tables.values())
        return Source("test DLRM", tuple(tables), self.weights)

    def publish(self, repository, name):
        from serving.convert.pipeline import convert

        return convert(self.source(), self.spec, repository, name).folder

    def request(self, rng, rows, **options):
        """dense, ids and lengths."""
        dense = rng.standard_normal((rows, DENSE_FEATURES)).clip(-2.5).astype(np.float32)
        return dense, *self.twin.request(rng, rows, **options)

    def scores(self, dense, ids, lengths=None):
        model = torch_model(self.weights, self.spec.transform, torch.float64)
        return model(torch.tensor(dense), torch.tensor(self.twin.pool(ids, lengths))).numpy()


def shared_call(dlrm, rng, rows, *, ragged=False):
    """One request three ways: broadcast, then a shared call's own and shared arguments."""
    dense, ids, lengths = dlrm.request(rng, rows, ragged=ragged)
    sizes = lengths if ragged else np.tile([feature.bag for feature in FEATURES], (rows, 1))
    bags = [np.split(row, size.cumsum())[:-1] for row, size in zip(ids, sizes, strict=True)]
    is_shared = np.array([feature.name in dlrm.spec.shared_features for feature in FEATURES])

    def pack(wanted, count):
        chosen = [
            [bags[0 if is_shared[f] else n][f] for f in np.flatnonzero(wanted)]
            for n in range(count)
        ]
        sizes = np.array([list(map(len, row)) for row in chosen], np.int32)
        packed = np.zeros((count, sizes.sum(axis=1).max()), np.int64)
        packed[np.arange(packed.shape[1]) < sizes.sum(axis=1)[:, None]] = np.concatenate(
            [bag for row in chosen for bag in row]
        )
        return packed, sizes if ragged else None

    shared = {}
    if dlrm.spec.shared_dense:
        dense[:] = shared["shared_dense"] = dense[0].copy()
    if is_shared.any():
        values = zip(("shared_ids", "shared_lengths"), pack(is_shared, 1), strict=True)
        shared |= {name: value[0] for name, value in values if value is not None}
    own = (None if dlrm.spec.shared_dense else dense, *pack(~is_shared, rows))
    return (dense, *pack(is_shared | True, rows)), own, shared
