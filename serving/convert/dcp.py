"""The reader of torch.distributed.checkpoint folders, which joins each tensor's shards.

Its pickles are read with stand-ins for every class, so nothing that they name is ever imported
or called. Each shard is a whole torch.save archive inside a data file, and is read in place.
"""

import io
import math
import mmap
import pickle
import pickletools
import re
import struct
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast

import numpy as np

from embedding_backend.base.arrays import Array
from embedding_backend.base.errors import InputError
from embedding_backend.formats.stored import BFLOAT16, DType, StoredArray, file_size
from serving.convert.state_dict import State

METADATA = ".metadata"
_DTYPES: dict[str, DType] = {
    "bfloat16": BFLOAT16,
    "float16": np.dtype("float16"),
    "float32": np.dtype("float32"),
    "float64": np.dtype("float64"),
}
_STAND_IN_NAMES = re.compile(
    r"torch\.distributed\.checkpoint\.metadata\.(Metadata|MetadataIndex|StorageMeta"
    r"|(Tensor|Chunk|Bytes)StorageMetadata|TensorProperties|_MEM_FORMAT_ENCODING)"
    r"|torch\.distributed\.checkpoint\.filesystem\._StorageInfo"
    r"|torch\.distributed\._shard\.sharded_tensor\.metadata\.(TensorProperties|MEM_FORMAT_ENCODING)"
    r"|torch\.serialization\._get_layout|torch\._utils\._rebuild_(tensor_v[23]|parameter)"
    r"|pathlib(\._local)?\.(Pure)?(Posix|Windows)Path|collections\.OrderedDict"
)
_TYPE_NAMES = re.compile(r"torch\.(b?float\w+|u?int\d+|complex\d+|bool|[A-Za-z0-9]+Storage)")
_ZIP_HEADER = struct.Struct("<26xHH")  # ends in the lengths of the name and the extra field


class _StandIn:
    """A stand-in for a pickled object, which keeps what the object would have been built from."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    """An unpickler that builds stand-ins for the classes it knows, and refuses all others."""

    def find_class(self, module: str, name: str) -> Any:
        path = f"{module}.{name}"
        if path == "torch.Size":
            return tuple
        if _STAND_IN_NAMES.fullmatch(path):
            return type(name, (_StandIn,), {})
        if _TYPE_NAMES.fullmatch(path):
            return name
        raise pickle.UnpicklingError(f"it names {path}, which is not allowed: it could run code")

    def persistent_load(self, pid: Any) -> Any:
        return pid


class _SeekableMap(mmap.mmap):
    """A memory map that zipfile accepts as a file."""

    def seekable(self) -> bool:  # zipfile asks, and mmap answers only from Python 3.13 on
        return True


@dataclass(frozen=True)
class _TensorShard:
    """A rectangular piece of a tensor, and where its archive lies in a data file."""

    path: Path
    offset: int
    length: int
    corner: tuple[int, ...]  # where in the tensor it starts
    shape: tuple[int, ...]


def load_folder(folder: Path) -> State:
    """Return a checkpoint's tensors, in the order of its metadata, without reading their values."""
    path = folder / METADATA
    if not path.is_file():
        raise InputError(f"{path} is missing; being hidden, it is easily left out of a copy")
    try:
        metadata = _unpickle(path.read_bytes()).state
        places = {
            (index.state["fqn"], tuple(index.state.get("offset") or ())): place.state
            for index, place in metadata["storage_data"].items()
        }
        entries = metadata["state_dict_metadata"].items()
        tensors = {name: entry.state for name, entry in entries if "size" in (entry.state or ())}
        return {str(name): _tensor(folder, name, entry, places) for name, entry in tensors.items()}
    except InputError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(f"{path} is truncated, or not a checkpoint's metadata: {error}") from error


def _unpickle(data: bytes) -> Any:
    # Walking the opcodes first checks each length against the data before any is allocated.
    for opcode, argument, _ in pickletools.genops(data):
        if opcode.name.endswith("PUT") and isinstance(argument, int) and argument > len(data):
            raise pickle.UnpicklingError("it numbers more objects than it has bytes")
    return _Unpickler(io.BytesIO(data)).load()


