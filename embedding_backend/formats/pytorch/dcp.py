"""The reader of torch.distributed.checkpoint folders.

Each shard is a whole torch.save archive inside a data file, and is read in place.
"""

import io
import math
from functools import cache
from pathlib import Path
from typing import Any

from embedding_backend.base.errors import InputError
from embedding_backend.formats.pytorch.archive import read_part
from embedding_backend.formats.pytorch.checkpoint import Checkpoint, Key
from embedding_backend.formats.pytorch.pickles import integers, mapping, unpickle
from embedding_backend.formats.pytorch.rebuild import rebuild
from embedding_backend.formats.pytorch.tensor import DTYPES, File, Shape, Shard, Tensor, unreadable
from embedding_backend.formats.stored import DType

METADATA = ".metadata"


def load_folder(folder: Path) -> Checkpoint:
    """List a checkpoint's tensors, in the order of its metadata."""
    path = folder / METADATA
    if not path.is_file():
        raise InputError(f"{path} is missing; being hidden, it is easily left out of a copy")
    data = path.read_bytes()
    try:
        metadata = unpickle(io.BytesIO(data)).attributes
        places = {
            (index.state["fqn"], integers(index.state.get("offset") or ())): place.attributes
            for index, place in mapping(metadata["storage_data"]).items()
        }
        nesting = mapping(metadata.get("planner_data"))
        tensors: dict[Key, Tensor] = {}
        for name, entry in mapping(metadata["state_dict_metadata"]).items():
            if "size" in entry.attributes:
                key = tuple(map(str, nesting.get(name, (name,))))
                tensors[key] = _tensor(folder, name, entry.attributes, places)
    except InputError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(f"{path} is truncated, or not a checkpoint's metadata: {error}") from error
    several_ranks = any(folder.glob("__[1-9]*.distcp"))
    top_keys = tuple(dict.fromkeys(key[0] for key in tensors))
    return Checkpoint(folder, tensors, keeps_order=not several_ranks, top_keys=top_keys)


def _tensor(folder: Path, name: str, entry: Any, places: Any) -> Tensor:
    """Check a tensor's shards against their files."""
    properties = entry["properties"].state
    kind = (properties["dtype"] if isinstance(properties, dict) else properties[0]).short_name
    shape = integers(entry["size"])
    if kind not in DTYPES:
        return unreadable(folder, f"has the type {kind}; save it as float32", shape)
    shards = []
    for chunk in entry["chunks"]:
        corner, size = integers(chunk.attributes["offsets"]), integers(chunk.attributes["sizes"])
        if 0 in size:
            continue
        place = places[name, corner]
        path = folder / place["relative_path"]
        offset, length = int(place["offset"]), int(place["length"])
        if path.parent != folder or path.name == "..":
            raise InputError(f"{folder / METADATA} names {path}, which is outside the folder")
        if place.get("transform_descriptors") or path.suffix == ".safetensors":
            raise InputError(f"{path} is compressed or safetensors; save with the default writer")
        file = File.at(path)
        file.require(offset + length)
        if offset < 0 or math.prod(size) * DTYPES[kind].itemsize > 4 * length:  # int2 packs four
            raise InputError(f"{folder / METADATA}: a shard of {name} has sizes that disagree")
        shards.append(archived_shard(file, offset, length, DTYPES[kind], corner, size))
    return Tensor(folder, DTYPES[kind], shape, tuple(shards))


def archived_shard(
    file: File, offset: int, length: int, dtype: DType, corner: Shape, shape: Shape
) -> Shard:
    """Describe a shard that torch.save wrote into a file. It is opened when it is first read."""

    @cache
    def opened() -> Shard:
        where = f"the shard at byte {offset:,} of {file.path}"
        file.require_unchanged()
        tensor = rebuild(file.path, read_part(file, offset, length, f"{where} cannot be read"))
        if tensor is None:
            raise InputError(f"{where} is not a tensor")
        tensor.check(f"the shard at byte {offset:,}")
        if tensor.bits:
            raise InputError(
                f"{where} has {tensor.bits}-bit rows, which are read only from a torch.save file"
            )
        if (tensor.dtype, tensor.shape) != (dtype, shape):
            raise InputError(f"{where} is {tensor.array('')}, which the metadata contradicts")
        return tensor.shards[0]

    return Shard(corner, shape, lambda start, stop: opened().rows(start, stop))
