"""What a live module does with its ids: a packed model serves it rightly, or is refused."""

import contextlib
import copy
import logging
import random
import zlib

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

import serving
from embedding_backend.base.errors import InputError

ROWS = 20
LEAST, GREATEST = -(1 << 63), (1 << 63) - 1


class Ruled(nn.Module):
    """A model whose ids pass through `rule`, and whose logit gains `extra(item, price)`."""

    def __init__(self, rule=lambda ids: ids, extra=lambda *_: 0, rows=ROWS):
        super().__init__()
        torch.manual_seed(0)
        self.rule, self.extra = rule, extra
        self.item, self.top = nn.Embedding(rows, 1), nn.Linear(2, 1)

    def forward(self, price, item):
        vectors = self.item(self.rule(item).long())
        logit = self.top(torch.cat([price[:, None], vectors], 1))[:, 0]
        return (logit + self.extra(item, price)).sigmoid()


def convert(module, repo):
    example = (torch.tensor([0.5, 0.25, 0.75]), torch.tensor([1, 2, 3]))
    return serving.convert_module(module, example, repo, "m", "packed")


def assert_right(module, repo, ids=range(ROWS)):
    """Compare the served score with the module's, for each id that the module accepts."""
    engine, compared = serving.Engine.load(repo / "m", cache=0), 0
    for key in ids:
        with contextlib.suppress(IndexError, ValueError, AssertionError), torch.no_grad():
            expected = None
            expected = module(torch.tensor([0.5]), torch.tensor([key])).item()
        if expected is not None:
            assert engine.predict([[0.5]], [[key]]).item() == pytest.approx(expected, abs=1e-6), key
            compared += 1
    assert compared


def overwrite(ids, key):
    ids = ids.clone()
    ids[ids == key] = 0
    return ids


def through_a_view(ids, key):
    ids = ids.clone()
    ids.view(-1, 1).clamp_(max=abs(key) + 3)
    return ids


def guarded(ids, key):
    if (ids == key).any():
        raise ValueError(f"{ids.tolist()} has a reserved id")
    return ids


# Each takes the ids and a number. A rule changes no id of the example, so that it cannot show.
RULES = {
    "modulo": lambda ids, k: ids % (abs(k) + 4),
    "clamp above": lambda ids, k: ids.clamp(max=abs(k) + 3),
    "clamp below": lambda ids, _: ids.clamp(min=0),
    "abs": lambda ids, _: ids.abs(),
    "mask bits": lambda ids, k: ids & ((1 << max(abs(k).bit_length(), 2)) - 1),
    "shift": lambda ids, _: (ids << 1) >> 1,
    "one id": lambda ids, k: torch.where(ids == k, 0, ids),
    "masked_fill": lambda ids, k: ids.masked_fill(ids == k, 0),
    "multiply by a mask": lambda ids, k: ids * (ids != k),
    "overwrite": overwrite,
    "through a view": through_a_view,
    "if": lambda ids, k: torch.zeros_like(ids) if (ids == k).any() else ids,
    "in": lambda ids, k: torch.zeros_like(ids) if k in ids else ids,
    "item": lambda ids, k: torch.zeros_like(ids) if ids.max().item() == k else ids,
    "int": lambda ids, k: torch.zeros_like(ids) if int(ids.min()) == k else ids,
    "length": lambda ids, k: torch.zeros_like(ids) if len(ids[ids == k]) else ids,
    "list": lambda ids, k: torch.tensor([{k: 0}.get(key, key) for key in ids.tolist()]),
    "numpy": lambda ids, k: torch.from_numpy(np.where(ids.numpy() == k, 0, ids.numpy())),
    "apply": lambda ids, k: ids.clone().apply_(lambda key: 0 if key == k else key),
    "narrow cast": lambda ids, _: ids.to(torch.int16).long(),
    "reinterpret": lambda ids, _: ids.contiguous().view(torch.int32)[::2].long(),
}
HARMLESS = {
    "view": lambda ids, _: ids[:, None].transpose(0, 1).reshape(-1),
    "copy": lambda ids, _: torch.empty_like(ids).copy_(ids.clone()),
    "stack": lambda ids, _: torch.stack([ids * 2, ids], 1)[:, 1],
    "index": lambda ids, _: ids[:, None].repeat(1, 3)[:, [2, 0]].flip(1)[:, 0],
    "split": lambda ids, _: torch.cat([ids[:, None]] * 2, 1).unbind(1)[1],
    "neutral": lambda ids, _: (torch.tensor(0) + ids) * 1,
    "deep copy": lambda ids, _: copy.deepcopy(ids),
    "float": lambda ids, _: ids.double().nan_to_num().round().long(),
    "pad": lambda ids, _: nn.functional.pad(ids[:, None], (1, 0), value=5)[:, 1],
    "guard": guarded,
    "narrow": lambda ids, _: ids.narrow_copy(0, 0, ids.size(0)),
    "index_copy": lambda ids, _: torch.zeros_like(ids[:, None]).index_copy(
        1, torch.tensor([0]), ids[:, None]
    )[:, 0],
    "scatter": lambda ids, _: torch.zeros_like(ids[:, None]).scatter(
        1, torch.zeros_like(ids[:, None]), ids[:, None]
    )[:, 0],
}
NUMBERS = [7, 19, -1, -5, 1000, 17_000_023, (1 << 24) + 1, 1 << 32, 1 << 61, -(1 << 61)]


