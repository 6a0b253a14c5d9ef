"""`ctrserve train`: train a DLRM on click logs, and save its checkpoint."""

import math
import shlex
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from embedding_backend.base.errors import InputError
from serving.cli.console import out as console
from serving.cli.console import progress_bar
from serving.cli.log_options import Ids
from serving.training.defaults import MIN_COUNT

if TYPE_CHECKING:
    from serving.logs.criteo import Log
    from serving.training.trainer import Trained


def train(
    logs: Annotated[
        list[Path], typer.Argument(metavar="LOG...", help="Labelled logs in Criteo's format.")
    ],
    out: Annotated[Path, typer.Option(metavar="CHECKPOINT", help="The file to write.")],
    min_count: Annotated[
        int, typer.Option(min=1, metavar="N", help="Occurrences that earn an id a vector.")
    ] = MIN_COUNT,
    seed: Annotated[
        int, typer.Option(min=0, metavar="S", help="Fixes the shuffle and the first weights.")
    ] = 0,
    ids: Ids = None,
) -> None:
    """Train a small DLRM on click logs."""
    from serving.logs.criteo import read_log

    with progress_bar() as bar:
        bar.add_task("Reading", total=None)
        log = read_log(*logs, id_format=ids)
    if log.labels is None:
        raise InputError(
            f"{logs[0]} has no label column; training needs a 0 or 1 before each row's counts, "
            "or a column named `label`"
        )
    _prepare_output(out, logs)

    from serving.training.checkpoint import save_checkpoint

    trained = train_with_progress(log, min_count=min_count, seed=seed)
    save_checkpoint(trained.checkpoint, out)

    auc = "undefined (one class)" if math.isnan(trained.auc) else f"{trained.auc:.4f}"
    console.print(f"Trained on {trained.rows:,} rows, {log.labels.mean():.1%} of them clicks.")
    console.print(
        f"Admitted {trained.ids_admitted:,} of the {trained.ids_seen:,} ids seen "
        f"(--min-count {min_count})."
    )
    console.print(
        f"AUC {auc}, log loss {trained.log_loss:.4f} on the last {trained.measured_rows:,} "
        "training rows, each scored before it was trained on."
    )
    if ids:
        console.print(f"Give --ids {ids} to `predict`, `verify` and `plan` too.")
    console.print(f"Wrote {out}. Next:")
    console.print(f"  ctrserve convert {shlex.quote(str(out))} --out REPO --name NAME")


def train_with_progress(log: "Log", min_count: int = MIN_COUNT, seed: int = 0) -> "Trained":
    """Train while a progress bar is shown."""
    with progress_bar() as bar:
        task = bar.add_task("Training", total=len(log))
        from serving.training import trainer

        return trainer.train(
            log,
            min_count=min_count,
            seed=seed,
            on_progress=lambda done, _: bar.update(task, completed=done),
        )


def _prepare_output(out: Path, logs: list[Path]) -> None:
    """Create the parent folders, and fail now rather than after training."""
    from serving.logs.tabular import part_files

    if out.exists() and not out.is_file():
        kind = "a folder" if out.is_dir() else "not a regular file"
        raise InputError(f"--out {out} is {kind}; name a file, such as model.safetensors")
    if out.exists() and any(out.samefile(part) for log in logs for part in part_files(log)):
        raise InputError(f"--out {out} is one of the logs, which it would overwrite")
    try:
        if not out.parent.exists():
            out.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out.parent).close()
    except OSError as error:
        raise InputError(f"--out {out} cannot be written: {error.strerror}") from error
