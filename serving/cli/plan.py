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
from serving.cli.log_options import Ids
from serving.logs.ids import IdFormat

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
    ids: Ids = None,
) -> None:
    """Size a cache by replaying a log; or, with --nodes or --store, place the tables on nodes."""
    from serving.repository.layout import find_version

    if ids and log is None:
        raise InputError("--ids says how a log writes its ids: give a LOG")
    if log is None and nodes is None:  # with a log alone, it is about the cache
        store = store or os.environ.get(STORE) or None
    if nodes is None and store is None:
        if log is None or node_memory or replicate or host_cache != "0":
            raise InputError("give a LOG to size a cache, or --nodes or --store to place shards")
        _size_cache(find_version(model), log, ids, cache, batch, eviction, plot)
    elif nodes is not None and store is not None:
        raise InputError("give --nodes or --store, not both")
    elif cache or eviction:
        raise InputError("--cache and --eviction size a cache; a plan of shards takes --host-cache")
    else:
        memory = store_options.node_bytes(node_memory)
        from serving.tools.store_sizing import ExpectedTraffic

        traffic = ExpectedTraffic(log, batch, parse_size(host_cache, "--host-cache") or Size(), ids)
        replicated = parse_size(replicate, "--replicate")
        _plan_shards(find_version(model), nodes or store or "", memory, traffic, replicated)


def _plan_shards(
    folder: Path,
    target: int | str,
    memory: int | None,
    traffic: "ExpectedTraffic",
    replicated: Size | None,
) -> None:
    """Print a version's placement on `target`, which is a number of nodes or a store's URL."""
    from embedding_backend.remote.client.cluster import Cluster
    from embedding_backend.remote.client.keys import version_of
    from embedding_backend.remote.layout.catalog import earlier_plan
    from embedding_backend.tiers import open_store
    from serving.tools import store_sizing

    tables = open_store(folder)
    record = None
    if isinstance(target, int):
        nodes = store_sizing.hypothetical_nodes(target, memory)
    else:
        cluster = Cluster(parse_url(target))
        nodes = store_sizing.cluster_nodes(cluster, memory)
        record = earlier_plan(cluster, version_of(folder))
    if record is None:
        record, loads = store_sizing.plan_version(tables, nodes, traffic, replicated)
        out.print(f"The plan for {record.version}, {traffic.basis(tables)}:")
    else:
        demands = traffic.demands(tables, record.placement.partition_counts)
        loads = store_sizing.node_loads(tables, record.placement, demands, nodes)
        nodes = replace(nodes, room=None)  # what is left of it says nothing of this version
        out.print(f"{record.version} as it lies in the store now, {traffic.basis(tables)}:")
    store_options.show_plan(tables.schema, record.placement, nodes, loads)


def _size_cache(
    folder: Path,
    log: Path,
    ids: IdFormat | None,
    cache: list[str] | None,
    batch: int,
    eviction: str | None,
    plot: Path,
) -> None:
    """Print and plot the hit rate at each cache size."""
    from serving.logs.for_version import named_info
    from serving.tools.cache_sizing import SIZES, draw, size_cache

    if plot.suffix.lower() != ".png":
        raise InputError(f"--plot {plot} must end in .png")
    sizes = cache or SIZES
    with progress_bar() as bar:
        task = bar.add_task("Replaying", total=len(sizes))
        sizing = size_cache(folder, log, sizes, batch, eviction, lambda: bar.advance(task), ids)
    named = named_info(folder)
    unbatched = named is not None and not named.signature.batched
    unit, grouping = ("request", "one by one") if unbatched else ("row", f"in batches of {batch}")
    out.print(
        f"Replayed {sizing.replayed_rows:,} {unit}s {grouping}, and measured the last "
        f"{sizing.measured_rows:,}. {sizing.unknown_share:.1%} of their ids are unknown."
    )
    print_table(
        (">--cache", ">rows", ">memory", ">hit rate", f">misses a {unit}"),
        [
            (
                point.size,
                f"{point.rows:,}",
                decimal(point.bytes),
                f"{point.hit_rate:.1%}",
                f"{point.misses_per_row:.2f}",
            )
            for point in sizing.points
        ],
    )
    unfilled = [
        point.size
        for point in sizing.points
        if point.hit_rate < 1 and point.rows > sizing.known_ids
    ]
    if unfilled:
        out.print(f"\nThe log is too short to fill a cache of {unfilled[0]}; use a longer one.")
    draw(sizing, f"{folder.resolve().parent.name} on {log.name}", plot)
    out.print(f"\nWrote {plot}.")
