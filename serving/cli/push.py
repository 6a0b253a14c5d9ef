"""`ctrserve push`: load a version's tables and deltas into Valkey."""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import typer

from embedding_backend.cache.size import Size, parse_size
from embedding_backend.remote.client.url import parse_url
from serving.cli import store_options
from serving.cli.console import err, out, progress_bar
from serving.cli.inspect import models_at
from serving.cli.log_options import Ids

_LINE_SECONDS = 5  # between lines of progress, where there is no terminal to draw on


def push(
    path: Annotated[
        Path, typer.Argument(metavar="REPO/NAME", help="A model, a version, or a whole repository.")
    ],
    store: Annotated[str, store_options.STORE_OPTION],
    log: Annotated[
        Path | None,
        typer.Option("--log", metavar="LOG", help="Traffic to plan by. [default: training counts]"),
    ] = None,
    node_memory: store_options.NodeMemory = None,
    replicate: store_options.Replicate = None,
    host_cache: store_options.HostCache = "0",
    batch: store_options.Batch = 256,
    quick: Annotated[
        bool, typer.Option("--quick", help="Of a complete version, only replace what is missing.")
    ] = False,
    force: Annotated[
        bool,
        typer.Option(
            "--force", help="Even if it was compacted without some of the store's deltas."
        ),
    ] = False,
    ids: Ids = None,
) -> None:
    """Load a version into a store, and verify it. Run it again to resume, or to mend."""
    from embedding_backend.remote.client.cluster import Cluster
    from embedding_backend.remote.client.keys import version_of
    from embedding_backend.remote.layout import catalog
    from embedding_backend.remote.layout.deltas import check_follows
    from embedding_backend.remote.push import push as push_version
    from embedding_backend.tiers import open_store
    from serving.repository.layout import find_version
    from serving.tools.store_sizing import ExpectedTraffic, cluster_nodes, plan_version

    memory = store_options.node_bytes(node_memory)
    replicated = parse_size(replicate, "--replicate")
    traffic = ExpectedTraffic(log, batch, parse_size(host_cache, "--host-cache") or Size(), ids)
    folders = [find_version(model) for model in models_at(path)]
    cluster = Cluster(parse_url(store))
    for folder in folders:
        tables, version = open_store(folder), version_of(folder)
        check_follows(cluster, folder, tables.schema, behind=True)
        record = catalog.earlier_plan(cluster, version)
        if record is None:
            nodes = cluster_nodes(cluster, memory)
            record, loads = plan_version(tables, nodes, traffic, replicated)
            out.print(f"The plan for {version}, {traffic.basis(tables)}:")
            store_options.show_plan(tables.schema, record.placement, nodes, loads)
        else:
            state = "is there already" if record.complete else "was begun"
            out.print(f"{version} {state}, and keeps its plan.")
        with _progress() as report:
            done = push_version(tables, cluster, record, quick=quick, force=force, report=report)
        ending = f"; it is at delta {done.deltas}." if done.deltas else "."
        out.print(
            f"{version} is complete in {cluster.url}: {done.written:,} rows written and verified, "
            f"{done.kept:,} kept{ending}"
        )


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[str, int, int], None]]:
    """Yield a function that shows a push's progress, as a bar or else as a line now and then."""
    with progress_bar() as bar:
        task = bar.add_task("Looking at the store", total=None)
        last_line_at = time.monotonic()

        def report(step: str, done: int, total: int) -> None:
            nonlocal last_line_at
            bar.update(task, description=step, completed=done, total=total)
            if bar.disable and (done == total or time.monotonic() - last_line_at > _LINE_SECONDS):
                last_line_at = time.monotonic()
                err.print(f"{step}: {done / total:.0%}")

        yield report
