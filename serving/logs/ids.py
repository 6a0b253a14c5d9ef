"""How a log writes its ids: as hexadecimal or as decimal digits, which `1230` does not show."""

import itertools
import logging
import re
from collections.abc import Iterable, Sequence
from enum import StrEnum
from pathlib import Path

from serving.logs.layout import MISSING

log = logging.getLogger(__name__)

_HASH = re.compile(r"[0-9a-f]{8}|[0-9a-f]{16}")  # of 32 or 64 bits, in full
_LIST_MARKS = str.maketrans(dict.fromkeys("|^,[]()'\"?", " "))  # ? is in a Parquet file's sample
_ROUND_NUMBER = re.compile(r"[0-9]+(e[0-9]{1,2})?")


class IdFormat(StrEnum):
    """The values of `--ids`."""

    HEX = "hex"
    DECIMAL = "decimal"


# In lower case. pandas writes 7 as 7.0 in a column that has gaps, and NumPy as 7. in a list.
ID_PATTERNS = {
    IdFormat.HEX: r"(0x)?[0-9a-f]{1,16}|[0-9]{1,15}[.,]00?",
    IdFormat.DECIMAL: r"0x[0-9a-f]{1,16}|[-+]?[0-9]{1,20}([.,]00?|\.)?",
}


def not_an_id(token: str, id_format: IdFormat) -> str:
    """Say why a lower-case token is refused, and name the other format if it is an id in that."""
    if id_format == IdFormat.HEX:
        cause = "is not an id of up to 16 hexadecimal digits"
        other, hint = IdFormat.DECIMAL, "; for decimal ids, give --ids decimal"
    else:
        cause = "is not an id in decimal digits, or in hexadecimal ones after 0x"
        other, hint = IdFormat.HEX, "; for hexadecimal ids without 0x, give --ids hex"
    if re.fullmatch(ID_PATTERNS[other], token):
        return cause + hint
    if re.search(r"[0-9][;:/][0-9]", token):
        return f"{cause}; a bag's ids are separated by spaces or |, or by ^ or commas"
    return cause


def default_format(path: Path, samples: Sequence[Sequence[str]]) -> IdFormat:
    """Choose the format of a log that is not Criteo's, from the first cells of each id column.

    It is hexadecimal only if every column shows that, since others may be decimal beside it.
    """
    columns = [{*" ".join(cells).translate(_LIST_MARKS).split()} - {*MISSING} for cells in samples]
    if columns and all(
        all(map(_HASH.fullmatch, tokens)) and not all(map(_ROUND_NUMBER.fullmatch, tokens))
        for tokens in columns
    ):
        return IdFormat.HEX
    warn_if_doubtful(path, IdFormat.DECIMAL, itertools.chain(*columns))
    return IdFormat.DECIMAL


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
    elif padded := [token for token in differing if token[0] == "0" and _HASH.fullmatch(token)]:
        log.warning(
            "warning: ids in %s, such as %s, are padded with zeros and may be hexadecimal; "
            "give --ids hex if they are, or --ids decimal if not",
            path,
            min(padded),
        )
