"""`ctrserve pushed` and `ctrserve drop`: the versions in a store."""

from typing import Annotated

import typer
from rich.filesize import decimal

from embedding_backend.base.errors import InputError
from embedding_backend.remote.client.url import parse_url
from serving.cli.console import out, print_table
from serving.cli.store_options import STORE_OPTION


def pushed(store: Annotated[str, STORE_OPTION]) -> None:
    """List the versions in a store."""
    from embedding_backend.remote.client.cluster import Cluster
    from embedding_backend.remote.layout import catalog
    from embedding_backend.remote.layout.delta_log import DeltaLog

    def state(record: catalog.Record) -> str:
        if not record.complete:
            return "unfinished"
        lost = DeltaLog(cluster, record.version).lost_delta()
        return f"lost delta {lost}" if lost else "complete"

    cluster = Cluster(parse_url(store))
    records, readers = catalog.records(cluster), catalog.readers(cluster)
    noun = "version" if len(records) == 1 else "versions"
    out.print(f"{cluster.url} has {len(records) or 'no'} {noun}.")
    rows = [
        (
            str(record.version),
            record.version.id,
            f"{record.rows:,}",
            decimal(record.bytes),
            state(record),
            "?" if readers is None else str(readers[record.version.id]),
        )
        for record in records
    ]
    if rows:
        print_table(("version", "id", ">rows", ">memory", "state", ">instances serving it"), rows)


def drop(
    version: Annotated[
        str, typer.Argument(metavar="NAME/VERSION", help="Or its id, from `ctrserve pushed`.")
    ],
    store: Annotated[str, STORE_OPTION],
    force: Annotated[bool, typer.Option("--force", help="Even if it is being served.")] = False,
) -> None:
    """Remove a version, with its deltas, from a store. Its folder is not touched."""
    from embedding_backend.remote.client.cluster import Cluster
    from embedding_backend.remote.layout import catalog

    cluster = Cluster(parse_url(store))
    records = catalog.records(cluster)
    named = "/".join(version.rstrip("/").split("/")[-2:])  # A folder's path will do too.
    found = [record for record in records if named in (str(record.version), record.version.id)]
    if len(found) > 1:
        ids = ", ".join(record.version.id for record in found)
        raise InputError(f"{named} was pushed from several conversions; name one by its id: {ids}")
    if not found:
        listing = ", ".join(str(record.version) for record in records) or "none"
        raise InputError(f"{cluster.url} has no version {named!r}; it has {listing}")
    (record,) = found
    if not force:
        readers = catalog.readers(cluster)
        if readers is None:
            raise InputError(f"{cluster.url} does not say who uses {named}; add --force")
        if count := readers[record.version.id]:
            raise InputError(
                f"{count} model instance(s) serve {record.version}, and their requests would fail; "
                "stop them, or add --force"
            )
    out.print(f"Dropped {record.version}: {catalog.drop(cluster, record.version):,} keys.")
