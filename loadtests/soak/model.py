"""The soak's model: its versions and deltas, and the scores that each should give."""

import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from embedding_backend.base.arrays import Floats
from embedding_backend.formats.source import SourceTable
from embedding_backend.store.history import DELTAS
from embedding_backend.store.schema import Feature, Table
from embedding_backend.store.writer import Chunk
from loadtests.fixtures.models import random_weights
from loadtests.fixtures.traces import raw_ids, zipf_rows
from serving.convert.pipeline import convert
from serving.convert.source import Source
from serving.convert.spec import Spec
from serving.repository.layout import DENSE_GRAPH, versions
from serving.scoring.dense import run_on_host
from serving.scoring.onnx_cpu import OnnxCpuExecutor

NAME = "soak"
TABLE_ROWS, WIDTH, FEATURES, DENSE = 500_000, 16, 26, 13
DELTA_ROWS = 100_000
DISTINCT_REQUESTS = 32
CTRSERVE = str(Path(sys.executable).parent / "ctrserve")

ModelState = tuple[int, int]  # version and delta


class SoakModel:
    """A random model that gains versions and deltas, and the requests that are sent to it.

    The `scores` of those requests in each state are worked out without the lookup.
    """

    def __init__(self, folder: Path, request_rows: int) -> None:
        self.repository = folder / "repository"
        self._delta_file = folder / "delta.parquet"
        self._rng = np.random.default_rng(0)
        self._numbers = zipf_rows(
            self._rng, TABLE_ROWS, (DISTINCT_REQUESTS, request_rows, FEATURES)
        )
        self.ids = raw_ids(self._numbers)
        self.dense = self._rng.random((DISTINCT_REQUESTS, request_rows, DENSE), np.float32)
        self.scores: dict[ModelState, list[Floats]] = {}
        self.state = (0, 0)
        publish = self.new_version()
        publish()

    def new_version(self) -> Callable[[], Path]:
        """Build the next version, and return a function that publishes it and gives its path."""
        version, _ = self.state
        number = version + 1
        self._rows = self._random_rows(TABLE_ROWS)
        chunk = Chunk(self._rows, raw_ids(np.arange(TABLE_ROWS)))
        table = SourceTable(Table("all", WIDTH, True, TABLE_ROWS), [chunk])
        weights = random_weights((DENSE, 512, 256, WIDTH), FEATURES, (512, 256, 1), seed=number)
        spec = Spec("log1p", features=tuple(Feature(f"C{n}", "all") for n in range(FEATURES)))
        # Later versions are built outside the repository, since the server is watching it.
        place = self.repository.with_name("staging") if number > 1 else self.repository
        folder = convert(Source(NAME, (table,), weights), spec, place, NAME).folder
        self._graph = OnnxCpuExecutor(folder / DENSE_GRAPH, 1)
        self._enter((number, 0))
        for old in versions(self.repository / NAME)[:-1]:
            shutil.rmtree(old)
        return lambda: folder.rename(self.repository / NAME / str(number))

    def new_delta(self) -> Callable[[], Path]:
        """Prepare the next delta, and return a function that publishes it and gives its path."""
        numbers = self._rng.choice(TABLE_ROWS, DELTA_ROWS, replace=False)
        rows = self._random_rows(DELTA_ROWS)
        self._rows[numbers] = rows
        vectors = pa.FixedSizeListArray.from_arrays(rows.reshape(-1), WIDTH)
        pq.write_table(pa.table({"id": raw_ids(numbers), "embedding": vectors}), self._delta_file)
        version, delta = self.state
        self._enter((version, delta + 1))
        return self._publish_delta

    def _publish_delta(self) -> Path:
        command = [CTRSERVE, "update", str(self.repository / NAME), str(self._delta_file)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        version, delta = self.state
        return self.repository / NAME / str(version) / DELTAS / f"{delta}.delta"

    def _random_rows(self, count: int) -> Floats:
        return self._rng.random((count, WIDTH), np.float32) - np.float32(0.5)

    def _enter(self, state: ModelState) -> None:
        """Make `state` the current one, and work out the scores that it should give."""
        self.state = state
        self.scores[state] = [
            run_on_host(self._graph, dense, self._rows[numbers].reshape(len(dense), -1))
            for dense, numbers in zip(self.dense, self._numbers, strict=True)
        ]
