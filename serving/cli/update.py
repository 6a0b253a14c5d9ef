"""`ctrserve update`: publish changed rows, new ids and deletions to running servers."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

from embedding_backend.base.errors import FormatError, InputError
from serving.cli.console import err, out
from serving.cli.convert import parse_options
from serving.cli.store_options import STORE_OPTION

if TYPE_CHECKING:
    from embedding_backend.base.arrays import Int64s
    from embedding_backend.store.schema import Schema

_FORMATS = (
    "hugectr, sok, tfra, deeprec, paddle, mindspore, npy, safetensors or parquet. "
    "[default: detected]"
)


def update(
    model: Annotated[
        Path, typer.Argument(metavar="REPO/NAME", help="The model, or one of its versions.")
    ],
    source: Annotated[
        Path | None, typer.Argument(metavar="SOURCE", help="Changed and new rows, with ids.")
    ] = None,
    kind: Annotated[str | None, typer.Option("--from", metavar="FORMAT", help=_FORMATS)] = None,
    table: Annotated[
        str | None,
        typer.Option("--table", metavar="TABLE", help="The table to change. [default: by name]"),
    ] = None,
    option: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="A setting of the format; may be repeated."),
    ] = None,
    delete: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[TABLE=]FILE", help="Ids to delete, one a line or as .npy; may be repeated."
        ),
    ] = None,
    limit: Annotated[
        str, typer.Option(metavar="SIZE", help="The most memory that a version's deltas may take.")
    ] = "512MiB",
    store: Annotated[str | None, STORE_OPTION] = None,
) -> None:
    """Publish a delta, which running servers apply with no reload."""
    from embedding_backend.cache.size import parse_size
    from embedding_backend.formats.registry import read_tables
    from embedding_backend.store.manifest import read_manifest
    from serving.repository.layout import check_complete, find_version, versions
    from serving.updates.changes import collect, match_tables, table_number
    from serving.updates.publish import publish

    if source is None and not delete:
        raise InputError("there is nothing to publish; give a SOURCE, --delete, or both")
    size = parse_size(limit, "--limit")
    if size is None or not size.bytes:
        raise InputError(f"--limit must be a size such as 4GiB, not {limit!r}")
    version = find_version(model)
    try:
        check_complete(version)
    except FormatError as error:
        raise FormatError(
            f"{error}. No server can be running this version: mend it, or pin the one that is "
            "served with `ctrserve rollback`"
        ) from error
    schema = read_manifest(version).schema
    publisher = None
    if store is not None:
        from serving.updates.to_store import StorePublisher

        publisher = StorePublisher(store, version)
    if table is not None:
        table_number(schema, table)
    sources = {}
    if source is not None:
        names = [item.name for item in schema.tables]
        found = read_tables(source, kind, parse_options(option or []), also=names)
        sources = match_tables(schema, found, table)
    delta = collect(schema, sources, _deletions(schema, delete or [], table), size.bytes)
    if not delta:
        out.print("There is no row and no deletion, so nothing was published.")
        return
    done = publish(model, version, delta, size.bytes)
    out.print(f"Published delta {done.number} of {done.version}:")
    for number, changes in delta.items():
        counts = f"{len(changes.ids):,} set, {len(changes.deleted):,} deleted"
        out.print(f"  {schema.tables[number].name}: {counts}")
    out.print(
        f"Its deltas take up to {decimal(done.overlay_bytes)} in each model instance, "
        f"{done.overlay_bytes / size.bytes:.0%} of the limit."
    )
    if publisher:
        publisher.send(done.version, done.number)
        out.print(f"It is in {publisher.url}, from where the servers take it.")
    if newer := [v for v in versions(done.version.parent)[-1:] if not v.samefile(done.version)]:
        err.print(f"warning: the newest version, {newer[0]}, may not have this update.")


def _deletions(schema: "Schema", given: list[str], table: str | None) -> dict[int, "Int64s"]:
    import numpy as np

    from serving.updates.changes import table_number
    from serving.updates.id_list import read_ids

    lists: dict[int, list[Int64s]] = {}
    for text in given:
        name, file = table, text
        if "=" in text and not Path(text).exists():
            name, file = text.split("=", 1)
        lists.setdefault(table_number(schema, name), []).append(read_ids(Path(file).expanduser()))
    return {number: np.concatenate(parts) for number, parts in lists.items()}
