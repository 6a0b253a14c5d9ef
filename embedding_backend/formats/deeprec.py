"""The reader of DeepRec's EmbeddingVariables, in a TensorFlow checkpoint."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from embedding_backend.formats.admission import ADMITTED_IN_TRAINING
from embedding_backend.formats.options import FormatOptions
from embedding_backend.formats.parts import TablePart, table_of
from embedding_backend.formats.source import (
    AdmissionRule,
    Format,
    FoundTable,
    SourceTable,
    shard_numbers,
)
from embedding_backend.formats.tf_checkpoint import TfCheckpoint, index_files, is_optimiser_state

_SHARD = re.compile(r"/part_(\d+)(?=/|$)")


def _recognises(files: Sequence[Path]) -> bool:
    names = TfCheckpoint(files).names if index_files(files) else ()
    return any(name.endswith(("-freqs", "-versions", "-partition_offset")) for name in names)


def _find(files: Sequence[Path], _: FormatOptions) -> Iterator[FoundTable]:
    if not index_files(files):
        return
    checkpoint = TfCheckpoint(files)
    variables: dict[str, dict[int, str]] = defaultdict(dict)
    for tensor in checkpoint.names:
        if tensor.endswith("-keys"):
            stem = tensor.removesuffix("-keys")
            shard = _SHARD.search(stem)
            number = int(shard[1]) if shard else 0
            variables[_SHARD.sub("", stem)][number] = stem
    for name, stems in variables.items():
        yield FoundTable(
            name, partial(_variable, checkpoint, name, stems), is_optimiser_state(name, variables)
        )


def _variable(checkpoint: TfCheckpoint, name: str, stems: dict[int, str]) -> SourceTable:
    """Open a variable as a table. `stems` has what each shard's tensor names start with."""
    parts = []
    filtered = 0  # ids that training saw, but did not admit
    for number in shard_numbers(stems, f"{checkpoint.path}, table {name!r}", "part"):
        values, keys, counts, filtered_keys = (
            f"{stems[number]}-{suffix}" for suffix in ("values", "keys", "freqs", "keys_filtered")
        )
        part = TablePart(checkpoint.tensor(values), checkpoint.tensor(keys))
        # Frequencies that were not recorded are saved with length 0.
        if counts in checkpoint.names and (recorded := checkpoint.tensor(counts)).shape[0]:
            part = replace(part, counts=recorded)
        if filtered_keys in checkpoint.names:
            filtered += checkpoint.tensor(filtered_keys).shape[0]
        parts.append(part)
    source = table_of(name, parts)
    rows = source.table.rows
    return replace(
        source, rules=(AdmissionRule(ADMITTED_IN_TRAINING, seen=rows + filtered, kept=rows),)
    )


FORMAT = Format(
    title="DeepRec",
    expects="a checkpoint with NAME-keys and NAME-values",
    recognises=_recognises,
    find=_find,
)
