"""`ctrserve convert`: turn a checkpoint into the next version of a model."""

import contextlib
import math
import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal
from rich.progress import TaskID

from embedding_backend.base.errors import InputError
from embedding_backend.formats.kinds import TABLE_FORMATS
from serving.cli.console import out as console
from serving.cli.console import progress_bar
from serving.cli.log_options import Ids
from serving.convert.kinds import GRAPH, MODELS

if TYPE_CHECKING:
    from embedding_backend.formats.source import SourceTable
    from serving.convert.pipeline import Converted
    from serving.convert.source import Source
    from serving.convert.writing import Progress

_FORMATS = (
    f"A whole model: {', '.join([GRAPH, *MODELS])}. Tables: {', '.join(TABLE_FORMATS)}. "
    "[default: detected]"
)


def convert(
    source: Annotated[
        Path,
        typer.Argument(metavar="SOURCE", help="An ONNX model, a checkpoint, or embedding tables."),
    ],
    out: Annotated[Path, typer.Option(metavar="REPO", help="The Triton model repository.")],
    name: Annotated[str, typer.Option("--name", metavar="NAME", help="The model's name.")],
    kind: Annotated[str | None, typer.Option("--from", metavar="FORMAT", help=_FORMATS)] = None,
    spec: Annotated[
        Path | None, typer.Option(metavar="SPEC.toml", help="What the checkpoint does not record.")
    ] = None,
    option: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="A setting of the format; may be repeated."),
    ] = None,
    example: Annotated[
        Path | None,
        typer.Option(metavar="ROWS.npz", help="Inputs to try an ONNX model on. [default: made up]"),
    ] = None,
    unbatched: Annotated[
        bool, typer.Option("--unbatched", help="Never join an ONNX model's requests.")
    ] = False,
    dense: Annotated[
        Path | None,
        typer.Option(
            metavar="DENSE.onnx",
            help="The dense part. Tables without one are served as a lookup service.",
        ),
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option(
            metavar="fp32|fp16|int8",
            help="How the rows are stored. [default: fp32, or fp16 for an ONNX model's float16]",
        ),
    ] = None,
    dense_dtype: Annotated[
        str, typer.Option(metavar="fp32|int8", help="The dense part's products; int8 is for CPUs.")
    ] = "fp32",
    calibrate: Annotated[
        Path | None, typer.Option(metavar="LOG", help="Typical rows, which fix int8's scales.")
    ] = None,
    ids: Ids = None,
    min_count: Annotated[
        int | None,
        typer.Option(min=0, metavar="N", help="Drop the ids that training saw fewer times."),
    ] = None,
    score: Annotated[
        str | None,
        typer.Option(
            metavar="FILE.py:FUNCTION",
            help="Run this function for each row's cache priority (custom eviction).",
        ),
    ] = None,
    allow_changed_inputs: Annotated[
        bool,
        typer.Option(
            "--allow-changed-inputs",
            help="Publish even if requests would mean something else than they do now.",
        ),
    ] = False,
) -> None:
    """Turn an ONNX model, a checkpoint or trained tables into the next version of a model."""
    from serving.convert.spec import Spec, read_spec
    from serving.repository.layout import PIN
    from serving.repository.new_version import check_name

    check_name(name)
    if dense_dtype not in ("fp32", "int8"):
        raise InputError(f"--dense-dtype must be fp32 or int8, not {dense_dtype!r}")
    if (dense_dtype == "int8") != (calibrate is not None):
        raise InputError("--dense-dtype int8 and --calibrate LOG go together")
    if ids is not None and calibrate is None:
        raise InputError("--ids is for the log of --calibrate")
    parsed_spec = Spec() if spec is None else read_spec(spec)
    options = parse_options(option or [])

    from embedding_backend.base.validation import checked
    from embedding_backend.store.codecs import RowType
    from serving.convert.named.graph_file import is_graph_file

    row_type = checked(dtype, RowType | None, "--dtype")
    prepare = _preparation(min_count, score)
    if kind == GRAPH or (kind is None and is_graph_file(source)):
        if dense or calibrate or options:
            raise InputError("--dense, --dense-dtype and --option are not for a whole ONNX model")
        from serving.convert.named.pipeline import convert_graph, read_graph_source
        from serving.convert.named.summary import summary

        graph = read_graph_source(source, parsed_spec, example)
        with _progress() as show:
            named = convert_graph(
                graph,
                parsed_spec,
                out,
                name,
                show,
                dtype=row_type,
                unbatched=unbatched,
                prepare=prepare,
                allow_changed_inputs=allow_changed_inputs,
            )
        _report_admission(named.sources)
        for line in summary(named):
            console.print(line)
    else:
        if example or unbatched:
            raise InputError("--example and --unbatched are for a whole ONNX model")
        from serving.convert import pipeline
        from serving.convert.own_graph import read_graph

        loaded = pipeline.read_source(source, kind, options, parsed_spec).with_dtype(
            row_type or "fp32"
        )
        if dense is not None:
            loaded = loaded.with_graph(read_graph(dense, parsed_spec.output))
        loaded = replace(loaded, tables=tuple(map(prepare, loaded.tables)))
        with _progress() as show:
            converted = pipeline.convert(
                loaded,
                parsed_spec,
                out,
                name,
                show,
                calibrate,
                calibration_ids=ids,
                allow_changed_inputs=allow_changed_inputs,
            )
        _report_admission(loaded.tables)
        _report(loaded, converted)
    if (out / name / PIN).exists():
        console.print("The model is pinned: servers take this version after `rollback --release`.")
    console.print(f"Next:\n  ctrserve serve {shlex.quote(str(out))}")


