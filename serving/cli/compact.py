"""`ctrserve compact`: fold a model's deltas into its next version."""

from pathlib import Path
from typing import Annotated

import typer

from serving.cli.console import out, progress_bar


def compact(
    model: Annotated[Path, typer.Argument(metavar="REPO/NAME", help="The model.")],
) -> None:
    """Fold the deltas into a new version that gives the same scores."""
    from serving.updates import compact as compaction

    with progress_bar() as bar:
        task = bar.add_task("Reading the deltas", total=None)
        done = compaction.compact(model, lambda step: bar.update(task, description=step))
    if done is None:
        out.print(f"{model} has no delta, so nothing was written.")
        return
    out.print(f"Wrote {done.folder}: version {done.base.name} up to its delta {done.folded}.")
    if done.carried:
        out.print(f"Deltas published meanwhile were carried over: it is at delta {done.carried}.")
    if done.now_hashed:
        out.print(f"Now hashed, since their ids have gaps: {', '.join(done.now_hashed)}.")
