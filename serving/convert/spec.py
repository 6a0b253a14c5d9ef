"""SPEC.toml: what a checkpoint does not record. A misspelt key is an error, never ignored."""

import codecs
import difflib
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from embedding_backend.base.errors import InputError
from embedding_backend.store.schema import Feature, Table
from serving.repository.layout import TRANSFORMS

MAX_BYTES = 16 << 20
OUTPUTS = ("logit", "probability")
_TABLE_KEYS = ("modulo", "default", "padding_id", "dtype")
_SOURCE_KEYS = ("source", "from", "options")


@dataclass(frozen=True)
class TableSource:
    """Where a table's rows are, when not in the command's SOURCE."""

    path: str  # as written in the spec
    kind: str | None = None
    options: dict[str, Any] | None = None


@dataclass(frozen=True)
class Spec:
    transform: str | None = None
    tables: dict[str, dict[str, Any]] = field(default_factory=dict)  # overrides of Table fields
    features: tuple[Feature, ...] = ()
    output: str | None = None  # of a user's own graph
    dense_columns: tuple[str, ...] = ()  # the dense values' names in a log
    sources: dict[str, TableSource] = field(default_factory=dict)
    path: Path | None = None
    shared_features: tuple[str, ...] = ()
    shared_dense: bool = False

    @property
    def table_names(self) -> list[str]:
        """Every table that the spec mentions."""
        return list(dict.fromkeys([*(feature.table for feature in self.features), *self.tables]))

    def apply(self, tables: Sequence[Table]) -> list[Table]:
        """The source's tables with this spec's settings."""
        names = [table.name for table in tables]
        for name in self.tables:
            if name not in names:
                raise InputError(
                    f"the spec has settings for table {name!r}, but the source's tables are "
                    + ", ".join(names)
                )
        return [replace(table, **self.tables.get(table.name, {})) for table in tables]


def read_spec(path: Path) -> Spec:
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
    _section(content, "the top level", ("dense", "tables", "features"))
    dense = _section(
        content.get("dense", {}), "[dense]", ("transform", "output", "columns", "shared")
    )
    if dense.get("transform", "none") not in TRANSFORMS:
        raise InputError(f"transform must be none, log1p or log3p, not {dense['transform']!r}")
    if dense.get("output", "logit") not in OUTPUTS:
        raise InputError(f"[dense] output must be logit or probability, not {dense['output']!r}")
    columns = dense.get("columns", [])
    if not isinstance(columns, list) or not all(isinstance(name, str) for name in columns):
        raise InputError(f"[dense] columns must be a list of names, not {columns!r}")
    tables = _section(content.get("tables", {}), "[tables]", None)
    features = content.get("features", [])
    if not isinstance(features, list):
        raise InputError("each feature is a [[features]] section, with double brackets")
    listed = tuple(_feature(number, settings) for number, settings in enumerate(features, 1))
    return Spec(
        dense.get("transform"),
        {name: _table(name, settings) for name, settings in tables.items()},
        listed,
        dense.get("output"),
        tuple(columns),
        {name: _source(name, t) for name, t in tables.items() if t.keys() & {*_SOURCE_KEYS}},
        path,
        tuple(f.name for f, given in zip(listed, features, strict=True) if _is_shared(given)),
        _is_shared(dense),
    )


def _is_shared(section: dict[str, Any]) -> bool:
    if not isinstance(shared := section.get("shared", False), bool):
        raise InputError(f"shared must be true or false, not {shared!r}")
    return shared


def _table(name: str, settings: object) -> dict[str, Any]:
    section = _section(settings, f"[tables.{name}]", (*_TABLE_KEYS, *_SOURCE_KEYS))
    parsed = {key: value for key, value in section.items() if key in _TABLE_KEYS}
    if not isinstance(parsed.get("dtype", ""), str):
        raise InputError(f"[tables.{name}] dtype must be fp32, fp16 or int8")
    if "default" in parsed:
        default = parsed["default"]
        parsed["default"] = tuple(default) if isinstance(default, list) else (default,)
    padding = parsed.get("padding_id")
    if type(padding) is int and 1 << 63 <= padding < 1 << 64:
        parsed["padding_id"] = padding - (1 << 64)
    return parsed


def _source(name: str, settings: dict[str, Any]) -> TableSource:
    path, kind, options = map(settings.get, _SOURCE_KEYS)
    if not isinstance(path, str) or not path.isprintable() or not isinstance(kind, str | None):
        raise InputError(
            f'[tables.{name}] needs source = "PATH", with forward slashes; `from` and `options` '
            "describe that source"
        )
    if options is not None:
        _section(options, f"[tables.{name}] options", None)
    return TableSource(path, kind, options)


def _feature(number: int, settings: object) -> Feature:
    where = f"[[features]] number {number}"
    parsed = _section(settings, where, ("name", "table", "pooling", "bag", "shared"))
    if "name" not in parsed:
        raise InputError(f"{where} has no name")
    given = {key: value for key, value in parsed.items() if key != "shared"}
    return Feature(**{"table": parsed["name"], **given})


def _section(value: object, where: str, keys: Sequence[str] | None) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{where} must be a section of keys, not {value!r}")
    for key in value:
        if keys is not None and key not in keys:
            close = difflib.get_close_matches(key.lower(), keys, 1)
            hint = f"did you mean {close[0]!r}?" if close else f"it takes {', '.join(keys)}"
            raise InputError(f"{where} has the unknown key {key!r}; {hint}")
    return value
