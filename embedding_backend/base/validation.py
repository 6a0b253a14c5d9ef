"""Checks of settings against their type annotations, with messages that name the setting.

A setting is declared once, as a field of a dataclass. msgspec checks the value against the field's
annotation, and the same annotation gives the message its wording:

    threads: Annotated[int, Meta(ge=1, le=8)]   "threads must be a whole number from 1 to 8, not 0"

An annotation other than a range, a Literal or a bool needs `Meta(description="what it must be")`.
"""

import dataclasses
import difflib
from collections.abc import Callable, Collection
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import msgspec
from msgspec import Meta

from embedding_backend.base.errors import InputError

Record = TypeVar("Record")

Positive = Annotated[int, Meta(ge=1, le=(1 << 31) - 1, description="a whole number above 0")]
Switch = Annotated[bool | Literal[0, 1], Meta(description="true or false")]
Section = Annotated[dict[str, Any], Meta(description="a section of keys")]

# The metadata of a field that has a parser of its own, such as a size or a URL.
PARSED_SEPARATELY = {"parsed_separately": True}

_SHOWN_CHARACTERS = 100  # of a refused value


def checked(value: object, annotation: Any, name: str) -> Any:
    """Return `value` as the annotated type, in which a list may have become a tuple."""
    try:
        return msgspec.convert(value, annotation)
    except msgspec.ValidationError as error:
        shown = repr(value)[:_SHOWN_CHARACTERS]
        raise InputError(f"{name} must be {_requirement(annotation)}, not {shown}") from error


def from_text(text: str, annotation: Any, name: str) -> Any:
    """Return the value of a setting that came as text, from a config or the environment."""
    bare = get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation
    value: object = text
    if bare is int and text.isdecimal():
        value = int(text)
    elif annotation == Switch:
        value = {"true": True, "false": False}.get(text.lower(), text)
    return checked(value, annotation, name)


def check_fields(record: Any, prefix: str = "") -> None:
    """Check every field of a dataclass. `prefix` starts the message, as in "table 'user': "."""
    for field in dataclasses.fields(record):
        if field.metadata != PARSED_SEPARATELY:
            checked(getattr(record, field.name), field.type, prefix + field.name)


def parse_record(
    kind: type[Record], given: object, where: str, required: Collection[str] = ()
) -> Record:
    """Make a dataclass from a section of a file, which `where` names in messages.

    A key may be left out if its field has a default, unless it is in `required`.
    """
    fields = {field.name: field for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    section = parse_section(given, fields, where)
    for name, field in fields.items():
        has_default = field.default is not field.default_factory  # Both are MISSING otherwise.
        if name not in section and (name in required or not has_default):
            raise InputError(f"{where} lacks {name!r}")
    return kind(
        **{
            key: checked(value, fields[key].type, f"{where} {key}")
            for key, value in section.items()
        }
    )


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


def _requirement(annotation: Any) -> str:
    """Say in words what a value of this type must be."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        meta = arguments[1]
        return meta.description or f"a whole number from {meta.ge:,} to {meta.le:,}"
    if origin is Literal and len(arguments) > 3:
        return f"one of {', '.join(arguments)}"
    if origin is Literal:
        return f"{', '.join(arguments[:-1])} or {arguments[-1]}"
    if type(None) in arguments:
        return _requirement(arguments[0])
    return {bool: "true or false", int: "a whole number", str: "text"}[annotation]
