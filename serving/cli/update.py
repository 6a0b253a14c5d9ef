"""`ctrserve update`: publish changed rows, new ids and deletions to running servers."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

from embedding_backend.base.errors import InputError
from embedding_backend.formats.kinds import TABLE_FORMATS
from serving.cli.console import err, out
from serving.cli.convert import parse_options
from serving.cli.store_options import STORE_OPTION

if TYPE_CHECKING:
    from serving.updates.update import DeletionFile

_FORMATS = f"{', '.join(TABLE_FORMATS[:-1])} or {TABLE_FORMATS[-1]}. [default: detected]"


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
    from serving.updates.publish import publish
    from serving.updates.update import newer_version, open_target, read_delta

    if source is None and not delete:
        raise InputError("there is nothing to publish; give a SOURCE, --delete, or both")
    if source is None and (kind is not None or option):
        err.print("warning: --from and --option describe a SOURCE, and do not apply to --delete.")
    size = parse_size(limit, "--limit")
    if size is None or not size.bytes:
        raise InputError(f"--limit must be a size such as 4GiB, not {limit!r}")
    target = open_target(model, table, store)
    delta = read_delta(
        target,
        source,
        kind=kind,
        options={} if source is None else parse_options(option or []),
        deletions=[_parse_deletion(text, table) for text in delete or []],
        limit=size.bytes,
    )
    if not delta:
        out.print("There is no row and no deletion, so nothing was published.")
        return
    done = publish(model, target.version, delta, size.bytes, target.real)
    out.print(f"Published delta {done.number} of {done.version}:")
    for number, changes in delta.items():
        counts = f"{len(changes.ids):,} set, {len(changes.deleted):,} deleted"
        out.print(f"  {target.schema.tables[number].name}: {counts}")
    out.print(
        f"Its deltas take up to {decimal(done.overlay_bytes)} in each model instance, "
        f"{done.overlay_bytes / size.bytes:.0%} of the limit."
    )
    if publisher := target.store_publisher:
        publisher.send(done.version, done.number)
        out.print(f"It is in {publisher.url}, from where the servers take it.")
    if newer := newer_version(done.version):
        err.print(f"warning: the newest version, {newer}, may not have this update.")
    elif publisher and (stored := publisher.newer_version(done.version)):
        err.print(
            f"warning: the store has a newer version, {stored}, which may not have this update."
        )


def _parse_deletion(text: str, table: str | None) -> "DeletionFile":
    """Parse a value of --delete, [TABLE=]FILE. A file that exists may have `=` in its name."""
    from serving.updates.update import DeletionFile

    if "=" in text and not Path(text).exists():
        table, text = text.split("=", 1)
    return DeletionFile(Path(text), table)
