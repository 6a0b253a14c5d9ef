"""Conversion from end to end: read, write to a temporary folder, check, and publish.

`describe` and `write_version` also run where tritonclient and the readers' libraries are absent,
so `read_source` and `convert` import what they need when called.
"""

import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import onnx

from embedding_backend.base.errors import InputError
from embedding_backend.formats.options import TABLES
from embedding_backend.formats.source import short_list
from embedding_backend.store.manifest import read_manifest, write_manifest
from embedding_backend.store.schema import Schema, Table
from embedding_backend.store.writer import seal, sync_and_describe
from serving.convert.check import check_against_source
from serving.convert.describe import describe
from serving.convert.graph import build_graph
from serving.convert.shared_graph import shared_any, shared_dlrm
from serving.convert.source import Source
from serving.convert.spec import Spec
from serving.convert.weights import DenseWeights
from serving.convert.writing import Progress, write_tables
from serving.logs.columns import LogColumns, from_parameters
from serving.repository.conversion_notes import ConversionNotes, write_notes
from serving.repository.layout import (
    DENSE_GRAPH,
    SHARED_GRAPH,
    ModelInfo,
    version_signature,
)
from serving.repository.recipe import Recipe
from serving.repository.tied_tables import copied_into_graph
from serving.scoring.engine import Engine

if TYPE_CHECKING:
    from serving.convert.quantise import Int8Report
    from serving.logs.criteo import Log
    from serving.logs.ids import IdFormat

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CheckResult:
    """How far a written version is from its source."""

    largest_error: float  # of the output, against the source's for the rows as stored
    rounding: float  # the most that fp16 or int8 moved a value, among the rows sampled


@dataclass(frozen=True)
class Converted:
    """A published version, and what its checks measured."""

    folder: Path
    schema: Schema
    checked: CheckResult
    quantised: "Int8Report | None" = None


def read_source(
    path: Path,
    kind: str | None = None,
    options: Mapping[str, object] | None = None,
    spec: Spec | None = None,
) -> Source:
    """Open a checkpoint or a set of tables. `kind` and `options` are --from and --option."""
    from serving.convert.readers import read
    from serving.convert.recipe import dlrm_fingerprint, table_origins

    options, spec = options or {}, spec or Spec()
    source = read(path, kind, options, spec)
    if source.weights is None:
        return source
    # The tables' order is in the manifest, and so is not kept here.
    kept = {key: str(value) for key, value in options.items() if key != TABLES}
    origins = table_origins(spec.sources, spec, path, path)
    return replace(source, recipe=Recipe(dlrm_fingerprint(source.weights), kind, kept, origins))


def convert(
    source: Source,
    spec: Spec,
    repository: Path,
    name: str,
    progress: Progress | None = None,
    calibration: Path | None = None,
    *,
    calibration_ids: "IdFormat | None" = None,
    allow_changed_inputs: bool = False,
) -> Converted:
    """Publish the next version of REPO/NAME. On any failure the repository is left as it was.

    With a `calibration` log, the dense part becomes int8. A version that would read callers'
    requests in another way is refused, unless `allow_changed_inputs` is set.
    """
    from serving.convert.meaning import Meaning, check_meaning
    from serving.repository.config import model_config
    from serving.repository.new_version import NewVersion

    schema, info = describe(source, spec)
    meaning = Meaning(schema, info, spec.dense_columns)
    check = partial(check_meaning, repository / name, meaning, allow_changes=allow_changed_inputs)
    columns = LogColumns(tuple(feature.name for feature in schema.features), spec.dense_columns)
    # A config that names no columns means Criteo's, which is what `ctrserve train` reads.
    parameters = {} if source.transform and columns.are_criteo else columns.as_parameter()
    rows = None
    if calibration is not None:
        rows = _calibration_rows(calibration, calibration_ids, parameters, info)
    config = model_config(version_signature(info, schema))
    with NewVersion(repository, name, config, parameters) as version:
        for warning in check():
            log.warning("%s", warning)
        checked = write_version(version.folder, source, schema, info, progress, spec.dense_columns)
        quantised = None if rows is None else _quantise_version(version.folder, info, rows)
        written = read_manifest(version.folder).schema
        return Converted(version.publish(check), written, checked, quantised)


