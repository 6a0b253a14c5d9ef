"""The rate at which logs become a model's arrays, against pyarrow reading the same files.

python -m loadtests.bench.logs [--rows 500000] [--rounds 3]
"""

import argparse
import collections
import functools
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from embedding_backend.base.arrays import Int64s
from loadtests.bench.rounds import interleave, print_markdown, processor, rate, ratio
from serving.logs.columns import LogColumns
from serving.logs.criteo import read_chunks
from serving.logs.for_model import read_for_model
from serving.logs.layout import DENSE_COLUMNS, ID_COLUMNS
from serving.logs.named import read_named
from serving.protocol.named import NamedSignature, NamedTensor
from serving.protocol.signature import ANY_SIZE, TEXT

FEATURES = tuple(f"feature{number}" for number in range(26))
HISTORY = 50


@dataclass(frozen=True)
class Case:
    """A log's columns, and the reader that a command would use for them."""

    name: str
    columns: dict[str, pa.Array]
    read: Callable[[Path], Iterator[object]]


def cases(rows: int) -> Iterator[Case]:
    """Make logs with a label, 13 counts and 26 Zipf ids. A tenth of the counts are missing."""
    random = np.random.default_rng(0)

    def ids(count: int) -> pa.Array:
        return pa.array(random.zipf(1.2, count) * 2654435761 % (1 << 32))

    def lists(sizes: Int64s) -> pa.Array:
        return pa.ListArray.from_arrays(np.append(0, sizes.cumsum()), ids(int(sizes.sum())))

    def text(form: str) -> pa.Array:
        return pa.array(map(form.format, ids(rows).to_pylist()))

    def named(**inputs: tuple[str, tuple[int, ...]]) -> Callable[[Path], Iterator[object]]:
        inputs |= dict.fromkeys(DENSE_COLUMNS, ("FP32", ()))
        tensors = (NamedTensor(n, kind, (ANY_SIZE, *shape)) for n, (kind, shape) in inputs.items())
        return functools.partial(read_named, signature=NamedSignature(tuple(tensors), (), True))

    common = {"label": pa.array(random.integers(0, 2, rows))}
    for name in DENSE_COLUMNS:
        common[name] = pa.array(random.geometric(0.02, rows), mask=random.random(rows) < 0.1)
    packed = functools.partial(
        read_for_model, candidates=[LogColumns(FEATURES, DENSE_COLUMNS)], dense=len(DENSE_COLUMNS)
    )
    yield Case("Criteo's format", common | {n: text("{:08x}") for n in ID_COLUMNS}, read_chunks)
    decimal = common | {name: ids(rows) for name in FEATURES}
    yield Case("packed, decimal ids", decimal, packed)
    bags = {name: lists(random.integers(0, 11, rows)) for name in FEATURES[:4]}
    yield Case("packed, with 4 bags of 0 to 10", decimal | bags, packed)
    integers = dict.fromkeys(FEATURES, ("INT64", ()))
    yield Case("named, decimal ids", decimal, named(**integers))
    history = decimal | {"history": lists(np.full(rows, HISTORY))}
    reader = named(**integers, history=("INT64", (HISTORY,)))
    yield Case(f"named, with a history of {HISTORY}", history, reader)
    strings = common | {name: text("com.example.{:x}") for name in FEATURES}
    yield Case("named, strings", strings, named(**dict.fromkeys(FEATURES, (TEXT, ()))))


def write_csv(columns: dict[str, pa.Array], path: Path) -> None:
    """Write columns with no quotes, and with | between a list's values."""
    flat = {
        name: pc.binary_join(column.cast(pa.list_(pa.string())), "|")
        if pa.types.is_list(column.type)
        else column
        for name, column in columns.items()
    }
    pyarrow.csv.write_csv(pa.table(flat), path, pyarrow.csv.WriteOptions(quoting_style="none"))


def compare(case: Case, folder: Path, rounds: int) -> list[str]:
    """Return a table's row: the rate and the ratio for CSV, and then for Parquet."""
    text, parquet = folder / "log.csv", folder / "log.parquet"
    write_csv(case.columns, text)
    pq.write_table(pa.table(case.columns), parquet)
    one_thread = pyarrow.csv.ReadOptions(use_threads=False)
    seconds = interleave(
        {
            "CSV": lambda _: collections.deque(case.read(text), 0),
            "CSV peer": lambda _: pyarrow.csv.read_csv(text, one_thread),
            "Parquet": lambda _: collections.deque(case.read(parquet), 0),
            "Parquet peer": lambda _: pq.read_table(parquet, use_threads=False),
        },
        batches=1,
        rounds=rounds,
        clock=time.process_time,
    )
    row = [case.name]
    for kind in ("CSV", "Parquet"):
        ours, peer = seconds[kind], seconds[f"{kind} peer"]
        row += [rate(len(case.columns["label"]), ours), ratio(ours, peer)]
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=500_000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(f"{processor()}; pyarrow {pa.__version__}; {arguments.rows:,} rows")
    with tempfile.TemporaryDirectory() as folder:
        print_markdown(
            ("log", "CSV, rows/s", "vs pyarrow", "Parquet, rows/s", "vs pyarrow"),
            (compare(case, Path(folder), arguments.rounds) for case in cases(arguments.rows)),
        )


if __name__ == "__main__":
    main()
