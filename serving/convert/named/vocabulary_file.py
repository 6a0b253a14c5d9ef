"""Reading a vocabulary as users save it: a token a line, or JSON."""

import codecs
import json
import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from embedding_backend.base.arrays import Int64s
from embedding_backend.base.errors import InputError
from embedding_backend.strings.tokens import Tokens
from embedding_backend.strings.vocabulary import DuplicateToken, Vocabulary

log = logging.getLogger(__name__)

SAMPLED_IDS = 8  # from each end of a range of ids, and twice as many from between

_JSON_START = re.compile(rb'\s*[{\[]\s*"')
_EXAMINED_LINES = 1000  # to tell a list of tokens from a table
# If every line looks so, a reader could take the file in another way than we do.
_DOUBTFUL_LINES = {
    re.compile(rb".*[ ,;:|]\d+|\d+[ ,;:|].*"): "number and separator",
    re.compile(rb"\".*\",?|'.*',?"): "quotes",
}
_IS_SPACE = np.isin(np.arange(256), list(b" \t"))  # by byte
_USE_JSON = 'give a JSON object of "token": id'


@dataclass(frozen=True)
class SourceVocabulary:
    """A vocabulary that is ready to be written."""

    built: Vocabulary
    origin: str
    sample: dict[str, int]  # some tokens in the order of their ids, the lowest and highest included

    @classmethod
    def of(cls, tokens: Tokens, ids: Int64s, origin: str) -> Self:
        places = np.argsort(ids, kind="stable")[sample_below(len(ids))]
        sample = {tokens[place].decode(): int(ids[place]) for place in places}
        return cls(Vocabulary.build(tokens, ids), origin, sample)


def sample_below(count: int) -> list[int]:
    """Return a few of the numbers in `range(count)`: those at both ends, and some between."""
    between = (count * step // (2 * SAMPLED_IDS) for step in range(2 * SAMPLED_IDS))
    return sorted({*range(count)[:SAMPLED_IDS], *between, *range(count)[-SAMPLED_IDS:]})


def read_vocabulary(path: Path) -> SourceVocabulary:
    """Read a vocabulary file, in UTF-8."""
    if not path.is_file():
        raise InputError(f"the vocabulary {path} is {'a folder' if path.is_dir() else 'missing'}")
    try:
        text = bytearray(path.read_bytes().removeprefix(codecs.BOM_UTF8))
        if b"\0" in text:
            raise InputError("it has NUL bytes, so it is binary or UTF-16; save it as UTF-8 text")
        is_json = path.suffix.lower() == ".json" or _JSON_START.match(text)
        return (_from_json if is_json else _from_lines)(text, path)
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text: {error}") from error
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _from_json(text: bytearray, path: Path) -> SourceVocabulary:
    try:
        content = json.loads(
            text.decode(), object_pairs_hook=_without_duplicates, parse_float=_int_if_whole
        )
    except json.JSONDecodeError as error:
        raise InputError(f"it is not valid JSON: {error}") from error
    if isinstance(content, list) and all(isinstance(token, str) for token in content):
        content = _without_duplicates([(token, number) for number, token in enumerate(content)])
    if isinstance(content, list):
        other = next(item for item in content if not isinstance(item, str))
        raise InputError(f"its list holds {other!r:.50}, which is not a string; {_USE_JSON}")
    if not isinstance(content, dict) or not content:
        raise InputError(f"it has no tokens; {_USE_JSON}")
    for token, value in content.items():
        if type(value) is not int or not -(1 << 63) <= value < 1 << 64:
            raise InputError(
                f"the id of {token!r:.50} is {value!r:.50}, not a 64-bit integer; {_USE_JSON}"
            )
    ids = np.array([value % (1 << 64) for value in content.values()], np.uint64).view(np.int64)
    return SourceVocabulary.of(Tokens.of(list(content)), ids, path.name)


def _int_if_whole(digits: str) -> int | float:
    """Read 7.0, as a data frame writes it, as 7. A large float may have been rounded, and stays."""
    value = float(digits)
    return int(value) if value.is_integer() and abs(value) < 1 << 53 else value


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for token, value in pairs:
        if token in found:
            raise InputError(
                f"the token {token!r:.50} is a duplicate, with the ids {found[token]!r:.50} and "
                f"{value!r:.50}"
            )
        found[token] = value
    return found


def _from_lines(text: bytearray, path: Path) -> SourceVocabulary:
    _end_lines_alike(text, path)
    tokens = Tokens.from_lines(text)
    if (number := tokens.first_not_utf8()) is not None:
        raise InputError(f"line {number + 1:,} is {tokens[number]!r:.50}; save the file as UTF-8")
    _check_one_column(tokens, path)
    _warn_of_spaces(tokens, path)
    try:
        vocabulary = SourceVocabulary.of(tokens, np.arange(len(tokens)), path.name)
    except DuplicateToken as twice:
        what = f"the token {twice.token.decode()!r:.50}" if twice.token else "the empty token"
        raise InputError(
            f"{what} is a duplicate, on lines {twice.first + 1:,} and {twice.second + 1:,}"
        ) from None
    (empty,), absent = vocabulary.built.look_up(Tokens.of([""]), 0)
    if not absent:
        log.warning(
            "warning: line %d of %s is empty, so the empty token has id %d. If training skipped "
            "that line, remove it, or every later id is wrong.",
            empty + 1,
            path,
            empty,
        )
    return vocabulary


def _end_lines_alike(text: bytearray, path: Path) -> None:
    """End every line in one newline, in place, and drop the empty lines after the last token."""
    if b"\r" in text:
        text[:] = text.replace(b"\r\n" if b"\n" in text else b"\r", b"\n")
    if (place := text.find(b"\r")) >= 0:
        line = text.count(b"\n", 0, place) + 1
        raise InputError(
            f"line {line:,} has a carriage return, which may or may not end it. Remove that, or "
            f"{_USE_JSON}"
        )
    size = len(text)
    while text.endswith(b"\n"):
        text.pop()
    if not text:
        raise InputError("it has no tokens")
    if size - len(text) > 1:
        log.warning(
            "warning: the empty lines at the end of %s are no tokens. If the empty token has the "
            "last id, %s.",
            path,
            _USE_JSON,
        )
    text.extend(b"\n")


def _check_one_column(tokens: Tokens, path: Path) -> None:
    """Refuse a table of tokens and counts or ids, and warn of what may be one."""
    lines = [tokens[number] for number in range(min(len(tokens), _EXAMINED_LINES))]
    with_tab = [line for line in lines if b"\t" in line]
    if 2 * len(with_tab) > len(lines):
        raise InputError(
            f"its lines have columns, as in {with_tab[0].decode()!r:.50}. Keep only the tokens, in "
            f"the order of their ids, or {_USE_JSON}"
        )
    for pattern, part in _DOUBTFUL_LINES.items():
        if len(lines) > 1 and all(map(pattern.fullmatch, lines[1:])):  # The first may be a header.
            example = lines[1].decode()
            log.warning(
                "warning: a whole line of %s is a token, %s included: %.50r", path, part, example
            )


def _warn_of_spaces(tokens: Tokens, path: Path) -> None:
    first_bytes, last_bytes = tokens.data[tokens.starts[:-1]], tokens.data[tokens.starts[1:] - 2]
    if (padded := _IS_SPACE[first_bytes] | _IS_SPACE[last_bytes]).any():
        number = int(padded.argmax())
        log.warning(
            "warning: spaces are part of a token in %s, as in %.50r on line %d. If training "
            "trimmed them, remove them.",
            path,
            tokens[number].decode(),
            number + 1,
        )
