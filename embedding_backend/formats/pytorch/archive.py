"""The two containers that torch.save writes: a zip archive, and the legacy run of pickles."""

import io
import mmap
import re
import struct
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast

from embedding_backend.base.errors import InputError
from embedding_backend.formats.pytorch.pickles import stand_in, unpickle
from embedding_backend.formats.pytorch.tensor import DTYPES, File

_ZIP_START = b"PK\x03\x04"
_ZIP_HEADER = struct.Struct("<26xHH")  # ends in the lengths of the name and the extra field
_LAST_WRITTEN = {"version", "byteorder", ".data/serialization_id"}  # even if saving failed
_LEGACY_NUMBER = 0x1950A86A20F9469CFC6C
_LEGACY_MARKS = (_LEGACY_NUMBER.to_bytes(10, "little"), str(_LEGACY_NUMBER).encode())
_START_BYTES = 32
_ID_AS_TEXT = re.compile(r"\('storage', <class '(.+?)'>, '(\w+)', '.+?', (\d+)(, None)?\)")
_STORAGE_TYPES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Untyped": "uint8",
    "Bool": "bool",
}
_OTHER_SIZES = {"ComplexDouble": 16, "ComplexFloat": 8, "QInt32": 4}  # the rest take one byte


@dataclass
class Storage:
    """The bytes that one or more tensors view."""

    file: File
    kind: str  # torch's name for the values' type
    offset: int = 0
    size: int = 0


class _SeekableMap(mmap.mmap):
    """A memory map that zipfile accepts as a file."""

    def seekable(self) -> bool:  # zipfile asks, and mmap answers only from Python 3.13 on
        return True

    def seek(self, position: int, whence: Any = 0) -> None:
        try:
            super().seek(position, whence)
        except ValueError as error:  # zipfile probes before the start of a short file
            raise OSError(error) from error


class _Unsupported(Exception):
    """The file is whole, but of a kind that is not read."""


