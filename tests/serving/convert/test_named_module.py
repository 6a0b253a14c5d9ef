"""Live torch modules as named models."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn
from torch.nn import functional
from torch_rechub.basic.features import DenseFeature, SequenceFeature, SparseFeature
from torch_rechub.models.multi_task import MMOE
from torch_rechub.models.ranking import DIN

import serving
from embedding_backend.base.errors import Error, InputError
from serving.repository.conversion_notes import read_notes
from tests.support.named_modules import Net, arrays, assert_serves, named

t = torch.tensor


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def shapes(tensors):
    return {tensor.name: tensor.shape for tensor in tensors}


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.item, self.top = nn.Embedding(50, 4, padding_idx=0), nn.Linear(9, 2)
        self.drop = nn.Dropout()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, item, history, price):
        self.calls += 1
        mask = (history != 0).unsqueeze(-1)
        self.seen = (self.item(history) * mask).sum(1) / mask.sum(1).clamp(min=1)
        joined = torch.cat([self.item(item % 50), self.seen, price[:, :1]], 1)
        logits = self.top(self.drop(joined)).view(len(item), -1)
        return {"click": logits[:, 0].sigmoid(), "input": logits[:, 1:]}


def ranker_rows(count, length):
    rng = np.random.default_rng(count)
    history = rng.integers(50, size=(count, length))
    return {
        "item": rng.integers(999, size=count),
        "history": history,
        "price": rng.random((count, 1)),
    }


@pytest.mark.parametrize(("half", "rows"), [(False, 1), (True, 40)])
def test_dicts_numpy_and_any_length(repo, half, rows):
    module = Ranker().half() if half else Ranker()
    before = copy.deepcopy(module.state_dict())
    engine = named(module, ranker_rows(rows, 4), repo)
    torch.testing.assert_close(module.state_dict(), before, atol=0, rtol=0)
    assert module.drop.training
    assert not hasattr(module, "seen")
    assert "len" not in globals()

    signature = engine.named.signature
    assert shapes(signature.inputs) == {"item": (-1,), "history": (-1, -1), "price": (-1, 1)}
    assert shapes(signature.outputs) == {"click": (-1,), "input": (-1, 1)}
    assert signature.batched
    (table,) = engine.tables.schema.tables
    assert (table.name, table.dtype) == ("item", "fp16" if half else "fp32")
    for size in ((1, 1), (33, 9)):
        request = ranker_rows(*size)
        request["price"] = request["price"].astype(np.float16 if half else np.float32)
        expected = module.eval()(**{name: t(array) for name, array in request.items()})
        for name, output in engine.infer(request).items():
            assert_allclose(output, expected[name].detach(), atol=2e-3 if half else 1e-5)


def test_a_tuple_of_outputs_and_an_unused_input(repo):
    net = Net(lambda n, x, _: (n.e(x), n.e(x).sum(1), x))
    engine = named(net, (torch.arange(3), torch.rand(3)), repo)
    outputs = engine.infer({"x": [7, 20], "y": [0, 0]})
    assert list(outputs) == ["output_0", "output_1", "output_2"]
    assert_allclose(outputs["output_0"], [net.e.weight[7].detach(), [0, 0, 0]])


@pytest.mark.parametrize("form", ["matrix", "offsets", "last offset"])
@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("sum", {"padding_idx": 2}),
        ("mean", {"padding_idx": -18, "max_norm": 1.0}),
        ("max", {"padding_idx": 2}),
        ("mean", {}),
    ],
)
def test_bags(repo, form, mode, options):
    def forward(net, ids, weights, offsets=None):
        return net.e(ids, offsets, per_sample_weights=weights if mode == "sum" else None)

    def request(ids, *offsets):
        ids = t(ids) if form == "matrix" else t(ids).flatten()
        ends = [ids.numel()] * (form == "last offset")
        return (ids, torch.rand(ids.shape), t([*offsets, *ends]))[: 2 if form == "matrix" else 3]

    bag = nn.EmbeddingBag(20, 3, mode=mode, include_last_offset=form == "last offset", **options)
    net, before = Net(forward, e=bag), bag.weight.clone()
    engine = named(net, request([[1, 3], [4, 5]], 0, 1), repo)
    assert torch.equal(bag.weight, before)
    assert engine.named.signature.batched == (form == "matrix")
    assert_serves(engine, net, *request([[2, 2, 2], [7, 2, 19], [0, 8, 8]], 0, 0, 3, 7, 7, 9))
    if form != "matrix":
        with pytest.raises(InputError, match=r"no score.*offsets must start at 0"):
            engine.infer(arrays(dict(zip("xyz", request([[1, 3, 4]], 0, 2, 1), strict=True))))


@pytest.mark.parametrize(
    "lookup",
    [
        lambda n, x: functional.embedding(x, n.w, padding_idx=1),
        lambda n, x: functional.embedding(x, n.w, max_norm=0.5, norm_type=1),
        lambda n, x: functional.embedding_bag(x, n.w),
        lambda n, x: n.w[x],
    ],
)
def test_a_parameter_as_a_table(repo, lookup):
    net = Net(lookup, w=nn.Parameter(torch.randn(20, 3)))
    engine = named(net, t([[1, 2], [3, 4]]), repo)
    assert engine.tables.names == ["w"]
    assert_serves(engine, net, torch.randint(20, (9, 5)))


def test_tied_weights(repo):
    net = Net(lambda n, x: n.out(n.a(x) + n.b(x + 1) * n.c(x)), out=nn.Linear(3, 20))
    net.a, net.b, net.c = (nn.Embedding(20, 3) for _ in range(3))
    net.out.weight, net.c.weight = net.a.weight, net.b.weight
    engine = named(net, torch.arange(3), repo)
    assert engine.tables.names == ["a", "b"]
    assert read_notes(repo / "m/1").tied_tables == ("a",)
    assert_serves(engine, net, torch.arange(19))


def test_no_table_passes_through_the_exported_file(repo, monkeypatch):
    sizes, export = [], torch.onnx.export

    def measured(module, arguments, file, **options):
        export(module, arguments, file, **options)
        sizes.append(file.tell())

    monkeypatch.setattr(torch.onnx, "export", measured)
    net = Net(lambda n, x: n.e(x % n.e.weight.shape[0]), e=nn.Embedding(100_000, 4))
    assert_serves(named(net, torch.arange(3), repo), net, t([99_999, 100_007]))
    assert 0 < max(sizes) < 10_000


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda n, x: n.e(x * 0 if (x == 7).any() else x), "branch on its input's values"),
        (lambda n, x: n.e(x) * (2 if n.e(x).max().item() > 50 else 1), "branch on its"),
        (lambda n, x: n.e(x) * (2 if x.float().isnan().any() else 1), "branch on its"),
        (lambda n, x: n.e(x * 0 if len(x[x == 7]) else x), "branch on its"),
        (lambda n, x: n.e(x * 0 if (x == 7).nonzero().numel() > 0 else x), "branch on its"),
        (lambda n, x: n.e(x) * (2 if torch.arange(x.max()).size(0) > 9 else 1), "branch on its"),
        (lambda n, x: n.e(x) * (2 if n.e.weight[: x.max()].size(0) > 9 else 1), "branch on its"),
        (lambda n, x: n.e(x.data // 3), "on other values than the example's"),
        (lambda n, x: n.e(x) * min(x.max().item() // 9 + 1, 2), r"through item\(\)"),
        (lambda n, x: n.e(x) * (7 not in x.tolist()), r"through tolist\(\)"),
        (lambda n, x: n.e(x) + torch.from_numpy(x.numpy() // 9)[:, None], r"through numpy\(\)"),
        (lambda n, x: n.e(x) * (2 if x.size(0) > 100 else 1), "at another batch size"),
        (lambda n, x: n.e(x) * (2 if x.size(0) == 1 else 1), "at another batch size"),
        (lambda n, x: functional.dropout(n.e(x)), "random"),
        (lambda n, x: n.e(x).digamma(), "cannot export .*digamma"),
        (lambda n, x: {"x": n.e(x)}, "would be called x"),
        (lambda n, x: n.e(x).tolist(), "is a float"),
        (lambda n, x: n.e(x + 90), "fails on the example: index out of range"),
        (lambda n, x: functional.embedding(x, n.e.weight, max_norm=1) * n.e(x), "max_norm"),
        (lambda n, x: functional.embedding(x, n.e.weight, max_norm=1) @ n.e.weight.T, "max_norm"),
    ],
)
def test_refusals(repo, forward, cause):
    net = Net(forward)
    before = net.e.weight.clone()
    with pytest.raises(InputError, match=cause):
        named(net, torch.arange(1, 5), repo)
    assert torch.equal(net.e.weight, before)
    assert not repo.exists()


class Merging(nn.Linear):
    """A layer that, like LoRA's, adds its adapter to its weight in evaluation mode."""

    merged = False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += -1 if mode else 1
            self.merged = not mode
        return super().train(mode)


