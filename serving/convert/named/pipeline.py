"""The conversion of a whole graph from end to end: cut, write, check and publish."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike
from onnx import numpy_helper

from embedding_backend.base.arrays import Array
from embedding_backend.base.errors import InputError
from embedding_backend.formats.source import SourceTable, short_list
from embedding_backend.store.codecs import RowType
from embedding_backend.store.manifest import read_manifest
from embedding_backend.store.reader import LocalStore
from embedding_backend.store.schema import Feature, Schema, Table
from embedding_backend.store.writer import seal
from serving.convert.named.analysis import Analysis, CheckedRequest, analyse
from serving.convert.named.constants import Constants
from serving.convert.named.cut import Cut
from serving.convert.named.examples import read_example
from serving.convert.named.fingerprint import examine, graph_recipe
from serving.convert.named.graph import EditedGraph
from serving.convert.named.graph_file import read_graph_file
from serving.convert.named.id_checks import IdChecks
from serving.convert.named.meaning import NamedMeaning, check_meaning
from serving.convert.named.shared.pipeline import share_inputs
from serving.convert.named.shared.requests import with_every_row
from serving.convert.named.sites import GraphTable, Site, find_sites, id_types, tables_of
from serving.convert.named.strings import Strings, TextInput, require_inputs, spec_inputs
from serving.convert.named.written import WrittenVersion
from serving.convert.spec import Spec
from serving.convert.spec_tables import spec_tables
from serving.convert.writing import Progress, RowSample, write_tables
from serving.protocol.named import StoredValues
from serving.repository.config import model_config
from serving.repository.conversion_notes import ConversionNotes, write_notes
from serving.repository.layout import DENSE_GRAPH, ModelInfo
from serving.repository.named_info import INDEX_GRAPH, NamedInfo
from serving.repository.new_version import NewVersion
from serving.repository.recipe import Recipe
from serving.scoring.onnx_edits import is_op, nested_graphs

log = logging.getLogger(__name__)

LARGE_BYTES = 1 << 20  # A constant of this size that stays in the graph is reported.

T = TypeVar("T")


@dataclass(frozen=True)
class GraphSource:
    """A whole graph to convert."""

    description: str
    graph: EditedGraph
    example: Mapping[str, ArrayLike] | None = None
    # Rows that take the place of the graph's own, by the name of the table or of its constant.
    # Their ids are served as they are, unless the name is also in `wrap_rows`.
    tables: Mapping[str, SourceTable] = field(default_factory=dict)
    wrap_rows: Mapping[str, int] = field(default_factory=dict)
    # What the whole model gives with those rows, if that is known.
    expected: Sequence[CheckedRequest] = ()
    expected_tolerance: float = 0.0  # if another runtime gave those outputs, and rounds otherwise
    release: Callable[[], None] = lambda: None  # frees the pages of the graph's mapped files
    # The inputs to which the spec gives a vocabulary or a hash. `expected` has ids for them.
    text_inputs: Mapping[str, TextInput] = field(default_factory=dict)
    path: Path | None = None  # of its file, if it has one


@dataclass(frozen=True)
class ConvertedGraph:
    """A published version, and what its conversion found."""

    folder: Path
    schema: Schema
    info: NamedInfo
    sources: Sequence[SourceTable]
    largest_error: float | None  # against the source, unless other rows took the place of its own
    rounding: float  # the most that fp16 or int8 moved a value, among the rows sampled
    tied: tuple[str, ...]
    large_constants: dict[str, Array]  # that stay in the graph
    notes: Sequence[str] = ()  # on its vocabularies and its shared inputs


def read_graph_source(path: Path, spec: Spec, example: Path | None = None) -> GraphSource:
    """Open an ONNX file, with its example and the tables and vocabularies that the spec names."""
    graph, files = read_graph_file(path)
    names = [value.name for value in graph.inputs]
    rows = None if example is None else read_example(example, names)
    tables, texts = spec_tables(spec, path.parent), spec_inputs(spec, path.parent)
    return GraphSource(
        path.name, graph, rows, tables, release=files.release, text_inputs=texts, path=path
    )


def convert_graph(
    source: GraphSource,
    spec: Spec,
    repository: Path,
    name: str,
    progress: Progress | None = None,
    *,
    dtype: RowType | None = None,
    unbatched: bool = False,
    prepare: Callable[[SourceTable], SourceTable] = lambda table: table,
    allow_changed_inputs: bool = False,
) -> ConvertedGraph:
    """Publish a graph as the next version of REPO/NAME. A failure leaves the repository as it was.

    `dtype` is how rows are stored, unless the spec says; by default they keep their precision.
    `prepare` is applied to each table's rows. `allow_changed_inputs` publishes a version that gives
    callers' tensors another meaning than the last one did.
    """
    recipe = partial(_recipe, source, spec)  # of the graph as its file has it
    report = progress or (lambda *_: None)
    report("Cutting the graph", 0, None)
    _check_spec(spec)
    require_inputs(spec, [value.name for value in source.graph.inputs])
    strings = Strings(source.graph, source.text_inputs)
    source = replace(source, graph=strings.graph, example=strings.as_ids(source.example))
    graph = source.graph.copy()
    constants = Constants(graph, source.release)
    sites = find_sites(graph, constants)
    if not (tables := tables_of(sites)):
        raise InputError(f"{source.description} has no table: {_without_tables(graph)}")
    replacements = by_table(source.tables, tables)
    analysis = analyse(
        source.graph,
        graph,
        sites,
        constants,
        source.example and with_every_row(source.example, spec.shared_inputs),
        unbatched=unbatched,
        replaced=replacements,
        has_expected=bool(source.expected),
    )
    tied = _tied(graph, tables, analysis, replacements)
    settings = by_table(spec.tables, tables)
    dtypes = {t.name: settings.get(t.name, {}).get("dtype", dtype) for t in tables}
    sources = [prepare(table_rows(t, replacements.get(t.name), dtypes[t.name])) for t in tables]
    stored = replace(spec, tables=settings).apply([item.table for item in sources])
    wrap_rows = {t.name: 0 if t.name in replacements else t.id_count for t in tables}
    id_checks = IdChecks(strings.inputs, graph, sites, analysis)
    wrap_rows |= dict.fromkeys(id_checks.unwrapped_tables(), 0)
    id_checks.check_own((t for t in stored if t.name not in replacements), wrap_rows)
    sharing = share_inputs(graph, sites, analysis, spec.shared_inputs)
    signature = replace(
        analysis.signature, shared=spec.shared_inputs, rows_input=sharing.rows_input
    )
    info = NamedInfo(
        strings.for_callers(signature),
        analysis.cut.lookups,
        wrap_rows | by_table(source.wrap_rows, tables),
        {key: StoredValues.of(array) for key, array in analysis.example.items()},
        analysis.batching.unbatched_because,
        analysis.batching.needs_two_rows,
        strings.encodings,
        sharing.stages.info if sharing.stages else None,
    )
    model = ModelInfo(description=source.description, named=info)
    config = model_config(info.signature.on_wire())
    meaning = NamedMeaning(
        info,
        {t.name: t for t in stored},
        analysis.cut.index,
        analysis.cut.dense,
        id_checks.text_tables,
    )

    def compare_with_served() -> list[str]:
        return check_meaning(repository / name, meaning, allow_changes=allow_changed_inputs)

    for warning in compare_with_served():
        log.warning("%s", warning)
    parameters = info.signature.as_parameters(strings.callers_example(analysis.example))
    with NewVersion(repository, name, config, parameters) as version:
        folder = version.folder
        strings.write(folder)
        (folder / INDEX_GRAPH).write_bytes(analysis.cut.index.SerializeToString())
        (folder / DENSE_GRAPH).write_bytes(analysis.cut.dense.SerializeToString())
        if sharing.stages:
            sharing.stages.write(folder)
        written, samples = write_tables(folder, sources, stored, report, source.description)
        for sample in samples:
            if sample.table.hashed and sample.table.name in replacements:
                _check_raw_ids(graph, sites, sample)
        recorded = recipe(id_checks, sources, written)
        write_notes(folder, ConversionNotes(tied_tables=tied, recipe=recorded))
        report("Syncing and checksumming", 0, None)
        features = [Feature(table.name, table.name) for table in written]
        seal(folder, written, features, model.as_section(), model.format_version)
        report("Checking", 0, None)
        id_checks.check_replaced(LocalStore(folder), replacements, info.wrap_rows)
        expected = source.expected if replacements else [*source.expected, *analysis.checked]
        rounding = max(sample.rounding for sample in samples)
        tolerance = max(analysis.tolerance, source.expected_tolerance)
        allowed = np.inf if rounding else tolerance
        loaded = WrittenVersion(folder)
        loaded.check_rows(samples)
        strings.check_written(loaded.scorer.strings)
        error = loaded.check_outputs(expected, allowed) if expected else None
        loaded.check_shared_calls(sharing.calls, tolerance)
        schema = read_manifest(folder).schema
        published = version.publish(compare_with_served)
    large = _large_constants(analysis.cut)
    return ConvertedGraph(
        published,
        schema,
        info,
        sources,
        error,
        rounding,
        tied,
        large,
        [*strings.notes, *sharing.notes],
    )


def _recipe(
    source: GraphSource,
    spec: Spec,
    id_checks: IdChecks,
    sources: Sequence[SourceTable],
    written: Sequence[Table],
) -> Recipe | None:
    """Record how a graph's file was converted, so that the next export can be read alike."""
    if source.path is None:
        return None
    fingerprint, tables = examine(source.graph, source.release)
    keyed = replace(
        spec, tables=by_table(spec.tables, tables), sources=by_table(spec.sources, tables)
    )
    recipe = graph_recipe(source.path, keyed, fingerprint, id_checks.feeders)
    return recipe.with_tables(sources, written)


