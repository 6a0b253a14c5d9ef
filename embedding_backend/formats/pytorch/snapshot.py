"""The reader of torchsnapshot folders, whose manifest says where each rank put each shard."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from embedding_backend.base.errors import InputError
from embedding_backend.formats.pytorch.checkpoint import Checkpoint, Key
from embedding_backend.formats.pytorch.dcp import archived_shard
from embedding_backend.formats.pytorch.tensor import (
    DTYPES,
    File,
    Shape,
    Shard,
    Tensor,
    View,
    row_major,
    unreadable,
)

METADATA = ".snapshot_metadata"
_PIECES = {"ShardedTensor": "shards", "DTensor": "shards", "ChunkedTensor": "chunks"}


def load_folder(folder: Path) -> Checkpoint:
    """List a snapshot's tensors, in the order of the dicts that they were in."""
    path = folder / METADATA
    if not path.is_file():
        raise InputError(
            f"{folder} looks like a torchsnapshot, but {METADATA} is missing. It is written last, "
            "and being hidden, it is easily left out of a copy"
        )
    data = path.read_bytes()
    if data.startswith((b"version:", b"manifest:")):
        raise InputError(
            f"{path} is YAML, as torchsnapshot wrote before 0.1.0. Restore the snapshot, and take "
            "it again with a later release"
        )
    try:
        saved: dict[Key, list[Any]] = {}  # each rank's entry
        order: dict[Key, int] = {}  # each key's place in its dict
        for name, entry in json.loads(data)["manifest"].items():
            key = tuple(map(unquote, name.split("/")[1:]))  # The rank comes first.
            for place, inner in enumerate(entry.get("keys", ())):
                order.setdefault((*key, str(inner)), place)
            if entry["type"] in ("Tensor", "object", *_PIECES):
                saved.setdefault(key, []).append(entry)
        keys = sorted(saved, key=lambda key: (key[:-1], order.get(key, 0)))
        tensors = {key: _tensor(folder, saved[key]) for key in keys}
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is truncated, or not a snapshot's metadata: {error}") from error
    return Checkpoint(folder, tensors, top_keys=tuple(dict.fromkeys(key[0] for key in saved)))


def _tensor(folder: Path, entries: list[Any]) -> Tensor:
    if entries[0]["type"] == "object":
        fault = f"is a pickled {entries[0]['obj_type']}; save it as a plain tensor"
        return replace(unreadable(folder, fault), is_torch=False)
    pieces = [piece for entry in entries for piece in _pieces(entry)]
    if not pieces:
        return unreadable(folder, "has no shard on any rank")
    # A sharded tensor's shape is not recorded, but the manifest lists every rank's shards.
    ends = [map(sum, zip(corner, piece["shape"], strict=True)) for corner, piece in pieces]
    shape = tuple(map(max, zip(*ends, strict=True)))
    kinds = {(piece["dtype"].removeprefix("torch."), piece["serializer"]) for _, piece in pieces}
    (kind, serializer), *others = kinds
    if others or kind not in DTYPES or serializer not in ("buffer_protocol", "torch_save"):
        return unreadable(folder, f"has the type {kind}; save it as float32", shape)
    try:
        shards = dict.fromkeys(_shard(folder, corner, piece, kind) for corner, piece in pieces)
    except InputError as error:  # The optimiser's files are often left out of a copy.
        return unreadable(folder, f"cannot be read: {error}", shape)
    is_sharded = "shards" in entries[0]
    return Tensor(folder, DTYPES[kind], shape, tuple(shards), is_sharded=is_sharded)


def _pieces(entry: Any) -> list[tuple[Shape, Any]]:
    """List the corner and the entry of each piece that one rank saved of a tensor."""
    if entry["type"] == "Tensor":
        return [((0,) * len(entry["shape"]), entry)]
    pieces = entry[_PIECES[entry["type"]]]
    return [(tuple(map(int, piece["offsets"])), piece["tensor"]) for piece in pieces]


def _shard(folder: Path, corner: Shape, entry: Any, kind: str) -> Shard:
    location = Path(entry["location"])
    if location.is_absolute() or ".." in location.parts:
        raise InputError(f"{METADATA} names {location}, which is outside the folder")
    file, dtype, shape = File.at(folder / location), DTYPES[kind], tuple(map(int, entry["shape"]))
    size = math.prod(shape) * dtype.itemsize
    is_raw = entry["serializer"] == "buffer_protocol"
    start, stop = map(int, entry.get("byte_range") or (0, size if is_raw else file.size))
    file.require(stop)
    if min(start, 0, *shape) < 0 or (stop - start != size if is_raw else stop - start < size):
        raise InputError(f"{METADATA} gives {stop - start:,} bytes for the shape {list(shape)}")
    if not is_raw:
        return archived_shard(file, start, stop - start, dtype, corner, shape)
    return Shard(corner, shape, View(file, start, dtype, shape, row_major(shape)))
