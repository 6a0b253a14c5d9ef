"""`ctrserve plan`: hit rate against cache size, or load and memory for each node of a store."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

from embedding_backend.base.errors import InputError
from embedding_backend.cache.size import Size, parse_size
from embedding_backend.remote.client.url import STORE, parse_url
from serving.cli import store_options
from serving.cli.console import out, print_table, progress_bar

if TYPE_CHECKING:
    from serving.tools.store_sizing import ExpectedTraffic


def plan(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="REPO/NAME, or a version.")],
    log: Annotated[
        Path | None, typer.Argument(metavar="[LOG]", help="Traffic, in the order it came.")
    ] = None,
    cache: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SIZE", help="A size to try; may be repeated. [default: 0.1% to 100%]"
        ),
    ] = None,
    batch: store_options.Batch = 256,
    eviction: Annotated[
        str | None, typer.Option(metavar="STRATEGY", help="[default: as when serving]")
    ] = None,
    plot: Annotated[Path, typer.Option(metavar="FILE.png", help="The plot.")] = Path("plan.png"),
    nodes: Annotated[
        int | None,
        typer.Option(min=1, max=1024, metavar="N", help="Plan shards for so many primaries."),
    ] = None,
    store: Annotated[
        str | None, typer.Option(metavar="URL", help="Plan shards for this store's primaries.")
    ] = None,
    node_memory: store_options.NodeMemory = None,
    replicate: store_options.Replicate = None,
    host_cache: store_options.HostCache = "0",
) -> None:
    """Size a cache by replaying a log; or, with --nodes or --store, place the tables on nodes."""
    from serving.repository.layout import find_version

    if log is None and nodes is None:  # with a log alone, it is about the cache
        store = store or os.environ.get(STORE) or None
    if nodes is None and store is None:
        if log is None or node_memory or replicate or host_cache != "0":
            raise InputError("give a LOG to size a cache, or --nodes or --store to place shards")
        _plan_cache(find_version(model), log, cache, batch, eviction, plot)
    elif nodes is not None and store is not None:
        raise InputError("give --nodes or --store, not both")
    elif cache or eviction:
        raise InputError("--cache and --eviction size a cache; a plan of shards takes --host-cache")
    else:
        memory = store_options.node_bytes(node_memory)
        from serving.tools.store_sizing import ExpectedTraffic

        traffic = ExpectedTraffic(log, batch, parse_size(host_cache, "--host-cache") or Size())
        small = parse_size(replicate, "--replicate")
        _plan_shards(find_version(model), nodes or store or "", memory, traffic, small)


def _plan_shards(
    folder: Path,
    target: int | str,
    memory: int | None,
    traffic: "ExpectedTraffic",
    small: Size | None,
) -> None:
    """`target` is a number of nodes, or a store's URL."""
    from embedding_backend.remote.client.cluster import Cluster
    from embedding_backend.remote.client.keys import version_of
    from embedding_backend.remote.layout.catalog import earlier_plan
    from embedding_backend.tiers import open_store
    from serving.tools import store_sizing

    tables, record = open_store(folder), None
    if isinstance(target, int):
        nodes = store_sizing.hypothetical_nodes(target, memory)
    else:
        cluster = Cluster(parse_url(target))
        nodes = store_sizing.cluster_nodes(cluster, memory)
        record = earlier_plan(cluster, version_of(folder))
    if record is None:
        record, burden = store_sizing.plan_version(tables, nodes, traffic, small)
        out.print(f"The plan for {record.version}, {traffic.basis(tables)}:")
    else:
        demands = traffic.demands(tables, record.placement.buckets)
        burden = store_sizing.burden(tables, record.placement, demands, nodes)
        nodes = replace(nodes, room=None)  # what is left of it says nothing of this version
        out.print(f"{record.version} as it lies in the store now, {traffic.basis(tables)}:")
    store_options.show_plan(tables.schema, record.placement, nodes, burden)


def _plan_cache(
    folder: Path, log: Path, cache: list[str] | None, batch: int, eviction: str | None, plot: Path
) -> None:
    from serving.tools.cache_sizing import SIZES, draw, plan_cache

    if plot.suffix.lower() != ".png":
        raise InputError(f"--plot {plot} must end in .png")
    sizes = cache or SIZES
    with progress_bar() as bar:
        task = bar.add_task("Replaying", total=len(sizes))
        found = plan_cache(folder, log, sizes, batch, eviction, lambda: bar.advance(task))
    out.print(
        f"Replayed {found.replayed_rows:,} rows in batches of {batch}, and measured the last "
        f"{found.measured_rows:,}. {found.unknown_share:.1%} of their ids are unknown."
    )
    print_table(
        (">--cache", ">rows", ">memory", ">hit rate", ">misses a row"),
        [
            (
                p.size,
                f"{p.rows:,}",
                decimal(p.bytes),
                f"{p.hit_rate:.1%}",
                f"{p.misses_per_row:.2f}",
            )
            for p in found.points
        ],
    )
    if short := [p.size for p in found.points if p.hit_rate < 1 and p.rows > found.known_ids]:
        out.print(f"\nThe log is too short to fill a cache of {short[0]}; use a longer one.")
    draw(found, f"{folder.resolve().parent.name} on {log.name}", plot)
    out.print(f"\nWrote {plot}.")