def _without_tables(graph: EditedGraph) -> str:
    """Say why no table was found in a graph, and what to do."""
    cause = "no Gather reads a constant's rows by an index that comes from an input."
    large = {
        f"{name} is read by {node.op_type}": None
        for name, nodes in graph.readers().items()
        if name in graph.constants and graph.constants[name].nbytes >= LARGE_BYTES
        for node in nodes
    }
    if large:
        cause += (
            f" Of its large constants, {short_list(large)}; if that is a table, export the model "
            "with a plain Gather, and with no operators fused."
        )
    return (
        f"{cause} If it takes embeddings, convert their tables with this graph as --dense; if "
        "not, Triton's ONNX backend serves it as it is"
    )


def _check_spec(spec: Spec) -> None:
    if spec.features or spec.transform or spec.output or spec.dense_columns or spec.shared_dense:
        raise InputError(
            "[dense] and [[features]] describe a packed model. A whole graph has its own inputs, "
            "so its spec takes only [inputs.NAME] and [tables.NAME]"
        )
    for name, settings in spec.tables.items():
        if "padding_id" in settings:
            raise InputError(
                f"[tables.{name}] cannot have a padding_id: the graph does its own masking"
            )


def by_table(given: Mapping[str, T], tables: Sequence[GraphTable]) -> dict[str, T]:
    """Key some settings by table. They may have been keyed by the constant that holds it."""
    names = {table.stored_in[0]: table.name for table in tables if table.stored_in}
    names |= {table.name: table.name for table in tables}
    for name in given:
        if name not in names:
            listing = ", ".join(table.name for table in tables)
            raise InputError(f"the graph has no table {name!r}; its tables are {listing}")
    return {names[name]: value for name, value in given.items()}


