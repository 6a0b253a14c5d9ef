"""Tables that a delta would leave half stale: tied ones, and those with pooling weights."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import serving
from embedding_backend import open_tables
from embedding_backend.base.errors import InputError
from serving.cli.main import app
from serving.convert.graph import Builder, matrix
from serving.updates.compact import compact
from tests.support.states import SIZES, facebook_state, saved, snapshot


def ctrserve(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


@pytest.fixture
def model(tmp_path):
    return tmp_path / "repo/m"


@pytest.fixture
def update(tmp_path, model):
    def update(table, rows):
        np.save(tmp_path / "rows.npy", np.float32(rows))
        return ctrserve("update", model, tmp_path / "rows.npy", "--table", table)

    return update


@pytest.fixture
def no_notes(monkeypatch):
    """Make conversion write a version as it was before it had notes."""
    monkeypatch.setattr("serving.convert.pipeline.write_notes", lambda *_: None)


class Net(nn.Module):
    def __init__(self, use):
        super().__init__()
        torch.manual_seed(0)
        self.use, self.user, self.item = use, nn.Embedding(9, 2), nn.Embedding(12, 2)

    def forward(self, user, item):
        self.penalty = self.user.weight.square().sum()  # It does not reach the output.
        return (self.use(self, self.user(user)) * self.item(item)).sum(1).sigmoid()


USES = {
    "product": lambda net, user: (user @ net.item.weight.T).logsumexp(1, keepdim=True),
    "mean": lambda net, user: user + net.item.weight.mean(0),
    "one row": lambda net, user: user + net.item(torch.tensor([3])),
    "numpy": lambda net, user: user + float(net.item.weight.detach().numpy().sum()),
}


def convert(model, use, **options):
    example = (torch.arange(3), torch.arange(3))
    serving.convert_module(Net(USES[use]), example, model.parent, model.name, **options)


def assert_only_item_is_tied(model, update):
    assert ctrserve("inspect", model).count("tied weights") == 1
    before = snapshot(model)
    with pytest.raises(InputError, match=r"'item' is tied.*Convert the model again"):
        update("item", np.ones((12, 2)))
    assert snapshot(model) == before
    assert "Published delta 1" in update("user", np.ones((9, 2)))


@pytest.mark.parametrize("use", USES)
def test_a_modules_tied_table_is_printed_and_takes_no_delta(model, update, caplog, use):
    convert(model, use)
    assert "also stay in the dense graph: item." in caplog.text
    assert_only_item_is_tied(model, update)
    compact(model)
    assert_only_item_is_tied(model, update)


@pytest.mark.usefixtures("no_notes")
@pytest.mark.parametrize("dtype", ["fp32", "fp16", "int8"])
def test_with_no_notes_a_tied_table_is_found_in_the_graph(model, update, dtype):
    convert(model, "product", dtype=dtype)
    assert_only_item_is_tied(model, update)


def test_a_table_that_a_dense_graph_also_holds_is_tied(tmp_path, model, update, caplog):
    rng = np.random.default_rng(0)
    user, item = (rng.normal(size=(rows, 2)).astype(np.float32) for rows in (9, 12))
    np.savez(tmp_path / "tables.npz", user=user, item=item)
    graph = Builder("own")
    vectors = graph.op("Gather", "embeddings", np.array([0, 1]), axis=1)
    graph.op("ReduceMax", graph.op("MatMul", vectors, item.T), axes=[1], output="score")
    onnx.save(graph.model([matrix("embeddings", 4)]), tmp_path / "dense.onnx")
    (tmp_path / "spec.toml").write_text('[dense]\noutput = "logit"')
    flags = ("--dense", tmp_path / "dense.onnx", "--spec", tmp_path / "spec.toml")
    flags += ("--option", "tables=user,item", "--out", model.parent, "--name", "m")
    ctrserve("convert", tmp_path / "tables.npz", *flags)
    assert "also stay in the dense graph: item." in caplog.text
    assert_only_item_is_tied(model, update)


def test_two_tables_that_are_one_weight_get_a_warning(model, caplog):
    net = Net(lambda _, user: user)
    net.user.weight = net.item.weight
    serving.convert_module(net, (torch.arange(3), torch.arange(3)), model.parent, "m")
    assert "user and item share their weights" in caplog.text


def convert_weighted(tmp_path, model):
    state = facebook_state(10) | {"v_W_l.0": torch.linspace(0.5, 2, SIZES["user"])}
    ctrserve("convert", saved(tmp_path, state), "--out", model.parent, "--name", "m")
    return state


def test_pooling_weights_are_printed_and_their_rows_cannot_be_set(tmp_path, model, update, caplog):
    state = convert_weighted(tmp_path, model)
    assert "(v_W_l) are multiplied into the rows of emb_0." in caplog.text
    assert ctrserve("inspect", model).count("pooling weights") == 1
    with pytest.raises(InputError, match=r"'emb_0' .* pooling weights .* Convert the newer"):
        update("emb_0", state["emb_l.0.weight"])
    caplog.clear()
    update("emb_1", state["emb_l.1.weight"])
    (tmp_path / "gone.txt").write_text("3\n")
    ctrserve("update", model, "--delete", f"emb_0={tmp_path / 'gone.txt'}")
    assert not open_tables(model / "1").rows("emb_0", [3]).any()
    assert not caplog.text


@pytest.mark.usefixtures("no_notes")
def test_with_no_notes_an_update_warns_of_pooling_weights(tmp_path, model, update, caplog):
    update("emb_0", convert_weighted(tmp_path, model)["emb_l.0.weight"])
    assert "does not record whether its checkpoint had pooling weights" in caplog.text
