"""The trainer's dense net and its transform."""

import math
from itertools import combinations

import pytest
import torch

from serving.training.dlrm import DenseNet, log1p_transform


def test_the_net_equals_its_definition():
    torch.manual_seed(0)
    net = DenseNet(3, 4, bottom=[8, 5], top=[6, 1])
    dense, embeddings = torch.randn(7, 3), torch.randn(7, 20)
    bottom = net.bottom[1](net.bottom[0](dense).relu()).relu()
    pairs = [(a * b).sum(1) for a, b in combinations([bottom, *embeddings.split(5, dim=1)], 2)]
    expected = net.top[1](net.top[0](torch.column_stack([bottom, *pairs])).relu())
    torch.testing.assert_close(net(dense, embeddings), expected)


def test_the_state_dict_holds_only_the_layers():
    shapes = {key: tuple(w.shape) for key, w in DenseNet(13, 26, [4], [1]).state_dict().items()}
    assert shapes == {
        "bottom.0.weight": (4, 13),
        "bottom.0.bias": (4,),
        "top.0.weight": (1, 4 + 351),
        "top.0.bias": (1,),
    }


def test_the_transform_reads_missing_and_negative_as_zero():
    values = log1p_transform(torch.tensor([math.nan, -3, 0, 9]))
    assert values.tolist() == pytest.approx([0, 0, 0, math.log(10)])
