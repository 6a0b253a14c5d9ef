"""A module's arithmetic on ids of all 64 bits."""

import pytest
import torch

from tests.support.named_modules import Net, assert_serves, named

t = torch.tensor


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_arithmetic_on_raw_ids_is_exact(repo, caplog):
    def forward(net, x):
        ids = (x // 7, x.clamp(-9, 1000), x.clamp(min=5), torch.minimum(x, -x), x >> 2)
        rows = net.e(torch.stack(ids) % 19)
        return rows[:1].index_add(0, t([0] * 4), rows[1:])[0]

    engine = named(net := Net(forward), torch.arange(3), repo)
    assert "warning" not in caplog.text
    assert_serves(engine, net, t([-1, (1 << 31) + 5, (1 << 62) + 12345, -(1 << 55) - 7] * 4))


def test_a_sum_of_ids_that_is_not_exact_in_64_bits_gets_a_warning(repo, caplog):
    engine = named(net := Net(lambda n, x: n.e(x.sum(1) % 19)), torch.randint(9, (4, 2)), repo)
    assert "above 2^53 in x" in caplog.text
    assert_serves(engine, net, torch.randint(1 << 40, (9, 2)))
