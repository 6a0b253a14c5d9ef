"""Time and memory when the tables grow tenfold, and when two instances serve them."""

import gc
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import psutil

from embedding_backend.base.arrays import Array
from loadtests.bench.rounds import interleave, print_markdown, processor, ratio
from loadtests.bench.triton_load import ClosedLoopClient, served
from loadtests.bench.workloads import MODELS, BenchModel
from serving.protocol.packed import DENSE, IDS
from serving.scoring.engine import Engine

ROWS, REQUESTS = 256, 2000


@dataclass(frozen=True)
class _PublishedModel:
    model: BenchModel
    folder: Path  # its version's

    @property
    def repository(self) -> Path:
        return self.folder.parents[1]


def backends() -> list[psutil.Process]:
    """Find the backend processes of the servers that this process has started."""
    children = psutil.Process().children(recursive=True)
    return [child for child in children if "stub" in child.cmdline()[0]]


def mib(size: int) -> str:
    return f"{size / (1 << 20):,.0f} MiB"


def growth(models: dict[str, _PublishedModel]) -> Iterator[Sequence[object]]:
    """Yield a row for each size of model: the time to score, the time to start, and memory."""

    def score(engine: Engine, requests: list[dict[str, Array]], number: int) -> None:
        engine.predict(requests[number][DENSE], requests[number][IDS])

    contenders = {
        name: partial(
            score, Engine.load(published.folder), published.model.requests(REQUESTS, ROWS)
        )
        for name, published in models.items()
    }
    seconds = interleave(contenders, REQUESTS // 40, 39)
    for name, published in models.items():
        start = time.perf_counter()
        with served(published.repository):
            ready = time.perf_counter() - start
            (backend,) = backends()
            own = sum(region.anonymous for region in backend.memory_maps())
        size = sum(table.rows * table.row_bytes for table in published.model.tables)
        per_row = f"{sorted(seconds[name])[len(seconds[name]) // 2] / ROWS * 1e6:.1f} µs"
        yield (
            name,
            mib(size),
            per_row,
            ratio(seconds["1x"], seconds[name]),
            f"{ready:.1f} s",
            mib(own),
        )


def sharing(published: _PublishedModel) -> Iterator[Sequence[object]]:
    """Yield the memory that one instance takes, and then two, which share the tables' pages."""
    model, folder = published.model, published.folder
    for instances in (1, 2):
        with served(published.repository, instances) as (_, channel):
            ClosedLoopClient(channel, "model", model.requests(REQUESTS, ROWS)).burst(4, 10)
            maps = [region for backend in backends() for region in backend.memory_maps()]
            if len(backends()) != instances:
                sys.exit(f"expected {instances} backend processes")
        tables = [region for region in maps if region.path.startswith(str(folder.resolve()))]
        mapped, physical = sum(r.rss for r in tables), sum(r.pss for r in tables)
        yield instances, mib(mapped), mib(physical), mib(sum(r.anonymous for r in maps))


def main() -> None:
    print(f"Kaggle-size DLRM on {processor()}: one thread, {ROWS} rows a request.")
    base = MODELS["Kaggle"]
    with tempfile.TemporaryDirectory() as scratch:
        sizes = {"1x": base, "10x": replace(base, rows=10 * base.rows)}
        models = {
            name: _PublishedModel(model, model.publish(Path(scratch, name), "model"))
            for name, model in sizes.items()
        }
        gc.collect()  # a mapping in this process would take a share of the pages
        print_markdown(
            ("instances, 10x", "table pages mapped", "in physical memory", "backends' own memory"),
            sharing(models["10x"]),
        )
        headings = ("size", "tables", "time a row", "of 1x", "ready after", "backend's own memory")
        print_markdown(headings, growth(models))


if __name__ == "__main__":
    main()
