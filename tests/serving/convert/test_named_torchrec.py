"""TorchRec's modules as named models."""

import copy

import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

import serving
from embedding_backend.base.errors import InputError

torchrec = pytest.importorskip("torchrec")

from torchrec.modules import mc_embedding_modules, mc_modules  # noqa: E402

KEYS = ["seen", "user", "item"]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def configs(pooled):
    kind = torchrec.EmbeddingBagConfig if pooled else torchrec.EmbeddingConfig
    mean = {"pooling": torchrec.PoolingType.MEAN} if pooled == "mean" else {}
    return [
        kind(30, 4, "people", feature_names=["user"]),
        kind(30, 4, "goods", feature_names=["item", "seen"], **mean),
    ]


def collection(pooled):
    if pooled:
        return torchrec.EmbeddingBagCollection(configs(pooled), pooled == "weighted")
    return torchrec.EmbeddingCollection(configs(pooled))


class Model(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.sparse, self.top = sparse, nn.Linear(14, 1)
        self.is_pooled = "Bag" in type(sparse).__name__
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.5)

    def forward(self, dense, features):
        found = self.sparse(features)
        found = found[0] if isinstance(found, tuple) else found
        vectors = [found[key] for key in KEYS]
        if not self.is_pooled:
            vectors = [v.to_padded_dense(n).sum(1) for v, n in zip(vectors, (2, 5, 3), strict=True)]
        return self.top(torch.cat([dense, *vectors], 1))


class FromTensors(Model):
    def forward(self, dense, features_values, features_lengths):
        keyed = torchrec.KeyedJaggedTensor.from_lengths_sync(
            KEYS, features_values, features_lengths
        )
        return super().forward(dense, keyed)


def batch(rows, ids=range(30), weighted=False):
    lengths = torch.randint(4, (rows * len(KEYS),), dtype=torch.int32)
    values = torch.tensor(ids)[torch.randint(len(ids), (int(lengths.sum()),))]
    weights = torch.rand(len(values)) if weighted else None
    return torch.rand(rows, 2), torchrec.KeyedJaggedTensor(KEYS, values, weights, lengths)


def tensors(dense, features):
    request = {"dense": dense, "features_values": features.values()}
    request["features_lengths"] = features.lengths()
    if features.weights_or_none() is not None:
        request["features_weights"] = features.weights()
    return {name: tensor.numpy() for name, tensor in request.items()}


def assert_serves(repo, model, *arguments):
    engine = serving.Engine.load(repo / "m")
    assert sorted(engine.tables.names) == ["goods", "people"]
    expected = model.eval()(*arguments).detach()
    assert_allclose(engine.infer(tensors(*arguments))["output"], expected, atol=1e-5)


@pytest.mark.parametrize("pooled", ["mean", "weighted", None])
def test_collections(repo, pooled):
    model, weighted = Model(collection(pooled)), pooled == "weighted"
    serving.convert_module(model, batch(3, weighted=weighted), repo, "m", "named")
    for rows in (1, 40):
        assert_serves(repo, model, *batch(rows, weighted=weighted))
    dense, empty = torch.rand(2, 2), torch.zeros(6, dtype=torch.int32)
    weights = torch.zeros(0) if weighted else None
    assert_serves(
        repo, model, dense, torchrec.KeyedJaggedTensor(KEYS, empty[:0].long(), weights, empty)
    )
    request = tensors(*batch(5, weighted=weighted))
    request["features_lengths"][0] += 1
    with pytest.raises(InputError, match=r"no score.*add up to the number of ids"):
        serving.Engine.load(repo / "m").infer(request)


def test_a_module_that_builds_its_own_jagged_tensor(repo):
    model = FromTensors(collection("mean"))
    serving.convert_module(model, tensors(*batch(3)), repo, "m")
    plain = Model(collection("mean"))
    plain.load_state_dict(model.state_dict())
    assert_serves(repo, plain, *batch(40))


def test_torchrecs_dlrm(repo):
    from torchrec.models.dlrm import DLRM

    model = DLRM(collection("mean"), 2, [4], [4, 1])
    converted = serving.convert_module(model, batch(3), repo, "m", "named")
    dense, features = batch(40)
    request = (dense, features.values(), features.lengths())
    names = ("dense_features", "sparse_features_values", "sparse_features_lengths")
    inputs = {name: tensor.numpy() for name, tensor in zip(names, request, strict=True)}
    outputs = serving.Engine.load(converted.folder).infer(inputs)
    assert_allclose(outputs["output"], model(dense, features).detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("pooled", "hashing"), [("mean", None), (None, lambda ids, size: (ids * 31 + 999) % 1_000_003)]
)
def test_managed_collision(repo, pooled, hashing):
    sparse = collection(pooled)
    tables = sparse.embedding_bag_configs() if pooled else sparse.embedding_configs()
    mappers = {
        config.name: mc_modules.MCHManagedCollisionModule(
            30, torch.device("cpu"), mc_modules.LFU_EvictionPolicy(), 1, input_hash_func=hashing
        )
        for config in tables
    }
    kind = "ManagedCollisionEmbedding" + ("BagCollection" if pooled else "Collection")
    mapping = mc_modules.ManagedCollisionCollection(mappers, tables)
    model = Model(getattr(mc_embedding_modules, kind)(sparse, mapping))
    known = [-5, 3, *((1 << 50) + n for n in range(15))]
    for _ in range(3):
        model(*batch(20, known))
    before = copy.deepcopy(model.state_dict())
    assert serving.convert_module(model, batch(3, known), repo, "m").signature == "named"
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert all(table.hashed for table in serving.Engine.load(repo / "m").tables.schema.tables)
    assert_serves(repo, model, *batch(60, [*known, 0, 7, -1, 1 << 55]))


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/rank", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.usefixtures("one_rank")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("pooled", ["mean", None])
def test_distributed_model_parallel(repo, pooled):
    model = torchrec.distributed.DistributedModelParallel(
        Model(collection(pooled)), device=torch.device("cpu")
    )
    sharded = model.module.sparse
    assert type(sharded).__name__.startswith("Sharded")
    serving.convert_module(model, batch(3), repo, "m")
    assert model.module.sparse is sharded
    assert model.training
    assert_serves(repo, model, *batch(40))
