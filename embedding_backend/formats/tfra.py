"""TensorFlow Recommenders Addons' dynamic embeddings: file-system saves, and checkpoints."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from embedding_backend.base.errors import InputError
from embedding_backend.formats.options import FormatOptions
from embedding_backend.formats.source import Format, Found, SourceTable, in_order
from embedding_backend.formats.stored import BFLOAT16, Part, headerless, table_of
from embedding_backend.formats.tf_checkpoint import Checkpoint, indexes, is_slot
from embedding_backend.store.schema import MAX_WIDTH

log = logging.getLogger(__name__)

_FILE = re.compile(r"(.+)_mht_\d+of(\d+)_rank\d+_size(\d+)-(?:keys|values)")
_TF1 = re.compile(r"(?P<path>.*/)?(?P<name>.+)_mht_(?P<shard>\d+)of(?P<shards>\d+)-keys")
_TF2 = re.compile(r"(?P<path>.*/)?tables_of_(?P<name>.+)/(?P<shard>\d+)/\.ATTRIBUTES/table-keys")
_IN_OPTIMISER = re.compile(r"(^|/)(optimizer|\.OPTIMIZER_SLOT)/")


def _recognises(files: Sequence[Path]) -> bool:
    if any(_FILE.fullmatch(file.name) for file in files):
        return True
    names = Checkpoint(files).names if indexes(files) else ()
    return any(_TF1.fullmatch(name) or _TF2.fullmatch(name) for name in names)


def _find(files: Sequence[Path], options: FormatOptions) -> Iterator[Found]:
    # A SavedModel may have both. Its checkpoint then holds one worker's rows at most.
    saves = {(f.parent, m[1], m[2], m[3]): None for f in files if (m := _FILE.fullmatch(f.name))}
    if saves and not (options.text("key_dtype") and options.text("value_dtype")):
        log.info(
            "TFRA's files do not record their types: reading %s keys and %s values "
            "(--option key_dtype, value_dtype).",
            options.text("key_dtype") or "int64",
            options.text("value_dtype") or "float32",
        )
    for folder, name, shards, ranks in saves:
        opened = partial(_saved, folder, name, int(shards), int(ranks), options)
        yield Found(_plain(name), opened, is_slot(name, [save[1] for save in saves]))
    if not saves and indexes(files):
        yield from _in_checkpoint(Checkpoint(files))


def _plain(name: str) -> str:
    """A Keras layer's table is named after the layer."""
    return name.replace(".S", "/").removesuffix("-parameter")


def _saved(folder: Path, name: str, shards: int, ranks: int, options: FormatOptions) -> SourceTable:
    values = options.choice("value_dtype", ("float32", "float16", "bfloat16", "float64"))
    types = (
        np.dtype(options.choice("key_dtype", ("int64", "int32")) or "int64"),
        BFLOAT16 if values == "bfloat16" else np.dtype(values or "float32"),
    )
    width = options.whole("dim", 1, MAX_WIDTH)
    parts = []
    for rank in range(ranks):
        for shard in range(1, shards + 1):
            stem = folder / f"{name}_mht_{shard}of{shards}_rank{rank}_size{ranks}"
            if part := headerless(Path(f"{stem}-keys"), Path(f"{stem}-values"), types, width):
                parts.append(part)
    if not parts:
        raise InputError(
            f"{folder}: the files {name}_mht_* are empty; if they should be, give --option dim=N"
        )
    return table_of(_plain(name), parts)


def _in_checkpoint(checkpoint: Checkpoint) -> Iterator[Found]:
    variables: dict[tuple[str, str], dict[int, str | None]] = defaultdict(dict)
    for tensor in checkpoint.names:
        if match := _TF2.fullmatch(tensor):
            variables[match["path"] or "", _plain(match["name"])][int(match["shard"])] = tensor
        elif match := _TF1.fullmatch(tensor):
            shards = variables[match["path"] or "", match["name"]]
            shards[int(match["shard"]) - 1] = tensor
            shards.setdefault(int(match["shards"]) - 1, None)
    names = [name for _, name in variables]
    for (path, name), shards in variables.items():
        spare = bool(_IN_OPTIMISER.search(path)) or is_slot(name, names)
        unique = name if names.count(name) == 1 else path + name
        yield Found(unique, partial(_variable, checkpoint, unique, shards), spare)


def _variable(checkpoint: Checkpoint, name: str, shards: dict[int, str | None]) -> SourceTable:
    parts = []
    for number in in_order(shards, f"{checkpoint.path}, table {name!r}", "shard"):
        if (keys := shards[number]) is None:
            raise InputError(f"{checkpoint.path}, table {name!r}: the last shard is missing")
        values = keys.removesuffix("keys") + "values"
        parts.append(Part(checkpoint.tensor(values), checkpoint.tensor(keys)))
    if not any(part.rows.shape[0] for part in parts):
        log.warning("warning: table %r has no rows in %s", name, checkpoint.path)
    return table_of(name, parts)


FORMAT = Format(
    "TFRA",
    "NAME_mht_1of1_rank0_size1-keys and -values files, or a checkpoint with dynamic embeddings",
    _recognises,
    _find,
    ("dim", "key_dtype", "value_dtype"),
)