def test_weights_that_eval_merges_are_merged_once_and_unmerged(repo):
    net = Net(lambda n, x: n.top(n.e(x % 7)), e=nn.Embedding(20, 3), top=Merging(3, 1))
    before = copy.deepcopy(net)
    serving.convert_module(net, torch.arange(4), repo, "m")
    assert_serves(serving.Engine.load(repo / "m"), before, torch.arange(20))
    torch.testing.assert_close(net.state_dict(), before.state_dict())


def test_weights_that_forward_changes_are_restored_after_a_refusal(repo):
    def forward(net, x):
        net.e.weight.data.clamp_(-0.1, 0.1)
        net.w.data = net.w.data.abs()
        return (net.e(x) * net.w).tolist()

    net = Net(forward, e=nn.Embedding(20, 3), w=nn.Parameter(-torch.ones(3)))
    before = copy.deepcopy(net.state_dict())
    with pytest.raises(InputError, match="is a float"):
        named(net, torch.arange(4), repo)
    torch.testing.assert_close(net.state_dict(), before, atol=0, rtol=0)


def test_the_attempt_to_pack_rescales_no_row(repo):
    net = Net(
        lambda n, x: functional.embedding(x, n.e.weight, max_norm=0.5), e=nn.Embedding(70_000, 4)
    )
    before = net.e.weight.clone()
    assert serving.convert_module(net, torch.arange(4), repo, "m").signature == "named"
    assert torch.equal(net.e.weight, before)


