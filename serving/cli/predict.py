"""`ctrserve predict`: score a click log on a running server."""

import contextlib
import io
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

import typer

from embedding_backend.base.files import atomic_write
from serving.cli.console import err, progress_bar
from serving.cli.console import out as console
from serving.cli.log_options import Ids
from serving.logs.ids import IdFormat

if TYPE_CHECKING:
    from serving.client import Client
    from serving.tools.unknown_ids import UnknownIds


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
    from serving.client import Client
    from serving.logs.tabular import refuse_overwriting
    from serving.protocol.signature import TEXT
    from serving.tools.unknown_ids import UnknownIds

    if out is not None:
        refuse_overwriting(log, out)
    unknown = UnknownIds()
    with Client(url, model, "http") as client, _output(out) as file, progress_bar() as bar:
        task = bar.add_task("Scoring", total=None, visible=out is not None)

        def show(rows: int) -> None:
            bar.update(task, description=f"Scored {rows:,} rows")

        signature = client.named_signature()
        write = _write_packed if signature is None else _write_named
        rows, figures = write(client, log, ids, file, unknown, show)
    report = console if out else err  # Without --out, standard output holds the scores.
    report.print(f"Scored {rows:,} rows" + (f" into {out}" if out else "") + f"{figures}.")
    if unknown.looked_up:
        report.print(f"{unknown}.")
        unknown.warn_if_high(model)
    else:
        report.print("This server does not count unknown ids; `ctrserve verify --log` does.")
    if signature is not None and any(tensor.datatype == TEXT for tensor in signature.inputs):
        report.print("To count the strings that a vocabulary lacks, run `ctrserve verify --log`.")


def _write_packed(
    client: "Client",
    log: Path,
    ids: IdFormat | None,
    file: TextIO,
    unknown: "UnknownIds",
    show: Callable[[int], None],
) -> tuple[int, str]:
    """Write a log's scores. Returns their number, and any figures to end the summary with."""
    import numpy as np

    from serving.logs.columns import from_parameters
    from serving.logs.for_model import read_for_model
    from serving.quality import RunningQuality
    from serving.tools.score_log import score_log

    rows, quality = 0, RunningQuality()
    columns = from_parameters(client.parameters())
    for chunk in read_for_model(log, columns, client.dense_features(), ids):
        scores = score_log(client, chunk, first_row=rows, unknown=unknown)
        if not rows:
            file.write("score\n")
        np.savetxt(file, scores, fmt="%.9g")
        rows += len(scores)
        show(rows)
        if chunk.labels is not None:
            quality.add(chunk.labels, scores)
    if quality.rows < rows:
        return rows, ""
    return rows, f": AUC {quality.auc:.4f}, log loss {quality.log_loss:.4f}"


def _write_named(
    client: "Client",
    log: Path,
    ids: IdFormat | None,
    file: TextIO,
    unknown: "UnknownIds",
    show: Callable[[int], None],
) -> tuple[int, str]:
    """Do what `_write_packed` does, for each output of a named model."""
    from serving.cli.named_report import OutputQuality
    from serving.logs.named import read_named
    from serving.logs.named_outputs import OutputWriter
    from serving.tools.named_scores import on_server, score_chunks

    signature = client.named_signature()
    assert signature is not None
    writer, rows, quality = OutputWriter(file, signature), 0, OutputQuality()
    for scores in score_chunks(log, read_named(log, signature, ids), on_server(client, unknown)):
        writer.write(scores.outputs)
        rows += scores.rows
        show(rows)
        quality.add(scores.outputs, scores.labels)
    return rows, "".join(f".\n{figures}" for figures in quality.figures())


@contextlib.contextmanager
def _output(path: Path | None) -> Iterator[TextIO]:
    """Open where the scores go. A regular file is replaced only once all are written."""
    if path is None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")  # An output may be text, in any locale.
        yield sys.stdout
    elif path.exists() and not path.is_file():  # a pipe or a device cannot be renamed over
        with path.open("w", encoding="utf-8") as file:
            yield file
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        with (
            atomic_write(path.resolve()) as temporary,
            temporary.open("w", encoding="utf-8") as file,
        ):
            yield file
