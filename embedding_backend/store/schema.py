"""A model's tables and features. Each checks itself when it is made, so kernels can trust it."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from embedding_backend.base.errors import InputError
from embedding_backend.base.validation import check_fields
from embedding_backend.store.codecs import LARGEST, RowType, row_bytes

MAX_WIDTH = 1 << 14
MAX_TABLES = 1 << 14
MAX_BAG = 1 << 20
MAX_HASHED_ROWS = (1 << 32) - 1  # The index holds row numbers as uint32.

Pooling = Literal["sum", "mean"]

_NAME_RULE = "1 to 256 printable characters"
Name = Annotated[str, Meta(min_length=1, max_length=256, description=_NAME_RULE)]
_Finite = Annotated[float, Meta(ge=-LARGEST["fp32"], le=LARGEST["fp32"])]
_DEFAULT_RULE = Meta(description="a finite number or a list of them")
_Vector = Annotated[tuple[_Finite, ...], _DEFAULT_RULE]
NumberOrVector = Annotated[_Finite | tuple[_Finite, ...], _DEFAULT_RULE]  # as users write a default
_Id = Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1, description="a 64-bit integer")]


def _require(condition: bool, subject: str, message: str) -> None:
    if not condition:
        raise InputError(f"{subject}: {message}")


@dataclass(frozen=True)
class Table:
    """An embedding table. A *hashed* one takes any 64-bit id; in a *direct* one it is the row."""

    name: Name
    width: Annotated[int, Meta(ge=1, le=MAX_WIDTH)]
    hashed: bool
    rows: Annotated[int, Meta(ge=0, le=1 << 48, description="a number of rows")] = 0
    dtype: RowType = "fp32"
    modulo: bool = False  # whether ids wrap around the number of rows
    default: _Vector = (0.0,)  # what an unknown id reads: one number for every column, or a vector
    padding_id: _Id | None = None

    def __post_init__(self) -> None:
        subject = f"table {self.name!r}"
        check_fields(self, f"{subject}: ")
        _require(self.name.isprintable(), subject, f"name must be {_NAME_RULE}")
        _require(
            not self.hashed or self.rows <= MAX_HASHED_ROWS,
            subject,
            f"rows must be 0 to {MAX_HASHED_ROWS:,}, not {self.rows!r}",
        )
        _require(
            not (self.modulo and self.hashed),
            subject,
            "modulo is for tables whose id is the row number, and this one is hashed",
        )
        _require(
            len(self.default) in (1, self.width),
            subject,
            f"default has {len(self.default)} values, but the table is {self.width} wide",
        )

    @property
    def row_bytes(self) -> int:
        return row_bytes(self.dtype, self.width)


@dataclass(frozen=True)
class Feature:
    """One input of the model: a bag of ids, looked up in a table and pooled."""

    name: Name
    table: Name
    pooling: Pooling = "sum"
    bag: Annotated[int, Meta(ge=0, le=MAX_BAG)] = 1  # its size when a request has no lengths

    def __post_init__(self) -> None:
        subject = f"feature {self.name!r}"
        check_fields(self, f"{subject}: ")
        _require(self.name.isprintable(), subject, f"name must be {_NAME_RULE}")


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
        """The tables' names, as a message shows them."""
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
