"""Reading the next checkpoint as a version's own was read, with the functions of conversion."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from embedding_backend.base.errors import InputError
from embedding_backend.formats.admission import with_min_count
from embedding_backend.formats.source import SourceTable
from serving.convert.describe import describe
from serving.convert.named.fingerprint import examine
from serving.convert.named.pipeline import by_table, read_graph_source, table_rows
from serving.convert.recipe import expected_path, next_location
from serving.convert.spec import Spec
from serving.convert.spec_tables import spec_tables
from serving.updates.compatibility import require_same_tables
from serving.updates.records import Candidate, Checkpoint, Served
from serving.updates.text_inputs import require_same_encodings

log = logging.getLogger(__name__)

_SETTINGS = ("dtype", "modulo", "default", "padding_id")  # of a spec, which the manifest keeps


def read_packed(served: Served, checkpoint: Checkpoint) -> Candidate:
    from serving.convert import pipeline  # It imports torch, which a graph's update does without.

    recipe, spec = served.recipe, _spec(served, checkpoint)
    options = {**(recipe.options if recipe else {}), **checkpoint.options}
    source = pipeline.read_source(checkpoint.path, checkpoint.kind, options, spec)
    if source.recipe is None:
        raise InputError(
            f"{checkpoint.path} holds no whole model, and its tables do not have the names of the "
            f"served ones ({served.schema.listing}); name one with --table"
        )
    fingerprint = source.recipe.fingerprint
    widths = {item.table.name: item.table.width for item in source.tables}
    require_same_tables(served, checkpoint.path, widths)
    source = replace(source, tables=tuple(_admitted(served, checkpoint, t) for t in source.tables))
    transform = spec.transform or source.transform or served.info.transform
    features = spec.features or served.schema.features
    schema, info = describe(source, replace(spec, transform=transform, features=features))
    pairs = zip(source.tables, schema.tables, strict=True)
    tables = {table.name: replace(item, table=table) for item, table in pairs}
    missing = _missing_sources(served, checkpoint)
    return Candidate(
        checkpoint.path, tables, schema.features, info, fingerprint, missing_sources=missing
    )


def read_named(served: Served, checkpoint: Checkpoint) -> Candidate:
    """Read a graph. Its tables are told by their places in it, since their names may change."""
    assert served.recipe is not None
    if checkpoint.options:
        raise InputError("--option is not for a whole ONNX model")
    source = read_graph_source(checkpoint.path, Spec())
    require_same_encodings(served, checkpoint)
    fingerprint, tables = examine(source.graph, source.release)
    served_names = served.recipe.fingerprint.lookups
    names = {name: name for name in fingerprint.lookups}
    if len(names) == len(served_names):
        names = dict(zip(names, served_names, strict=True))
    own = [replace(table, name=names[table.name]) for table in tables]
    require_same_tables(served, checkpoint.path, {table.name: table.width for table in own})
    if (given := checkpoint.spec) is not None:
        keyed = replace(
            given, tables=by_table(given.tables, own), sources=by_table(given.sources, own)
        )
        checkpoint = replace(checkpoint, spec=keyed)
    spec = _spec(served, checkpoint)
    elsewhere = spec_tables(spec, checkpoint.path.parent)
    sources = [
        table_rows(table, elsewhere.get(table.name), spec.tables[table.name]["dtype"])
        for table in own
    ]
    sources = [_admitted(served, checkpoint, item) for item in sources]
    pairs = zip(sources, spec.apply([item.table for item in sources]), strict=True)
    lookups = {names[name]: value for name, value in fingerprint.lookups.items()}
    return Candidate(
        checkpoint.path,
        {table.name: replace(item, table=table) for item, table in pairs},
        served.schema.features,
        served.info,
        replace(fingerprint, lookups=lookups),
        {table.name: 0 if table.name in elsewhere else table.id_count for table in own},
        _missing_sources(served, checkpoint),
    )


def _spec(served: Served, checkpoint: Checkpoint) -> Spec:
    """Rebuild the tables' part of the version's spec, under the one that was given."""
    given, recipe = checkpoint.spec or Spec(), served.recipe
    settings: dict[str, dict[str, Any]] = dict(given.tables)
    for table in served.schema.tables:
        own: dict[str, Any] = {key: getattr(table, key) for key in _SETTINGS}
        if recipe is not None and table.name in recipe.own_defaults:
            del own["default"]
        settings[table.name] = own | given.tables.get(table.name, {})
    sources = dict(given.sources)
    for name, origin in recipe.origins.items() if recipe else ():
        if name not in sources:
            sources[name] = next_location(origin, checkpoint.path)
            log.info(
                "Table %s is read from %s; --spec can say otherwise.", name, sources[name].path
            )
    return replace(given, tables=settings, sources=sources)


def _missing_sources(served: Served, checkpoint: Checkpoint) -> dict[str, Path]:
    """Find the tables whose `source` came with the first checkpoint, and not with this one."""
    given, missing = checkpoint.spec or Spec(), {}
    for name, origin in served.recipe.origins.items() if served.recipe else ():
        expected = expected_path(origin, checkpoint.path)
        found = Path(next_location(origin, checkpoint.path).path)
        if found != expected and name not in given.sources:
            missing[name] = expected
    return missing


def _admitted(served: Served, checkpoint: Checkpoint, table: SourceTable) -> SourceTable:
    min_count = checkpoint.min_count
    if min_count is None and served.recipe is not None:
        min_count = served.recipe.min_count
    return with_min_count(table, min_count) if min_count else table
