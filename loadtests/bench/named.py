"""DeepFM and DIN as their owners would write them, for the benchmarks of named models."""

import itertools
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from loadtests.fixtures.traces import zipf_rows
from serving.protocol.named import Tensors

FIELDS, DENSE, WIDTH, TABLE_ROWS, HISTORY, CATEGORIES = 26, 13, 16, 200_000, 50, 1000


def _mlp(*sizes: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for before, after in itertools.pairwise(sizes):
        layers += [nn.Linear(before, after), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


class DeepFm(nn.Module):
    """DeepFM as libraries write it, with a deep and a wide table for each field."""

    def __init__(self) -> None:
        super().__init__()
        self.deep = nn.ModuleList(nn.Embedding(TABLE_ROWS, WIDTH) for _ in range(FIELDS))
        self.wide = nn.ModuleList(nn.Embedding(TABLE_ROWS, 1) for _ in range(FIELDS))
        self.mlp = _mlp(FIELDS * WIDTH + DENSE, 256, 128, 1)

    def forward(self, dense: Tensor, *fields: Tensor) -> Tensor:
        deep = torch.stack([table(ids) for table, ids in zip(self.deep, fields, strict=True)], 1)
        wide = torch.cat([table(ids) for table, ids in zip(self.wide, fields, strict=True)], 1)
        pairs = (deep.sum(1) ** 2 - (deep**2).sum(1)).sum(1, keepdim=True) / 2
        top = self.mlp(torch.cat([deep.flatten(1), dense], 1))
        return torch.sigmoid(wide.sum(1, keepdim=True) + pairs + top)

    @staticmethod
    def request(rng: np.random.Generator, rows: int) -> Tensors:
        ids = zipf_rows(rng, TABLE_ROWS, (FIELDS, rows))
        fields = {f"C{number}": own for number, own in enumerate(ids)}
        return {"dense": rng.random((rows, DENSE), np.float32), **fields}


class Din(nn.Module):
    """The Deep Interest Network, which attends over a history of items and their categories."""

    def __init__(self) -> None:
        super().__init__()
        self.user, self.item = nn.Embedding(TABLE_ROWS, WIDTH), nn.Embedding(TABLE_ROWS, WIDTH)
        self.category = nn.Embedding(CATEGORIES, WIDTH)
        self.attention, self.mlp = _mlp(8 * WIDTH, 36, 1), _mlp(5 * WIDTH, 200, 80, 1)

    def forward(
        self, user: Tensor, item: Tensor, category: Tensor, items: Tensor, categories: Tensor
    ) -> Tensor:
        target = torch.cat([self.item(item), self.category(category)], -1)
        history = torch.cat([self.item(items), self.category(categories)], -1)
        query = target[:, None].expand_as(history)
        weights = self.attention(torch.cat([query, history, query - history, query * history], -1))
        interest = (weights * (items > 0)[..., None] * history).sum(1)
        return torch.sigmoid(self.mlp(torch.cat([self.user(user), target, interest], -1)))

    @staticmethod
    def request(rng: np.random.Generator, rows: int) -> Tensors:
        item, items = (
            zipf_rows(rng, TABLE_ROWS, (rows,)),
            zipf_rows(rng, TABLE_ROWS, (rows, HISTORY)),
        )
        return {
            "user": zipf_rows(rng, TABLE_ROWS, (rows,)),
            "item": item,
            "category": item % CATEGORIES,
            "items": items,
            "categories": items % CATEGORIES,
        }


def export(model: DeepFm | Din, path: Path) -> None:
    for table in model.modules():
        if isinstance(table, nn.Embedding):
            nn.init.normal_(table.weight, std=0.05)
    example = model.request(np.random.default_rng(0), 2)
    with warnings.catch_warnings(action="ignore"):  # The exporter warns that it is the older one.
        torch.onnx.export(
            model.eval(),
            tuple(map(torch.from_numpy, example.values())),
            path,
            input_names=list(example),
            output_names=["p"],
            dynamic_axes={name: {0: "batch"} for name in (*example, "p")},
            dynamo=False,
        )