def _tensor(folder: Path, name: str, entry: Any, places: Any) -> StoredArray:
    """Check a tensor's shards against their files, and return the array that joins them."""
    properties = entry["properties"].state
    kind = properties["dtype"] if isinstance(properties, dict) else properties[0]
    shape = tuple(map(int, entry["size"]))
    if not shape or kind not in _DTYPES:
        # It is listed with no values, so that a model which has it is refused rather than misread.
        return StoredArray(folder, np.dtype(np.void), shape, lambda _: iter(()))
    dtype = _DTYPES[kind]
    shards = []
    for chunk in entry["chunks"]:
        corner = tuple(map(int, chunk.state["offsets"]))
        size = tuple(map(int, chunk.state["sizes"]))
        place = places[name, corner]
        path = folder / place["relative_path"]
        shard = _TensorShard(path, int(place["offset"]), int(place["length"]), corner, size)
        if path.parent != folder or path.name == "..":
            raise InputError(f"{folder / METADATA} names {path}, which is outside the folder")
        if place.get("transform_descriptors") or path.suffix == ".safetensors":
            raise InputError(f"{path} is compressed or safetensors; save with the default writer")
        held = file_size(path)
        end = shard.offset + shard.length
        if held < end:
            raise InputError(f"{path} is truncated: it has {held:,} bytes and needs {end:,}")
        inside = all(
            0 <= first <= first + extent <= side
            for first, extent, side in zip(corner, size, shape, strict=True)
        )
        if not inside or shard.offset < 0 or math.prod(size) * dtype.itemsize > shard.length:
            raise InputError(f"{folder / METADATA}: a shard of {name} has sizes that disagree")
        shards.append(shard)
    if sum(math.prod(shard.shape) for shard in shards) != math.prod(shape):
        raise InputError(f"{folder / METADATA}: a shard of {name} {list(shape)} is missing")

    def blocks(step: int) -> Iterator[Array]:
        for start in range(0, shape[0], step):
            block = np.empty((min(step, shape[0] - start), *shape[1:]), dtype)
            filled = np.zeros(block.shape, bool)
            for shard in shards:
                top = shard.corner[0] - start
                rows = slice(max(0, top), min(len(block), top + shard.shape[0]))
                if rows.start < rows.stop and 0 not in shard.shape:
                    sides = zip(shard.corner[1:], shard.shape[1:], strict=True)
                    where = (rows, *(slice(first, first + size) for first, size in sides))
                    block[where] = _mapped(shard, dtype)[rows.start - top : rows.stop - top]
                    filled[where] = True
            if not filled.all():
                raise InputError(f"{folder / METADATA}: the shards of {name} overlap")
            yield block

    return StoredArray(shards[0].path if len(shards) == 1 else folder, dtype, shape, blocks)


def _mapped(shard: _TensorShard, dtype: DType) -> Array:
    """Return a shard's values, mapped from inside its archive."""
    start = shard.offset - shard.offset % mmap.ALLOCATIONGRANULARITY
    with shard.path.open("rb") as file:
        size = shard.offset + shard.length - start
        data = _SeekableMap(file.fileno(), size, access=mmap.ACCESS_READ, offset=start)
    try:
        # A zip archive is found from its end, so the bytes before this one do no harm.
        with zipfile.ZipFile(cast(IO[bytes], data)) as archive:
            root = archive.namelist()[0].partition("/")[0]
            tensor = _unpickle(archive.read(f"{root}/data.pkl"))
            while isinstance(tensor.arguments[0], _StandIn):  # a Parameter around the tensor
                tensor = tensor.arguments[0]
            storage, first, shape, strides = tensor.arguments[:4]
            member = archive.getinfo(f"{root}/data/{storage[2]}")
        if tuple(shape) != shard.shape or member.compress_type != zipfile.ZIP_STORED:
            raise ValueError(f"it has the shape {list(shape)}, not {list(shard.shape)}")
        at = member.header_offset
        at += _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack_from(data, at))
        values = memoryview(data)[at : at + member.file_size]
        steps = [stride * dtype.itemsize for stride in strides]
        return np.ndarray(shape, dtype, values, first * dtype.itemsize, steps)
    except Exception as error:  # a damaged archive can raise anything
        raise InputError(
            f"{shard.path} is damaged in the shard at byte {shard.offset:,}: {error}"
        ) from error
