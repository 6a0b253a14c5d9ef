"""What a checkpoint reader returns."""

from collections.abc import Iterable
from dataclasses import dataclass

from embedding_backend.store.schema import Table
from embedding_backend.store.writer import Chunk
from serving.convert.weights import DenseWeights


@dataclass(frozen=True)
class SourceTable:
    table: Table
    chunks: Iterable[Chunk]  # read once


@dataclass(frozen=True)
class Source:
    description: str
    tables: tuple[SourceTable, ...]
    weights: DenseWeights
    # Set when the checkpoint records its transform, and that each table is one summed feature.
    transform: str | None = None
