"""Published architectures, written as their papers describe them, convert from both exporters."""

import itertools
import os

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.support.exports import EXPORTERS, check_conversion

SIZES, ITEMS, WIDTH = (90, 7, 2, 300), 200, 8
FIELDS = len(SIZES)


def mlp(*sizes):
    pairs = itertools.pairwise(sizes)
    return nn.Sequential(*[m for a, b in pairs for m in (nn.Linear(a, b), nn.PReLU())][:-1])


class Fields(nn.Module):
    """A table for each field, giving [B, FIELDS, WIDTH]."""

    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(size, WIDTH) for size in SIZES)

    def forward(self, fields):
        return torch.stack([table(fields[:, n]) for n, table in enumerate(self.tables)], 1)


class XDeepFM(nn.Module):
    inputs, outputs, tables = ("fields",), ("ctr",), 2

    def __init__(self):
        super().__init__()
        self.register_buffer("offsets", torch.tensor((0, *SIZES[:-1])).cumsum(0))
        self.linear, self.vectors = nn.Embedding(sum(SIZES), 1), nn.Embedding(sum(SIZES), WIDTH)
        self.cin = nn.ModuleList([nn.Conv1d(FIELDS * FIELDS, 6, 1), nn.Conv1d(FIELDS * 6, 6, 1)])
        self.top, self.deep = nn.Linear(12, 1), mlp(FIELDS * WIDTH, 16, 1)

    def forward(self, fields):
        ids = fields + self.offsets
        first = hidden = self.vectors(ids)
        pooled = []
        for layer in self.cin:
            hidden = layer(torch.einsum("bhd,bmd->bhmd", hidden, first).flatten(1, 2)).relu()
            pooled.append(hidden.sum(2))
        logit = self.linear(ids).sum(1) + self.top(torch.cat(pooled, 1))
        return (torch.sigmoid(logit + self.deep(first.flatten(1))),)


class AutoInt(nn.Module):
    inputs, outputs, tables = ("fields", "dense"), ("ctr",), FIELDS

    def __init__(self):
        super().__init__()
        self.fields, self.dense_vectors = Fields(), nn.Embedding(2, WIDTH)
        self.layers = nn.ModuleList(nn.MultiheadAttention(WIDTH, 2) for _ in range(2))
        self.top = nn.Linear((FIELDS + 2) * WIDTH, 1)

    def forward(self, fields, dense):
        scaled = self.dense_vectors(torch.arange(2)) * dense.unsqueeze(2)
        x = torch.cat([self.fields(fields), scaled], 1).transpose(0, 1)
        for layer in self.layers:
            x = (x + layer(x, x, x)[0]).relu()
        return (self.top(x.transpose(0, 1).flatten(1)).squeeze(1).sigmoid(),)


class PLE(nn.Module):
    inputs, outputs, tables = ("fields", "dense"), ("ctr", "ctcvr"), FIELDS

    def __init__(self):
        super().__init__()
        size = FIELDS * WIDTH + 2
        self.fields, self.norm = Fields(), nn.BatchNorm1d(size)
        self.experts = nn.ModuleList(
            nn.ModuleList(mlp(width, 8, 8) for _ in range(3)) for width in (size, 8)
        )
        self.gates = nn.ModuleList(
            nn.ModuleList(nn.Linear(width, count) for count in (2, 2, 3)) for width in (size, 8)
        )
        self.towers = nn.ModuleList(mlp(8, 4, 1) for _ in range(2))

    def forward(self, fields, dense):
        paths = [self.norm(torch.cat([self.fields(fields).flatten(1), dense], 1))] * 3
        for experts, gates in zip(self.experts, self.gates, strict=True):
            first, second, shared = (expert(x) for expert, x in zip(experts, paths, strict=True))
            choices = ([first, shared], [second, shared], [first, second, shared])
            paths = [
                (gate(x).softmax(1).unsqueeze(1) @ torch.stack(chosen, 1)).squeeze(1)
                for gate, x, chosen in zip(gates, paths, choices, strict=True)
            ]
        ctr, cvr = (tower(x).sigmoid() for tower, x in zip(self.towers, paths, strict=False))
        return ctr, ctr * cvr


class DIN(nn.Module):
    inputs, outputs, tables = ("item", "history"), ("ctr",), 1
    sequences = ("history",)

    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(ITEMS, WIDTH)
        self.attention, self.top = mlp(4 * WIDTH, 6, 1), mlp(2 * WIDTH, 8, 1)

    def forward(self, item, history):
        target, h = self.items(item), self.items(history)
        q = target.unsqueeze(1).expand_as(h)
        weights = self.attention(torch.cat([q, h, q - h, q * h], -1)) * (history > 0).unsqueeze(2)
        return (self.top(torch.cat([target, (weights * h).sum(1)], 1)).sigmoid(),)


