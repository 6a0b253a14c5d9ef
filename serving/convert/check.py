"""The check before a version is published: its files must give what its source gives."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from embedding_backend.base.arrays import Array, Int32s, Int64s
from embedding_backend.base.errors import Error
from embedding_backend.store.schema import Feature
from serving.convert.reference import torch_model, transformed
from serving.convert.source import Source
from serving.convert.writing import RowSample
from serving.scoring.engine import Engine

TOLERANCE = 1e-5  # on a probability, beyond what float32 itself costs this model
ROWS = 256


@dataclass(frozen=True)
class _CheckRequest:
    ids: Int64s
    lengths: Int32s
    pooled: torch.Tensor  # what a lookup of them must give


def check_against_source(
    folder: Path, samples: Sequence[RowSample], features: Sequence[Feature], source: Source
) -> float:
    """Return the largest difference from the source's output, or raise if it is too large."""
    engine = Engine.load(folder, device="cpu", cache=0, dense_executor="onnxruntime")
    rng = np.random.default_rng(0)
    request = _request(samples, features, rng)
    dense = rng.random((ROWS, engine.info.dense_features), np.float32)
    if engine.info.transform != "none":  # Raw counts may be large, negative or missing.
        dense = dense * np.float32(20) - np.float32(2)
        dense[rng.random(dense.shape) < 0.1] = np.nan
    expected, slack = _expected(
        source, engine.info.transform, torch.from_numpy(dense), request.pooled
    )
    error = float(np.abs(engine.predict(dense, request.ids, request.lengths) - expected).max())
    if not error <= TOLERANCE + slack:  # NaN fails too.
        raise Error(
            f"the converted model's {source.outputs} differ from {source.reference} by "
            f"{error:.1e}, more than the {TOLERANCE + slack:.1e} allowed; nothing was published"
        )
    return error


def _expected(
    source: Source, transform: str, dense: torch.Tensor, pooled: torch.Tensor
) -> tuple[Array, float]:
    """Return the source's output, and how far float32 rounding alone may move it."""
    if source.weights is not None:
        exact, single = (
            torch_model(source.weights, transform, dtype)(dense, pooled).numpy()
            for dtype in (torch.float64, torch.float32)
        )
        return exact, 4 * float(np.abs(single - exact).max())
    if source.graph is not None:
        values = transformed(dense, transform).numpy()
        scores = source.graph.scores(values, pooled.numpy())
        nudged = source.graph.scores(np.nextafter(values, np.float32(np.inf)), pooled.numpy())
        return scores, 4 * float(np.abs(nudged - scores).max())
    return pooled.numpy(), 0.0


def _request(
    samples: Sequence[RowSample], features: Sequence[Feature], rng: np.random.Generator
) -> _CheckRequest:
    """Make up bags of 0 to 2 sampled ids, and pool their rows with torch."""
    by_name = {sample.table.name: sample for sample in samples}
    lengths = rng.choice(3, (ROWS, len(features)), p=[0.1, 0.7, 0.2]).astype(np.int32)
    ids = np.zeros((ROWS, 2 * len(features)), np.int64)
    pooled = []
    for number, feature in enumerate(features):
        sample = by_name[feature.table]
        if not sample.rows:
            lengths[:, number] = 0
            pooled.append(torch.zeros(ROWS, sample.table.width))
            continue
        sizes = lengths[:, number].astype(np.int64)
        picks = rng.integers(len(sample.rows), size=sizes.sum())
        row, place = np.nonzero(np.arange(2) < sizes[:, None])
        ids[row, lengths[row, :number].sum(axis=1) + place] = np.array(list(sample.rows))[picks]
        pooled.append(
            torch.nn.functional.embedding_bag(
                torch.from_numpy(picks),
                torch.from_numpy(np.stack(list(sample.rows.values()))),
                torch.from_numpy(sizes.cumsum() - sizes),
                mode=feature.pooling,
            )
        )
    return _CheckRequest(ids, lengths, torch.cat(pooled, dim=1))
