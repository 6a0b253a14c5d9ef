"""Telling a whole model, which is compared with the served rows, from bare rows to set."""

import logging
from collections.abc import Mapping
from pathlib import Path

from embedding_backend.base.errors import InputError
from embedding_backend.formats import registry
from embedding_backend.formats.options import TABLES
from serving.convert.kinds import GRAPH, MODELS
from serving.convert.named.graph_file import is_graph_file
from serving.repository.conversion_notes import read_notes
from serving.updates.changes import match_tables
from serving.updates.update import UpdateTarget

_ONLY_TABLES = (".npy", ".npz", ".parquet")  # These need no look with torch, which is slow to load.


def classify(
    target: UpdateTarget, source: Path, kind: str | None, options: Mapping[str, object]
) -> tuple[bool, str | None]:
    """Tell whether a source is a whole model, and return that with its --from, if that is known."""
    if kind is not None:
        return kind in (GRAPH, *MODELS), kind
    if source.suffix in _ONLY_TABLES or not source.exists():
        return False, None
    if is_graph_file(source):
        return True, GRAPH
    from serving.convert.readers import is_model, is_pytorch

    notes = read_notes(target.version)
    recipe = notes and notes.recipe
    if is_model(source):
        # PyTorch's other options, such as `weights`, serve a whole model too.
        by_any_name = TABLES in options if is_pytorch(source) else bool(options) or not recipe
        return not _gives_tables(target, source, options, by_any_name=by_any_name), None
    if recipe and recipe.kind and source.is_file() and registry.detect(source) is None:
        return True, recipe.kind
    return False, None


def _gives_tables(
    target: UpdateTarget, source: Path, options: Mapping[str, object], *, by_any_name: bool
) -> bool:
    """Tell whether a checkpoint is meant as bare tables, by --table or by its tables' names."""
    if target.table is not None:
        return True
    names = [table.name for table in target.schema.tables]
    logging.disable(logging.INFO)  # What is left out is said when the tables are really read.
    try:
        found = registry.read_tables(source, None, options, also=names)
        match_tables(target.schema, found, None)
    except InputError:
        return False
    finally:
        logging.disable(logging.NOTSET)
    # A single table matches a model's only one under any name, which alone shows no intent.
    return found[0].table.name in names or by_any_name
