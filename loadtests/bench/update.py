"""The time and the memory that `ctrserve update` takes for the next checkpoint of a large model.

    python -m loadtests.bench.update [--gigabytes 10] [--sources hashed shuffled onnx torch]

In each next checkpoint, 1 row in 25 has changed. In a hashed one, 1 id in 200 has also given way
to a new id, and `shuffled` has its rows in another order. Each size needs about 3 times as much
free disk. The files are deleted afterwards.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from embedding_backend.base.arrays import Array, Int64s
from embedding_backend.store.writer import chunk_rows
from loadtests.bench.conversion import run_measured, write_onnx
from loadtests.fixtures.traces import raw_ids
from serving.training.checkpoint import Checkpoint, TrainedTable, save_checkpoint, table_keys
from serving.training.dlrm import DenseNet
from serving.updates.status import delta_status

CHANGED_EVERY, REPLACED_EVERY = 25, 200  # At 10 GB, that nearly fills the default --limit.
SOURCES = ("hashed", "shuffled", "onnx", "torch")
_PATTERNS = 4099  # distinct rows
_STRIDE = 2_147_483_647  # a prime, so that its multiples visit every row


def write_trained(path: Path, net: DenseNet, rows: int, hour: int, stride: int = 1) -> None:
    """Write a trainer's checkpoint with one table, without holding that in memory."""
    none = np.empty(0, np.int64)
    empty = TrainedTable("t", none, np.empty((0, net.width), np.float32), none)
    save_checkpoint(Checkpoint((empty,), net), path)
    data = path.read_bytes()
    size = int.from_bytes(data[:8], "little")
    header, weights = json.loads(data[8 : 8 + size]), data[8 + size :]
    end = len(weights)
    for key, row_bytes in zip(table_keys("t"), (8, 4 * net.width, 8), strict=True):
        header[key]["shape"][0] = rows
        header[key]["data_offsets"] = [end, end := end + rows * row_bytes]
    patterns = np.random.default_rng(0).random((_PATTERNS, net.width), np.float32)

    def numbers() -> Iterator[Int64s]:
        step = chunk_rows(net.width)
        return (np.arange(n, min(n + step, rows)) * stride % rows for n in range(0, rows, step))

    def values(part: Int64s) -> Array:
        block: Array = patterns[part % _PATTERNS]
        block[part % CHANGED_EVERY == 0] += hour
        return block

    with path.open("wb") as file:
        text = json.dumps(header).encode()
        file.write(len(text).to_bytes(8, "little") + text + weights)
        file.writelines(
            raw_ids(part + hour * rows * (part % REPLACED_EVERY == 1)).data for part in numbers()
        )
        file.writelines(values(part).data for part in numbers())
        file.writelines(np.ones_like(part).data for part in numbers())


def change_rows(path: Path, width: int) -> None:
    """Change a value in some of the rows of a file of float32 rows."""
    with path.open("r+b") as file:
        for offset in range(0, path.stat().st_size, 4 * width * CHANGED_EVERY):
            file.seek(offset)
            file.write(np.float32(1).tobytes())


def write_torch(path: Path, table: Path, width: int) -> None:
    """Save a facebookresearch/dlrm state dict, whose one table is a file of float32 rows."""
    rows = torch.from_file(str(table), size=table.stat().st_size // 4).view(-1, width)
    state = {"emb_l.0.weight": rows}
    for layer, shape in {"bot_l.0": (width, 1), "top_l.0": (1, 2 * width)}.items():
        state[f"{layer}.weight"] = torch.full(shape, 0.01)
        state[f"{layer}.bias"] = torch.zeros(shape[0])
    torch.save(state, path)


def measure(folder: Path, source: str, size: float, width: int) -> str:
    """Convert a model, write its next checkpoint, and update. Returns a row of the table."""
    ctrserve = str(Path(sys.executable).with_name("ctrserve"))
    convert = [ctrserve, "convert", "--out", str(folder / "repo"), "--name", "m"]
    if source == "onnx":
        path = folder / "model.onnx"
        run_measured(convert + write_onnx(folder, size, width))
        change_rows(folder / "table", width)
    elif source == "torch":
        path = folder / "model.pt"
        write_onnx(folder, size, width)  # for its table's file
        write_torch(path, folder / "table", width)
        run_measured([*convert, str(path)])
        change_rows(folder / "table", width)
        write_torch(path, folder / "table", width)
    else:
        path, rows = folder / "checkpoint", max(2, int(size / (4 * width)))
        net = DenseNet(1, 1, [width], [1])
        write_trained(path, net, rows, hour=0)
        run_measured([*convert, str(path)])
        write_trained(path, net, rows, hour=1, stride=_STRIDE if source == "shuffled" else 1)
    cost = run_measured([ctrserve, "update", str(folder / "repo/m"), str(path)])
    delta = delta_status(folder / "repo/m/1")
    return (
        f"| {source} | {size / 1e9:g} GB | {delta.rows:,} | {delta.deletions:,} "
        f"| {cost.wall_seconds:.0f} s | {cost.cpu_seconds:.0f} s "
        f"| {cost.peak_resident_bytes / 1e9:.2f} GB |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gigabytes", type=float, nargs="+", default=[10])
    parser.add_argument("--sources", nargs="+", choices=SOURCES, default=list(SOURCES))
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--folder", type=Path, help="where to write; it must not be in memory")
    arguments = parser.parse_args()
    print("| source | table | rows set | deleted | wall time | CPU time | peak resident memory |")
    print("|---|---|---|---|---|---|---|")
    for source in arguments.sources:
        for size in arguments.gigabytes:
            with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
                print(measure(Path(folder), source, size * 1e9, arguments.width), flush=True)


if __name__ == "__main__":
    main()
