"""The time and the memory that `ctrserve convert` takes for a large table, in several sources.

    python -m loadtests.bench.conversion [--gigabytes 1 10] [--sources tfra onnx onnx-cast]

Each size needs about 2.2 times as much free disk. The files are deleted afterwards.
"""

import argparse
import functools
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from embedding_backend.base.files import sync
from embedding_backend.store.schema import Table
from loadtests.fixtures.models import random_chunks

SAMPLE_SECONDS = 0.01
EXAMPLE_ROWS, HISTORY = 128, 50


@dataclass(frozen=True)
class ConversionCost:
    """What one whole `ctrserve` command took."""

    wall_seconds: float
    cpu_seconds: float
    peak_anonymous_bytes: int
    peak_resident_bytes: int  # with the pages of mapped files


def write_tfra(folder: Path, size: float, width: int) -> list[str]:
    """Write a hashed table as a TFRA file-system save. Returns the arguments that convert it."""
    table = Table("t", width, True, max(1, int(size / (4 * width))))
    stem = folder / f"{table.name}_mht_1of1_rank0_size1"
    with Path(f"{stem}-keys").open("wb") as keys, Path(f"{stem}-values").open("wb") as values:
        for chunk in random_chunks(table, seed=0):
            assert chunk.ids is not None
            keys.write(chunk.ids.data)
            values.write(chunk.rows.data)
    return [str(folder), "--option", "key_dtype=int64", "--option", "value_dtype=float32"]


def write_onnx(folder: Path, size: float, width: int, *, behind_cast: bool = False) -> list[str]:
    """Write a graph with external data, and an example. Its table is float16 if `behind_cast`."""
    dtype = np.dtype(np.float16 if behind_cast else np.float32)
    table = Table("t", width, False, max(1, int(size / (dtype.itemsize * width))))
    with (folder / "table").open("wb") as file:
        for chunk in random_chunks(table, seed=0):
            file.write(chunk.rows.astype(dtype).data)
    rows = "rows = Cast<to=1>(table)" if behind_cast else "rows = Identity(table)"
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : 17]> g (int64[N,{HISTORY}] ids) => (float[N] y) {{ '
        f"{rows} bag = Gather(rows, ids) y = ReduceMean<axes=[1,2], keepdims=0>(bag) }}"
    )
    stored = model.graph.initializer.add(name="table", dims=(table.rows, width))
    stored.data_type = onnx.helper.np_dtype_to_tensor_dtype(dtype)
    stored.data_location = onnx.TensorProto.EXTERNAL
    stored.external_data.add(key="location", value="table")
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    ids = np.random.default_rng(0).integers(0, table.rows, (EXAMPLE_ROWS, HISTORY))
    np.savez(folder / "rows.npz", ids=ids)
    return [str(folder / "model.onnx"), "--example", str(folder / "rows.npz")]


SOURCES: dict[str, Callable[[Path, float, int], list[str]]] = {
    "tfra": write_tfra,
    "onnx": write_onnx,
    "onnx-cast": functools.partial(write_onnx, behind_cast=True),
}


def measure(scratch: Path | None, source: str, size: float, width: int) -> ConversionCost:
    """Write so many bytes of random rows under `scratch`, and convert them from a cold disk."""
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        folder = Path(name)
        command = [str(Path(sys.executable).with_name("ctrserve")), "convert"]
        command += [*SOURCES[source](folder, size, width), "--out", f"{name}/repo", "--name", "m"]
        for path in folder.iterdir():
            sync(path)
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return run_measured(command)


def run_measured(command: list[str]) -> ConversionCost:
    """Run a command, and watch its memory."""
    peaks = {"RssAnon": 0, "VmHWM": 0}
    cpu_before, start = _cpu_seconds(), time.perf_counter()
    with subprocess.Popen(command, stdout=sys.stderr) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            for key, kilobytes in re.findall(r"(RssAnon|VmHWM):\s*(\d+) kB", status):
                peaks[key] = max(peaks[key], 1024 * int(kilobytes))
            time.sleep(SAMPLE_SECONDS)
    if process.returncode:
        raise SystemExit(process.returncode)
    seconds = time.perf_counter() - start, _cpu_seconds() - cpu_before
    return ConversionCost(*seconds, peaks["RssAnon"], peaks["VmHWM"])


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gigabytes", type=float, nargs="+", default=[1, 10])
    parser.add_argument("--sources", nargs="+", choices=SOURCES, default=list(SOURCES))
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--folder", type=Path, help="where to write; it must not be in memory")
    arguments = parser.parse_args()
    lines = [
        "| source | table | wall time | CPU time | peak anonymous memory | peak resident memory |",
        "|---|---|---|---|---|---|",
    ]
    for source in arguments.sources:
        measure(arguments.folder, source, 0, arguments.width)  # This compiles the kernels.
        for size in (0, *arguments.gigabytes):  # The first shows what start-up alone costs.
            cost = measure(arguments.folder, source, size * 1e9, arguments.width)
            lines.append(
                f"| {source} | {size:g} GB | {cost.wall_seconds:.1f} s | {cost.cpu_seconds:.1f} s "
                f"| {cost.peak_anonymous_bytes / 1e9:.2f} GB "
                f"| {cost.peak_resident_bytes / 1e9:.2f} GB |"
            )
    print("\n".join(lines))


if __name__ == "__main__":
    main()
