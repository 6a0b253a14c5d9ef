"""A table four times the memory that the process may use, with and without the host cache.

Each contender runs in a new memory cgroup below this process's own, which usually needs root.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from embedding_backend import open_tables
from embedding_backend.base import resources
from embedding_backend.base.arrays import Floats, Int64s
from embedding_backend.store.schema import Feature, Table
from embedding_backend.store.writer import Chunk, chunk_rows, seal, write_table
from loadtests.bench.rounds import print_markdown, processor
from loadtests.fixtures.traces import raw_ids, zipf_rows

LIMIT = 1 << 30
WIDTH = 64
ROWS = 4 * LIMIT // (4 * WIDTH)
BATCH, WARMING, MEASURED = 4096, 1000, 300
PAGE_FAULTS = "page faults, one at a time"
PARALLEL_READS = "parallel reads"
HOST_CACHE = "parallel reads and the host cache"
CONTENDERS = (PAGE_FAULTS, PARALLEL_READS, HOST_CACHE)


def rows_of(numbers: Int64s) -> Floats:
    """Compute rows exactly from their numbers, so that every reply can be checked."""
    halves = np.stack([numbers >> 12, numbers & 4095], axis=1).astype(np.float32)
    rows: Floats = np.tile(halves, WIDTH // 2) + np.arange(WIDTH, dtype=np.float32)
    return rows


def run_contender(folder: Path, contender: str) -> None:
    """Replay the trace in this process, and print the ids a second and the hit rate as JSON."""
    tables = open_tables(folder, host_cache=None if contender == HOST_CACHE else 0)
    assert tables.store.on_disk
    assert resources.memory_limit() == LIMIT
    tables.store.on_disk = contender != PAGE_FAULTS
    seconds = 0.0
    for number, rows in enumerate(np.load(folder / "trace.npy")):
        if number == WARMING:
            seconds = 0.0
            before = tables.stats()["t"]["hits"]
        ids = raw_ids(rows)
        start = time.perf_counter()
        vectors = tables.rows("t", ids)
        seconds += time.perf_counter() - start
        if not np.array_equal(vectors, rows_of(rows)):
            sys.exit(f"batch {number} is wrong")
    hits = tables.stats()["t"]["hits"] - before
    print(json.dumps([BATCH * MEASURED / seconds, hits / (BATCH * MEASURED)]))


def run_with_memory_limit(command: Sequence[str]) -> str:
    """Run a command in a new cgroup that has `LIMIT` bytes, and return its output."""
    own = dict(line.split(":", 2)[1:] for line in resources.OWN_CGROUPS.read_text().splitlines())
    if "memory" in own:  # cgroup v1
        controller, setting = "memory", "memory.limit_in_bytes"
    else:
        controller, setting = "", "memory.max"
    group = (
        resources.CGROUP_ROOT / controller / own[controller].lstrip("/") / f"bench-{os.getpid()}"
    )
    group.mkdir()
    try:
        (group / setting).write_text(str(LIMIT))
        return subprocess.check_output(
            command, text=True, preexec_fn=lambda: (group / "cgroup.procs").write_text("0")
        )
    finally:
        group.rmdir()


def results(folder: Path) -> Iterator[Sequence[object]]:
    """Run each contender from a cold page cache, and yield its row."""
    rates = []
    for contender in CONTENDERS:
        for path in (folder / "tables").iterdir():  # cached pages would not count against the limit
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        command = [sys.executable, "-m", __spec__.name, str(folder), contender]
        rate, hits = json.loads(run_with_memory_limit(command))
        rates.append(rate)
        yield contender, f"{rate / 1e3:,.0f} k", f"{rate / rates[0]:.2f}x", f"{hits:.1%}"


def main() -> None:
    print(f"{ROWS:,} hashed rows of {4 * WIDTH} bytes in {LIMIT >> 20} MiB, on {processor()}.")
    # Not in the temporary folder, which may be memory itself.
    with tempfile.TemporaryDirectory(dir=Path.cwd(), prefix=".bench-") as name:
        folder, step = Path(name), chunk_rows(WIDTH)
        parts = (np.arange(start, start + step) for start in range(0, ROWS, step))
        chunks = (Chunk(rows_of(part), raw_ids(part)) for part in parts)
        table = write_table(folder, 0, Table("t", WIDTH, True), chunks)
        seal(folder, [table], [Feature("t", "t")], {})
        trace = zipf_rows(np.random.default_rng(0), ROWS, (WARMING + MEASURED, BATCH))
        np.save(folder / "trace.npy", trace)
        print_markdown(("misses are served by", "ids/s", "ratio", "cache hits"), results(folder))


if __name__ == "__main__":
    if len(sys.argv) == 3:
        run_contender(Path(sys.argv[1]), sys.argv[2])
    else:
        main()
