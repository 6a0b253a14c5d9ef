"""The time and the anonymous memory that `ctrserve convert` takes for large hashed tables.

    python -m loadtests.bench.conversion [--gigabytes 1 10] [--width 64] [--folder SCRATCH]

Each size needs about 2.2 times as much free disk. The files are deleted afterwards.
"""

import argparse
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from embedding_backend.base.files import sync
from embedding_backend.store.schema import Table
from loadtests.fixtures.models import random_chunks

SAMPLE_SECONDS = 0.01


@dataclass(frozen=True)
class ConversionCost:
    """What one whole `ctrserve convert` command took."""

    wall_seconds: float
    cpu_seconds: float
    peak_anonymous_bytes: int


def write_source(folder: Path, table: Table) -> None:
    """Write a TFRA file-system save, and evict it from the page cache so that it is read cold."""
    stem = folder / f"{table.name}_mht_1of1_rank0_size1"
    with Path(f"{stem}-keys").open("wb") as keys, Path(f"{stem}-values").open("wb") as values:
        for chunk in random_chunks(table, seed=0):
            assert chunk.ids is not None
            keys.write(chunk.ids.data)
            values.write(chunk.rows.data)
    for path in folder.iterdir():
        sync(path)
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(scratch: Path | None, table: Table) -> ConversionCost:
    """Write a random table under `scratch`, and measure the command that converts it."""
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        folder = Path(name)
        write_source(folder, table)
        command = [str(Path(sys.executable).with_name("ctrserve")), "convert", name]
        command += ["--out", str(folder / "repo"), "--name", "m"]
        command += ["--option", "key_dtype=int64", "--option", "value_dtype=float32"]
        peak = 0
        cpu_before, start = _cpu_seconds(), time.perf_counter()
        with subprocess.Popen(command, stdout=sys.stderr) as process:
            while process.poll() is None:
                status = Path(f"/proc/{process.pid}/status").read_text()
                if anonymous := re.search(r"RssAnon:\s*(\d+) kB", status):
                    peak = max(peak, 1024 * int(anonymous[1]))
                time.sleep(SAMPLE_SECONDS)
        if process.returncode:
            raise SystemExit(process.returncode)
        return ConversionCost(time.perf_counter() - start, _cpu_seconds() - cpu_before, peak)


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gigabytes", type=float, nargs="+", default=[1, 10])
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--folder", type=Path, help="where to write; it must not be in memory")
    arguments = parser.parse_args()
    lines = [
        "| table | rows | wall time | CPU time | peak anonymous memory |",
        "|---|---|---|---|---|",
    ]
    # The first run compiles the kernels, and the second shows what start-up alone costs.
    for size in (0, 0, *arguments.gigabytes):
        rows = max(1, int(size * 1e9 / (4 * arguments.width)))
        cost = measure(arguments.folder, Table("t", arguments.width, True, rows))
        lines.append(
            f"| {size:g} GB | {rows:,} | {cost.wall_seconds:.1f} s | {cost.cpu_seconds:.1f} s "
            f"| {cost.peak_anonymous_bytes / 1e9:.2f} GB |"
        )
    del lines[2]  # the run that compiled
    print("\n".join(lines))


if __name__ == "__main__":
    main()