class DIEN(nn.Module):
    inputs, outputs, tables = ("item", "history", "length"), ("ctr",), 2

    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(ITEMS, WIDTH // 2, padding_idx=0)
        self.categories = nn.Embedding(9, WIDTH // 2)
        self.register_buffer("category_of", torch.randint(9, (ITEMS,)))
        self.extractor = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.gates, self.candidate = nn.Linear(2 * WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.top = mlp(3 * WIDTH, 8, 1)

    def embed(self, ids):
        return torch.cat([self.items(ids), self.categories(self.category_of[ids])], -1)

    def forward(self, item, history, length):
        target, behaviours = self.embed(item), self.embed(history)
        interests, _ = self.extractor(behaviours)
        present = torch.arange(history.shape[1]) < length.unsqueeze(1)
        scores = (interests * target.unsqueeze(1)).sum(2).masked_fill(~present, -1e9).softmax(1)
        state = torch.zeros_like(target)
        for x, score in zip(interests.unbind(1), scores.unbind(1), strict=True):
            reset, update = self.gates(torch.cat([x, state], 1)).sigmoid().chunk(2, 1)
            new = self.candidate(torch.cat([x, reset * state], 1)).tanh()
            state = state + score.unsqueeze(1) * update * (new - state)
        total = (behaviours * present.unsqueeze(2)).sum(1)
        return (self.top(torch.cat([target, state, total], 1)).sigmoid(),)


class HSTU(nn.Module):
    inputs, outputs, tables = ("item", "history", "times", "length"), ("logit", "user"), 2
    sequences = ("history", "times")

    def __init__(self):
        super().__init__()
        self.items, self.positions = nn.Embedding(ITEMS, WIDTH), nn.Embedding(32, WIDTH)
        self.time_bias = nn.Parameter(torch.randn(16))
        self.uvqk, self.out = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, item, history, times, length):
        steps = torch.arange(history.shape[1])
        x = self.items(history) * WIDTH**0.5 + self.positions(steps)
        u, v, q, k = functional.silu(self.uvqk(functional.layer_norm(x, [WIDTH]))).chunk(4, 2)
        gaps = (times.unsqueeze(2) - times.unsqueeze(1)).abs().clamp(min=1)
        bias = self.time_bias[(gaps.float().log() / 0.77).long().clamp(0, 15)]
        weights = functional.silu(q @ k.transpose(1, 2) + bias) * (steps[:, None] >= steps)
        x = x + self.out(functional.layer_norm(weights @ v, [WIDTH], eps=0.1) * u)
        user = functional.normalize(x[torch.arange(x.shape[0]), length - 1])
        return (user * self.items(item)).sum(1), user


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("architecture", [XDeepFM, AutoInt, PLE, DIN, DIEN, HSTU])
def test_an_architecture_matches_its_module(tmp_path, architecture, exporter):
    is_slow = exporter == "dynamo" and architecture is not HSTU
    if is_slow and "CTRSERVE_TEST_EVERY_GRAPH" not in os.environ:
        pytest.skip("dynamo takes seconds; set CTRSERVE_TEST_EVERY_GRAPH")
    rng = np.random.default_rng(0)

    def make_request(rows, length):
        lengths = rng.integers(1, length + 1, rows)
        present = np.arange(length) < lengths[:, None]
        every = {
            "fields": rng.integers(0, SIZES, (rows, FIELDS)),
            "dense": rng.normal(size=(rows, 2)).astype(np.float32),
            "item": rng.integers(1, ITEMS, rows),
            "history": rng.integers(1, ITEMS, (rows, length)) * present,
            "times": 1_700_000_000 + rng.integers(0, 9000, (rows, length)).cumsum(1),
            "length": lengths,
        }
        return {name: every[name] for name in architecture.inputs}

    torch.manual_seed(0)
    outputs, sequences = list(architecture.outputs), getattr(architecture, "sequences", ())
    shared = architecture.inputs[1:]  # The first is the candidate.
    converted = check_conversion(
        architecture(), make_request, outputs, tmp_path, exporter, sequences, shared
    )
    # TorchScript flattens `x[rows, length - 1]`, so that a length of 0 reads the row before.
    assert converted.info.signature.batched == ((architecture, exporter) != (HSTU, "torchscript"))
    assert len(converted.schema.tables) == architecture.tables
