"""The tables whose rows a spec takes from elsewhere, with `source`."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from embedding_backend.base.errors import InputError
from embedding_backend.formats import registry
from embedding_backend.formats.options import TABLES
from embedding_backend.formats.source import SourceTable, short_list
from serving.convert.spec import Spec, TableLocation


def spec_tables(
    spec: Spec, source: Path, kind: str | None = None, options: Mapping[str, object] | None = None
) -> dict[str, SourceTable]:
    """Open those tables. They inherit `kind` and `options`, and may lie in the folder `source`."""
    return {
        name: _one_table(name, locate(item, source, spec), item, kind, options or {})
        for name, item in spec.sources.items()
    }


def _one_table(
    name: str, path: Path, item: TableLocation, kind: str | None, options: Mapping[str, object]
) -> SourceTable:
    """Open a table that has its own `source`. `kind` and `options` are those it inherits."""
    if item.kind or item.options is not None:
        kind = item.kind or kind
        options = item.options or {}
    tables = registry.read_tables(path, kind, options, also=[name])
    if len(tables) > 1:
        listing = short_list(found.table.name for found in tables)
        tables = [found for found in tables if found.table.name == name]
        if not tables:
            raise InputError(
                f"{path} has several tables ({listing}); choose one under [tables.{name}] with "
                f'options = {{ {TABLES} = "NAME" }}'
            )
    return renamed(tables[0], name)


def renamed(source: SourceTable, name: str) -> SourceTable:
    return replace(source, table=replace(source.table, name=name))


def locate(item: TableLocation, source: Path, spec: Spec) -> Path:
    """Find a spec's file, which may be relative to the spec, SOURCE or the working folder."""
    bases = [spec.path.parent if spec.path else Path(), source, Path()]
    candidates = [base / Path(item.path).expanduser() for base in bases]
    found = {p.resolve(): p for p in candidates if p.exists() or Path(f"{p}.index").exists()}
    if len(found) > 1:
        raise InputError(
            f"the spec's {item.path!r} could be {' or '.join(map(str, found))}; write the full path"
        )
    return next(iter(found.values()), candidates[0])
