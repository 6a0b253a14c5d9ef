"""`ctrserve convert`: a checkpoint to the next version of a model."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from serving.cli.console import out as console
from serving.cli.console import progress_bar


def convert(
    source: Annotated[Path, typer.Argument(metavar="SOURCE", help="The checkpoint.")],
    out: Annotated[Path, typer.Option(metavar="REPO", help="The Triton model repository.")],
    name: Annotated[str, typer.Option("--name", metavar="NAME", help="The model's name.")],
    kind: Annotated[
        str | None,
        typer.Option("--from", metavar="FORMAT", help="ctrserve or torchrec. [default: detected]"),
    ] = None,
    spec: Annotated[
        Path | None, typer.Option(metavar="SPEC.toml", help="What the checkpoint does not record.")
    ] = None,
    score: Annotated[
        str | None,
        typer.Option(
            metavar="FILE.py:FUNCTION",
            help="Run this function for each row's cache priority (custom eviction).",
        ),
    ] = None,
) -> None:
    """Turn a checkpoint into the next version of a model."""
    from serving.convert.spec import Spec, read_spec
    from serving.repository import check_name

    check_name(name)
    parsed = Spec() if spec is None else read_spec(spec)

    from serving.convert import pipeline
    from serving.convert.scores import load_function, with_scores

    read = pipeline.read_source(source, kind)
    if score is not None:
        read = with_scores(read, load_function(score))
    with progress_bar() as bar:
        task = bar.add_task("Converting", total=None)
        converted = pipeline.convert(
            read,
            parsed,
            out,
            name,
            lambda table, done: bar.update(
                task, description=table.name, total=table.rows or None, completed=done
            ),
        )
    console.print(
        f"Wrote {converted.folder}: {read.description}, {len(read.tables)} tables. "
        f"Its scores are within {converted.largest_error:.0e} of torch's. Next:"
    )
    console.print(f"  ctrserve serve {shlex.quote(str(out))}")
