"""The spec file, SPEC.toml, which says what a checkpoint does not record.

A misspelt key is an error, and is never ignored.
"""

import codecs
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta

from embedding_backend.base.errors import InputError
from embedding_backend.base.validation import Section, checked, parse_record, parse_section
from embedding_backend.store.schema import Feature, NumberOrVector, Table
from serving.repository.encodings import HashKind
from serving.repository.layout import Transform

MAX_BYTES = 16 << 20

GraphOutput = Literal["logit", "probability"]

_LARGEST_ID = (1 << 63) - 1
_ABOVE_0 = "a whole number above 0"
_TABLE_KEYS = ("modulo", "default", "padding_id", "dtype")  # fields of `Table`
_SOURCE_KEYS = ("source", "from", "options")
_FeatureSections = Annotated[
    list[Any], Meta(description="[[features]] sections, with double brackets")
]


@dataclass(frozen=True)
class _DenseSection:
    transform: Transform | None = None
    output: GraphOutput | None = None
    columns: Annotated[tuple[str, ...], Meta(description="a list of names")] = ()
    shared: bool = False


@dataclass(frozen=True)
class TableLocation:
    """Where a table's rows are, when not in the command's SOURCE."""

    path: str  # as written in the spec
    kind: str | None = None
    options: dict[str, Any] | None = None


@dataclass(frozen=True)
class InputSettings:
    """An [inputs.NAME] section, which describes an input of a named model."""

    vocabulary: str | None = None  # a path, as written in the spec
    oov: int | None = None
    hash: HashKind | None = None
    buckets: Annotated[int, Meta(ge=1, le=_LARGEST_ID, description=_ABOVE_0)] | None = None
    shared: bool = False


@dataclass(frozen=True)
class Spec:
    """A spec file's contents. The default one says nothing."""

    transform: Transform | None = None
    tables: dict[str, dict[str, Any]] = field(default_factory=dict)  # overrides of Table fields
    features: tuple[Feature, ...] = ()
    output: GraphOutput | None = None  # of a user's own graph
    dense_columns: tuple[str, ...] = ()  # the dense values' names in a log
    sources: dict[str, TableLocation] = field(default_factory=dict)
    path: Path | None = None
    shared_features: tuple[str, ...] = ()
    shared_dense: bool = False
    inputs: dict[str, InputSettings] = field(default_factory=dict)

    @property
    def shared_inputs(self) -> tuple[str, ...]:
        """The inputs of a named model that may be given as one row."""
        return tuple(sorted(name for name, settings in self.inputs.items() if settings.shared))

    @property
    def table_names(self) -> list[str]:
        """Every table that the spec mentions."""
        return list(dict.fromkeys([*(feature.table for feature in self.features), *self.tables]))

    def apply(self, tables: Sequence[Table]) -> list[Table]:
        """Return the source's tables with this spec's settings."""
        names = [table.name for table in tables]
        for name in self.tables:
            if name not in names:
                raise InputError(
                    f"the spec has settings for table {name!r}, but the source's tables are "
                    + ", ".join(names)
                )
        return [replace(table, **self.tables.get(table.name, {})) for table in tables]


def read_spec(path: Path) -> Spec:
    """Read and check a spec file, in UTF-8 or UTF-16."""
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES >> 20} MiB, which is too large for a spec")
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return _parse(tomllib.loads(data.decode("utf-16" if utf16 else "utf-8-sig")), path)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: {error}") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from error
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _parse(content: dict[str, Any], path: Path) -> Spec:
    parse_section(content, ("dense", "tables", "features", "inputs"), "the top level")
    dense = parse_record(_DenseSection, content.get("dense", {}), "[dense]")
    tables, sources = {}, {}
    for name, given in checked(content.get("tables", {}), Section, "[tables]").items():
        section = parse_section(given, (*_TABLE_KEYS, *_SOURCE_KEYS), f"[tables.{name}]")
        tables[name] = _table_settings(section, f"[tables.{name}]")
        if section.keys() & _SOURCE_KEYS:
            sources[name] = _table_source(section, f"[tables.{name}]")
    features, shared_features = [], []
    listed = checked(content.get("features", []), _FeatureSections, "features")
    for number, given in enumerate(listed, 1):
        where = f"[[features]] number {number}"
        section = dict(parse_section(given, [*(f.name for f in fields(Feature)), "shared"], where))
        if "name" not in section:
            raise InputError(f"{where} has no name")
        if checked(section.pop("shared", False), bool, f"{where}: shared"):
            shared_features.append(section["name"])
        features.append(Feature(**{"table": section["name"], **section}))
    inputs = checked(content.get("inputs", {}), Section, "[inputs]")
    return Spec(
        transform=dense.transform,
        tables=tables,
        features=tuple(features),
        output=dense.output,
        dense_columns=dense.columns,
        sources=sources,
        path=path,
        shared_features=tuple(shared_features),
        shared_dense=dense.shared,
        inputs={name: _input_settings(given, f"[inputs.{name}]") for name, given in inputs.items()},
    )


def _input_settings(section: object, where: str) -> InputSettings:
    given = parse_record(InputSettings, section, where)
    if given.vocabulary is not None and given.hash is not None:
        raise InputError(f"{where} has both a vocabulary and a hash; give one of them")
    if given.vocabulary is not None and not given.vocabulary.isprintable():
        raise InputError(f'{where} needs vocabulary = "PATH", with forward slashes')
    if given.buckets is not None and given.hash is None:
        raise InputError(f"{where} has buckets, which are for a hash, but no hash")
    if given.oov is None:
        return given
    if given.vocabulary is None:
        raise InputError(f"{where} has oov, which is for a vocabulary, but no vocabulary")
    if not -(1 << 63) <= given.oov < 1 << 64:
        raise InputError(f"{where}: oov must be a 64-bit integer, not {given.oov}")
    # Ids are held as signed numbers.
    return replace(given, oov=given.oov - (1 << 64)) if given.oov > _LARGEST_ID else given


def _table_settings(section: dict[str, Any], where: str) -> dict[str, Any]:
    """Return the fields of `Table` that a section sets, in the forms that `Table` holds."""
    settings = {key: value for key, value in section.items() if key in _TABLE_KEYS}
    if "default" in settings:
        default = checked(settings["default"], NumberOrVector, f"{where}: default")
        settings["default"] = default if isinstance(default, tuple) else (default,)
    padding = settings.get("padding_id")
    if type(padding) is int and 1 << 63 <= padding < 1 << 64:  # Ids are held as signed numbers.
        settings["padding_id"] = padding - (1 << 64)
    for key, value in settings.items():
        checked(value, Table.__annotations__[key], f"{where}: {key}")
    return settings


def _table_source(section: dict[str, Any], where: str) -> TableLocation:
    path = section.get("source")
    if not isinstance(path, str) or not path.isprintable():
        raise InputError(
            f'{where} needs source = "PATH", with forward slashes; `from` and `options` '
            "describe that source"
        )
    return TableLocation(
        path,
        checked(section.get("from"), str | None, f"{where}: from"),
        checked(section.get("options"), Section | None, f"{where}: options"),
    )