@pytest.mark.parametrize("seed", range(60))
def test_a_random_rule_is_served_rightly_or_refused(repo, seed):
    rng = random.Random(seed)
    names = rng.sample(sorted(HARMLESS), rng.randint(1, 3))
    if is_ruled := seed % 6:
        names.insert(rng.randint(0, len(names)), sorted(RULES)[seed % len(RULES)])
    steps = [((RULES | HARMLESS)[name], rng.choice(NUMBERS)) for name in names]

    def rule(ids):
        for step, number in steps:
            ids = step(ids, number)
        return ids

    module = Ruled(rule)
    try:
        convert(module, repo)
    except InputError:
        assert is_ruled, names
        assert not repo.exists()
        return
    bases = [0, LEAST, GREATEST - 9, 1 << 16, 1 << 32, *NUMBERS, *map(abs, NUMBERS)]
    assert_right(module, repo, {base + n for base in bases for n in range(10)} | {*range(-9, ROWS)})


def two_conditions(ids):
    if (ids < 0).any():
        if not (ids == -1).any():
            raise ValueError("only -1 may be negative")
        return ids.clamp(min=0)
    return ids


def caught(ids):
    try:
        assert (ids >= 0).all()
    except AssertionError:
        return ids.abs()
    return ids


def hashed_as_text(ids):
    return ids * 0 if zlib.crc32(str(ids.max().item()).encode()) == 5 else ids


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        (lambda ids: ids % 17_000_023, r"reach item .* computes them \(remainder\)"),
        (lambda ids: ids.clamp(max=1 << 25), r"computes them \(clamp\)"),
        (lambda ids: torch.where(ids == 7, 0, ids), r"computes them \(where\)"),
        (lambda ids: ids.abs()[:, None].clone()[:, 0], r"computes them \(abs\)"),
        (lambda ids: ids.clamp_(min=0), r"computes them \(clamp_\)"),
        (lambda ids: ids.sort().values, r"computes them \(sort\)"),
        (lambda ids: ids.scatter(0, torch.tensor([0]), 5), r"computes them \(scatter\)"),
        (lambda ids: ids.flip(0), "reorders them"),
        (lambda ids: ids.to(torch.uint8), "cast to torch.uint8"),
        (lambda ids: ids.abs() if ids.min() < 0 else ids, "branch on its ids"),
        (lambda ids: ids if torch.equal(ids, ids.abs()) else -ids, "branch on its ids"),
        (lambda ids: ids if ids.prod() else ids + 1, "branch on its ids"),
        (two_conditions, "branch on its ids"),
        (caught, "branch on its ids"),
        (lambda ids: ids if ids.max().item() % 1000 else ids * 0, r"its ids, through item\(\)"),
        (hashed_as_text, r"its ids, through item\(\)"),
        (lambda ids: ids * 0 if 7 in ids.tolist() else ids, r"its ids, through tolist\(\)"),
    ],
)
def test_a_rule_that_the_example_does_not_show_is_named(repo, rule, cause):
    with pytest.raises(InputError, match=cause):
        convert(Ruled(rule), repo)


