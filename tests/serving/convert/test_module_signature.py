"""The choice of a signature, for a module that is given none."""

import pytest
import torch

import serving
from embedding_backend.base.errors import InputError
from tests.support.named_modules import Net, assert_serves


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("forward", "said"),
    [
        (lambda n, x: n.e(x).sum(1).sigmoid(), "packed, since it can be"),
        (lambda n, x: n.e(x % 7).sum(1).sigmoid(), "named, since it cannot be packed: the ids"),
        (lambda n, x: n.e(x).sum(1).cumsum(0).sigmoid(), "named, since"),
        (lambda n, x: n.e(x).sum(1), "named, since it cannot be packed: say what"),
    ],
)
def test_with_no_signature_a_module_is_packed_if_it_can_be(repo, caplog, forward, said):
    converted = serving.convert_module(net := Net(forward), torch.arange(4), repo, "m")
    assert said.startswith(converted.signature)
    assert f"m is {said}" in caplog.text
    if converted.signature == "named":
        assert_serves(serving.Engine.load(repo / "m"), net, torch.arange(20))


def test_with_no_signature_a_branch_through_item_is_refused(repo):
    net = Net(lambda n, x, y: (n.e(x).sum(1) + (y if y.max().item() < 9 else -y)).sigmoid())
    with pytest.raises(InputError, match="branch on its input's values"):
        serving.convert_module(net, (torch.arange(4), torch.rand(4)), repo, "m")