def write_version(
    folder: Path,
    source: Source,
    schema: Schema,
    info: ModelInfo,
    progress: Progress | None = None,
    dense_columns: tuple[str, ...] = (),
) -> CheckResult:
    """Fill a version folder, and check it."""
    report = progress or (lambda *_: None)
    if source.weights is not None:
        graph = build_graph(source.weights, len(schema.features), info.transform)
        _write_graphs(folder, graph, schema, info, source.weights)
    elif source.graph is not None:
        _write_graphs(folder, source.graph.wrapped(info.transform), schema, info)
    written, samples = write_tables(
        folder, source.tables, schema.tables, report, source.description
    )
    _note(folder, source, written, dense_columns)
    report("Syncing and checksumming", 0, None)
    seal(folder, written, schema.features, info.as_section())
    report("Checking", 0, None)
    largest_error = check_against_source(folder, samples, schema.features, source)
    return CheckResult(largest_error, max(sample.rounding for sample in samples))


def _note(folder: Path, source: Source, tables: list[Table], columns: tuple[str, ...]) -> None:
    """Write a version's notes, and say which of its tables deltas cannot change."""
    copied = copied_into_graph(folder, tables) if source.graph else ()
    tied = tuple(table.name for table in tables if table.name in (*source.tied, *copied))
    recipe = source.recipe and source.recipe.with_tables(source.tables, tables)
    write_notes(folder, ConversionNotes(columns, tied, source.weighted, recipe))
    if tied:
        log.warning(
            "Tied tables, whose weights also stay in the dense graph: %s. `ctrserve update` cannot "
            "change them.",
            short_list(tied, 30),
        )
    if source.weighted:
        log.warning(
            "The pooling weights (v_W_l) are multiplied into the rows of %s. `ctrserve update` "
            "can set those rows only from a whole checkpoint.",
            short_list(source.weighted, 30),
        )


def _write_graphs(
    folder: Path,
    graph: onnx.ModelProto,
    schema: Schema,
    info: ModelInfo,
    weights: DenseWeights | None = None,
) -> list[str]:
    """Write the dense graph, and the shared one if inputs are shared. Return the files' names."""
    graphs = {DENSE_GRAPH: graph}
    if info.shares:
        shared = shared_dlrm(weights, schema, info) if weights else shared_any(graph, schema, info)
        graphs[SHARED_GRAPH] = shared
    for name, model in graphs.items():
        (folder / name).write_bytes(model.SerializeToString())
    return list(graphs)


def _calibration_rows(
    path: Path, ids: "IdFormat | None", parameters: dict[str, str], info: ModelInfo
) -> Iterator["Log"]:
    """Open the calibration log.

    The first chunk is read now, so that a bad log fails before the tables are written.
    """
    from serving.logs.for_model import read_for_model

    if not info.has_dense_part:
        raise InputError("--dense-dtype needs a dense part, and this source has only tables")
    chunks = read_for_model(path, from_parameters(parameters), info.dense_features, ids)
    return itertools.chain([next(chunks)], chunks)


def _quantise_version(folder: Path, info: ModelInfo, rows: Iterable["Log"]) -> "Int8Report":
    """Replace the graphs of a written version with int8 ones, and update its manifest."""
    from serving.convert.quantise import quantise

    graph, quantised = quantise(folder, folder / DENSE_GRAPH, rows)
    manifest = read_manifest(folder)
    info = replace(info, dense_dtype="int8")
    names = _write_graphs(folder, graph, manifest.schema, info)
    files = manifest.files | {name: sync_and_describe(folder / name) for name in names}
    write_manifest(folder, replace(manifest, files=files, model=info.as_section()))
    # Loading runs both graphs, and compares them.
    Engine.load(folder, cache=0, dense_executor="onnxruntime")
    return quantised
