"""What the commands that use a store share: their options, and the printing of a plan."""

from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

from embedding_backend.base.errors import InputError
from embedding_backend.cache.size import parse_size
from embedding_backend.remote.client.url import STORE
from serving.cli.console import out, print_table

if TYPE_CHECKING:
    from embedding_backend.remote.layout.placement import Placement
    from embedding_backend.store.schema import Schema
    from serving.tools.store_sizing import NodeLoads, Nodes

STORE_OPTION = typer.Option(
    envvar=STORE, metavar="URL", help="Valkey or Redis: valkey://HOST:PORT, or valkeys:// for TLS."
)
NodeMemory = Annotated[
    str | None,
    typer.Option(
        metavar="SIZE",
        help="What each node has for this version. [default: 80% of its memory, less what is used]",
    ),
]
Replicate = Annotated[
    str | None,
    typer.Option(
        metavar="SIZE",
        help="How much of the smallest tables every server holds itself. "
        "[default: 1% of the tables, up to 256MiB]",
    ),
]
HostCache = Annotated[
    str, typer.Option(metavar="SIZE", help="A server's cache; only its misses count as load.")
]
Batch = Annotated[int, typer.Option(min=1, metavar="ROWS", help="Rows in a batch.")]


def node_bytes(text: str | None) -> int | None:
    """Parse --node-memory, which must be a number of bytes if it is given."""
    size = parse_size(text, "--node-memory")
    if size is not None and not 0 < size.bytes < 1 << 50:
        raise InputError(f"--node-memory must be a size such as 64GiB, not {text!r}")
    return None if size is None else size.bytes


def show_plan(
    schema: "Schema", placement: "Placement", nodes: "Nodes", node_loads: "NodeLoads"
) -> None:
    """Print a table of what each node carries, and say which tables are replicated."""
    total = node_loads.loads.sum() or 1
    rows = [
        [name, str(tables), decimal(size), f"{load:,.0f}", f"{load / total:.1%}"]
        for name, tables, size, load in zip(
            nodes.names, node_loads.tables, node_loads.bytes.tolist(), node_loads.loads, strict=True
        )
    ]
    for row, room in zip(rows, nodes.room or (), strict=False):
        row.insert(3, decimal(room))
    room_heading = [">room"] if nodes.room else []
    print_table(["node", ">tables", ">memory", *room_heading, ">rows a batch", ">load"], rows)
    replicated = [
        table for table, n in zip(schema.tables, placement.partition_counts, strict=True) if not n
    ]
    out.print(
        f"\n{len(schema.tables) - len(replicated)} of {len(schema.tables)} tables are in the "
        f"store, as {len(placement.shards):,} shards."
    )
    if replicated:
        size = decimal(sum(table.rows * table.row_bytes for table in replicated))
        names = ", ".join(table.name for table in replicated)
        out.print(f"Replicated into each server ({size}): {names}")
