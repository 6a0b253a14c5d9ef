"""Live torch modules, as packed models."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn
from torch_rechub.basic.features import DenseFeature, SequenceFeature, SparseFeature
from torch_rechub.models.ranking import DCN, DeepFM

import serving
from embedding_backend.base.errors import InputError

MLP = {"dims": [16, 8], "dropout": 0.2, "activation": "relu"}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def assert_serves(repo, module, arguments, *request, logit=False):
    with torch.no_grad():
        expected = module.eval()(*arguments).reshape(-1, 1)
    expected = expected.sigmoid() if logit else expected
    assert expected.std() > 0.01
    assert_allclose(serving.Engine.load(repo / "m").predict(*request), expected, atol=1e-6, rtol=0)


def rechub_rows(count):
    ids = {name: torch.randint(40, (count,)) for name in ("item", "user", "last")}
    return {"age": torch.rand(count), **ids, "visits": torch.randint(3, (count,)).float()}


@pytest.mark.parametrize("kind", ["DeepFM", "DCN"])
def test_torch_rechub(repo, kind):
    dense = [DenseFeature("visits"), DenseFeature("age")]
    sparse = [SparseFeature("user", 40, 6), SparseFeature("item", 50, 6, padding_idx=0)]
    sparse.append(SparseFeature("last", 50, 6, shared_with="item"))
    model = DeepFM(dense + sparse, sparse, MLP) if kind == "DeepFM" else DCN(dense + sparse, 2, MLP)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.4)
    model(rechub_rows(64))  # moves the batch norms off their first values

    converted = serving.convert_module(model, rechub_rows(4), repo, "m")
    assert (converted.dense, converted.features) == (("age", "visits"), ("item", "user", "last"))
    assert all(part.training and "forward" not in vars(part) for part in model.modules())
    assert serving.Engine.load(repo / "m").tables.names == ["item", "user"]
    rows = rechub_rows(300)
    request = (np.stack([rows[n] for n in ns], 1) for ns in (converted.dense, converted.features))
    assert_serves(repo, model, [rows], *request)


class Net(nn.Module):
    def __init__(self, forward, width, **parts):
        super().__init__()
        self.function, self.top = forward, nn.Linear(width, 1)
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, x, y=None, z=None):
        return self.top(self.function(self, x, y, z))


def test_ids_and_values_in_one_matrix_and_an_id_in_two_tables(repo):
    def forward(net, x, *_):
        ids = x[:, 1:].long()
        constant = net.place(torch.arange(2)).sum(0)
        return torch.cat([x[:, :1], net.deep(ids).flatten(1), net.wide(ids[:, 0]) + constant], 1)

    tables = {"deep": nn.Embedding(9, 2), "wide": nn.Embedding(9, 1), "place": nn.Embedding(2, 1)}
    net, x = Net(forward, 6, **tables), torch.randint(9, (50, 3)).float()
    converted = serving.convert_module(net, x[:3], repo, "m", output="logit")
    assert (converted.dense, converted.features) == (("x_0",), ("x_1", "x_1@wide", "x_2"))
    assert_serves(repo, net, [x], x[:, :1].numpy(), x[:, [1, 1, 2]].long().numpy(), logit=True)


def test_bags_padded_and_with_offsets(repo):
    def forward(net, padded, ids, offsets):
        return torch.cat([net.tags(padded), net.seen(ids, offsets=offsets)], 1)

    tags, seen = (
        nn.EmbeddingBag(9, 2, mode="mean", padding_idx=0),
        nn.EmbeddingBag(9, 3, mode="sum"),
    )
    net, t = Net(forward, 5, tags=tags, seen=seen), torch.tensor
    example = (t([[1, 2], [3, 4]]), t([5, 6, 7]), t([0, 1]))
    serving.convert_module(net, example, repo, "m", output="logit")
    arguments = (t([[1, 0], [0, 0], [2, 3]]), t([0, 4, 8]), t([0, 2, 2]))
    ids, lengths = [[1, 0, 0, 4], [0, 0, 9, 9], [2, 3, 8, 9]], [[2, 2], [2, 0], [2, 1]]
    assert_serves(repo, net, arguments, None, ids, lengths, logit=True)


class Jagged(SimpleNamespace):
    """The part of TorchRec's KeyedJaggedTensor that its collection uses."""

    def keys(self):
        return list(vars(self))

    def __getitem__(self, key):
        ids, offsets = map(torch.tensor, vars(self)[key])
        return SimpleNamespace(values=lambda: ids, offsets=lambda: offsets)


