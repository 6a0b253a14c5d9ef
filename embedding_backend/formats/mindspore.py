"""MindSpore's .ckpt: a run of protobuf records, each a dense tensor's piece or a map's."""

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
from embedding_backend.formats.source import Format, Found, Rule, SourceTable, some
from embedding_backend.formats.stored import BFLOAT16, Part, Span, Stored, chunks, raw, table_of
from embedding_backend.formats.wire import WireError, message
from embedding_backend.store.writer import Chunk, chunk_rows

_CRC_MARK, _CRC_BYTES = b"crc_num", 17
_ERASED = 2
_DTYPES = {
    "bfloat16": BFLOAT16,
    **{name: np.dtype(name) for name in ("float16", "float32", "float64", "int32", "int64")},
}
# An optimiser names its state after the parameter, with one of these in front.
_SLOT = re.compile(
    r"(?:moments?\d?|accum\w*|linear|vhat|mean_\w+|adam_[mv]|lamb_[mv]|exp_avg\w*|stat)\.(.+)"
)


@dataclass(frozen=True)
class _Tensor:
    shape: tuple[int, ...]
    dtype: str
    span: Span


def _checkpoints(files: Sequence[Path]) -> list[Path]:
    return [file for file in files if file.suffix == ".ckpt"]


def _recognises(files: Sequence[Path]) -> bool:
    # PyTorch Lightning uses the suffix too, for a zip archive.
    for path in _checkpoints(files):
        with path.open("rb") as file:
            if file.read(1) == b"\x0a":
                return True
    return False


def _find(files: Sequence[Path], _: FormatOptions) -> Iterator[Found]:
    paths = files if len(files) == 1 else _checkpoints(files)
    if len(paths) > 1:
        raise InputError(
            f"name one checkpoint, after merging a parallel run's slices; found {some(paths)}"
        )
    for path in paths:
        tensors, maps = _records(path)
        tags = {*tensors, *maps}
        slots = {tag for tag in tags if (match := _SLOT.fullmatch(tag)) and match[1] in tags}
        for tag, pieces in tensors.items():
            if len(pieces[0].shape) == 2:
                spare = tag in slots or not tag.endswith("embedding_table")
                yield Found(tag, partial(_dense, path, tag, pieces), spare)
        for tag, records in maps.items():
            yield Found(tag, partial(_map, path, tag, records), tag in slots)


def _records(path: Path) -> tuple[dict[str, list[_Tensor]], dict[str, list[list[_Tensor]]]]:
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
            fields = message(data, within)
            content = fields.payload(3)
            span = (content.start, content.stop - content.start)
            return _Tensor(tuple(fields.numbers[1]), text(fields.payload(2)).lower(), span)

        try:
            for record in message(data, slice(0, end)).payloads[1]:
                value = message(data, record)
                tag = text(value.payload(1))
                if value.payloads[3]:
                    members = message(data, value.payload(3)).payloads[1]
                    maps[tag].append([tensor(member) for member in members])
                else:
                    tensors[tag].append(tensor(value.payload(2)))
        except (WireError, UnicodeDecodeError) as error:
            raise InputError(
                f"{path} is truncated, encrypted or not a MindSpore checkpoint: {error}"
            ) from error
    return tensors, maps


def _stored(path: Path, tag: str, pieces: Sequence[_Tensor]) -> Stored:
    """Each piece of a large tensor gives the whole tensor's shape."""
    first = pieces[0]
    if first.dtype not in _DTYPES:
        raise InputError(f"{path}: {tag} has the type {first.dtype!r}, which no table has")
    if any((piece.shape, piece.dtype) != (first.shape, first.dtype) for piece in pieces):
        raise InputError(f"{path}: the records of {tag} disagree on its shape or type")
    return raw(path, _DTYPES[first.dtype], first.shape, [piece.span for piece in pieces])


def _dense(path: Path, tag: str, pieces: Sequence[_Tensor]) -> SourceTable:
    return table_of(tag, [Part(_stored(path, tag, pieces))])


def _map(path: Path, tag: str, records: Sequence[Sequence[_Tensor]]) -> SourceTable:
    parts, statuses = [], []
    for record in records:
        if len(record) != 3 or record[0].shape != record[2].shape:
            raise InputError(f"{path}: {tag} is not a map's keys, values and one status a key")
        keys, values, status = (_stored(path, tag, [tensor]) for tensor in record)
        parts.append(Part(values, keys))
        statuses.append(status)
    source, rule = table_of(tag, parts), Rule("not erased")

    def live() -> Iterator[Chunk]:
        step = chunk_rows(source.table.width)
        for part, status in zip(parts, statuses, strict=True):
            for chunk, states in zip(chunks(tag, part), status.blocks(step), strict=True):
                yield admit(chunk, states.reshape(-1) != _ERASED, rule)

    return replace(source, chunks=live(), rules=(rule,))


FORMAT = Format(
    "MindSpore",
    "a .ckpt file with a MapParameter, or a parameter whose name ends in embedding_table",
    _recognises,
    _find,
)
