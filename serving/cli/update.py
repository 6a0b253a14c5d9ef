"""`ctrserve update`: publish changed rows, new ids and deletions to running servers."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

from embedding_backend.base.errors import InputError
from embedding_backend.formats.kinds import TABLE_FORMATS
from serving.cli.console import err, out, progress_bar
from serving.cli.convert import parse_options
from serving.cli.store_options import STORE_OPTION
from serving.convert.kinds import GRAPH, MODELS

if TYPE_CHECKING:
    from serving.convert.writing import Progress
    from serving.updates.update import DeletionFile

_FORMATS = f"One of {', '.join([GRAPH, *MODELS, *TABLE_FORMATS])}. [default: detected]"
_LOG_SECONDS = 10  # between lines of progress, where there is no terminal


def update(
    model: Annotated[
        Path, typer.Argument(metavar="REPO/NAME", help="The model, or one of its versions.")
    ],
    source: Annotated[
        Path | None,
        typer.Argument(metavar="SOURCE", help="The next checkpoint, or rows to set, with ids."),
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
    tables_only: Annotated[
        bool,
        typer.Option(
            "--tables-only", help="Take a checkpoint's rows even if its dense weights changed."
        ),
    ] = False,
    spec: Annotated[
        Path | None,
        typer.Option(metavar="SPEC.toml", help="A checkpoint's spec. [default: as at conversion]"),
    ] = None,
    min_count: Annotated[
        int | None,
        typer.Option(
            min=0, metavar="N", help="Drop a checkpoint's rarer ids. [default: as at conversion]"
        ),
    ] = None,
) -> None:
    """Publish a delta, which running servers apply with no reload."""
    from embedding_backend.cache.size import parse_size
    from serving.updates.publish import publish
    from serving.updates.source_kind import classify
    from serving.updates.update import newer_version, open_target, read_delta

    if source is None and not delete:
        raise InputError("there is nothing to publish; give a SOURCE, --delete, or both")
    if source is None and (kind is not None or option):
        err.print("warning: --from and --option describe a SOURCE, and do not apply to --delete.")
    size = parse_size(limit, "--limit")
    if size is None or not size.bytes:
        raise InputError(f"--limit must be a size such as 4GiB, not {limit!r}")
    target = open_target(model, table, store)
    options = {} if source is None else parse_options(option or [])
    is_whole, kind = (False, kind) if source is None else classify(target, source, kind, options)
    if source is not None and is_whole:
        if table is not None or delete:
            raise InputError(
                f"{source} is a whole model, which says by itself what changes and what goes, so "
                "--table and --delete do not apply"
            )
        from serving.convert.spec import read_spec
        from serving.updates.checkpoint import compare
        from serving.updates.records import Checkpoint

        parsed_spec = None if spec is None else read_spec(spec)
        checkpoint = Checkpoint(source, kind, options, parsed_spec, min_count)
        with _progress() as show:
            compared = compare(target, checkpoint, show, tables_only=tables_only, limit=size.bytes)
        out.print(f"Compared {compared.rows:,} rows of {source} with {target.version}.")
        delta, follows, nothing = compared.delta, compared.follows, "No row has changed"
    else:
        if spec is not None or min_count is not None:
            raise InputError("--spec and --min-count are for a whole model, and not for bare rows")
        deletions = [_parse_deletion(text, table) for text in delete or []]
        delta = read_delta(
            target, source, kind=kind, options=options, deletions=deletions, limit=size.bytes
        )
        follows, nothing = None, "There is no row and no deletion"
    if not delta:
        out.print(f"{nothing}, so nothing was published.")
        return
    done = publish(model, target.version, delta, size.bytes, target.real, follows)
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


@contextlib.contextmanager
def _progress() -> Iterator["Progress"]:
    """Show a bar on a terminal, and elsewhere, as in a job's log, a line now and then."""
    with progress_bar() as bar:
        task, due = bar.add_task("", total=None), 0.0

        def show(step: str, done: int, total: int | None) -> None:
            nonlocal due
            rows = f": {done:,} of {total:,} rows" if total else f": {done:,} rows"
            text = step + rows if done else step
            bar.update(task, description=text, completed=done, total=total)
            if not err.is_terminal and time.monotonic() >= due:
                err.print(text)
                due = time.monotonic() + (_LOG_SECONDS if done else 0)

        yield show


def _parse_deletion(text: str, table: str | None) -> "DeletionFile":
    """Parse a value of --delete, [TABLE=]FILE. A file that exists may have `=` in its name."""
    from serving.updates.update import DeletionFile

    if "=" in text and not Path(text).exists():
        table, text = text.split("=", 1)
    return DeletionFile(Path(text), table)
