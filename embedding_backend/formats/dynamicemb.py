"""The reader of what DynamicEmbDump writes, in NVIDIA's DynamicEmb for TorchRec.

Each rank writes a table's keys and values as bare arrays. Early releases gathered them on one rank.
"""

import json
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from embedding_backend.base.arrays import Array
from embedding_backend.base.errors import InputError
from embedding_backend.formats.options import FormatOptions
from embedding_backend.formats.parts import TablePart, headerless_part, table_of
from embedding_backend.formats.source import Format, FoundTable, SourceTable
from embedding_backend.formats.stored import BFLOAT16, DType, Span, file_size, from_spans
from embedding_backend.store.schema import MAX_WIDTH

log = logging.getLogger(__name__)

_BY_RANK = re.compile(r"(.+)_emb_(?:keys|values)\.rank_\d+\.world_size_([1-9]\d{0,5})")
_GATHERED = re.compile(r"([^.]+)_(?:keys|values)")
_KEYS = np.dtype("<i8")
_VALUES: dict[str, DType] = {
    "float32": np.dtype("<f4"),
    "float16": np.dtype("<f2"),
    "bfloat16": BFLOAT16,
}


@dataclass(frozen=True)
class _Dump:
    """The files of one table."""

    folder: Path
    name: str
    ranks: int | None  # None if they were gathered

    def file(self, item: str, rank: int) -> Path:
        if self.ranks is None:
            return self.folder / f"{self.name}_{item}"
        return self.folder / f"{self.name}_emb_{item}.rank_{rank}.world_size_{self.ranks}"


def _dumps(files: Sequence[Path]) -> list[_Dump]:
    found = []
    for file in files:
        if match := _BY_RANK.fullmatch(file.name):
            found.append(_Dump(file.parent, match[1], int(match[2])))
        elif match := _GATHERED.fullmatch(file.name):
            found.append(_Dump(file.parent, match[1], None))
    return list(dict.fromkeys(found))


def _recognises(files: Sequence[Path]) -> bool:
    # Any program might write `x_keys`, but a dump's folders are named after the model's modules.
    return any(
        dump.ranks or dump.folder.absolute().name.startswith("model.") for dump in _dumps(files)
    )


def _find(files: Sequence[Path], options: FormatOptions) -> Iterator[FoundTable]:
    for dump in _dumps(files):
        is_state = "_opt_state_" in dump.name
        yield FoundTable(dump.name, partial(_table, dump, options), auxiliary=is_state)


def _table(dump: _Dump, options: FormatOptions) -> SourceTable:
    path = dump.folder / f"{dump.name}_opt_args.json"
    metadata = _read_metadata(path)
    recorded = metadata.get("embedding_dtype")
    kind = str(recorded or options.choice("value_dtype", _VALUES) or "float32")
    width = metadata.get("embedding_dim") or options.integer("dim", 1, MAX_WIDTH)
    if kind not in _VALUES or not isinstance(width, int | None):
        raise InputError(f"{path} gives {kind} rows {width} wide, which are not supported")
    # Only later releases dump other types than float32, and they always write this file.
    if dump.ranks and not path.is_file() and not (width or options.text("value_dtype")):
        log.info(
            "%s is missing, so the rows are read as float32 (--option value_dtype for others).",
            path,
        )
    if not dump.ranks and path.is_file() and not any(dump.folder.glob(f"{dump.name}_opt_state_*")):
        return table_of(dump.name, [_without_optimiser_state(dump, width)])
    parts = []
    for rank in range(dump.ranks or 1):
        keys, values = dump.file("keys", rank), dump.file("values", rank)
        part = headerless_part(keys, values, _KEYS, _VALUES[kind], width, keys_assumed=False)
        if part is not None:
            counted = str(metadata.get("evict_strategy")).endswith("KLfu")
            parts.append(_with_counts(part, dump.file("scores", rank)) if counted else part)
    if not parts:
        raise InputError(f"{dump.file('keys', 0)} is empty; if it should be, give --option dim=N")
    if not all(part.counts for part in parts):
        parts = [replace(part, counts=None) for part in parts]
    return table_of(dump.name, parts)


def _without_optimiser_state(dump: _Dump, width: int | None) -> TablePart:
    """Read a gathered dump that was written with optim=True, whose rows end in that state."""
    keys, values = dump.file("keys", 0), dump.file("values", 0)
    if width is None:
        raise InputError(
            f"{values} was dumped with its optimiser's state, which follows each row's values; "
            "give the table's width with --option dim=N"
        )
    full_width = None if file_size(keys) else width
    part = headerless_part(keys, values, _KEYS, _VALUES["float32"], full_width, keys_assumed=False)
    assert part is not None
    rows = part.rows
    if rows.shape[1] < width:
        raise InputError(f"{values} has rows {rows.shape[1]} wide, and not {width}")

    def blocks(step: int) -> Iterator[Array]:
        return (block[:, :width] for block in rows.blocks(step))

    return replace(part, rows=replace(rows, shape=(rows.shape[0], width), blocks=blocks))


def _read_metadata(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise InputError(f"{path} is truncated, or not a JSON object: {error}") from error


def _with_counts(part: TablePart, scores: Path) -> TablePart:
    """Add the scores of a table that evicts by frequency, if they are one count for each row."""
    rows = part.rows.shape[0]
    if not scores.is_file() or file_size(scores) != rows * _KEYS.itemsize:
        return part
    return replace(part, counts=from_spans(scores, _KEYS, (rows,), [Span(0, file_size(scores))]))


FORMAT = Format(
    title="DynamicEmb",
    expects="files named as `item_emb_keys.rank_0.world_size_1`, or `item_keys` and `item_values`",
    recognises=_recognises,
    find=_find,
    options=("dim", "value_dtype"),
)
