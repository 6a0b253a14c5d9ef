"""The three models that serving is measured on, with random weights."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from embedding_backend.base.arrays import Array
from embedding_backend.formats.source import SourceTable
from embedding_backend.store.schema import Feature, Table
from embedding_backend.store.writer import Chunk
from loadtests.fixtures.models import MLPERF_BAGS, random_chunks, random_weights
from loadtests.fixtures.traces import zipf_rows
from serving.convert.pipeline import convert
from serving.convert.source import Source
from serving.convert.spec import Spec
from serving.convert.weights import DenseWeights
from serving.protocol import packed

TABLES, DENSE = 26, 13
NAMES = tuple(f"t{number}" for number in range(TABLES))
SHARED_FEATURES = TABLES // 2  # how many features come first and are shared, in a shared model


@dataclass(frozen=True)
class BenchModel:
    """The shape of a DLRM, or with `cross_rank`, of a DCNv2."""

    rows: int  # in each table
    bottom: tuple[int, ...]
    top: tuple[int, ...]
    bags: tuple[int, ...] = (1,) * TABLES
    cross_rank: int = 0

    @property
    def tables(self) -> list[Table]:
        return [Table(name, self.bottom[-1], False, self.rows) for name in NAMES]

    def weights(self) -> DenseWeights:
        return random_weights((DENSE, *self.bottom), TABLES, self.top, cross_rank=self.cross_rank)

    def chunks(self, table: int) -> Iterator[Chunk]:
        return random_chunks(self.tables[table], table)

    def requests(self, count: int, rows: int, seed: int = 0) -> list[dict[str, Array]]:
        """Make the tensors of `count` requests, with Zipf-distributed ids."""
        rng = np.random.default_rng(seed)
        dense = rng.integers(0, 100, (count, rows, DENSE)).astype(np.float32)
        ids = zipf_rows(rng, self.rows, (count, rows, sum(self.bags)))
        return [
            {packed.DENSE: values, packed.IDS: own} for values, own in zip(dense, ids, strict=True)
        ]

    def publish(
        self, repository: Path, name: str, *, int8: bool = False, shared: bool = False
    ) -> Path:
        """Convert the model into a repository, and return the version's folder."""
        tables = (SourceTable(table, self.chunks(n)) for n, table in enumerate(self.tables))
        features = (Feature(n, n, bag=bag) for n, bag in zip(NAMES, self.bags, strict=True))
        spec = Spec("log1p", features=tuple(features))
        if shared:
            spec = replace(spec, shared_features=NAMES[:SHARED_FEATURES], shared_dense=True)
        log = self._write_log(repository.parent / "calibration.csv") if int8 else None
        source = Source("benchmark", tuple(tables), self.weights())
        return convert(source, spec, repository, name, calibration=log).folder

    def _write_log(self, path: Path) -> Path:
        """Write a log of made-up rows, on which an int8 dense part is calibrated."""
        (request,) = self.requests(1, 1024, seed=1)
        lines = [",".join([*(f"d{n}" for n in range(DENSE)), *NAMES])]
        for dense, ids in zip(request[packed.DENSE], request[packed.IDS], strict=True):
            bags = (" ".join(map(str, bag)) for bag in np.split(ids, np.cumsum(self.bags)[:-1]))
            lines.append(",".join([*map(str, dense), *bags]))
        path.write_text("\n".join(lines) + "\n")
        return path


MODELS = {
    "Kaggle": BenchModel(200_000, (512, 256, 64, 16), (512, 256, 1)),
    "Terabyte": BenchModel(50_000, (512, 256, 128), (1024, 1024, 512, 256, 1)),
    "DCNv2": BenchModel(50_000, (512, 256, 128), (1024, 1024, 512, 256, 1), MLPERF_BAGS, 512),
}
