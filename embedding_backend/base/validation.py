"""Checks of settings against their type annotations, with messages that name the setting.

A setting is declared once, as a field of a dataclass. msgspec checks the value against the field's
annotation, and the same annotation gives the message its wording:

    threads: Annotated[int, Meta(ge=1, le=8)]   "threads must be a whole number from 1 to 8, not 0"

A range of integers, a Literal and a bool are worded for you. Give any other annotation
`Meta(description="what it must be")`, or its message is in msgspec's words.
"""

import contextlib
import dataclasses
import difflib
from collections.abc import Callable, Collection
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import msgspec
from msgspec import Meta

from embedding_backend.base.errors import InputError

Record = TypeVar("Record")

Positive = Annotated[int, Meta(ge=1, le=(1 << 31) - 1, description="a whole number above 0")]
Switch = Annotated[bool | Literal[0, 1] | None, Meta(description="true or false")]
Section = Annotated[dict[str, Any], Meta(description="a section of keys")]

# The metadata of a field that has a parser of its own, such as a size or a URL.
PARSED_SEPARATELY = {"parsed_separately": True}

_SHOWN_CHARACTERS = 100  # of a refused value


def checked(value: object, annotation: Any, name: str) -> Any:
    """Return `value` as the annotated type, in which a list may have become a tuple."""
    try:
        return msgspec.convert(value, annotation)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise _refusal(value, annotation, name, error) from error


def from_text(text: str, annotation: Any, name: str) -> Any:
    """Return the value of a setting that came as text, from a config or the environment."""
    with contextlib.suppress(InputError):
        return checked(text, annotation, name)
    try:
        return msgspec.convert(_number_or_bool(text), annotation)
    except (msgspec.ValidationError, ValueError) as error:
        raise _refusal(text, annotation, name, error) from error


def check_fields(record: Any, prefix: str = "") -> None:
    """Check every field of a dataclass. `prefix` starts the message, as in "table 'user': "."""
    for field in dataclasses.fields(record):
        if field.metadata != PARSED_SEPARATELY:
            checked(getattr(record, field.name), field.type, prefix + field.name)


def parse_record(kind: type[Record], given: object, where: str) -> Record:
    """Make a dataclass from a section of a file, which `where` names in messages."""
    types = {field.name: field.type for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    section = parse_keys(kind, given, where)
    return kind(**{key: checked(section[key], types[key], f"{where}: {key}") for key in section})


def parse_keys(kind: Any, given: object, where: str) -> dict[str, Any]:
    """Check that a section's keys are a dataclass's fields, and include those with no default."""
    fields = dataclasses.fields(kind)
    section = parse_section(given, [field.name for field in fields], where)
    for field in fields:
        has_default = field.default is not field.default_factory  # Both are MISSING otherwise.
        if not has_default and field.name not in section:
            raise InputError(f"{where} lacks {field.name!r}")
    return section


def parse_section(given: object, keys: Collection[str], where: str) -> dict[str, Any]:
    """Return a section of a file as a dict. A misspelt key is an error, and is never ignored."""
    section: dict[str, Any] = checked(given, Section, where)
    for key in section:
        if key not in keys:
            raise InputError(f"{where} has the unknown key {key!r}; {suggestion(key, keys, repr)}")
    return section


def suggestion(key: str, known: Collection[str], show: Callable[[str], str] = str) -> str:
    """Return the end of a message about an unknown key: the nearest known one, or all of them."""
    close = difflib.get_close_matches(key.lower(), known, 1)
    return f"did you mean {show(close[0])}?" if close else f"it takes {', '.join(known)}"


def _number_or_bool(text: str) -> bool | int | float:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    return int(text) if text.removeprefix("-").isdecimal() else float(text)


def _refusal(value: object, annotation: Any, name: str, error: Exception) -> InputError:
    shown = repr(value)[:_SHOWN_CHARACTERS]
    if requirement := _requirement(annotation):
        return InputError(f"{name} must be {requirement}, not {shown}")
    return InputError(f"{name} cannot be {shown}: {error}")


def _requirement(annotation: Any) -> str | None:
    """What a value must be, in words, if the annotation has any."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        kind, meta = arguments
        if meta.description is None and kind is int and None not in (meta.ge, meta.le):
            return f"a whole number from {meta.ge:,} to {meta.le:,}"
        description: str | None = meta.description
        return description
    if origin is Literal and len(arguments) > 3:
        return f"one of {', '.join(arguments)}"
    if origin is Literal:
        return f"{', '.join(arguments[:-1])} or {arguments[-1]}"
    if type(None) in arguments:
        return _requirement(arguments[0])
    return {bool: "true or false", int: "a whole number", str: "text"}.get(annotation)