def test_a_small_difference_that_is_not_rounding_is_refused(repo):
    net = Net(lambda n, x: n.e(x).sigmoid() + (0 if torch.jit.is_tracing() else 4e-5))
    with pytest.raises(Error, match=r"by 4\.0e-05, more than the 1e-05 allowed"):
        named(net, torch.arange(4), repo)


def test_a_long_bag_is_allowed_its_rounding(repo):
    net = Net(lambda n, x: n.e(x), e=nn.EmbeddingBag(1000, 64, mode="sum"))
    ids = torch.randint(1000, (16, 500))
    outputs = named(net, ids, repo).infer({"x": ids.numpy()})
    assert_allclose(outputs["output"], net(ids).detach(), atol=1e-4, rtol=1e-5)


def masked_in_place(net, x):
    rows = net.e(x)
    rows[x == 0] = 1
    return rows


def self_attention(net, x):
    rows = net.e(x)
    return net.attention(rows, rows, rows, key_padding_mask=x == 0, need_weights=False)[0]


@pytest.mark.parametrize(
    "forward",
    [
        lambda n, x: n.e((((x - 9) * 2654435761 >> 3 ^ x | 2) & 1023) % 20),
        lambda n, x: n.e(x) * n.attention.out_proj.bias[0].softmax(-1),
        masked_in_place,
        self_attention,
    ],
)
def test_operators_that_torch_exports_wrongly(repo, forward):
    net = Net(
        forward, e=nn.Embedding(20, 4), attention=nn.MultiheadAttention(4, 2, batch_first=True)
    )
    engine = named(net, torch.randint(9, 20, (3, 4)), repo)
    assert_serves(engine, net, t([[0] * 6, [5, 19, 1, 7, 0, 0]]))


