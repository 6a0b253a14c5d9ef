"""Models with random weights, for benchmarks."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np

from embedding_backend.store.schema import Feature, Table
from embedding_backend.store.writer import Chunk, chunk_rows, seal, write_table
from loadtests.traces import raw_ids
from serving.convert.weights import Cross, DenseWeights, Linear

CROSS_LAYERS = 3
MLPERF_ROWS = (
    *(40_000_000, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 40_000_000, 3_067_956, 405_282, 10),
    *(2209, 11938, 155, 4, 976, 14, 40_000_000, 40_000_000, 40_000_000, 590_152, 12973, 108, 36),
)
MLPERF_BAGS = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)


def random_weights(
    bottom: Sequence[int], features: int, top: Sequence[int], *, cross_rank: int = 0, seed: int = 0
) -> DenseWeights:
    """`bottom` starts with the number of dense values; `top` lists only output sizes."""
    rng = np.random.default_rng(seed)

    def linear(inputs: int, outputs: int) -> Linear:
        weight = rng.standard_normal((outputs, inputs), np.float32) / np.float32(math.sqrt(inputs))
        return Linear(weight, rng.standard_normal(outputs, np.float32) / np.float32(10))

    width = bottom[-1]
    joined = width + (features * width if cross_rank else math.comb(features + 1, 2))
    return DenseWeights(
        tuple(linear(*sizes) for sizes in pairwise(bottom)),
        tuple(
            Cross(linear(joined, cross_rank).weight, linear(cross_rank, joined))
            for _ in range(CROSS_LAYERS if cross_rank else 0)
        ),
        tuple(linear(*sizes) for sizes in pairwise((joined, *top))),
    )


def random_chunks(table: Table, seed: int) -> Iterator[Chunk]:
    """`table.rows` rows; row n of a hashed table has the id `raw_ids(n)`."""
    rng = np.random.default_rng(seed)
    step = chunk_rows(table.width)
    for start in range(0, table.rows, step):
        numbers = np.arange(start, min(start + step, table.rows))
        rows = rng.random((len(numbers), table.width), np.float32)
        rows -= np.float32(0.5)
        yield Chunk(rows, raw_ids(numbers) if table.hashed else None)


def write_tables(folder: Path, tables: Sequence[Table], bags: Sequence[int] | None = None) -> Path:
    """A version folder with one feature per table, and no dense part."""
    written = [write_table(folder, n, t, random_chunks(t, n)) for n, t in enumerate(tables)]
    sizes = bags or [1] * len(tables)
    features = [Feature(t.name, t.name, bag=bag) for t, bag in zip(tables, sizes, strict=True)]
    seal(folder, written, features, {})
    return folder
