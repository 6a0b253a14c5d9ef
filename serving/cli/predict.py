"""`ctrserve predict`: score a click log on a running server."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, TextIO

import typer

from embedding_backend.base.errors import InputError
from embedding_backend.base.files import atomic_write
from serving.cli.console import err, progress_bar
from serving.cli.console import out as console
from serving.cli.log_options import Ids


def predict(
    log: Annotated[Path, typer.Argument(metavar="LOG", help="Rows for the model to score.")],
    model: Annotated[str, typer.Option(metavar="NAME", help="The model to ask.")],
    url: Annotated[
        str, typer.Option(metavar="HOST:HTTP_PORT", help="The server.")
    ] = "127.0.0.1:8000",
    out: Annotated[
        Path | None,
        typer.Option(metavar="SCORES.csv", help="The file to write. [default: standard output]"),
    ] = None,
    ids: Ids = None,
) -> None:
    """Score each row of a click log, in the log's order."""
    import numpy as np

    from serving.client import Client
    from serving.logs.columns import from_parameters
    from serving.logs.for_model import read_for_model
    from serving.quality import auc, log_loss
    from serving.tools.score_log import score_log
    from serving.tools.unknown_ids import UnknownIds

    if out is not None and out.exists() and log.exists() and out.samefile(log):
        raise InputError(f"--out {out} is the log, which it would overwrite")
    rows = 0
    unknown = UnknownIds()
    labels, labelled_scores = [], []
    with Client(url, model, "http") as client, _output(out) as file, progress_bar() as bar:
        task = bar.add_task("Scoring", total=None, visible=out is not None)
        columns = from_parameters(client.parameters())
        for chunk in read_for_model(log, columns, client.dense_features(), ids):
            scores = score_log(client, chunk, first_row=rows, unknown=unknown)
            if not rows:
                file.write("score\n")
            np.savetxt(file, scores, fmt="%.9g")
            rows += len(scores)
            bar.update(task, description=f"Scored {rows:,} rows")
            if chunk.labels is not None:
                labels.append(chunk.labels)
                labelled_scores.append(scores)
    summary = f"Scored {rows:,} rows" + (f" into {out}" if out else "")
    if labels:
        truth, scores = np.concatenate(labels), np.concatenate(labelled_scores)
        summary += f": AUC {auc(truth, scores):.4f}, log loss {log_loss(truth, scores):.4f}"
    report = console if out else err  # Without --out, standard output holds the scores.
    report.print(summary + ".")
    if unknown.looked_up:
        report.print(f"{unknown}.")
        unknown.warn_if_high(model)
    else:
        report.print("This server does not count unknown ids; `ctrserve verify --log` does.")


@contextlib.contextmanager
def _output(path: Path | None) -> Iterator[TextIO]:
    """Open where the scores go. A regular file is replaced only once all are written."""
    if path is None:
        yield sys.stdout
    elif path.exists() and not path.is_file():  # a pipe or a device cannot be renamed over
        with path.open("w") as file:
            yield file
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path.resolve()) as temporary, temporary.open("w") as file:
            yield file
