"""Conversion from end to end: read, write aside, check against torch, publish."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from embedding_backend.errors import InputError
from embedding_backend.store.schema import Feature, Schema, Table
from embedding_backend.store.writer import Chunk, seal, write_table
from serving.convert.check import Witness, check_against_torch
from serving.convert.graph import build_graph
from serving.convert.source import Source
from serving.convert.spec import Spec
from serving.convert.torchrec import read_torchrec
from serving.convert.trained import read_trained
from serving.model_folder import BACKEND_FILE, DENSE_GRAPH, ModelInfo
from serving.repository import NewVersion
from serving.server.config import model_config
from serving.training.checkpoint import is_checkpoint

log = logging.getLogger(__name__)

READERS: dict[str, Callable[[Path], Source]] = {"ctrserve": read_trained, "torchrec": read_torchrec}
BACKEND_SOURCE = "from serving.server.model import TritonPythonModel  # noqa: F401\n"

Progress = Callable[[Table, int], None]  # a table, and how many of its rows are written


@dataclass(frozen=True)
class Converted:
    folder: Path
    largest_error: float


def read_source(path: Path, kind: str | None) -> Source:
    if kind is not None and kind not in READERS:
        raise InputError(f"--from must be one of {', '.join(READERS)}, not {kind!r}")
    if not path.exists():
        raise InputError(f"{path} does not exist")
    return READERS[kind or ("ctrserve" if is_checkpoint(path) else "torchrec")](path)


def convert(
    source: Source, spec: Spec, repository: Path, name: str, progress: Progress | None = None
) -> Converted:
    """Publish the next version of REPO/NAME. On any failure the repository is left as it was."""
    schema, info = describe(source, spec)
    with NewVersion(repository, name, model_config(info, schema)) as version:
        error = write_version(version.folder, source, schema, info, progress)
        return Converted(version.publish(), error)


def describe(source: Source, spec: Spec) -> tuple[Schema, ModelInfo]:
    """What the model will be, saying what had to be assumed."""
    tables = spec.apply([item.table for item in source.tables])
    features = spec.features or tuple(Feature(table.name, table.name) for table in tables)
    transform = spec.transform or source.transform or "none"
    if source.transform is None:
        _state_assumptions(spec, tables)
    elif transform != source.transform:
        raise InputError(
            f"the spec says transform = {transform!r}, but the checkpoint was trained with "
            f"{source.transform!r}"
        )
    schema = Schema(tuple(tables), features)
    source.weights.check_against(schema)
    if unused := [t.name for t in tables if all(f.table != t.name for f in features)]:
        raise InputError(f"no feature in the spec reads table {unused[0]!r}")
    if schema.feature_tables != sorted(schema.feature_tables):
        log.warning(
            "warning: the spec's features do not follow the checkpoint's tables (%s). Scores are "
            "right only if the spec has the order that the model was trained with.",
            schema.listing,
        )
    return schema, ModelInfo(source.weights.dense_features, transform, "score", source.description)


def write_version(
    folder: Path, source: Source, schema: Schema, info: ModelInfo, progress: Progress | None = None
) -> float:
    """Fill a version folder; returns its scores' largest difference from torch's."""
    graph = build_graph(source.weights, len(schema.features), info.transform)
    (folder / DENSE_GRAPH).write_bytes(graph.SerializeToString())
    (folder / BACKEND_FILE).write_text(BACKEND_SOURCE)
    witnesses = [Witness(table) for table in schema.tables]
    written = []
    for number, (witness, item) in enumerate(zip(witnesses, source.tables, strict=True)):
        chunks = witness.watch(_reported(witness.table, item.chunks, progress))
        written.append(write_table(folder, number, witness.table, chunks))
    seal(folder, written, schema.features, asdict(info))
    return check_against_torch(folder, witnesses, schema.features, source.weights)


def _state_assumptions(spec: Spec, tables: Sequence[Table]) -> None:
    assumed = []
    if not spec.features:
        order = ", ".join(table.name for table in tables)
        assumed.append(
            f"one feature per table, with one id and sum pooling, in this order: {order}"
        )
    if spec.transform is None:
        assumed.append('dense values go in as they are (transform = "none")')
    if not spec.tables:
        assumed.append("an id is a row number; one out of range is unknown and reads zeros")
    if assumed:
        log.info("Assumed, since the checkpoint does not say (a --spec file can):")
    for line in assumed:
        log.info("  - %s", line)


def _reported(table: Table, chunks: Iterable[Chunk], progress: Progress | None) -> Iterator[Chunk]:
    done = 0
    for chunk in chunks:
        yield chunk
        done += len(chunk.rows)
        if progress:
            progress(table, done)
