"""The scores that `ctrserve verify` compares: a version's for a log, and those in a file."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from embedding_backend.base.arrays import Array, Floats
from embedding_backend.base.errors import Error, InputError
from serving.logs.cells import Cells
from serving.logs.criteo import joined_labels
from serving.logs.for_version import read_for_version
from serving.logs.ids import IdFormat
from serving.logs.layout import SCORE_NAMES
from serving.logs.named import LoggedRequest, read_named
from serving.logs.tabular import TabularFile
from serving.logs.values import numbers
from serving.protocol.named import Tensors
from serving.scoring.engine import Engine
from serving.tools.named_scores import NamedScores, score_chunks
from serving.tools.unknown_ids import UnknownIds

_OUT_OF_RANGE = "is not a probability from 0 to 1 (a logit needs a sigmoid first)"
_BATCH_ROWS = 1024


@dataclass(frozen=True)
class Scored:
    """A log's scores, its labels if it has any, and the count of its unknown ids."""

    scores: Floats  # [n]
    labels: Floats | None  # [n]
    unknown: UnknownIds


def score(folder: Path, log: Path, id_format: IdFormat | None = None) -> Scored:
    """Score a log with a version, in this process and on the CPU."""
    engine = Engine.load(folder, device="cpu", cache=0)
    if not engine.info.has_dense_part:
        raise InputError(f"{folder} has no dense part: it returns embeddings, not scores")
    scores: list[Floats] = []
    labels = []
    rows = 0
    unknown = UnknownIds()
    for chunk in read_for_version(log, folder, id_format):
        for part in chunk.batches(_BATCH_ROWS):
            try:
                scores.append(engine.predict(part.dense, part.ids, part.lengths)[:, 0])
            except InputError as error:
                raise InputError(
                    f"{log}: {error} (row 0 here is the log's data row {rows + 1})"
                ) from error
            rows += len(part)
        bags = engine.tables.layout.bags(chunk.ids, chunk.lengths)
        unknown.add(bags.layout.names, engine.tables.id_counts(bags).sum(axis=0))
        labels.append(chunk.labels)
    return Scored(np.concatenate(scores), joined_labels(labels), unknown)


def score_named(
    folder: Path, log: Path, id_format: IdFormat | None = None
) -> tuple[NamedScores, UnknownIds]:
    """Score a log with a version of a named model, in this process and on the CPU."""
    engine = Engine.load(folder, device="cpu", cache=0)
    scorer, unknown = engine.named, UnknownIds()
    assert scorer is not None

    def infer(request: LoggedRequest) -> Tensors:
        checked = scorer.check(request.tensors)
        (result,) = scorer.score([checked]).results
        if isinstance(result, Error):
            raise result
        unknown.add(engine.tables.names, scorer.id_counts(checked))
        return result.outputs

    chunks = read_named(log, scorer.signature, id_format)
    scores = NamedScores.joined(list(score_chunks(log, chunks, infer)))
    if (strings := scorer.strings) is not None:
        for name, encoding in scorer.info.encodings.items():
            if encoding.vocabulary is not None:
                unknown.tokens[name] = strings.token_counts[name]
                unknown.oov[name] = strings.oov_counts[name]
    return scores, unknown


def read_scores(path: Path) -> Array:
    """Read probabilities [n] from a column named `score`, a single column, or a .npy array."""
    if path.suffix != ".npy":
        return np.concatenate([np.empty(0), *_listed(path)])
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


def _listed(path: Path) -> Iterator[Array]:
    """Yield the scores in a delimited or Parquet file."""
    file = TabularFile(path, lambda names: any(name in SCORE_NAMES for name in names))
    header = file.header or []
    columns: Iterator[Cells]
    if len(header) > 1:
        position = next(header.index(name) for name in SCORE_NAMES if name in header)
        columns = (batch[position] for batch in file.batches([position], empty_lines="gaps"))
    else:
        columns = file.only_column()
    for cells in columns:
        try:
            scores = numbers(cells).astype(np.float64)
        except InputError as error:
            hint = "" if header else "; several columns need a header that names one `score`"
            raise InputError(f"{error}{hint}") from error
        cells.refuse(np.isnan(scores), "is missing")
        cells.refuse((scores < 0) | (scores > 1), _OUT_OF_RANGE)
        yield scores
