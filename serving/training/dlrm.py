"""The dense part of a DLRM: bottom MLP, dot interaction, top MLP."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn


def log1p_transform(dense: Tensor) -> Tensor:
    """Compute ln(max(x, 0) + 1) of raw counts, with NaN read as 0."""
    return torch.log1p(torch.where(dense > 0, dense, 0.0))


class DenseNet(nn.Module):
    """A DLRM without its tables.

    `bottom` and `top` are the layers' output sizes. `bottom` ends in the embedding width, and `top`
    ends in 1.
    """

    pairs: Tensor

    def __init__(
        self, dense_features: int, sparse_features: int, bottom: Sequence[int], top: Sequence[int]
    ) -> None:
        super().__init__()
        if not bottom or not top or top[-1] != 1:
            raise ValueError(f"need a bottom layer and a top that ends in 1, not {bottom}, {top}")
        self.dense_features = dense_features
        self.sparse_features = sparse_features
        self.width = bottom[-1]
        self.bottom_sizes = tuple(bottom)
        self.top_sizes = tuple(top)

        # TorchRec's order, (0,1), (0,2) ... (1,2) ..., as positions in the flattened products.
        vectors = sparse_features + 1
        row, column = torch.triu_indices(vectors, vectors, offset=1)
        self.register_buffer("pairs", row * vectors + column, persistent=False)
        self.bottom = _layers(dense_features, *bottom)
        self.top = _layers(self.width + len(self.pairs), *top)

    def forward(self, dense: Tensor, embeddings: Tensor) -> Tensor:
        """Compute logits [B, 1] from transformed dense [B, D] and embeddings [B, F * W]."""
        for layer in self.bottom:
            dense = torch.relu(layer(dense))
        vectors = torch.cat([dense, embeddings], dim=1)
        vectors = vectors.reshape(-1, self.sparse_features + 1, self.width)
        products = torch.bmm(vectors, vectors.transpose(1, 2)).flatten(1)
        hidden = torch.cat([dense, products.index_select(1, self.pairs)], dim=1)
        *inner, last = self.top
        for layer in inner:
            hidden = torch.relu(layer(hidden))
        logits: Tensor = last(hidden)
        return logits


def _layers(*sizes: int) -> nn.ModuleList:
    return nn.ModuleList(nn.Linear(inputs, outputs) for inputs, outputs in pairwise(sizes))
