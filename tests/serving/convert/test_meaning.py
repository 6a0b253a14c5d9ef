"""A new version may not change what a caller's tensors mean."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import serving
from embedding_backend.base.errors import InputError
from serving.convert.pipeline import convert
from serving.repository.conversion_notes import NOTES
from serving.repository.layout import PIN, versions
from tests.serving.repository.test_new_version import midway
from tests.support.dlrm import Dlrm
from tests.support.states import facebook_state, saved, snapshot, torchrec_state


def spec(names="user item country", tables="user item country", dense="", feature="", rest=""):
    """Write a spec. `feature` is added to the first feature's section."""
    pairs = zip(names.split(), tables.split(), strict=True)
    first, *others = (f'[[features]]\nname = "{n}"\ntable = "{t}"\n' for n, t in pairs)
    return f"[dense]\n{dense}\n{first}{feature}\n{''.join(others)}{rest}"


def columns(names):
    return spec(dense=f"columns = {list(names)}")


SWAPPED = "item user country"
CHANGES = {
    "order": (spec(), spec(SWAPPED, SWAPPED), r"another order \(user from 1 to 2, item from 2"),
    "moved and renamed": (spec(), spec("item member country", SWAPPED), "item from 2 to 1"),
    "tables": (spec("a b c"), spec("x y z", SWAPPED), "feature 1 reads table item, not user"),
    "dense columns": (columns("abc"), columns("acb"), "dense columns are in another order"),
    "transform": (spec(dense='transform = "log1p"'), spec(), "transform is none, not log1p"),
    "bag": (spec(), spec(feature="bag = 2"), "user takes 2 id"),
    "padding": (spec(rest="[tables.item]\npadding_id = 0"), spec(), "padding id None, not 0"),
    "modulo": (spec(rest="[tables.item]\nmodulo = true"), spec(), "item does not wrap"),
}


@pytest.mark.parametrize("case", CHANGES)
def test_a_change_of_meaning_is_refused_unless_it_is_allowed(tmp_path, repo, run, case):
    old, new, cause = CHANGES[case]
    run(path := saved(tmp_path, torchrec_state()), spec=old)
    before = snapshot(repo)
    with pytest.raises(InputError, match=f"callers of .*m/1: .*{cause}.*--allow-changed-inputs"):
        run(path, spec=new)
    assert snapshot(repo) == before
    assert "warning: compared with" in run(path, "--allow-changed-inputs", spec=new)
    assert "compared with" not in run(path, spec=new)


SHARED = "shared = true"


@pytest.mark.parametrize(
    ("old", "new", "warning"),
    [
        (spec(), spec("member item country"), "features are renamed (user to member)"),
        (spec(feature=SHARED), spec("u item country", feature=SHARED), "renamed (user to u)"),
        (columns("abc"), columns("abd"), "dense columns are renamed (c to d)"),
        (spec(), spec(feature='pooling = "mean"'), "user pools by mean, not sum"),
    ],
)
def test_a_change_that_callers_need_not_follow_only_warns(tmp_path, run, old, new, warning):
    run(path := saved(tmp_path, torchrec_state()), spec=old)
    assert warning in run(path, spec=new)


def test_tables_named_by_position_are_told_apart_by_their_sizes(tmp_path, run):
    run(saved(tmp_path, state := facebook_state(10)))
    first, second = "emb_l.0.weight", "emb_l.1.weight"
    with pytest.raises(InputError, match="same sizes in another order"):
        run(saved(tmp_path, state | {first: state[second], second: state[first]}))


def test_a_lookup_service_keeps_the_layout_of_its_output(tmp_path, run):
    np.savez(tmp_path / "t.npz", a=np.ones((2, 1)), b=np.ones((2, 3)))
    run(tmp_path / "t.npz")
    np.savez(tmp_path / "t.npz", a=np.ones((2, 2)), b=np.ones((2, 2)))
    with pytest.raises(InputError, match="table a gives 2 columns, not 1"):
        run(tmp_path / "t.npz")


def test_the_pinned_version_is_the_one_that_callers_use(tmp_path, repo, run):
    run(path := saved(tmp_path, torchrec_state()), spec=spec())
    run(path, "--allow-changed-inputs", spec=spec(SWAPPED, SWAPPED))
    (repo / "m" / PIN).write_text("1\n")
    with pytest.raises(InputError, match="m/1: the features are in another order"):
        run(path, spec=spec(SWAPPED, SWAPPED))
    run(path, spec=spec())


def test_a_version_with_no_notes_has_its_dense_columns_in_the_config(
    tmp_path, repo, run, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr("serving.convert.pipeline.write_notes", lambda *_: None)
        run(path := saved(tmp_path, torchrec_state()), spec=columns("abc"))
    assert not (repo / "m/1" / NOTES).exists()
    with pytest.raises(InputError, match="dense columns are in another order"):
        run(path, spec=columns("cba"))


def test_a_version_published_meanwhile_is_noticed(repo):
    model = Dlrm()
    source = midway(model, lambda: model.publish(repo, "m"))
    with pytest.raises(InputError, match="another order"):
        convert(source, replace(model.spec, features=model.spec.features[::-1]), repo, "m")
    assert len(versions(repo / "m")) == 1


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.user, self.item = nn.Embedding(9, 1), nn.Embedding(9, 1)

    def forward(self, x):
        return (self.user(x["user"]) - self.item(x["item"]))[:, 0] + x["age"] - x["price"]


@pytest.mark.parametrize("order", ["item user age price", "user item price age"])
def test_a_modules_example_in_another_order_is_refused(repo, order):
    ids, values = torch.arange(3), torch.tensor([0.5, 0.1, 0.2])
    example = {"user": ids, "item": ids, "age": values, "price": values}
    serving.convert_module(Net(), example, repo, "m", output="logit")
    example = {name: example[name] for name in order.split()}
    with pytest.raises(InputError, match=r"another order.*allow_changed_inputs=True"):
        serving.convert_module(Net(), example, repo, "m", output="logit")
    options = {"output": "logit", "allow_changed_inputs": True}
    assert serving.convert_module(Net(), example, repo, "m", **options).folder.name == "2"