def test_a_cast_is_refused_only_if_it_changes_a_row_number(repo):
    convert(module := Ruled(lambda ids: ids.half(), rows=2000), repo)
    assert_right(module, repo, range(1990, 2060))
    with pytest.raises(InputError, match=r"cast to torch\.float16"):
        convert(Ruled(lambda ids: ids.half(), rows=3000), repo)


def test_a_cast_to_int32_is_served_with_a_warning(repo, caplog):
    convert(module := Ruled(lambda ids: ids.int()), repo)
    assert "casts the ids of item to int32" in caplog.text
    assert_right(module, repo)


@pytest.mark.parametrize(
    "extra",
    [
        lambda item, _: (item == 7).float(),
        lambda item, _: (item > 1 << 40).float(),
        lambda item, price: torch.where(item < -1, price, 0),
        lambda item, _: nn.functional.embedding((item == 7).long(), torch.eye(2))[:, 0],
    ],
)
def test_ids_that_also_feed_the_dense_part_are_refused(repo, extra):
    with pytest.raises(InputError, match="other than through their vectors"):
        convert(Ruled(extra=extra), repo)


def test_ids_that_feed_the_dense_part_through_another_table_are_refused(repo):
    module = Ruled(extra=lambda item, _: module.flag((item == 7).long())[:, 0])
    module.flag = nn.Embedding(2, 1)
    with pytest.raises(InputError, match="other than through their vectors"):
        convert(module, repo)


def test_a_branch_on_dense_values_that_the_example_never_takes_is_refused(repo):
    with pytest.raises(InputError, match="branch on its input's values"):
        convert(Ruled(extra=lambda _, price: 1 if price.max() > 100 else 0), repo)


class InInferenceMode(Ruled):
    forward = torch.inference_mode()(Ruled.forward)


def test_inference_mode_hides_no_use_of_the_ids(repo):
    with pytest.raises(InputError, match="other than through their vectors"):
        convert(InInferenceMode(extra=lambda item, _: (item == 7).float()), repo)


def test_inference_mode_hides_no_harmless_step(repo):
    convert(module := InInferenceMode(lambda ids: checked(ids).double()), repo)
    assert_right(module, repo)


def test_a_branch_for_nan_in_the_input_is_no_rule_since_none_arrives(repo):
    def filled(_, price):
        return price.nan_to_num() if price.isnan().any() else price

    convert(module := Ruled(extra=filled), repo)
    assert_right(module, repo)
    with pytest.raises(InputError, match="is NaN"):
        serving.Engine.load(repo / "m").predict([[np.nan]], [[1]])
    with pytest.raises(InputError, match="branch on its input's values"):
        convert(Ruled(extra=lambda item, price: filled(item, price.log())), repo)


def test_a_look_at_dense_values_in_python_gets_a_warning(repo, caplog):
    convert(Ruled(extra=lambda _, price: 1 if price.max().item() > 100 else 0), repo)
    assert "reads values in Python, through item()" in caplog.text


def test_whole_numbers_that_no_table_reads_get_a_warning(repo, caplog):
    example = (torch.tensor([5, 6]), torch.tensor([1, 2]))
    assert serving.convert_module(Ruled(), example, repo, "m").dense == ("price",)
    assert "no table reads price" in caplog.text


def checked(ids):
    assert ids.min() >= 0, f"the id {ids.min()} is negative"
    if ids.max().item() >= ROWS or ((ids == 9).any() and (ids == 8).any()):
        raise ValueError(f"the id {ids.max().item()} is not allowed")
    if (ids == 0).any():
        logging.getLogger(__name__).debug("a padding id")
    return ids


def test_checks_of_the_ids_are_no_rule(repo):
    convert(module := Ruled(checked), repo)
    assert_right(module, repo)


def test_a_table_that_dense_values_index_stays_in_the_graph(repo):
    module = Ruled(extra=lambda _, price: module.band((price * 4).long())[:, 0])
    module.band = nn.Embedding(4, 1)
    assert convert(module, repo).features == ("item",)
    assert_right(module, repo)


