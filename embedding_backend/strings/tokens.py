"""Many strings in one buffer, which is how the kernels take them."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from embedding_backend.base.arrays import Array, Int64s
from embedding_backend.native.intrinsics import address, copy_bytes, peek
from embedding_backend.native.jit import kernel

_LENGTH_BYTES = 4
_NEWLINE = ord("\n")
_DECODED_BYTES = 16 << 20  # at a time, to see whether they are UTF-8


@dataclass(frozen=True, slots=True)
class Tokens:
    """Strings end to end, each followed by a newline. A token may hold newlines of its own."""

    data: Array  # uint8
    starts: Int64s  # of each token, and then the end of the data

    @classmethod
    def of(cls, items: Sequence[str] | Sequence[bytes]) -> Self:
        """Pack strings, or bytes. Anything else is a TypeError, and a surrogate a UnicodeError."""
        if items and isinstance(items[0], str):
            joined = "\n".join([*items, ""]).encode()
        else:
            joined = b"\n".join([*items, b""])
            if not set(map(type, items)) <= {bytes, np.bytes_}:  # `join` takes any buffer.
                raise TypeError("not bytes")
        tokens = cls.from_lines(bytearray(joined))
        if len(tokens) == len(items):
            return tokens
        sizes = [len(item.encode() if isinstance(item, str) else item) + 1 for item in items]
        return cls(tokens.data, np.cumsum([0, *sizes]))

    @classmethod
    def from_lines(cls, text: bytearray) -> Self:
        """Take each line as a token, without a copy. The last line must end in a newline too."""
        data, starts = np.frombuffer(text, np.uint8), np.zeros(text.count(_NEWLINE) + 1, np.int64)
        _find_lines(data, starts)
        return cls(data, starts)

    @classmethod
    def from_prefixed(cls, raw: Array, count: int) -> Self:
        """Read strings that each follow their length, a uint32. Any other data is a ValueError."""
        if len(raw) >= count * _LENGTH_BYTES:
            data = np.empty(len(raw) - count * (_LENGTH_BYTES - 1), np.uint8)
            starts = np.empty(count + 1, np.int64)
            if _drop_prefixes(raw, data, starts):
                return cls(data, starts)
        raise ValueError(f"its {len(raw):,} bytes are not {count:,} strings")

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, number: int) -> bytes:
        return self.data[self.starts[number] : self.starts[number + 1] - 1].tobytes()

    def first_not_utf8(self) -> int | None:
        """Return the number of the first token that is not UTF-8, if there is one."""
        done, view = 0, self.data.data
        try:
            while done < len(view):  # The last newline ends any character that is cut short.
                done += codecs.utf_8_decode(view[done : done + _DECODED_BYTES])[1]
        except UnicodeDecodeError as error:
            return int(np.searchsorted(self.starts, done + error.start, "right")) - 1
        return None


@kernel
def _find_lines(data: Array, starts: Int64s) -> None:
    count = 0
    for place in range(len(data)):
        if data[place] == _NEWLINE:
            count += 1
            starts[count] = place + 1


@kernel
def _drop_prefixes(raw: Array, data: Array, starts: Int64s) -> bool:
    """Fill `data` and `starts`, and tell whether `raw` held exactly that many strings."""
    source, count, end = address(raw), len(starts) - 1, 0
    for number in range(count):
        length = int(np.int64(peek(source, np.uint32)))
        if end + length + count - number > len(data):  # Each token that is left takes a byte.
            return False
        copy_bytes(address(data) + end, source + _LENGTH_BYTES, length)
        starts[number] = end
        data[end + length] = _NEWLINE
        source += _LENGTH_BYTES + length
        end += length + 1
    starts[count] = end
    return end == len(data)
