"""`ctrserve inspect`: show what a model folder holds and how to call it."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

from serving.cli.console import out, print_table

if TYPE_CHECKING:
    from embedding_backend.store.schema import Schema
    from serving.repository.layout import ModelInfo
    from serving.repository.named_info import NamedInfo


def inspect(
    path: Annotated[
        Path, typer.Argument(metavar="PATH", help="REPO, REPO/NAME or REPO/NAME/<version>.")
    ],
) -> None:
    """Show a model's tensors, features and tables, and check that its files are whole."""
    from serving.repository.layout import find_version

    for number, model in enumerate(models_at(path)):
        if number:
            out.print()
        _show(find_version(model))


def models_at(path: Path) -> list[Path]:
    """Return a repository's models or, for any other path, just that path."""
    from embedding_backend.store.manifest import MANIFEST
    from serving.repository.layout import models, versions

    is_repository = path.is_dir() and not versions(path) and not (path / MANIFEST).exists()
    found = models(path) if is_repository else []
    return found or [path]


def _show(folder: Path) -> None:
    from embedding_backend.store.manifest import COUNTS, read_manifest, table_file
    from serving.repository.conversion_notes import ConversionNotes, read_notes
    from serving.repository.layout import model_info, versions
    from serving.repository.tied_tables import tied_tables
    from serving.scoring.choices import Choices
    from serving.updates.status import delta_status

    manifest = read_manifest(folder)
    schema = manifest.schema
    info = model_info(folder, manifest)
    size = sum(entry.bytes for entry in manifest.files.values())
    rows = sum(table.rows for table in schema.tables)
    siblings = ", ".join(version.name for version in versions(folder.absolute().parent))
    out.print(f"{folder}: {info.description}")
    out.print(
        f"{rows:,} rows, {decimal(size)}; format {manifest.format_version}; versions: {siblings}"
    )
    out.print(f"deltas: {delta_status(folder)}")
    if info.dense_dtype != "fp32":
        out.print(f"dense part: {info.dense_dtype}")
    if info.shares:
        shared = list(info.shared_features)
        if info.shared_dense:
            shared.insert(0, "dense")
        out.print(f"may be sent once a request: {', '.join(shared)}")

    if info.named is None:
        _show_tensors(info, schema)
        _show_features(schema)
    else:
        _show_named(info.named)
    if notes := Choices(folder, info).notes.values():
        out.print("\n".join(["", "On this machine's CPU:", *(f"  {note}" for note in notes)]))
    tied = tied_tables(folder, schema.tables)
    weighted = (read_notes(folder) or ConversionNotes()).weighted_tables
    lines = []
    for number, table in enumerate(schema.tables):
        traits = {
            "modulo": table.modulo,
            f"padding id {table.padding_id}": table.padding_id is not None,
            "default vector": any(table.default),
            "counts": table_file(number, COUNTS) in manifest.files,
            "tied weights": table.name in tied,
            "pooling weights": table.name in weighted,
        }
        lines.append(
            (
                table.name,
                "hashed" if table.hashed else "direct",
                f"{table.rows:,}",
                str(table.width),
                table.dtype,
                decimal(table.rows * table.row_bytes),
                ", ".join(note for note, applies in traits.items() if applies),
            )
        )
    print_table(("table", "ids", ">rows", ">width", "type", ">size", "has"), lines)


def _show_features(schema: "Schema") -> None:
    if all((f.name, f.pooling, f.bag) == (f.table, "sum", 1) for f in schema.features):
        out.print(f"\nfeatures, one id each: {', '.join(f.name for f in schema.features)}")
    else:
        print_table(
            ("feature", "table", "pooling", ">bag"),
            [(f.name, f.table, f.pooling, str(f.bag)) for f in schema.features],
        )


def _show_named(named: "NamedInfo") -> None:
    """Print a named model's tensors in its graph's shapes, and whether requests are joined."""
    from serving.protocol.packed import DELTA

    signature = named.signature
    wire = signature.on_wire()
    declared_rows = signature.batched and not wire.batched  # whether its shapes start with the rows

    def written(shape: tuple[int, ...]) -> str:
        return f"[{', '.join(['B'] * signature.batched + [*map(str, shape)])}]"

    lines = []
    for direction, tensors, specs in (
        ("in", signature.inputs, wire.inputs),
        ("out", signature.outputs, wire.outputs),
    ):
        for tensor in tensors:
            own, sent = tensor.shape[signature.batched :], specs[tensor.name].shape[declared_rows:]
            note = "" if own == sent else f"{written(sent)} on the wire"
            lines.append((tensor.name, direction, f"{tensor.datatype} {written(own)}", note))
    delta = signature.own_output(DELTA)
    spec = wire.outputs[delta]
    lines.append(
        (delta, "out", f"{spec.datatype} {written(spec.shape[declared_rows:])}", "on request")
    )
    print_table(("tensor", "", "type, shape (-1: any)", ""), lines)
    notes = [*named.encoding_lines(), *named.sharing_lines(), named.batching_sentence]
    out.print("\n".join(["", *notes]))


def _show_tensors(info: "ModelInfo", schema: "Schema") -> None:
    """Print the tensors of an ordinary request. Those of a shared call are left out."""
    from serving.protocol import packed
    from serving.protocol.signature import ANY_SIZE
    from serving.repository.layout import version_signature

    signature = version_signature(info, schema)
    notes = {
        packed.DENSE: f"transform: {info.transform}",
        packed.IDS: f"L = {sum(feature.bag for feature in schema.features)} without lengths",
        packed.LENGTHS: "optional",
        packed.DELTA: "on request",
    }
    lines = []
    for direction, specs in (("in", signature.inputs), ("out", signature.outputs)):
        for name, spec in specs.items():
            if name not in (*packed.SHARED_INPUTS, packed.OWN_LENGTHS):
                shape = ", ".join("L" if size == ANY_SIZE else str(size) for size in spec.shape)
                lines.append(
                    (name, direction, f"{spec.datatype} [B, {shape}]", notes.get(name, ""))
                )
    print_table(("tensor", "", "type, shape", ""), lines)