def starts_as_torch_file(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(_START_BYTES)
    return start.startswith(_ZIP_START) or _is_legacy(start)


def read_file(path: Path) -> Any:
    """Return the object that torch.save wrote, with stand-ins and a `Storage` for each storage."""
    file = File.at(path)
    with path.open("rb") as opened:
        start = opened.read(_START_BYTES)
    problem = f"{path} cannot be read as a checkpoint"
    if len(start) < _START_BYTES and start[:1] in (b"", b"P", b"L", b"\x80"):
        raise InputError(f"{problem}: it is truncated, to {len(start)} bytes")
    if start.startswith(_ZIP_START) or _is_legacy(start):
        return read_part(file, 0, file.size, problem)
    if start.startswith(b"\x80"):
        raise InputError(
            f"{problem}: it is a plain pickle, as pickle.dump and joblib write. Load it in Python, "
            "and write it with torch.save"
        )
    raise InputError(
        f"{problem}: it starts with {start[:24]!r}, which torch.save never writes. If it is "
        "compressed, unpack it; if it is in another format, name that with --from"
    )


def read_part(file: File, offset: int, size: int, problem: str) -> Any:
    """Read what torch.save wrote into a part of a file. Error messages start with `problem`."""
    base = offset - offset % mmap.ALLOCATIONGRANULARITY
    try:
        with (
            file.path.open("rb") as opened,
            _SeekableMap(
                opened.fileno(), offset + size - base, access=mmap.ACCESS_READ, offset=base
            ) as data,
        ):
            data.seek(offset - base)
            is_legacy = _is_legacy(data[offset - base : offset - base + _START_BYTES])
            return (_read_legacy if is_legacy else _read_zip)(file, data, base)
    except _Unsupported as error:
        raise InputError(f"{problem}: {error}") from None
    except PermissionError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        cause = str(error) or type(error).__name__
        if isinstance(error, zipfile.BadZipFile):
            cause = "the list of contents at its end is missing or broken"
        raise InputError(f"{problem}: it is truncated or damaged ({cause})") from error


def _is_legacy(start: bytes) -> bool:
    return any(mark in start for mark in _LEGACY_MARKS)


def _parsed(saved_id: Any) -> Any:
    """Return a storage's id as a tuple. Pickle protocol 0 writes that tuple as text."""
    if not isinstance(saved_id, str):
        return saved_id
    match = _ID_AS_TEXT.fullmatch(saved_id)
    if match is None:
        raise _Unsupported("it is a module in pickle protocol 0; save the model's state_dict()")
    return "storage", stand_in(match[1]), match[2], None, int(match[3]), None


def _storage(file: File, saved_id: Any) -> Storage:
    """Describe a storage from its id in the pickle, which does not say where it lies."""
    name, count = saved_id[1].short_name.removesuffix("Storage"), saved_id[4]
    kind = _STORAGE_TYPES.get(name, name)
    value_size = DTYPES[kind].itemsize if kind in DTYPES else _OTHER_SIZES.get(name, 1)
    return Storage(file, kind, size=count * value_size)


def _read_zip(file: File, data: mmap.mmap, base: int) -> Any:
    # A zip archive is found from its end, so the bytes before this one do no harm.
    with zipfile.ZipFile(cast(IO[bytes], data)) as archive:
        members = {item.filename.partition("/")[2]: item for item in archive.infolist()}
        if "version" in members and members.keys() <= _LAST_WRITTEN:
            raise _Unsupported("it is empty, as torch.save leaves it after an error")
        if "data.pkl" not in members:
            raise _Unsupported(
                "it is a zip archive with no data.pkl, so torch.save did not write it. Unpack it, "
                "or if torch.export or torch.package wrote it, save the model's state_dict()"
            )
        if "constants.pkl" in members:
            raise _Unsupported(
                "it is TorchScript, whose code is never run. Write its weights with "
                "torch.save(torch.jit.load(path).state_dict(), new_path), or export it to ONNX"
            )
        if any(item.compress_type != zipfile.ZIP_STORED for item in members.values()):
            raise _Unsupported(
                "it was zipped again with compression. Load it in Python, and save it afresh"
            )

    def start_of(member: zipfile.ZipInfo) -> int:
        at = member.header_offset
        if data[at : at + len(_ZIP_START)] != _ZIP_START:
            raise ValueError(f"{member.filename} has no header")
        at += _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack_from(data, at))
        if at + member.file_size > len(data):
            raise ValueError(f"{member.filename} runs past the end")
        return at

    def content(member: zipfile.ZipInfo) -> bytes:
        start = start_of(member)
        found = data[start : start + member.file_size]
        if member.CRC not in (0, zlib.crc32(found)):  # torch can be told to write no checksums
            raise ValueError(f"{member.filename} has the wrong checksum")
        return found

    def storage(saved_id: Any) -> Storage:
        saved_id = _parsed(saved_id)
        found = _storage(file, saved_id)
        member = members[f"data/{saved_id[2]}"]
        return Storage(file, found.kind, base + start_of(member), member.file_size)

    if "byteorder" in members and content(members["byteorder"]) == b"big":
        raise _Unsupported("a big-endian machine wrote it. Load it here, and save it afresh")
    return unpickle(io.BytesIO(content(members["data.pkl"])), storage)


def _read_legacy(file: File, data: mmap.mmap, base: int) -> Any:
    """Read three pickles of header, the object, its storages' keys, and then each storage."""
    storages: dict[str, Storage] = {}

    def storage(saved_id: Any) -> Any:
        saved_id = _parsed(saved_id)
        if saved_id[0] == "module":  # a class, with its source code
            return saved_id[1]
        found = _storage(file, saved_id)
        if saved_id[5] is not None:
            raise _Unsupported("it predates torch 0.4. Load it in Python, and save it afresh")
        return storages.setdefault(saved_id[2], found)

    stream = cast(IO[bytes], data)
    for _ in range(3):
        unpickle(stream)
    content = unpickle(stream, storage)
    keys = unpickle(stream)
    if set(keys) != storages.keys():
        raise ValueError("its list of storages is wrong")
    end = data.tell()
    for key in keys:
        start = end + 8  # after its count of values
        storages[key].offset, end = base + start, start + storages[key].size
    if end > len(data):
        raise ValueError(f"it has {len(data):,} bytes and needs {end:,}")
    return content
