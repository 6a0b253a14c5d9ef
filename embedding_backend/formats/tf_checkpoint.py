"""The reader of TensorFlow's checkpoints: PREFIX.index, a LevelDB table, and PREFIX.data-*."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import google_crc32c
import numpy as np

from embedding_backend.base.arrays import Array
from embedding_backend.base.errors import InputError
from embedding_backend.formats.source import short_list
from embedding_backend.formats.stored import BFLOAT16, DType, Span, StoredArray, from_spans
from embedding_backend.formats.wire import WireError, read_message, read_varint

_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_FOOTER_BYTES = 48
_MAX_INDEX_BYTES = 1 << 30
_DTYPES: dict[int, DType] = {
    1: np.dtype("f4"),
    2: np.dtype("f8"),
    3: np.dtype("i4"),
    9: np.dtype("i8"),
    14: BFLOAT16,
    19: np.dtype("f2"),
    22: np.dtype("u4"),
    23: np.dtype("u8"),
}
# Field numbers of BundleHeaderProto and BundleEntryProto.
_SHARDS, _ENDIANNESS = 1, 2
_DTYPE, _SHAPE, _SHARD, _OFFSET, _SIZE, _CRC, _SLICES = range(1, 8)

_OPTIMISER = re.compile(
    r"(?i)(?<![a-z])((lazy|n|r)?adam(w|ax|async)?|adagrad(decay|da)?|adadelta|ftrl|lamb|momentum"
    r"|rmsprop|sgd|shadow|optimizer)(?![a-z])"
)


def is_optimiser_state(name: str, tables: Collection[str]) -> bool:
    """Tell whether a variable is named as optimiser state is: after a table and an optimiser."""
    return any(
        name.startswith(table) and name[len(table)] in "/_-" and _OPTIMISER.search(name, len(table))
        for table in tables
        if table != name
    )


def index_files(files: Sequence[Path]) -> list[Path]:
    """List the .index file of each checkpoint that the files belong to, even if it is missing."""
    names = (re.sub(r"\.data-\d{5}-of-\d{5}$", ".index", str(file)) for file in files)
    return [Path(name) for name in dict.fromkeys(names) if name.endswith(".index")]


class TfCheckpoint:
    """The one checkpoint among some files. Every tensor's checksum is verified as it is read."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.path, *others = index_files(files)
        if others:
            raise InputError(
                f"there are several checkpoints; name one: {short_list(index_files(files))}"
            )
        if not self.path.is_file():
            raise InputError(f"{self.path} is missing")
        try:
            if self.path.stat().st_size > _MAX_INDEX_BYTES:
                raise WireError("it is too large to be an index")
            self._entries = dict(_entries(self.path.read_bytes()))
            data = self._entries.pop("", b"")
            header = read_message(data, slice(0, len(data)))
        except WireError as error:
            raise InputError(f"{self.path} is truncated or damaged: {error}") from error
        if header.number(_ENDIANNESS):
            raise InputError(f"{self.path} was written on a big-endian machine")
        self._shards = header.number(_SHARDS)

    @property
    def names(self) -> Collection[str]:
        return self._entries.keys()

    def tensor(self, name: str) -> StoredArray:
        """Return a tensor by name. Its checksum is verified once its last block has been read."""
        if name not in self._entries:
            raise InputError(f"{self.path} lacks the tensor {name}")
        data = self._entries[name]
        try:
            entry = read_message(data, slice(0, len(data)))
            dims = read_message(data, entry.payload(_SHAPE)).payloads[2]
            shape = [read_message(data, dim).number(1) for dim in dims]
        except WireError as error:
            raise InputError(f"{self.path} is damaged at {name}: {error}") from error
        if entry.number(_DTYPE) not in _DTYPES or entry.payloads[_SLICES] or not shape:
            raise InputError(
                f"{self.path}: {name} is not a whole array of numbers (TensorFlow type "
                f"{entry.number(_DTYPE)}, shape {shape}); ids that are strings cannot be served"
            )
        path = self.path.with_suffix(f".data-{entry.number(_SHARD):05}-of-{self._shards:05}")
        span = Span(entry.number(_OFFSET), entry.number(_SIZE))
        stored = from_spans(path, _DTYPES[entry.number(_DTYPE)], shape, [span])

        def verified(step: int) -> Iterator[Array]:
            crc = 0
            for block in stored.blocks(step):
                crc = google_crc32c.extend(crc, block.tobytes())
                yield block
            if span.size and _masked(crc) != entry.number(_CRC):
                raise InputError(f"{path} is damaged: {name} fails its checksum")

        return replace(stored, blocks=verified)


def _masked(crc: int) -> int:
    """Mask a CRC as LevelDB and TensorFlow do before they store it."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _entries(data: bytes) -> Iterator[tuple[str, bytes]]:
    """Yield each tensor's name and its BundleEntryProto, from the bytes of an index."""
    if len(data) < _FOOTER_BYTES or not data.endswith(_MAGIC):
        raise WireError("it does not end as a checkpoint's index does")
    footer = data[-_FOOTER_BYTES:]
    at = 0
    for _ in range(2):  # Skip the metaindex's offset and size.
        at = read_varint(footer, at, len(footer))[1]
    for _, handle in _block(data, footer[at:]):
        for key, value in _block(data, handle):
            yield key.decode(errors="replace"), value


def _block(data: bytes, handle: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield the keys and values of the LevelDB block whose offset and size `handle` holds."""
    start, at = read_varint(handle, 0, len(handle))
    stop = start + read_varint(handle, at, len(handle))[0]
    crc = _masked(google_crc32c.value(data[start : stop + 1])).to_bytes(4, "little")
    if data[stop + 1 : stop + 5] != crc:
        raise WireError(f"the block at byte {start:,} fails its checksum")
    if data[stop]:
        raise WireError("it is compressed, which TensorFlow's own writer never does")
    # The entries are followed by a list of restart points and its length, 4 bytes each.
    end = stop - 4 * (int.from_bytes(data[stop - 4 : stop], "little") + 1)
    at = start
    key = b""
    while at < end:  # A key is stored as what it shares with the key before, and the rest.
        shared, at = read_varint(data, at, end)
        unshared, at = read_varint(data, at, end)
        size, at = read_varint(data, at, end)
        key = key[:shared] + data[at : at + unshared]
        yield key, data[at + unshared : at + unshared + size]
        at += unshared + size
