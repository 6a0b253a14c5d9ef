"""DeepRec's EmbeddingVariables, in a TensorFlow checkpoint."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from embedding_backend.formats.admission import SAVED_FLAG
from embedding_backend.formats.options import FormatOptions
from embedding_backend.formats.source import Format, Found, Rule, SourceTable, in_order
from embedding_backend.formats.stored import Part, table_of
from embedding_backend.formats.tf_checkpoint import Checkpoint, indexes, is_slot

_PARTITION = re.compile(r"/part_(\d+)(?=/|$)")


def _recognises(files: Sequence[Path]) -> bool:
    names = Checkpoint(files).names if indexes(files) else ()
    return any(name.endswith(("-freqs", "-versions", "-partition_offset")) for name in names)


def _find(files: Sequence[Path], _: FormatOptions) -> Iterator[Found]:
    if not indexes(files):
        return
    checkpoint = Checkpoint(files)
    variables: dict[str, dict[int, str]] = defaultdict(dict)
    for tensor in checkpoint.names:
        if tensor.endswith("-keys"):
            stem = tensor.removesuffix("-keys")
            partition = _PARTITION.search(stem)
            variables[_PARTITION.sub("", stem)][int(partition[1]) if partition else 0] = stem
    for name, stems in variables.items():
        yield Found(name, partial(_variable, checkpoint, name, stems), is_slot(name, variables))


def _variable(checkpoint: Checkpoint, name: str, stems: dict[int, str]) -> SourceTable:
    parts, filtered = [], 0
    for number in in_order(stems, f"{checkpoint.path}, table {name!r}", "part"):
        values, keys, counts, refused = (
            f"{stems[number]}-{suffix}" for suffix in ("values", "keys", "freqs", "keys_filtered")
        )
        part = Part(checkpoint.tensor(values), checkpoint.tensor(keys))
        # Frequencies that were not recorded are saved with length 0.
        if counts in checkpoint.names and (recorded := checkpoint.tensor(counts)).shape[0]:
            part = replace(part, counts=recorded)
        if refused in checkpoint.names:
            filtered += checkpoint.tensor(refused).shape[0]
        parts.append(part)
    source = table_of(name, parts)
    rows = source.table.rows
    return replace(source, rules=(Rule(SAVED_FLAG, rows + filtered, rows),))


FORMAT = Format("DeepRec", "a checkpoint with NAME-keys and NAME-values", _recognises, _find)
