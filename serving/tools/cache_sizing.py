"""Sizing a cache: a log replayed through the real cache at several sizes, with no row copied."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullFormatter, PercentFormatter

from embedding_backend.base import resources
from embedding_backend.base.errors import InputError
from embedding_backend.base.files import atomic_write
from embedding_backend.base.validation import checked
from embedding_backend.cache.counters import HITS, MISSES, UNKNOWNS
from embedding_backend.cache.geometry import SET_BYTES, choose_geometry
from embedding_backend.cache.host import HostCache
from embedding_backend.cache.size import parse_size
from embedding_backend.cache.strategies import Strategy
from embedding_backend.options import TableOptions
from embedding_backend.tiers import open_tiers
from serving.logs.ids import IdFormat
from serving.tools.replay import read_batches

log = logging.getLogger(__name__)

SIZES = ("0.1%", "0.3%", "1%", "3%", "10%", "30%", "100%")


@dataclass(frozen=True)
class Point:
    """What the replay measured at one cache size."""

    size: str
    rows: int
    bytes: int  # on a GPU, metadata and filters included
    hit_rate: float  # of known ids
    misses_per_row: float


@dataclass(frozen=True)
class CacheSizing:
    """The result of a replay: a point for each cache size, smallest first."""

    points: list[Point]
    replayed_rows: int
    measured_rows: int
    unknown_share: float
    known_ids: int  # looked up while measuring


def size_cache(
    folder: Path,
    path: Path,
    sizes: Sequence[str],
    batch: int,
    eviction: str | None,
    progress: Callable[[], None],
    id_format: IdFormat | None = None,
) -> CacheSizing:
    """Replay the log at `path` through a cache of each size, calling `progress` after each.

    The first third of the batches warms each cache, and the rest is measured.
    """
    parsed = [parse_size(size, "--cache") for size in sizes]
    tiers = open_tiers(
        folder, TableOptions(eviction=checked(eviction, Strategy | None, "eviction"))
    )
    batches = read_batches(path, folder, batch, id_format)
    warming = len(batches) // 3
    measured = sum(each.rows for each in batches[warming:])
    points = []
    known = unknown = 0
    for label, size in zip(sizes, parsed, strict=True):
        assert size is not None
        geometry = choose_geometry(tiers.store.schema, size, filters=True)
        if geometry.sets * SET_BYTES > resources.memory_available() // 2:
            log.warning("%s is left out: even its directory does not fit in memory here", label)
            continue
        cache = HostCache(tiers.store, tiers.store, geometry, tiers.policy, hold_rows=False)
        for number, each in enumerate(batches):
            if number == warming:
                cache.totals[:] = 0
            cache.locate(each.bags.tables, each.bags.ids)
            cache.commit()
        hits, misses, unknown = cache.totals.sum(axis=0)[[HITS, MISSES, UNKNOWNS]].tolist()
        known = hits + misses
        if not known:
            raise InputError(
                f"the model has a row for none of the ids measured in {path}; check --ids"
            )
        points.append(Point(label, geometry.rows, geometry.bytes, hits / known, misses / measured))
        progress()
    if not points:
        raise InputError("no size is left to replay; give smaller ones with --cache")
    points.sort(key=lambda point: point.bytes)
    return CacheSizing(
        points,
        replayed_rows=sum(each.rows for each in batches),
        measured_rows=measured,
        unknown_share=unknown / (known + unknown),
        known_ids=known,
    )


def draw(sizing: CacheSizing, title: str, path: Path) -> None:
    """Write a plot of hit rate against cache memory, as a PNG file."""
    points = [point for point in sizing.points if point.bytes] or sizing.points
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.add_subplot()
    axes.plot([p.bytes for p in points], [p.hit_rate for p in points], "o-")
    for point in points:
        where = (point.bytes, point.hit_rate)
        axes.annotate(point.size, where, xytext=(4, -12), textcoords="offset points")
    axes.set(xscale="log", ylim=(0, 1.03), ylabel="hit rate of known ids")
    axes.set_xlabel("cache memory, metadata included (labels: --cache)")
    axes.set_title(title, parse_math=False)
    axes.xaxis.set_major_formatter(EngFormatter("B"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.margins(x=0.12)
    axes.grid(alpha=0.3)
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as temporary:
        figure.savefig(temporary, format="png", dpi=110)