class Collection(nn.Module):
    """Shaped as TorchRec's EmbeddingBagCollection is."""

    def __init__(self):
        super().__init__()
        bag = nn.EmbeddingBag(9, 2, mode="sum", include_last_offset=True)
        self.embedding_bags = nn.ModuleDict({"item": bag})

    def embedding_bag_configs(self):
        return [SimpleNamespace(name="item", feature_names=["now", "before"])]

    def forward(self, features):
        bags = (features[name] for name in ("now", "before"))
        table = self.embedding_bags["item"]
        return torch.cat([table(input=f.values(), offsets=f.offsets()) for f in bags], 1)


def test_an_embedding_bag_collection(repo):
    net = Net(lambda net, x, y, _: torch.cat([x, net.ebc(y)], 1), 5, ebc=Collection())
    example = (torch.rand(2, 1), Jagged(before=([1], [0, 0, 1]), now=([2, 3], [0, 1, 2])))
    converted = serving.convert_module(net, example, repo, "m", output="logit", transform="log1p")
    assert converted.features == ("before", "now")
    raw = np.float32([[0], [4], [9]])
    jagged = Jagged(before=([4, 5], [0, 2, 2, 2]), now=([6, 7, 8], [0, 1, 2, 3]))
    request = (raw, [[4, 5, 6], [7, 0, 0], [8, 0, 0]], [[2, 1], [0, 1], [0, 1]])
    assert_serves(repo, net, (torch.tensor(raw).log1p(), jagged), *request, logit=True)


def branching(net, x, *_):
    return vectors if (vectors := net.e(x))[0, 0] > net.e.weight[1:5, 0].mean() else -vectors


@pytest.mark.parametrize(
    ("forward", "table", "cause"),
    [
        (lambda n, x, *_: x[:, None].float(), nn.Identity(), "no nn.Embedding.*only Identity"),
        (lambda n, x, *_: n.e(x + 2), nn.Embedding(9, 1), "ids that reach e are not the example's"),
        (lambda n, x, *_: n.e(x % 5), nn.Embedding(9, 1), "ids that reach e are not the example's"),
        (lambda n, x, *_: n.e(x) * (x > 0)[:, None], nn.Embedding(9, 1), "padding mask"),
        (lambda n, x, *_: n.e(x), nn.Embedding(9, 1, max_norm=1), "e uses max_norm"),
        (lambda n, x, *_: n.e(x[:, None]), nn.EmbeddingBag(9, 1, mode="max"), "max pooling"),
        (lambda n, x, *_: n.e(x).expand(2, 4, 1), nn.Embedding(9, 1), r"returns \[2, 4, 1\]"),
        (lambda n, x, *_: n.e(x).view(4, 1), nn.Embedding(9, 1), "only at the example's batch"),
        (lambda n, x, *_: n.e(x).cumsum(0), nn.Embedding(9, 1), "alone and in a batch"),
        (lambda n, x, *_: n.e(x).digamma(), nn.Embedding(9, 1), "cannot export .*digamma"),
        (branching, nn.Embedding.from_pretrained(torch.arange(9.0)[:, None]), "branch on its"),
    ],
)
def test_unsupported_modules(repo, forward, table, cause):
    with pytest.raises(InputError, match=cause):
        serving.convert_module(
            Net(forward, 1, e=table), torch.arange(1, 5), repo, "m", "packed", output="logit"
        )
    assert not repo.exists()


def test_a_masked_sequence_is_refused_even_if_the_example_has_no_padding(repo):
    model = DCN([SequenceFeature("seen", 9, 4, pooling="mean", padding_idx=0)], 1, MLP)
    nn.init.normal_(model.embedding.embed_dict["seen"].weight)
    with pytest.raises(InputError, match="padding mask"):
        serving.convert_module(model, {"seen": torch.randint(1, 9, (4, 3))}, repo, "m", "packed")


def test_a_module_with_no_final_sigmoid_must_say_what_it_returns(repo):
    net = Net(lambda n, x, *_: n.e(x), 1, e=nn.Embedding(9, 1))
    with pytest.raises(InputError, match='say what Net returns: output="logit"'):
        serving.convert_module(net, torch.arange(4), repo, "m", "packed")
