"""The choice of a reader for a SOURCE: a whole model's, or a table format's."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from embedding_backend.base.errors import InputError
from embedding_backend.formats import registry
from embedding_backend.formats.kinds import FRAMEWORKS, TABLE_FORMATS
from embedding_backend.formats.options import TABLES, FormatOptions
from embedding_backend.formats.safetensors import read_arrays
from embedding_backend.formats.source import short_list
from serving.convert import dcp, facebook, torchrec
from serving.convert.kinds import MODELS
from serving.convert.source import Source
from serving.convert.spec import Spec
from serving.convert.spec_tables import locate, renamed, spec_tables
from serving.convert.state_dict import State, is_torch_file, load_state_dict
from serving.convert.tensors import prefixes, unknown_model
from serving.convert.trained import read_trained
from serving.training.checkpoint import is_checkpoint

log = logging.getLogger(__name__)

KINDS = (*MODELS, *TABLE_FORMATS)
_EITHER_DLRM = "torch"  # torchrec or dlrm: the tensors' names will tell which


def read(path: Path, kind: str | None, options: Mapping[str, object], spec: Spec) -> Source:
    """Open a SOURCE, with the tables that the spec takes from elsewhere added or swapped in."""
    if kind is not None and kind not in KINDS:
        raise InputError(f"--from must be one of {', '.join(KINDS)}, not {kind!r}")
    places = {name: locate(item, path, spec) for name, item in spec.sources.items()}
    if kind is None:
        model = _model_kind(path)
    elif kind in MODELS:
        model = kind
    else:
        model = None
    # Tables from elsewhere inherit --from and --option, unless those describe a whole model.
    elsewhere = spec_tables(spec, path) if model else spec_tables(spec, path, kind, options)
    wanted = [name for name in spec.table_names if name not in elsewhere]
    if model:
        source = _read_model(path, model, options)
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
    return _model_kind(path) is not None


def _model_kind(path: Path) -> str | None:
    """Detect the kind of a whole model's checkpoint. Anything else gives None."""
    if is_checkpoint(path):
        return "ctrserve"
    if path.is_dir():
        sharded = (path / dcp.METADATA).is_file() or any(path.glob("*.distcp"))
        return _EITHER_DLRM if sharded else None
    if path.suffix == ".safetensors" and path.is_file():
        return _dlrm_kind(read_arrays(path))
    has_torch_suffix = path.suffix in (".pt", ".pth") and path.exists()
    if has_torch_suffix or (is_torch_file(path) and _may_be_torch(path)):
        return _EITHER_DLRM
    return None


def _may_be_torch(path: Path) -> bool:
    """Rule out tables that start as a torch file does.

    A table's first bytes can be anything, and an .npz is a zip archive too.
    """
    return path.suffix != ".npz" and registry.detect(path) is None


def _dlrm_kind(state: State) -> str | None:
    if prefixes(state, torchrec.FIRST_LAYER):
        return "torchrec"
    return "dlrm" if prefixes(state, facebook.FIRST_LAYER) else None


def _read_model(path: Path, kind: str, options: Mapping[str, object]) -> Source:
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if kind == "ctrserve":
        return _reordered(read_trained(path), FormatOptions(options, (), kind))
    if path.is_dir():
        state = dcp.load_folder(path)
        several_ranks = any(path.glob("__[1-9]*.distcp"))
        ordered = torchrec.tables_come_first(state) and not several_ranks
    elif path.suffix == ".safetensors":
        state = read_arrays(path)
        ordered = False
    else:
        state = load_state_dict(path)
        ordered = not torchrec.may_be_sorted(state)
    found = _dlrm_kind(state)
    if found is None:
        raise unknown_model(state, path, "a TorchRec DLRM or DLRM_DCN, or a facebookresearch/dlrm")
    if kind not in (found, _EITHER_DLRM):
        raise InputError(f"{path} has the tensors of --from {found}, not of --from {kind}")
    parsed = FormatOptions(options, ("interaction",) if found == "dlrm" else (), found)
    interaction = parsed.choice("interaction", facebook.INTERACTIONS)
    try:
        if found == "dlrm":
            source = facebook.read_facebook(state, path, interaction)
        else:
            source = replace(torchrec.read_torchrec(state, path), ordered=ordered)
    except InputError as error:
        if str(path) in str(error):
            raise error from None
        raise InputError(f"{path}: {error}") from None
    return _reordered(source, parsed)


def _reordered(source: Source, options: FormatOptions) -> Source:
    """Put a model's tables in the order that the option `tables` gives, if it is set."""
    if not (names := options.names(TABLES)):
        return source
    tables = {item.table.name: item for item in source.tables}
    if sorted(names) != sorted(tables):
        raise InputError(f"--option {TABLES} must name each table once: {', '.join(tables)}")
    return replace(source, tables=tuple(tables[name] for name in names), ordered=True)


def _read_tables(
    path: Path, kind: str | None, options: Mapping[str, object], wanted: list[str]
) -> Source:
    if kind is None:
        kind = registry.detect(path)
        if kind not in FRAMEWORKS and path.is_dir():
            # Arrays that lie beside a checkpoint are more likely its test data than tables.
            inside = sorted(filter(_model_kind, path.iterdir()))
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
