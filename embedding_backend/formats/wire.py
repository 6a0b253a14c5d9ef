"""Protocol Buffers' wire format, walked in place.

The protobuf library would copy each payload, and a MindSpore record holds up to 512 MiB.
"""

import mmap
from collections import defaultdict
from dataclasses import dataclass, field

Buffer = bytes | mmap.mmap


class WireError(ValueError):
    """The bytes are not a whole message."""


@dataclass(frozen=True)
class Message:
    """By field number: the integers, and where each length-delimited payload lies."""

    numbers: dict[int, list[int]] = field(default_factory=lambda: defaultdict(list))
    payloads: dict[int, list[slice]] = field(default_factory=lambda: defaultdict(list))

    def number(self, key: int) -> int:
        return self.numbers[key][-1] if self.numbers[key] else 0

    def payload(self, key: int) -> slice:
        return self.payloads[key][-1] if self.payloads[key] else slice(0, 0)


def varint(data: Buffer, at: int, end: int) -> tuple[int, int]:
    """The number at `at`, and the position after it."""
    value = 0
    for place, byte in enumerate(data[at : min(at + 10, end)]):
        value |= (byte & 0x7F) << (7 * place)
        if byte < 0x80:
            return value, at + place + 1
    raise WireError(f"it ends inside the number at byte {at:,}")


def message(data: Buffer, within: slice) -> Message:
    found, at, end = Message(), within.start, within.stop
    while at < end:
        tag, at = varint(data, at, end)
        key, kind = tag >> 3, tag & 7
        if kind not in (0, 1, 2, 5) or not key:
            raise WireError(f"byte {at - 1:,} starts no field")
        value, at = varint(data, at, end) if kind in (0, 2) else (8 if kind == 1 else 4, at)
        if kind == 0:
            found.numbers[key].append(value)
            continue
        if value > end - at:
            raise WireError(f"the field at byte {at:,} needs {value:,} bytes and has {end - at:,}")
        if kind == 2:
            found.payloads[key].append(slice(at, at + value))
        else:
            found.numbers[key].append(int.from_bytes(data[at : at + value], "little"))
        at += value
    return found
