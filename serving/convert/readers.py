"""The choice of a reader for a SOURCE: a whole model's, or a table format's."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from embedding_backend.base.errors import InputError
from embedding_backend.formats import registry
from embedding_backend.formats.kinds import FRAMEWORKS, PYTORCH, TABLE_FORMATS
from embedding_backend.formats.options import TABLES, FormatOptions
from embedding_backend.formats.pytorch.checkpoint import Checkpoint
from embedding_backend.formats.pytorch.loading import (
    SUFFIXES,
    is_checkpoint_folder,
    is_torch_file,
    load,
)
from embedding_backend.formats.source import short_list
from serving.convert.checkpoints.dlrm import read_dlrm
from serving.convert.checkpoints.finding import holds_dlrm
from serving.convert.checkpoints.trained import read_trained
from serving.convert.checkpoints.unsupported import holds_only_tables
from serving.convert.kinds import MODELS
from serving.convert.source import Source
from serving.convert.spec import Spec
from serving.convert.spec_tables import locate, renamed, spec_tables
from serving.training.checkpoint import is_checkpoint

log = logging.getLogger(__name__)

KINDS = (*MODELS, *TABLE_FORMATS)


def read(path: Path, kind: str | None, options: Mapping[str, object], spec: Spec) -> Source:
    """Open a SOURCE, with the tables that the spec takes from elsewhere added or swapped in."""
    if kind is not None and kind not in KINDS:
        raise InputError(f"--from must be one of {', '.join(KINDS)}, not {kind!r}")
    places = {name: locate(item, path, spec) for name, item in spec.sources.items()}
    model = _read_model(path, kind, options, spec)
    # Tables from elsewhere inherit --from and --option, unless those describe a whole model.
    elsewhere = spec_tables(spec, path) if model else spec_tables(spec, path, kind, options)
    wanted = [name for name in spec.table_names if name not in elsewhere]
    if model:
        source = model
    elif (
        elsewhere and not wanted and (spec.features or _holds(path, [spec.path, *places.values()]))
    ):
        source = Source("separate tables", ())
    else:
        source = _read_tables(path, kind, options, wanted)
        source = replace(source, ordered=source.ordered and not elsewhere)
    tables = {item.table.name: item for item in source.tables} | elsewhere
    if not model and spec.features and not set(spec.table_names) - tables.keys():
        if unused := [name for name in tables if name not in spec.table_names]:
            log.info("Left out, as no feature reads them: %s", short_list(unused))
        tables = {name: tables[name] for name in spec.table_names}
    if model and not tables:
        raise InputError(
            f"{path}: the model has no tables. If they were saved apart, give each its `source` "
            "in a --spec file"
        )
    if replaced := [name for name in source.weighted if name in elsewhere]:
        log.warning(
            "warning: the checkpoint's pooling weights are not applied to the rows that the spec "
            "gives for %s.",
            short_list(replaced),
        )
    weighted = tuple(name for name in source.weighted if name not in elsewhere)
    return replace(source, tables=tuple(tables.values()), weighted=weighted)


def is_model(path: Path) -> bool:
    """Tell whether `read` would take a path for a whole model's checkpoint."""
    return is_checkpoint(path) or _model_checkpoint(path) is not None


def is_pytorch(path: Path) -> bool:
    """Tell whether a path is one checkpoint that PyTorch or its libraries wrote."""
    if not is_torch_file(path):
        return is_checkpoint_folder(path)
    # The first bytes of another format's table can be anything.
    return path.suffix in SUFFIXES or registry.detect(path) in (None, PYTORCH)


def _model_checkpoint(path: Path, *, wants_tables: bool = False) -> Checkpoint | None:
    """Load a checkpoint, if it is to be read as a whole model and not as tables."""
    is_safetensors = path.suffix == ".safetensors" and path.is_file()
    if not (is_safetensors or is_pytorch(path)):
        return None
    checkpoint = load(path)
    # Whoever gives a network's state dict expects its scores, unless they ask for its tables.
    is_tables = is_safetensors or wants_tables or holds_only_tables(checkpoint)
    return None if is_tables and not holds_dlrm(checkpoint) else checkpoint


def _read_model(
    path: Path, kind: str | None, options: Mapping[str, object], spec: Spec
) -> Source | None:
    """Read a whole model, or return None if the source is to be read as tables."""
    if kind in TABLE_FORMATS:
        return None
    if kind is not None and not path.exists():
        raise InputError(f"{path} does not exist")
    if kind == "ctrserve" or (kind is None and is_checkpoint(path)):
        return read_trained(path).in_order(FormatOptions(options, (), "ctrserve").names(TABLES))
    wants_tables = TABLES in options or bool(spec.table_names or spec.output)
    checkpoint = load(path) if kind else _model_checkpoint(path, wants_tables=wants_tables)
    return None if checkpoint is None else read_dlrm(checkpoint, kind, options)


def _read_tables(
    path: Path, kind: str | None, options: Mapping[str, object], wanted: list[str]
) -> Source:
    if kind is None and is_pytorch(path):
        kind = PYTORCH
    elif kind is None:
        kind = registry.detect(path)
        if kind not in FRAMEWORKS and path.is_dir():
            # Arrays that lie beside a checkpoint are more likely its test data than tables.
            inside = [
                entry
                for entry in sorted(path.iterdir())
                if is_checkpoint_folder(entry)
                or (kind != PYTORCH and is_pytorch(entry))
                or is_model(entry)
            ]
            if inside:
                raise InputError(
                    f"{path} is a folder; name the checkpoint in it: {short_list(inside)}"
                )
    if kind is None:
        hint = f"name its format with --from ({', '.join(KINDS)})"
        raise InputError(f"{path} is not a checkpoint or table that ctrserve recognises; {hint}")
    tables = registry.read_tables(path, kind, options, also=wanted)
    if len(tables) == len(wanted) == 1:  # files often give a table no useful name
        tables = [renamed(tables[0], wanted[0])]
    ordered = len(tables) == 1 or TABLES in options
    return Source(registry.FORMATS[kind].title, tuple(tables), ordered=ordered)


def _holds(folder: Path, paths: list[Path | None]) -> bool:
    """Tell whether any of the paths is in the folder."""
    return any(path.resolve().is_relative_to(folder.resolve()) for path in paths if path)