def parse_options(pairs: list[str]) -> dict[str, str]:
    """Parse the values of --option. A key may be repeated only with the same value."""
    options: dict[str, str] = {}
    for pair in pairs:
        key, _, value = (part.strip() for part in pair.partition("="))
        if not key or not value:
            raise InputError(f"--option takes KEY=VALUE, not {pair!r}")
        if options.setdefault(key, value) != value:
            raise InputError(f"--option {key} is given twice, as {options[key]} and {value}")
    return options


def _preparation(
    min_count: int | None, score: str | None
) -> Callable[["SourceTable"], "SourceTable"]:
    """Return the function that applies --min-count and --score to a table's rows."""
    from embedding_backend.formats.admission import with_min_count
    from serving.convert.priorities import load_function, with_priorities

    function = None if score is None else load_function(score)

    def prepare(table: "SourceTable") -> "SourceTable":
        table = with_min_count(table, min_count) if min_count else table
        return table if function is None else with_priorities(table, function)

    return prepare


@contextlib.contextmanager
def _progress() -> Iterator["Progress"]:
    with progress_bar() as bar:
        steps: dict[str, TaskID] = {}

        def show(step: str, done: int, total: int | None) -> None:
            if step not in steps:  # a task cannot go back to having no total
                for finished in bar.task_ids:
                    bar.remove_task(finished)
                steps[step] = bar.add_task(step, total=total)
            rows = f": {done:,} rows" if done else ""
            bar.update(steps[step], description=step + rows, completed=done)

        yield show


def _report_admission(tables: Sequence["SourceTable"]) -> None:
    seen, kept = Counter[str](), Counter[str]()
    for item in tables:
        for rule in item.rules:
            seen[rule.name] += rule.seen
            kept[rule.name] += rule.kept
    for name in seen:
        console.print(f"Feature admission, {name}: kept {kept[name]:,} of {seen[name]:,} rows.")


def _report(source: "Source", converted: "Converted") -> None:
    tables = converted.schema.tables
    checked = converted.checked
    count = f"table {tables[0].name}" if len(tables) == 1 else f"{len(tables)} tables"
    widths = "/".join(map(str, sorted({table.width for table in tables})))
    dtypes = "/".join(sorted({table.dtype for table in tables}))
    size = decimal(sum(table.rows * table.row_bytes for table in tables))
    console.print(
        f"Wrote {converted.folder}: {source.description}, {count}, "
        f"{sum(table.rows for table in tables):,} rows {widths} wide, {size} as {dtypes}."
    )
    if source.outputs == "embeddings":
        console.print("It has no dense part (--dense), so it returns `embeddings`, not scores.")
    else:
        same = " on the same rounded rows" if checked.rounding else ""
        subject = "Before int8, its scores were" if converted.quantised else "Its scores are"
        # Only our own checkpoints record all that the scores depend on.
        is_inferred = source.weights is not None and source.transform is None
        reference = "the checkpoint's as it was read" if is_inferred else source.reference
        console.print(f"{subject} within {checked.largest_error:.0e} of {reference}{same}.")
        if source.transform is None:
            console.print(
                "That does not test the features' order, their pooling or the transform; "
                "`ctrserve verify --log LOG --scores SCORES` compares with your framework."
            )
    if int8 := converted.quantised:
        auc = "" if math.isnan(int8.auc_change) else f", and the AUC by {int8.auc_change:+.4f}"
        console.print(
            f"int8 moved the {int8.rows:,} calibration rows' scores by {int8.mean_change:.1e} on "
            f"average and {int8.largest_change:.1e} at most{auc}."
        )
    if checked.rounding:
        console.print(
            f"Rounding moved sampled values by up to {checked.rounding:.1e}; "
            "`ctrserve verify --against` measures what that does to scores."
        )
