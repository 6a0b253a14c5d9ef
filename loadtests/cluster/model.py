"""A model whose scores tell which of its checkpoints gave them, and its repository."""

import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper, parser

from embedding_backend.base.arrays import Floats, Int64s
from embedding_backend.base.errors import Error

NAME = "check"
ROWS, WIDTH = 10_000, 16

_CTRSERVE = Path(sys.executable).with_name("ctrserve")
_GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
check (int64[b, l] ids) => (float[b] score) {
    axes = Constant<value_ints = [1, 2]>()
    rows = Gather(table, ids)
    score = ReduceSum<keepdims = 0>(rows, axes)
}
"""


def _rows(checkpoint: int, ids: Int64s) -> Floats:
    """Return some rows of a checkpoint. They are whole numbers, so their sums are exact."""
    return (ids[..., None] + np.arange(WIDTH) + checkpoint).astype(np.float32)


def scores(checkpoint: int, ids: Int64s) -> Floats:
    total: Floats = _rows(checkpoint, ids).sum(axis=(1, 2))
    return total


class Repository:
    """The model's folder. With an `s3_url`, every change is uploaded there."""

    def __init__(self, folder: Path, s3_url: str, s3_endpoint: str) -> None:
        self._folder, self._s3_url = folder, s3_url
        self._uploaded: set[Path] = set()
        self._s3: Any = None
        if s3_url:
            import s3fs

            self._s3 = s3fs.S3FileSystem(endpoint_url=s3_endpoint or None)

    def add_version(self, checkpoint: int) -> None:
        with _exported(checkpoint) as path:
            self._change("convert", path, "--out", self._folder, "--name", NAME)

    def add_delta(self, checkpoint: int) -> None:
        with _exported(checkpoint) as path:
            self._change("update", self._folder / NAME, path)

    def roll_back(self) -> None:
        self._change("rollback", self._folder / NAME)

    def remove_uploads(self) -> None:
        if self._uploaded:
            self._s3.rm(list(map(self._url_of, self._uploaded)))

    def _change(self, *arguments: str | Path) -> None:
        done = subprocess.run([_CTRSERVE, *arguments], capture_output=True, text=True)
        if done.returncode:
            raise Error(f"ctrserve {arguments[0]} failed:\n{done.stderr}")
        for path in sorted(self._folder.rglob("*")) if self._s3 else ():
            if path.is_file() and path not in self._uploaded:
                self._s3.put_file(str(path), self._url_of(path))
                self._uploaded.add(path)

    def _url_of(self, path: Path) -> str:
        return f"{self._s3_url}/{path.relative_to(self._folder)}"


@contextlib.contextmanager
def _exported(checkpoint: int) -> Iterator[Path]:
    model, table = parser.parse_model(_GRAPH), _rows(checkpoint, np.arange(ROWS))
    model.graph.initializer.append(numpy_helper.from_array(table, "table"))
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, path := Path(folder, "checkpoint.onnx"))
        yield path
