"""The reader of facebookresearch/dlrm's checkpoints."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from embedding_backend.base.errors import InputError
from embedding_backend.formats.source import SourceTable
from embedding_backend.formats.stored import StoredArray, as_float32
from embedding_backend.store.writer import Chunk, chunk_rows
from serving.convert.checkpoints.finding import Weights
from serving.convert.checkpoints.tensors import Tensors
from serving.convert.source import Source
from serving.convert.weights import DenseWeights, Linear
from serving.repository.layout import FACEBOOK_DLRM

INTERACTIONS = ("dot", "dot_itself", "cat")


def read_facebook(state: Weights, interaction: str | None) -> Source:
    """Read a state dict. Without `interaction`, the top MLP's shape must tell which it is."""
    tensors = Tensors(state.tensors, "a facebookresearch/dlrm model")

    def numbers(stem: str) -> list[int]:
        matches = (re.fullmatch(rf"{stem}\.(\d+)\.weight", key) for key in tensors.remaining)
        found = sorted(int(match[1]) for match in matches if match)
        step = 2 if stem != "emb_l" and 1 not in found else 1  # activations take the odd numbers
        for place, number in enumerate(found):
            if number != place * step:
                raise InputError(f"the tensor {stem}.{place * step}.weight is missing")
        return found

    def mlp(stem: str) -> tuple[Linear, ...]:
        return tuple(tensors.linear(f"{stem}.{number}.") for number in numbers(stem))

    bottom, top = mlp("bot_l"), mlp("top_l")
    tables, weighted = [], []
    for number in numbers("emb_l"):
        table = tensors.table(f"emb_{number}", f"emb_l.{number}.weight")
        if f"v_W_l.{number}" in tensors.remaining:
            table = _weighted(table, tensors.array(f"v_W_l.{number}"))
            weighted.append(table.table.name)
        tables.append(table)
    tensors.finish()
    weights = _in_torchrec_order(DenseWeights(bottom, (), top), len(tables) + 1, interaction)
    return Source(FACEBOOK_DLRM, tuple(tables), weights, weighted=tuple(weighted))


def _in_torchrec_order(weights: DenseWeights, vectors: int, chosen: str | None) -> DenseWeights:
    """Work out the interaction, and put the first top layer's columns in TorchRec's order.

    This model lists the lower triangle of products by rows, and TorchRec the upper.
    """
    width = weights.width
    first = weights.top[0]
    # For each of INTERACTIONS, how many of the layer's inputs follow the bottom MLP's output.
    sizes = (math.comb(vectors, 2), math.comb(vectors + 1, 2), (vectors - 1) * width)
    fits = [
        kind
        for kind, size in zip(INTERACTIONS, sizes, strict=True)
        if width + size == first.weight.shape[1] and chosen in (None, kind)
    ]
    if not fits:
        raise InputError(
            f"the top MLP takes {first.weight.shape[1]} inputs, which does not fit {vectors - 1} "
            f"tables {width} wide under {chosen or 'any'} interaction. Is a table missing, or is "
            "this one rank's share of a distributed run?"
        )
    if len(fits) > 1:
        raise InputError(
            f"the shapes fit two interactions; give --option interaction={'|'.join(fits)}"
        )
    weights = replace(weights, interaction=fits[0])
    if not weights.has_products:
        return weights
    lower = np.zeros((vectors, vectors), np.int64)
    row, column = np.tril_indices(vectors, -weights.first_diagonal)
    lower[column, row] = np.arange(len(row))
    pairs = lower[np.triu_indices(vectors, weights.first_diagonal)]
    columns = np.concatenate([np.arange(width), width + pairs])
    moved = Linear(np.ascontiguousarray(first.weight[:, columns]), first.bias)
    return replace(weights, top=(moved, *weights.top[1:]))


def _weighted(source: SourceTable, scales: StoredArray) -> SourceTable:
    """Multiply each row by its pooling weight."""
    if not scales.is_float or scales.shape != (source.table.rows,):
        raise InputError(f"the pooling weights of {source.table.name} are {scales}, not one a row")

    def chunks() -> Iterator[Chunk]:
        blocks = scales.blocks(chunk_rows(source.table.width))
        for chunk, block in zip(source.chunks, blocks, strict=True):
            yield Chunk(chunk.rows * as_float32(block)[:, None])

    return replace(source, chunks=chunks())
