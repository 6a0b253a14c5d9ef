"""`ctrserve verify`: check a model's checksums, and its scores against a reference."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal
from rich.progress import Progress, TaskID

from embedding_backend.base.errors import Error, InputError
from serving.cli.console import out, print_table, progress_bar
from serving.cli.inspect import models_at
from serving.cli.log_options import Ids
from serving.logs.ids import IdFormat

if TYPE_CHECKING:
    from serving.protocol.named import NamedSignature
    from serving.repository.named_info import NamedInfo

TOLERANCE = 1e-5


def verify(
    path: Annotated[
        Path, typer.Argument(metavar="PATH", help="REPO, REPO/NAME or REPO/NAME/<version>.")
    ],
    log: Annotated[
        Path | None,
        typer.Option("--log", metavar="LOG", help="Rows to score, with the newest version."),
    ] = None,
    scores: Annotated[
        Path | None, typer.Option(metavar="SCORES.csv", help="The scores that the log should get.")
    ] = None,
    against: Annotated[
        Path | None,
        typer.Option(metavar="REPO/NAME[/N]", help="A version whose scores the log should get."),
    ] = None,
    tolerance: Annotated[
        float | None,
        typer.Option(metavar="X", help=f"The largest error that passes. [default: {TOLERANCE:g}]"),
    ] = None,
    ids: Ids = None,
) -> None:
    """Check every version's checksums and, given a log, the model's scores."""
    from embedding_backend.store.manifest import check_files
    from serving.repository.layout import find_version, versions
    from serving.updates.status import check_deltas

    if scores and against:
        raise InputError("give --scores or --against, not both")
    if (scores or against) and log is None:
        raise InputError("comparing scores needs the rows to score: give --log LOG")
    if ids and log is None:
        raise InputError("--ids says how a log writes its ids: give --log LOG")
    if tolerance is not None and not (tolerance >= 0 and (scores or against)):
        raise InputError("--tolerance takes a number from 0 up, and needs --scores or --against")
    if log is None:
        folders = []
        for model in models_at(path):
            folders += versions(model) or [find_version(model)]  # PATH may itself be a version.
    else:
        folders = [find_version(path)]
    for folder in folders:
        with progress_bar() as bar:
            task = bar.add_task(f"Reading {folder}", total=None)
            size = check_files(folder, partial(_show, bar, task))
            count = check_deltas(folder)
        deltas = f", and {count:,} delta{'s' * (count > 1)}" if count else ""
        out.print(f"{folder}: every file matches its checksum ({decimal(size)}{deltas}).")
    if log is not None:
        tolerance = TOLERANCE if tolerance is None else tolerance
        _compare(folders[0], log, ids, scores, against, tolerance)


def _show(bar: Progress, task: TaskID, done: int, total: int) -> None:
    bar.update(task, completed=done, total=total)


def _compare(
    folder: Path,
    log: Path,
    ids: IdFormat | None,
    scores: Path | None,
    against: Path | None,
    tolerance: float,
) -> None:
    """Score a log and print the figures. Raise if a score is too far from its reference."""
    import numpy as np

    from serving.logs.for_version import named_info
    from serving.quality import auc, log_loss
    from serving.repository.layout import find_version
    from serving.tools.verify import read_scores, score

    other = find_version(against) if against else None
    if other and other.samefile(folder):
        raise InputError(f"--against is {folder} too; name another version, as REPO/NAME/<number>")
    named = named_info(folder)
    other_named = named_info(other) if other else named
    if other and _outputs(named) != _outputs(other_named):
        raise InputError(
            f"{folder} {_outputs(named)}, but {other} {_outputs(other_named)}; compare them "
            "through `ctrserve predict` and --scores"
        )
    if named is not None:
        _compare_named(folder, named.signature, log, ids, scores, other, tolerance)
        return
    reference = read_scores(scores) if scores else None
    with progress_bar() as bar:
        bar.add_task("Scoring", total=None)
        own = score(folder, log, ids)
        if other:
            compared = score(other, log, ids)
            reference = compared.scores
    rows = len(own.scores)
    name = other or scores
    if reference is not None and len(reference) != rows:
        raise InputError(f"{name} has {len(reference):,} scores, but {log} has {rows:,} rows")
    out.print(f"Scored {rows:,} rows of {log}.")
    out.print(f"{own.unknown}.")
    own.unknown.warn_if_high(folder)
    if other:
        compared.unknown.warn_if_high(other)
    if (labels := own.labels) is not None:
        results = [(str(folder), own.scores)]
        if reference is not None:
            results.append((str(name), reference))
        lines = [
            (origin, f"{auc(labels, values):.6f}", f"{log_loss(labels, values):.6f}")
            for origin, values in results
        ]
        print_table(("scores", ">AUC", ">log loss"), lines)
        out.print()
    if reference is not None:
        errors = np.abs(own.scores.astype(np.float64) - reference)
        worst = int(errors.argmax())
        out.print(f"Largest error {errors[worst]:.2e}, mean {errors.mean():.2e}.")
        if errors[worst] > tolerance:
            raise Error(
                f"{(errors > tolerance).sum():,} of {rows:,} scores differ by more than "
                f"--tolerance {tolerance:g}; data row {worst + 1:,} gets {own.scores[worst]:.7g}, "
                f"and {reference[worst]:.7g} from {name}"
            )
        out.print(f"Every score is within {tolerance:g} of {name}.")


def _outputs(named: "NamedInfo | None") -> str:
    """Describe a version's outputs. Two versions can be compared if this is the same for both."""
    if named is None:
        return "is packed"
    return "gives " + ", ".join(sorted(tensor.name for tensor in named.signature.outputs))


def _compare_named(
    folder: Path,
    signature: "NamedSignature",
    log: Path,
    ids: IdFormat | None,
    scores: Path | None,
    other: Path | None,
    tolerance: float,
) -> None:
    """Do what `_compare` does, for each output of a named model."""
    from serving.cli.named_report import OutputQuality, compare
    from serving.logs.named_outputs import read_outputs
    from serving.tools.verify import score_named

    reference = read_outputs(scores, signature) if scores else {}
    with progress_bar() as bar:
        bar.add_task("Scoring", total=None)
        own, unknown = score_named(folder, log, ids)
        if other:
            compared, other_unknown = score_named(other, log, ids)
            reference = compared.outputs
    out.print(f"Scored {own.rows:,} rows of {log}.")
    out.print(f"{unknown}.")
    unknown.warn_if_high(folder)
    if other:
        other_unknown.warn_if_high(other)
    for origin, outputs in ((folder, own.outputs), (other or scores, reference)):
        quality = OutputQuality()
        quality.add(outputs, own.labels)
        for figures in quality.figures():
            out.print(f"{origin}, {figures}.")
    if name := other or scores:
        compare(own.outputs, reference, name, signature, tolerance)
