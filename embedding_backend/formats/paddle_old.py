"""The reader of Paddle's older CommonSparseTable.

Each server saves a text file of rows, and a .meta file that lays them out. A line is
`id count unseen_days is_entry v0,v1,...`, or just the id and the values.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from embedding_backend.base.errors import InputError
from embedding_backend.formats.admission import ADMITTED_IN_TRAINING, admit
from embedding_backend.formats.options import FormatOptions
from embedding_backend.formats.paddle_text import Lines, ShardCountCheck, read_lines
from embedding_backend.formats.parts import require_finite
from embedding_backend.formats.source import (
    AdmissionRule,
    FoundTable,
    SourceTable,
    shard_numbers,
    short_list,
)
from embedding_backend.formats.stored import file_size
from embedding_backend.store.schema import Table
from embedding_backend.store.writer import Chunk

BLOCK = re.compile(r"(.+)\.block(\d+)\.(txt|txt\.gz|meta)")
_COUNTERS = 3  # count, unseen_days and is_entry
_MAX_META_BYTES = 1 << 16


@dataclass(frozen=True)
class _Meta:
    """What a .meta file says of its block's rows."""

    first: int  # where among a line's values the embedding starts
    width: int
    values: int  # in a line, with the optimiser's state
    rows: int | None


def find(files: Sequence[Path], options: FormatOptions) -> Iterator[FoundTable]:
    """Find a table for each NAME that has NAME.block<number> files."""
    variables: dict[Path, dict[int, Path]] = defaultdict(dict)
    for file in files:
        if match := BLOCK.fullmatch(file.name):
            stem = file.with_name(f"{match[1]}.block{match[2]}")
            variables[file.with_name(match[1])][int(match[2])] = stem
    for variable, stems in variables.items():
        yield FoundTable(variable.name, partial(_table, variable, stems, options))


def _table(variable: Path, stems: dict[int, Path], options: FormatOptions) -> SourceTable:
    numbers = shard_numbers(stems, variable, "block")
    metas = [_read_meta(Path(f"{stems[number]}.meta")) for number in numbers]
    paths = [_rows_file(stems[number]) for number in numbers]
    shard_check = ShardCountCheck(variable, len(numbers), options.integer("shards", 1, 1 << 30))
    rule = AdmissionRule(ADMITTED_IN_TRAINING)

    def chunks() -> Iterator[Chunk]:
        for number, meta, path in zip(numbers, metas, paths, strict=True):
            if meta.width != metas[0].width:
                raise InputError(f"{path} is {meta.width} wide, but block 0 is {metas[0].width}")
            rows = 0
            for lines in read_lines(path, commas=True):
                rows += len(lines.ids)
                shard_check.observe(number, lines.ids)
                yield require_finite(_chunk(lines, meta, rule), variable.name, path)
            if meta.rows not in (None, rows):
                raise InputError(
                    f"{path} is truncated or damaged: it has {rows:,} rows, and its .meta file "
                    f"says {meta.rows:,}"
                )
        shard_check.finish()

    table = Table(variable.name, metas[0].width, hashed=True, rows=sum(m.rows or 0 for m in metas))
    return SourceTable(table, chunks(), short_list(paths), (rule,))


def _rows_file(stem: Path) -> Path:
    plain, zipped = Path(f"{stem}.txt"), Path(f"{stem}.txt.gz")
    path = zipped if zipped.exists() and not plain.exists() else plain
    file_size(path)  # This raises if the file is missing.
    return path


def _chunk(lines: Lines, meta: _Meta, rule: AdmissionRule) -> Chunk:
    has_counters = lines.first_columns != 2
    lead = 1 + _COUNTERS if has_counters else 1  # columns before the values
    if len(wrong := np.flatnonzero(lines.sizes != lead + meta.values)):
        found = lines.sizes[wrong[0]]
        lines.refuse(
            wrong[0], f"it has {found} values, and the .meta file means {lead + meta.values}"
        )
    rows = lines.columns(lead + meta.first, meta.width)
    if not has_counters:
        return Chunk(rows, lines.ids)
    counts, _, admitted = lines.columns(1, _COUNTERS).T
    if len(wrong := np.flatnonzero((admitted != 0) & (admitted != 1))):
        lines.refuse(wrong[0], f"is_entry is {admitted[wrong[0]]:g}, not 0 or 1")
    return admit(Chunk(rows, lines.ids, counts), admitted == 1, rule)


def _read_meta(path: Path) -> _Meta:
    if file_size(path) > _MAX_META_BYTES:
        raise InputError(f"{path} is too large to be a table's .meta file")
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    fields = dict(re.findall(r"(?m)^\s*(\w+)\s*=[ \t]*(.*?)\s*$", text))
    try:
        names = [name.strip() for name in fields["row_names"].strip(",").split(",")]
        dims = [int(dim) for dim in fields["row_dims"].strip(",").split(",")]
        width = dict(zip(names, dims, strict=True))["Param"]
        rows = int(fields["count"]) if "count" in fields else None
        if min(*dims, rows or 0) < 0:
            raise ValueError("a size is negative")
    except (KeyError, ValueError) as error:
        raise InputError(
            f"{path} is truncated or damaged: it needs row_names that include Param, and as many "
            "row_dims"
        ) from error
    return _Meta(first=sum(dims[: names.index("Param")]), width=width, values=sum(dims), rows=rows)
