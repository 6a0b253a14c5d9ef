"""The reader of TensorFlow Recommenders Addons' dynamic embeddings, in files or a checkpoint."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from embedding_backend.base.errors import InputError
from embedding_backend.formats.options import FormatOptions
from embedding_backend.formats.parts import TablePart, headerless_part, require_wide_keys, table_of
from embedding_backend.formats.source import Format, FoundTable, SourceTable, shard_numbers
from embedding_backend.formats.stored import BFLOAT16
from embedding_backend.formats.tf_checkpoint import TfCheckpoint, index_files, is_optimiser_state
from embedding_backend.store.schema import MAX_WIDTH

log = logging.getLogger(__name__)

_FILE = re.compile(r"(.+)_mht_\d+of(\d+)_rank\d+_size(\d+)-(?:keys|values)")
_TF1 = re.compile(r"(?P<path>.*/)?(?P<name>.+)_mht_(?P<shard>\d+)of(?P<shards>\d+)-keys")
_TF2 = re.compile(r"(?P<path>.*/)?tables_of_(?P<name>.+)/(?P<shard>\d+)/\.ATTRIBUTES/table-keys")
_IN_OPTIMISER = re.compile(r"(^|/)(optimizer|\.OPTIMIZER_SLOT)/")


@dataclass(frozen=True)
class _FileSave:
    """A table saved to the file system, as a pair of files for each shard of each rank."""

    folder: Path
    name: str
    shards: str  # these two are digits, as in the files' names
    ranks: str


def _recognises(files: Sequence[Path]) -> bool:
    if any(_FILE.fullmatch(file.name) for file in files):
        return True
    names = TfCheckpoint(files).names if index_files(files) else ()
    return any(_TF1.fullmatch(name) or _TF2.fullmatch(name) for name in names)


def _find(files: Sequence[Path], options: FormatOptions) -> Iterator[FoundTable]:
    # A SavedModel may have both files and a checkpoint, which then has one worker's rows at most.
    saves = dict.fromkeys(
        _FileSave(file.parent, name=match[1], shards=match[2], ranks=match[3])
        for file in files
        if (match := _FILE.fullmatch(file.name))
    )
    if saves and not (options.text("key_dtype") and options.text("value_dtype")):
        log.info(
            "TFRA's files do not record their types: reading %s keys and %s values "
            "(--option key_dtype, value_dtype).",
            options.text("key_dtype") or "int64",
            options.text("value_dtype") or "float32",
        )
    names = [save.name for save in saves]
    for save in saves:
        auxiliary = is_optimiser_state(save.name, names)
        yield FoundTable(_table_name(save.name), partial(_saved_table, save, options), auxiliary)
    if not saves and index_files(files):
        yield from _in_checkpoint(TfCheckpoint(files))


def _table_name(name: str) -> str:
    """Undo TFRA's escaping and suffix, so that a Keras layer's table has the layer's name."""
    return name.replace(".S", "/").removesuffix("-parameter")


def _saved_table(save: _FileSave, options: FormatOptions) -> SourceTable:
    folder, name = save.folder, save.name
    shards, ranks = int(save.shards), int(save.ranks)
    values = options.choice("value_dtype", ("float32", "float16", "bfloat16", "float64"))
    key_dtype = np.dtype(options.choice("key_dtype", ("int64", "int32")) or "int64")
    value_dtype = BFLOAT16 if values == "bfloat16" else np.dtype(values or "float32")
    width = options.integer("dim", 1, MAX_WIDTH)
    parts = []
    for rank in range(ranks):
        for shard in range(1, shards + 1):
            stem = folder / f"{name}_mht_{shard}of{shards}_rank{rank}_size{ranks}"
            key_file, value_file = Path(f"{stem}-keys"), Path(f"{stem}-values")
            if part := headerless_part(key_file, value_file, key_dtype, value_dtype, width):
                if not (options.text("key_dtype") or width):
                    require_wide_keys(part, "int32")
                parts.append(part)
    if not parts:
        raise InputError(
            f"{folder}: the files {name}_mht_* are empty; if they should be, give --option dim=N"
        )
    return table_of(_table_name(name), parts)


def _in_checkpoint(checkpoint: TfCheckpoint) -> Iterator[FoundTable]:
    variables: dict[tuple[str, str], dict[int, str | None]] = defaultdict(dict)
    for tensor in checkpoint.names:
        if match := _TF2.fullmatch(tensor):
            variables[match["path"] or "", _table_name(match["name"])][int(match["shard"])] = tensor
        elif match := _TF1.fullmatch(tensor):
            shards = variables[match["path"] or "", match["name"]]
            shards[int(match["shard"]) - 1] = tensor
            shards.setdefault(int(match["shards"]) - 1, None)  # so that its absence shows
    names = [name for _, name in variables]
    for (path, name), shards in variables.items():
        auxiliary = bool(_IN_OPTIMISER.search(path)) or is_optimiser_state(name, names)
        unique = name if names.count(name) == 1 else path + name
        yield FoundTable(unique, partial(_variable, checkpoint, unique, shards), auxiliary)


def _variable(checkpoint: TfCheckpoint, name: str, shards: dict[int, str | None]) -> SourceTable:
    """Open a table in a checkpoint. `shards` has each one's key tensor, or None if absent."""
    parts = []
    for number in shard_numbers(shards, f"{checkpoint.path}, table {name!r}", "shard"):
        if (keys := shards[number]) is None:
            raise InputError(f"{checkpoint.path}, table {name!r}: the last shard is missing")
        values = keys.removesuffix("keys") + "values"
        parts.append(TablePart(checkpoint.tensor(values), checkpoint.tensor(keys)))
    if not any(part.rows.shape[0] for part in parts):
        log.warning("warning: table %r has no rows in %s", name, checkpoint.path)
    return table_of(name, parts)


FORMAT = Format(
    title="TFRA",
    expects=(
        "NAME_mht_1of1_rank0_size1-keys and -values files, or a checkpoint with dynamic embeddings"
    ),
    recognises=_recognises,
    find=_find,
    options=("dim", "key_dtype", "value_dtype"),
)
