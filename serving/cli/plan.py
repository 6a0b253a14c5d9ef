"""`ctrserve plan`: hit rate and memory against cache size, for a log."""

from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from embedding_backend.errors import InputError
from serving.cli.console import out, print_table, progress_bar


def plan(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="REPO/NAME, or a version.")],
    log: Annotated[Path, typer.Argument(metavar="LOG", help="Traffic, in the order it came.")],
    cache: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SIZE", help="A size to try; may be repeated. [default: 0.1% to 100%]"
        ),
    ] = None,
    batch: Annotated[int, typer.Option(min=1, metavar="ROWS", help="Rows in a batch.")] = 256,
    eviction: Annotated[
        str | None, typer.Option(metavar="STRATEGY", help="[default: as when serving]")
    ] = None,
    plot: Annotated[Path, typer.Option(metavar="FILE.png", help="The plot.")] = Path("plan.png"),
) -> None:
    """Replay a log, to size a cache before renting a GPU."""
    from serving.model_folder import find_version
    from serving.planning import SIZES, draw, plan_cache

    if plot.suffix.lower() != ".png":
        raise InputError(f"--plot {plot} must end in .png")
    folder, sizes = find_version(model), cache or SIZES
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
