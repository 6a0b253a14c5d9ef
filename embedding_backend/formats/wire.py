"""A reader of Protocol Buffers' wire format that leaves payloads where they lie.

The protobuf library would copy each payload, and a MindSpore record holds up to 512 MiB.
"""

import mmap
from collections import defaultdict
from dataclasses import dataclass, field

Buffer = bytes | mmap.mmap

_VARINT, _FIXED64, _LENGTH_DELIMITED, _FIXED32 = 0, 1, 2, 5  # the wire types


class WireError(ValueError):
    """The bytes are not a whole message."""


@dataclass(frozen=True)
class Message:
    """A message's fields by number: the integers, and where each length-delimited payload lies."""

    numbers: dict[int, list[int]] = field(default_factory=lambda: defaultdict(list))
    payloads: dict[int, list[slice]] = field(default_factory=lambda: defaultdict(list))

    def number(self, key: int) -> int:
        """Return a field's last integer, or 0 if it has none."""
        return self.numbers[key][-1] if self.numbers[key] else 0

    def payload(self, key: int) -> slice:
        """Return where a field's last payload lies, or an empty slice if it has none."""
        return self.payloads[key][-1] if self.payloads[key] else slice(0, 0)


def read_varint(data: Buffer, at: int, end: int) -> tuple[int, int]:
    """Return the variable-length integer at `at`, and the position after it."""
    value = 0
    for place, byte in enumerate(data[at : min(at + 10, end)]):
        value |= (byte & 0x7F) << (7 * place)
        if byte < 0x80:
            return value, at + place + 1
    raise WireError(f"it ends inside the number at byte {at:,}")


def read_message(data: Buffer, within: slice) -> Message:
    """Parse the fields of the message that lies `within` the data, but not those nested in it."""
    found = Message()
    at, end = within.start, within.stop
    while at < end:
        tag, at = read_varint(data, at, end)
        key, kind = tag >> 3, tag & 7
        if kind not in (_VARINT, _FIXED64, _LENGTH_DELIMITED, _FIXED32) or not key:
            raise WireError(f"byte {at - 1:,} starts no field")
        if kind == _VARINT:
            value, at = read_varint(data, at, end)
            found.numbers[key].append(value)
            continue
        if kind == _LENGTH_DELIMITED:
            size, at = read_varint(data, at, end)
        else:
            size = 8 if kind == _FIXED64 else 4
        if size > end - at:
            raise WireError(f"the field at byte {at:,} needs {size:,} bytes and has {end - at:,}")
        if kind == _LENGTH_DELIMITED:
            found.payloads[key].append(slice(at, at + size))
        else:
            found.numbers[key].append(int.from_bytes(data[at : at + size], "little"))
        at += size
    return found
