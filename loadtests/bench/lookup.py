"""Lookup and pool on one CPU thread, beside FBGEMM's inference op."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
    IntNBitTableBatchedEmbeddingBagsCodegen,
)

from embedding_backend import Tables, open_tables
from embedding_backend.base.arrays import Int64s
from embedding_backend.store.codecs import CODECS, RowType
from embedding_backend.store.reader import LocalStore
from embedding_backend.store.schema import Table
from loadtests.bench.rounds import Seconds, interleave, print_markdown, processor, rate, ratio
from loadtests.fixtures.models import MLPERF_BAGS, write_tables
from loadtests.fixtures.traces import raw_ids, zipf_rows

TABLES, ROWS = 26, 200_000
IDS_PER_ROUND, ROUNDS = 500_000, 15
_DISTINCT_IDS = 4_000_000  # cycled through, so that no processor cache holds the rows


@dataclass(frozen=True)
class LookupCase:
    """A kind of table and bag, and the batch sizes at which it is measured."""

    width: int
    dtype: RowType = "fp32"
    multi_hot: bool = False
    hashed: bool = False
    batch_sizes: tuple[int, ...] = (1, 256, 2048)


CASES = (
    LookupCase(64, batch_sizes=(1024,)),
    LookupCase(16),
    LookupCase(16, hashed=True),
    *(LookupCase(128, dtype) for dtype in CODECS),
    *(LookupCase(128, dtype, multi_hot=True) for dtype in CODECS),
    LookupCase(64, hashed=True, batch_sizes=(1024,)),
    LookupCase(128, hashed=True),
)


def fbgemm(store: LocalStore) -> Any:
    """Copy a store's rows into FBGEMM's op, which keeps int8 scales and offsets as float16."""
    operator = IntNBitTableBatchedEmbeddingBagsCodegen(
        [
            (table.name, table.rows, table.width, SparseType(table.dtype), EmbeddingLocation.HOST)
            for table in store.schema.tables
        ],
        device="cpu",
        output_dtype=SparseType.FP32,
    )
    operator.initialize_weights()
    for (rows, trailer), own in zip(operator.split_embedding_weights(), store.tables, strict=True):
        rows.copy_(torch.from_numpy(own.rows[:, : rows.shape[1]].copy()))
        if trailer is not None:
            halves = own.rows.view(np.float32)[:, -2:].astype(np.float16)
            trailer.copy_(torch.from_numpy(halves.view(np.uint8)))
    return operator


def measure(case: LookupCase) -> Iterator[Sequence[object]]:
    """Yield a row of results for each of a case's batch sizes."""
    bags = np.array(MLPERF_BAGS if case.multi_hot else [1] * TABLES)
    with tempfile.TemporaryDirectory() as folder:
        schema = [Table(f"t{n}", case.width, case.hashed, ROWS, case.dtype) for n in range(TABLES)]
        tables = open_tables(write_tables(Path(folder), schema, bags.tolist()))
        peer = fbgemm(LocalStore(tables.store.folder))
        for rows in case.batch_sizes:
            seconds = _time_both(tables, peer, bags, rows)
            yield (
                "raw 64-bit" if case.hashed else "direct",
                "multi-hot" if case.multi_hot else "one-hot",
                case.width,
                case.dtype,
                f"{rows:,}",
                *(rate(rows * bags.sum(), seconds[name]) for name in ("ours", "peer")),
                ratio(seconds["ours"], seconds["peer"]),
            )


def _time_both(tables: Tables, peer: Any, bags: Int64s, rows: int) -> dict[str, Seconds]:
    """Check that our lookup and FBGEMM's agree, and time them on the same batches."""
    table = tables.store.schema.tables[0]
    size = rows * int(bags.sum())
    count = min(30_000, _DISTINCT_IDS // size)
    numbers = zipf_rows(np.random.default_rng(0), ROWS, (count, rows, size // rows))
    ours = list(raw_ids(numbers) if table.hashed else numbers)
    # FBGEMM gets its own layout ready made: int32, table by table.
    parts = [part.reshape(count, -1) for part in np.split(numbers, bags.cumsum()[:-1], axis=2)]
    theirs = list(torch.from_numpy(np.hstack(parts).astype(np.int32)))
    offsets = torch.tensor([0, *bags.repeat(rows).cumsum()], dtype=torch.int32)
    tolerance = 1e-3 * bags.max() if table.dtype == "int8" else 1e-4
    np.testing.assert_allclose(tables.pool(ours[0]), peer(theirs[0], offsets), atol=tolerance)
    contenders = {
        "ours": lambda n: tables.pool(ours[n % count]),
        "peer": lambda n: peer(theirs[n % count], offsets),
    }
    return interleave(contenders, min(1000, max(2, IDS_PER_ROUND // size)), ROUNDS)


def main() -> None:
    torch.set_num_threads(1)
    print(f"Lookups on {processor()}: {TABLES} tables x {ROWS:,}, Zipf 1.05, one thread.")
    with torch.inference_mode():
        print_markdown(
            ("ids", "bags", "width", "type", "batch", "ids/s", "FBGEMM", "ratio"),
            (row for case in CASES for row in measure(case)),
        )


if __name__ == "__main__":
    main()
