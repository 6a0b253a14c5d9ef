"""The dense part in plain torch: what the ONNX graph is checked against."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from embedding_backend.base.arrays import Floats
from serving.convert.weights import DenseWeights, Linear


def transformed(dense: Tensor, transform: str) -> Tensor:
    """Apply a model's transform to raw dense values. Both logarithms read NaN as 0."""
    if transform == "none":
        return dense
    dense = dense.nan_to_num(0.0)
    return dense.clamp(min=0).log1p() if transform == "log1p" else (dense + 3).log()


def torch_model(
    weights: DenseWeights, transform: str, dtype: torch.dtype
) -> Callable[[Tensor, Tensor], Tensor]:
    """Return a function from raw dense [B, D] and embeddings [B, F * W] to scores [B, 1]."""

    def tensor(array: Floats) -> Tensor:
        return torch.tensor(array, dtype=dtype)

    def pair(layer: Linear) -> tuple[Tensor, Tensor]:
        return tensor(layer.weight), tensor(layer.bias)

    bottom = [pair(layer) for layer in weights.bottom]
    top = [pair(layer) for layer in weights.top]
    cross = [(tensor(layer.down), pair(layer.up)) for layer in weights.cross]
    # torch.compile cannot trace a function that reads NumPy's arrays, as these properties do.
    has_products, width, diagonal = weights.has_products, weights.width, weights.first_diagonal

    def forward(dense: Tensor, embeddings: Tensor) -> Tensor:
        dense = transformed(dense.to(dtype), transform)
        for layer in bottom:
            dense = linear(dense, *layer).relu()
        x = joined = torch.cat([dense, embeddings.to(dtype)], dim=1)
        for down, up in cross:
            x = joined * linear(linear(x, down), *up) + x
        if has_products:
            count = int(joined.shape[1]) // width
            vectors = joined.reshape(-1, count, width)
            row, column = map(torch.from_numpy, np.triu_indices(count, diagonal))
            x = torch.cat([dense, (vectors @ vectors.transpose(1, 2))[:, row, column]], dim=1)
        for layer in top[:-1]:
            x = linear(x, *layer).relu()
        return linear(x, *top[-1]).sigmoid()

    return forward