def test_offsets_and_ids_with_a_row_for_each_table(repo):
    def request(rows):
        return (
            torch.rand(rows, 3),
            torch.randint(20, (2, 2 * rows)),
            torch.arange(rows).repeat(2, 1),
        )

    net = Net(lambda n, x, y, z: x + n.e(y[0], z[0]) * n.e(y[1], z[1]), e=nn.EmbeddingBag(20, 3))
    assert_serves(named(net, request(4), repo), net, *request(9))


def test_an_object_that_could_hide_inputs_is_refused(repo):
    net = Net(lambda n, x, y: n.e(x + y.ids))
    with pytest.raises(InputError, match="y is a SimpleNamespace"):
        named(net, (torch.arange(3), SimpleNamespace(ids=t(1))), repo)


def test_a_check_of_the_input_is_no_branch(repo):
    def forward(net, x):
        assert (x >= 0).all()
        if x.max().item() >= 20:
            raise ValueError(f"{x.max().item()} is too large")
        return net.e(x)

    assert_serves(named(net := Net(forward), torch.arange(3), repo), net, torch.arange(20))


@pytest.mark.parametrize(
    "forward",
    [
        lambda n, x: sum(n.e(x[:, step]) * step for step in range(x.size(1))),
        lambda n, x: n.e(x[:, -50:] if x.size(1) > 50 else x).sum(1),
    ],
)
def test_a_length_that_steers_the_code_is_fixed(repo, caplog, forward):
    engine = named(net := Net(forward), torch.randint(20, (3, 4)), repo)
    assert "the example's size in axis 1 of x" in caplog.text
    assert_serves(engine, net, torch.randint(20, (7, 4)))
    with pytest.raises(InputError, match=r"expected shape \[-1, 4\]"):
        engine.infer({"x": np.ones((2, 60), int)})


def test_a_fixed_batch_size_is_served_unbatched(repo):
    engine = named(net := Net(lambda n, x: n.e(x).view(4, 3)), torch.arange(4), repo)
    assert not engine.named.signature.batched
    assert_serves(engine, net, torch.arange(5, 9))


def test_a_spec_gives_a_table_other_rows(repo, tmp_path):
    np.save(tmp_path / "rows.npy", rows := np.float32(np.arange(90).reshape(30, 3)))
    (tmp_path / "spec.toml").write_text('[tables.e]\nsource = "rows.npy"\ndefault = 0.5')
    engine = named(Net(lambda n, x: n.e(x)), torch.arange(3), repo, spec=tmp_path / "spec.toml")
    assert_allclose(engine.infer({"x": [29, 30]})["output"], [rows[29], [0.5] * 3])


def test_a_transform_is_refused_for_a_named_model(repo):
    with pytest.raises(InputError, match="transform is for packed models"):
        named(Net(lambda n, x: n.e(x)), torch.arange(3), repo, transform="log1p")


@pytest.mark.parametrize("kind", ["DIN", "MMOE"])
def test_torch_rechub(repo, kind):
    def rows(count, length):
        ids = {name: torch.randint(40, (count,)) for name in ("user", "item")}
        return ids | {"seen": torch.randint(40, (count, length)), "age": torch.rand(count)}

    user, item, mlp = SparseFeature("user", 40, 4), SparseFeature("item", 40, 4), {"dims": [8]}
    pooling = "concat" if kind == "DIN" else "mean"
    seen = SequenceFeature("seen", 40, 4, pooling, shared_with="item", padding_idx=0)
    if kind == "DIN":
        model = DIN([user], [seen], [item], mlp, mlp)
    else:
        features = [user, item, seen, DenseFeature("age")]
        model = MMOE(features, ["classification"] * 2, 2, mlp, [mlp, mlp])
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.5)
    assert serving.convert_module(model, rows(4, 5), repo, "m").signature == "named"
    request = rows(50, 11)
    outputs = serving.Engine.load(repo / "m").infer(arrays(request))
    assert_allclose(outputs["output"], model.eval()(request).detach(), atol=1e-5)
