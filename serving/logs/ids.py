"""How a log writes its ids: as hexadecimal or as decimal digits, which `1230` does not show."""

import logging
import re
from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path

log = logging.getLogger(__name__)

_PREFIXED = re.compile(r"0x[0-9a-f]{1,16}")
# pandas writes 7 as 7.0 in a column that has gaps.
_HEXADECIMAL = re.compile(r"([0-9a-f]{1,16})|([0-9]{1,15})[.,]00?")
_DECIMAL = re.compile(r"([-+]?[0-9]{1,20})([.,]00?)?")
_ZERO_PADDED = re.compile(r"0([0-9]{7}|[0-9]{15})")  # to the width of a 32-bit or 64-bit hash
_LARGEST_EXACT_FLOAT = 1 << 53


class IdFormat(StrEnum):
    """The values of `--ids`."""

    HEX = "hex"
    DECIMAL = "decimal"


def parse_id(token: str, id_format: IdFormat) -> int:
    """Parse a lower-case id as an unsigned number. A ValueError says what is wrong."""
    if _PREFIXED.fullmatch(token):
        return int(token, 16)
    if id_format == IdFormat.HEX:
        if not (match := _HEXADECIMAL.fullmatch(token)):
            raise ValueError(not_an_id(token, id_format))
        return int(match[1] or match[2], 16)
    if not (match := _DECIMAL.fullmatch(token)):
        raise ValueError(not_an_id(token, id_format))
    value = int(match[1])
    if match[2] and abs(value) >= _LARGEST_EXACT_FLOAT:
        raise ValueError("was saved as a floating-point number, which loses an id's last digits")
    if not -(1 << 63) <= value < 1 << 64:
        raise ValueError("does not fit in 64 bits")
    return value % (1 << 64)


def not_an_id(token: str, id_format: IdFormat) -> str:
    """Say why a lower-case token is refused, and name the other format if it is an id in that."""
    if id_format == IdFormat.HEX:
        hint = "; for decimal ids, give --ids decimal" if _DECIMAL.fullmatch(token) else ""
        return f"is not an id of up to 16 hexadecimal digits{hint}"
    hint = "; for hexadecimal ids without 0x, give --ids hex" * bool(_HEXADECIMAL.fullmatch(token))
    return f"is not an id in decimal digits, or in hexadecimal ones after 0x{hint}"


def report_format(path: Path, id_format: IdFormat) -> None:
    """Say how a log's ids are read."""
    name = "hexadecimal" if id_format == IdFormat.HEX else "decimal"
    log.info("Reading the ids in %s as %s (--ids %s).", path, name, id_format)


def warn_if_doubtful(path: Path, default: IdFormat, sample: Iterable[str]) -> None:
    """Warn if a sample of a log's ids suggests the other format than the one it has by default."""
    tokens = set(sample)
    differing = [token for token in tokens if token.isdecimal() and len(token.lstrip("0")) > 1]
    if not differing:
        return
    if default == IdFormat.HEX:
        if all(token.isdecimal() for token in tokens):
            log.warning(
                "warning: the first ids in %s, such as %s, have no letters and may be decimal; "
                "give --ids decimal if they are, or --ids hex if not",
                path,
                min(differing),
            )
    elif padded := [token for token in differing if _ZERO_PADDED.fullmatch(token)]:
        log.warning(
            "warning: ids in %s, such as %s, are padded with zeros and may be hexadecimal; "
            "give --ids hex if they are, or --ids decimal if not",
            path,
            min(padded),
        )
