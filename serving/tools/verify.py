"""Whether a model's files are intact, and whether it scores a log as it should."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from embedding_backend.base.arrays import Array, Floats
from embedding_backend.base.errors import InputError
from serving.logs.for_version import read_for_version
from serving.logs.tabular import TabularFile
from serving.scoring.engine import Engine

SCORE_NAMES = ("score", "scores", "probability", "prob", "prediction", "pred", "y_pred")
_OUT_OF_RANGE = "is not a probability from 0 to 1 (a logit needs a sigmoid first)"
_BATCH_ROWS = 1024


@dataclass(frozen=True)
class Scored:
    scores: Floats  # [n]
    labels: Floats | None  # [n]


def score(folder: Path, log: Path) -> Scored:
    """A version's scores for a log, computed in this process on the CPU."""
    engine = Engine.load(folder, device="cpu", cache=0)
    if not engine.info.has_dense_part:
        raise InputError(f"{folder} has no dense part: it returns embeddings, not scores")
    scores: list[Floats] = []
    labels, rows = [], 0
    for chunk in read_for_version(log, folder):
        for part in chunk.batches(_BATCH_ROWS):
            try:
                scores.append(engine.predict(part.dense, part.ids, part.lengths)[:, 0])
            except InputError as error:
                raise InputError(
                    f"{log}: {error} (row 0 here is the log's data row {rows + 1})"
                ) from error
            rows += len(part)
        labels += [] if chunk.labels is None else [chunk.labels]
    return Scored(np.concatenate(scores), np.concatenate(labels) if labels else None)


def read_scores(path: Path) -> Array:
    """Probabilities [n]: a column named `score`, a single column, or a .npy array."""
    if path.suffix != ".npy":
        return np.fromiter(_listed(path), np.float64)
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise InputError(f"{path} is truncated, or not an array of numbers: {error}") from error
    if array.dtype.kind != "f" or not array.ndim or array.shape[1:] not in ((), (1,)):
        raise InputError(f"{path} is {array.dtype} {list(array.shape)}, not one score a row")
    scores: Array = np.array(array, np.float64).reshape(-1)
    if len(bad := np.flatnonzero(~((scores >= 0) & (scores <= 1)))):
        raise InputError(f"{path}, row {bad[0] + 1}: {scores[bad[0]]} {_OUT_OF_RANGE}")
    return scores


def _listed(path: Path) -> Iterator[float]:
    sheet = TabularFile(path, lambda names: any(name in SCORE_NAMES for name in names))
    name = next((name for name in SCORE_NAMES if name in (sheet.header or ())), None)
    if sheet.header and sheet.header.count(name or "") > 1:
        raise InputError(f"{path}: the header names {name} more than once")
    for place, row in enumerate(row for row in sheet.rows() if any(row[1])):
        if name and sheet.header and len(sheet.header) > 1:
            cell = sheet.whole(row)[sheet.header.index(name)]
        else:  # one column, in which a comma is a decimal comma
            cell = sheet.delimiter.join(row[1]).strip(sheet.delimiter)
        if not (name or place) and cell.isidentifier() and cell.lower() != "nan":
            continue  # the only column's name
        try:
            value = sheet.number(cell)
        except ValueError as error:
            hint = "" if name else "; several columns need a header that names one `score`"
            raise sheet.refusal(row[0], name or "1", cell, f"{error}{hint}") from error
        if not 0 <= value <= 1:
            raise sheet.refusal(
                row[0], name or "1", cell, "is missing" if np.isnan(value) else _OUT_OF_RANGE
            )
        yield value
