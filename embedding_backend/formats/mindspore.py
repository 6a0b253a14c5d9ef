"""The reader of MindSpore's .ckpt files.

A file is a run of protobuf records, each with a piece of a dense tensor or of a MapParameter.
"""

import mmap
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from embedding_backend.base.errors import InputError
from embedding_backend.formats.admission import admit
from embedding_backend.formats.options import FormatOptions
from embedding_backend.formats.parts import TablePart, part_chunks, table_of
from embedding_backend.formats.source import (
    AdmissionRule,
    Format,
    FoundTable,
    SourceTable,
    short_list,
)
from embedding_backend.formats.stored import BFLOAT16, Span, StoredArray, from_spans
from embedding_backend.formats.wire import WireError, read_message
from embedding_backend.store.writer import Chunk, chunk_rows

_CRC_MARK, _CRC_BYTES = b"crc_num", 17
_ERASED = 2  # the status of a key that was removed from a map
_DTYPES = {
    "bfloat16": BFLOAT16,
    **{name: np.dtype(name) for name in ("float16", "float32", "float64", "int32", "int64")},
}
# An optimiser names its state after the parameter, with one of these in front.
_OPTIMISER_STATE = re.compile(
    r"(?:moments?\d?|accum\w*|linear|vhat|mean_\w+|adam_[mv]|lamb_[mv]|exp_avg\w*|stat)\.(.+)"
)


@dataclass(frozen=True)
class _Tensor:
    """A tensor, or one piece of a large one, and where its values lie in the file."""

    shape: tuple[int, ...]
    dtype: str
    span: Span


@dataclass(frozen=True)
class _Parameters:
    """A checkpoint's contents, by each parameter's name (its *tag*)."""

    tensors: dict[str, list[_Tensor]]  # the pieces of each dense tensor
    maps: dict[str, list[list[_Tensor]]]  # each record of a map has keys, values and statuses


def _checkpoints(files: Sequence[Path]) -> list[Path]:
    return [file for file in files if file.suffix == ".ckpt"]


def _recognises(files: Sequence[Path]) -> bool:
    # PyTorch Lightning uses the suffix too, for a zip archive.
    for path in _checkpoints(files):
        with path.open("rb") as file:
            if file.read(1) == b"\x0a":
                return True
    return False


def _find(files: Sequence[Path], _: FormatOptions) -> Iterator[FoundTable]:
    paths = files if len(files) == 1 else _checkpoints(files)
    if len(paths) > 1:
        raise InputError(
            f"name one checkpoint, after merging a parallel run's slices; found {short_list(paths)}"
        )
    for path in paths:
        parameters = _read_parameters(path)
        tags = {*parameters.tensors, *parameters.maps}
        state_tags = {
            tag for tag in tags if (match := _OPTIMISER_STATE.fullmatch(tag)) and match[1] in tags
        }
        for tag, pieces in parameters.tensors.items():
            if len(pieces[0].shape) == 2:
                auxiliary = tag in state_tags or not tag.endswith("embedding_table")
                yield FoundTable(tag, partial(_dense_table, path, tag, pieces), auxiliary)
        for tag, records in parameters.maps.items():
            yield FoundTable(tag, partial(_map_table, path, tag, records), tag in state_tags)


def _read_parameters(path: Path) -> _Parameters:
    tensors, maps = defaultdict(list), defaultdict(list)
    if not path.stat().st_size:
        raise InputError(f"{path} is empty")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        end = len(data)
        if data[-_CRC_BYTES:].startswith(_CRC_MARK):
            end -= _CRC_BYTES
            with memoryview(data) as view:
                crc = zlib.crc32(view[:end])
            if crc != int.from_bytes(data[end + len(_CRC_MARK) :], "big"):
                raise InputError(f"{path} is damaged: it fails its checksum")

        def text(within: slice) -> str:
            return data[within.start : min(within.stop, within.start + 1024)].decode()

        def tensor(within: slice) -> _Tensor:
            fields = read_message(data, within)
            content = fields.payload(3)
            span = Span(content.start, content.stop - content.start)
            return _Tensor(tuple(fields.numbers[1]), text(fields.payload(2)).lower(), span)

        try:
            for record in read_message(data, slice(0, end)).payloads[1]:
                value = read_message(data, record)
                tag = text(value.payload(1))
                if value.payloads[3]:
                    members = read_message(data, value.payload(3)).payloads[1]
                    maps[tag].append([tensor(member) for member in members])
                else:
                    tensors[tag].append(tensor(value.payload(2)))
        except (WireError, UnicodeDecodeError) as error:
            raise InputError(
                f"{path} is truncated, encrypted or not a MindSpore checkpoint: {error}"
            ) from error
    return _Parameters(tensors, maps)


def _stored(path: Path, tag: str, pieces: Sequence[_Tensor]) -> StoredArray:
    """Join a tensor's pieces into one array. Each piece states the whole tensor's shape."""
    first = pieces[0]
    if first.dtype not in _DTYPES:
        raise InputError(f"{path}: {tag} has the type {first.dtype!r}, which no table has")
    if any((piece.shape, piece.dtype) != (first.shape, first.dtype) for piece in pieces):
        raise InputError(f"{path}: the records of {tag} disagree on its shape or type")
    return from_spans(path, _DTYPES[first.dtype], first.shape, [piece.span for piece in pieces])


def _dense_table(path: Path, tag: str, pieces: Sequence[_Tensor]) -> SourceTable:
    return table_of(tag, [TablePart(_stored(path, tag, pieces))])


def _map_table(path: Path, tag: str, records: Sequence[Sequence[_Tensor]]) -> SourceTable:
    parts, statuses = [], []
    for record in records:
        if len(record) != 3 or record[0].shape != record[2].shape:
            raise InputError(f"{path}: {tag} is not a map's keys, values and one status a key")
        keys, values, status = (_stored(path, tag, [tensor]) for tensor in record)
        parts.append(TablePart(values, keys))
        statuses.append(status)
    source = table_of(tag, parts)
    rule = AdmissionRule("not erased")

    def live_chunks() -> Iterator[Chunk]:
        step = chunk_rows(source.table.width)
        for part, status in zip(parts, statuses, strict=True):
            for chunk, states in zip(part_chunks(tag, part), status.blocks(step), strict=True):
                yield admit(chunk, states.reshape(-1) != _ERASED, rule)

    return replace(source, chunks=live_chunks(), rules=(rule,))


FORMAT = Format(
    title="MindSpore",
    expects="a .ckpt file with a MapParameter, or a parameter whose name ends in embedding_table",
    recognises=_recognises,
    find=_find,
)
