"""What a model's tables and features are. Each checks itself, so kernels can trust it."""

import math
from dataclasses import dataclass

from embedding_backend.base.errors import InputError
from embedding_backend.store.codecs import CODECS, LARGEST, row_bytes

MAX_WIDTH = 1 << 14
MAX_TABLES = 1 << 14
MAX_BAG = 1 << 20
MAX_HASHED_ROWS = (1 << 32) - 1  # the index holds row numbers as uint32


def _require(condition: bool, owner: str, message: str) -> None:
    if not condition:
        raise InputError(f"{owner}: {message}")


def _is_whole(value: object, low: int, high: int) -> bool:
    return type(value) is int and low <= value <= high


def _is_name(value: object) -> bool:
    return isinstance(value, str) and 0 < len(value) <= 256 and value.isprintable()


_NAME_RULE = "a name must be 1 to 256 printable characters"


@dataclass(frozen=True)
class Table:
    """An embedding table: *hashed* takes any 64-bit id; otherwise the id is the row number."""

    name: str
    width: int
    hashed: bool
    rows: int = 0
    dtype: str = "fp32"
    modulo: bool = False
    default: tuple[float, ...] = (0.0,)  # one number for every column, or a whole vector
    padding_id: int | None = None  # as an int64

    def __post_init__(self) -> None:
        owner = f"table {self.name!r}"
        _require(_is_name(self.name), owner, _NAME_RULE)
        _require(
            _is_whole(self.width, 1, MAX_WIDTH),
            owner,
            f"the width must be 1 to {MAX_WIDTH}, not {self.width!r}",
        )
        most = MAX_HASHED_ROWS if self.hashed else 1 << 48
        _require(
            _is_whole(self.rows, 0, most), owner, f"rows must be 0 to {most:,}, not {self.rows!r}"
        )
        _require(
            self.dtype in CODECS, owner, f"dtype must be fp32, fp16 or int8, not {self.dtype!r}"
        )
        _require(
            type(self.modulo) is bool, owner, f"modulo must be true or false, not {self.modulo!r}"
        )
        _require(
            not (self.modulo and self.hashed),
            owner,
            "modulo is for tables whose id is the row number, and this one is hashed",
        )
        _require(
            len(self.default) in (1, self.width),
            owner,
            f"default has {len(self.default)} values, but the table is {self.width} wide",
        )
        _require(
            all(
                type(value) in (int, float) and math.fabs(value) <= LARGEST["fp32"]
                for value in self.default
            ),
            owner,
            "default must be a finite number or a list of them",
        )
        _require(
            self.padding_id is None or _is_whole(self.padding_id, -(1 << 63), (1 << 63) - 1),
            owner,
            f"padding_id must be a 64-bit integer, not {self.padding_id!r}",
        )

    @property
    def row_bytes(self) -> int:
        return row_bytes(self.dtype, self.width)


@dataclass(frozen=True)
class Feature:
    """One input of the model: a bag of ids, looked up in a table and pooled."""

    name: str
    table: str
    pooling: str = "sum"
    bag: int = 1  # ids per row when a request has no lengths

    def __post_init__(self) -> None:
        owner = f"feature {self.name!r}"
        _require(_is_name(self.name), owner, _NAME_RULE)
        _require(_is_name(self.table), owner, f"table must be a table's name, not {self.table!r}")
        _require(
            self.pooling in ("sum", "mean"),
            owner,
            f'pooling must be "sum" or "mean", not {self.pooling!r}',
        )
        _require(
            _is_whole(self.bag, 0, MAX_BAG),
            owner,
            f"bag must be a whole number from 0 to {MAX_BAG:,}, not {self.bag!r}",
        )


@dataclass(frozen=True)
class Schema:
    """A model's tables, and its features in the model's order."""

    tables: tuple[Table, ...]
    features: tuple[Feature, ...]

    def __post_init__(self) -> None:
        for kind, items in (("table", self.tables), ("feature", self.features)):
            if not 0 < len(items) <= MAX_TABLES:
                raise InputError(f"a model needs 1 to {MAX_TABLES:,} {kind}s, not {len(items):,}")
            seen: set[str] = set()
            for item in items:
                _require(item.name not in seen, f"{kind} {item.name!r}", "the name is used twice")
                seen.add(item.name)
        names = {table.name for table in self.tables}
        for feature in self.features:
            _require(
                feature.table in names,
                f"feature {feature.name!r}",
                f"there is no table {feature.table!r}; the tables are {self.listing}",
            )

    @property
    def listing(self) -> str:
        return ", ".join(table.name for table in self.tables)

    @property
    def feature_tables(self) -> list[int]:
        """The number of each feature's table."""
        numbers = {table.name: number for number, table in enumerate(self.tables)}
        return [numbers[feature.table] for feature in self.features]

    @property
    def width(self) -> int:
        """The sum of the features' widths."""
        return sum(self.tables[number].width for number in self.feature_tables)