def table_rows(
    table: GraphTable, replacement: SourceTable | None, dtype: RowType | None
) -> SourceTable:
    """Return a table's rows, from the graph or from elsewhere, under the graph's name for it."""
    own = table.describe()
    if table.values.dtype.kind in "iu" and (replacement is not None or dtype == "int8"):
        raise InputError(
            f"the graph computes with the {table.values.dtype} values of table {own.name}, so they "
            "cannot be rounded or replaced. Convert the model as it was before quantisation"
        )
    if replacement is None:
        return SourceTable(replace(own, dtype=dtype or own.dtype), table.chunks())
    if replacement.table.width != own.width:
        raise InputError(
            f"the graph's table {own.name} is {own.width} wide, but the rows of "
            f"{replacement.origin or 'its source'} are {replacement.table.width} wide"
        )
    dtype = dtype or ("fp16" if table.values.dtype == np.float16 else "fp32")
    return replace(replacement, table=replace(replacement.table, name=own.name, dtype=dtype))


def _tied(
    graph: EditedGraph,
    tables: Sequence[GraphTable],
    analysis: Analysis,
    replaced: Mapping[str, object],
) -> tuple[str, ...]:
    """Name the tables whose weights also stay in a graph, or are in another table too."""
    kept, readers = analysis.cut.constants, graph.readers()
    tied = []
    for table in tables:
        others = {t.stored_in[0] for t in tables if t is not table and t.stored_in}
        weight = next((name for name in table.stored_in if name in kept or name in others), None)
        if weight is None:
            continue
        if any(is_op(node, "ScatterND") for node in readers.get(weight, ())):
            raise InputError(
                f"the graph writes into a copy of its table {weight} for each request, as torch's "
                "export of max_norm does. Rescale the rows once and export without max_norm, or "
                "pass the module to serving.convert_module"
            )
        if table.name in replaced:
            raise InputError(
                f"table {table.name} cannot take its rows from elsewhere, since the graph also "
                f"uses {weight} in another way"
            )
        tied.append(table.name)
    return tuple(tied)


def _check_raw_ids(graph: EditedGraph, sites: Sequence[Site], sample: RowSample) -> None:
    """Refuse rows whose ids the graph would round or cut short on their way to the lookup."""
    ids = np.array(list(sample.rows), np.int64)
    own = (site for site in sites if site.table.name == sample.table.name)
    for dtype in {dtype for site in own for dtype in id_types(graph, site)}:
        if dtype.kind == "f":
            largest = 2 << np.finfo(dtype).nmant
            lost = ids[(ids > largest) | (ids < -largest)]
        else:
            lost = ids[ids.astype(dtype).astype(np.int64) != ids]
        if len(lost):
            raise InputError(
                f"table {sample.table.name} has the id {lost[0]}, but the graph holds its ids as "
                f"{dtype}, which would make that another id. Export the model with int64 ids"
            )


def _large_constants(cut: Cut) -> dict[str, Array]:
    """Return what is large and stays in the graphs, in constants and in operators' attributes."""
    found = dict(cut.constants)
    bodies = [body for model in (cut.index, cut.dense) for body in nested_graphs(model.graph)]
    for node in (node for body in bodies for node in body.node):
        for item in node.attribute:
            if values := item.ints or item.floats or item.strings:
                name = f"{item.name} of the {node.op_type} for {node.output[0]}"
                found[name] = np.array(values)
    for sparse in cut.dense.graph.sparse_initializer:
        found[sparse.values.name] = numpy_helper.to_array(sparse.values)
    return {name: array for name, array in found.items() if array.nbytes >= LARGE_BYTES}