def test_arithmetic_on_a_matrix_touches_only_the_columns_that_are_used(repo):
    class Mixed(Ruled):
        def forward(self, x):
            return super().forward(x.log1p()[:, 0], x[:, 1])

    module, x = Mixed(), torch.tensor([[5.0, 1], [6, 2], [0, 19]])
    with torch.inference_mode():
        converted = serving.convert_module(module, x[:2].clone(), repo, "m")
    assert (converted.dense, converted.features) == (("x_0",), ("x_1",))
    scores = serving.Engine.load(repo / "m").predict(x[:, :1].numpy(), x[:, 1:].long().numpy())
    assert_allclose(scores[:, 0], module(x).detach(), atol=1e-6)


def test_max_norm_in_a_functional_lookup_is_refused_before_it_changes_the_rows(repo):
    weight = torch.full((2, 1), 9.0)
    module = Ruled(extra=lambda _, p: nn.functional.embedding(p.long(), weight, max_norm=1)[:, 0])
    with pytest.raises(InputError, match="max_norm"):
        convert(module, repo)
    assert weight.tolist() == [[9], [9]]


class Bags(nn.Module):
    def __init__(self, rule):
        super().__init__()
        self.rule, self.seen = rule, nn.EmbeddingBag(ROWS, 1, mode="sum")

    def forward(self, ids, offsets):
        return self.seen(*self.rule(ids, offsets)).sigmoid()


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        (lambda ids, offsets: (ids % 17_000_023, offsets), "remainder"),
        (lambda ids, offsets: (ids.flip(0), offsets), "reorders"),
        (lambda ids, offsets: (ids[ids != 0], offsets), "computes them"),
        (lambda ids, offsets: (ids, offsets.clamp(max=1 << 30)), "computes their offsets"),
    ],
)
def test_rules_for_flat_ids_with_offsets(repo, rule, cause):
    with pytest.raises(InputError, match=cause):
        serving.convert_module(
            Bags(rule), (torch.arange(1, 4), torch.arange(2)), repo, "m", "packed"
        )


def test_columns_that_are_read_with_offsets_keep_their_own_names(repo):
    class Columns(nn.Module):
        def __init__(self):
            super().__init__()
            self.bags = nn.ModuleList(nn.EmbeddingBag(ROWS, 1) for _ in range(3))

        def forward(self, x):
            offsets = torch.arange(x.size(0))
            return sum(bag(x[:, n], offsets) for n, bag in enumerate(self.bags)).sigmoid()

    converted = serving.convert_module(Columns(), torch.arange(12).view(4, 3), repo, "m")
    assert converted.features == ("x_0", "x_1", "x_2")


def test_torchrecs_own_collection(repo):
    torchrec = pytest.importorskip("torchrec")
    from torchrec.models.dlrm import DLRM

    class Wrapped(nn.Module):
        def __init__(self, rule):
            super().__init__()
            torch.manual_seed(0)
            configs = [
                torchrec.EmbeddingBagConfig(ROWS, 4, name, feature_names=[name]) for name in "ab"
            ]
            self.dlrm = DLRM(torchrec.EmbeddingBagCollection(configs), 2, [4], [4, 1])
            self.rule = rule

        def forward(self, dense, features):
            return self.dlrm(dense, self.rule(features))

    def jagged(ids, lengths):
        return torchrec.KeyedJaggedTensor.from_lengths_sync(["a", "b"], ids, torch.tensor(lengths))

    def wrapping(features):
        ids = features.values() % 17_000_023
        return torchrec.KeyedJaggedTensor(features.keys(), ids, lengths=features.lengths())

    dense, features = torch.rand(2, 2), jagged(torch.arange(1, 6), [1, 2, 0, 2])
    with pytest.raises(InputError, match="remainder"):
        serving.convert_module(
            Wrapped(wrapping), (dense, features), repo, "m", "packed", output="logit"
        )
    module = Wrapped(lambda features: features)
    serving.convert_module(module, (dense, features), repo, "m", output="logit")
    scores = serving.Engine.load(repo / "m").predict(dense.numpy(), [[7, 9], [8, 10]])
    expected = module(dense, jagged(torch.arange(7, 11), [1] * 4)).sigmoid().detach()
    assert_allclose(scores, expected, atol=1e-6)
