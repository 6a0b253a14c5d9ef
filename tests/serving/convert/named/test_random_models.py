"""Seeded random models give their modules' outputs. CTRSERVE_TEST_SEEDS=FIRST:STOP tries others."""

import os
import random

import numpy as np
import pytest
import torch
from torch import nn

from serving import Engine
from tests.support.exports import EXPORTERS, check_conversion

SEEDS = range(*map(int, os.environ.get("CTRSERVE_TEST_SEEDS", "7:9").split(":")))
IDS, FIELDS = 50, 3  # Each id is below IDS.
ROWS = IDS * FIELDS

# Each gives an index of [B], [B, K] or [B, K, L] from a request.
INDICES = {
    "plain": lambda r: r["item"],
    "column": lambda r: r["fields"][:, 1],
    "columns": lambda r: r["fields"][:, 1:],
    "offsets": lambda r: r["fields"] + torch.arange(FIELDS) * IDS,
    "hash": lambda r: (r["item"] * 2654435761 + 7) % ROWS,
    "cross": lambda r: (r["item"][:, None] * 31 + r["fields"]) % ROWS,
    "quotient": lambda r: torch.div(r["item"], 7, rounding_mode="floor"),
    "bucket": lambda r: (r["dense"][:, :1] > torch.tensor([-1.0, 0.0, 0.5, 2.0])).sum(1),
    "from_float": lambda r: (r["dense"].abs() * 9).clamp(max=ROWS - 1).long(),
    "int32": lambda r: r["fields"].int(),
    "where": lambda r: torch.where(r["item"] > 44, r["fields"][:, 0], r["item"]),
    "mapped": lambda r: (torch.arange(IDS) * 7 % 11)[r["item"]],
    "history": lambda r: r["history"],
    "recent": lambda r: r["history"][:, -2:],
    "pairs": lambda r: r["fields"][:, :, None] + r["history"][:, None, :],
}


def _masked(rows, index):
    return rows * (index > 9).unsqueeze(-1)


# Each takes away the last axis of an index.
POOLS = {
    "sum": lambda rows, index: rows.sum(-2),
    "mean": lambda rows, index: rows.mean(index.dim() - 1),
    "kept_sum": lambda rows, index: rows.sum(-2, keepdim=True).squeeze(-2),
    "max": lambda rows, index: rows.amax(-2),
    "first": lambda rows, index: rows[..., 0, :],
    "square": lambda rows, index: rows.sum(-2) ** 2 - (rows**2).sum(-2),
    "masked_sum": lambda rows, index: _masked(rows, index).sum(-2),
    "masked_mean": lambda rows, index: (
        _masked(rows, index).sum(-2) / (index > 9).sum(-1, keepdim=True).clamp(min=1)
    ),
    "attention": lambda rows, index: (
        rows.sum(-1).masked_fill(index < 5, -1e4).softmax(-1).unsqueeze(-1) * rows
    ).sum(-2),
}
FIXED_SIZE = INDICES.keys() - {"history", "recent", "pairs"}
ENDINGS = {
    "probability": torch.sigmoid,
    "flat_logit": lambda x: x[:, 0],
    "classes": lambda x: x.softmax(1),
}


class RandomModel(nn.Module):
    def __init__(self, seed):
        super().__init__()
        draw = random.Random(seed)
        torch.manual_seed(seed)
        widths = draw.choices((1, 4, 4, 8, 130), k=draw.randint(1, 4))
        self.tables = nn.ParameterList(torch.randn(ROWS, width) / 3 for width in widths)
        self.features = []
        for _ in range(draw.randint(2, 7)):
            index = draw.choice(sorted(INDICES))
            flattens = index in FIXED_SIZE and draw.random() < 0.4
            pools = () if flattens else draw.choices(sorted(POOLS), k=2)
            self.features.append((index, draw.randrange(len(widths)), draw.random() < 0.2, pools))
        self.dense_place = draw.randint(0, len(self.features))
        self.endings = draw.choices(sorted(ENDINGS), k=draw.randint(1, 3))
        self.hidden = nn.LazyLinear(8)
        self.heads = nn.ModuleList(nn.Linear(8, draw.randint(1, 3)) for _ in self.endings)

    def forward(self, item, fields, history, dense):
        request = {"item": item, "fields": fields, "history": history, "dense": dense}
        # Every input is read, since TorchScript drops the others.
        parts = [dense + (item + fields[:, 0] + history[:, 0]).unsqueeze(1) / 99]
        for kind, number, subscripts, pools in self.features:
            index, table = INDICES[kind](request), self.tables[number]
            rows = table[index] if subscripts else nn.functional.embedding(index, table)
            for pool in pools[: index.dim() - 1]:
                rows, index = POOLS[pool](rows, index), index[..., 0]
            parts.append(rows.flatten(1))
        parts.insert(self.dense_place, parts.pop(0))
        hidden = torch.tanh(self.hidden(torch.cat(parts, 1)))
        return tuple(ENDINGS[e](h(hidden)) for e, h in zip(self.endings, self.heads, strict=True))


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_model_matches_its_module(tmp_path, seed, exporter):
    rng = np.random.default_rng(seed)

    def make_request(rows, length):
        return {
            "item": rng.integers(0, IDS, rows),
            "fields": rng.integers(0, IDS, (rows, FIELDS)),
            "history": rng.integers(0, IDS, (rows, length)),
            "dense": rng.normal(size=(rows, 2)).astype(np.float32),
        }

    model = RandomModel(seed)
    model(*map(torch.from_numpy, make_request(2, 6).values()))  # This sizes the lazy layer.
    outputs = [f"head_{number}" for number in range(len(model.heads))]
    sequences = ("history",) if seed % 2 else ()
    shared = rng.choice(["item", "fields", "history", "dense"], rng.integers(1, 4), replace=False)
    converted = check_conversion(
        model, make_request, outputs, tmp_path, exporter, sequences, shared.tolist()
    )
    assert converted.info.signature.batched, converted.info.unbatched_because
    # Dynamo may write a second copy of a small table, so equal tables count once.
    stored = Engine.load(converted.folder, device="cpu").tables
    assert {stored.rows(name, np.arange(ROWS)).tobytes() for name in stored.names} == {
        model.tables[number].detach().numpy().tobytes() for _, number, _, _ in model.features
    }
