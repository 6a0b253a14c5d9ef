"""A cache's size, as users write it."""

import re
from dataclasses import dataclass
from fractions import Fraction

from embedding_backend.base.errors import InputError

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20}) *(%|([kmgt]i?)?b?)", re.ASCII)


@dataclass(frozen=True)
class Size:
    """Either a share of the model's rows, counted in row slots, or a hard total of bytes."""

    share: Fraction | None = None
    bytes: int = 0

    def __bool__(self) -> bool:
        return bool(self.share or self.bytes)


def parse_size(value: str | int | None, name: str) -> Size | None:
    """Parse `2GiB`, `500MB`, `10%`, a number of bytes, or 0 for no cache.

    None, which asks for an automatic size, stays None. `name` is the setting's, for the message.
    """
    if value is None:
        return None
    parsed = _SIZE.fullmatch(str(value).strip().lower())
    if parsed:
        number, unit, prefix = Fraction(parsed[1]), parsed[2], parsed[3]
        if unit == "%" and number <= 100:
            return Size(share=number / 100)
        if prefix:
            base = 1024 if prefix.endswith("i") else 1000
            return Size(bytes=int(number * base ** ("kmgt".index(prefix[0]) + 1)))
        if unit != "%" and number.denominator == 1:
            return Size(bytes=int(number))
    raise InputError(
        f"{name} must be bytes (such as 2GiB), a share of the rows up to 100% (such as 10%) "
        f"or 0, not {value!r}"
    )
