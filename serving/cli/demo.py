"""`ctrserve demo`: train, convert, serve and query, in one go."""

from pathlib import Path
from typing import Annotated

import typer


def demo(
    data: Annotated[
        Path | None,
        typer.Option(metavar="LOG", help="A labelled Criteo log. [default: a synthetic one]"),
    ] = None,
    out: Annotated[
        Path, typer.Option(metavar="REPO", help="Where the model `demo` is kept.")
    ] = Path("model_repo"),
) -> None:
    """Train a DLRM, serve it on Triton with a cache, and query it."""
    from serving.cli.demo_steps import run_demo

    run_demo(data, out)
