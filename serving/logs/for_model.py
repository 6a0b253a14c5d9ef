"""The reader of a log for any model.

The log's header names the model's features, and a cell may hold a bag of ids.
"""

import itertools
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from embedding_backend.base.errors import InputError
from embedding_backend.formats.source import natural_key, short_list
from serving.logs import layout
from serving.logs.columns import LogColumns
from serving.logs.criteo import Log, read_chunks
from serving.logs.empty_rows import data_rows
from serving.logs.ids import IdFormat, parse_id, report_format, warn_if_doubtful
from serving.logs.layout import DENSE_COLUMNS, ID_COLUMNS
from serving.logs.tabular import Row, TabularFile
from serving.protocol.options import LOG_COLUMNS

log = logging.getLogger(__name__)

CHUNK_ROWS = 4096
_BRACKETED = re.compile(r"\([0-9]+\)")
_LABELS = {"true": 1.0, "false": 0.0}


@dataclass(frozen=True)
class _Positions:
    """The positions in a log's header of a model's inputs, and of the label."""

    features: tuple[int, ...]
    dense: tuple[int, ...]
    label: int | None


def read_for_model(
    path: Path, candidates: Sequence[LogColumns], dense: int, id_format: IdFormat | None = None
) -> Iterator[Log]:
    """Yield a log's chunks, for a model that takes `dense` dense values.

    `candidates` are the column names of the model's versions. With none, the log is Criteo's.
    With no `id_format`, ids are decimal unless they are plainly Criteo's raw ones.
    """
    if not candidates:
        yield from read_chunks(path, id_format)
        return
    file = TabularFile(
        path, lambda names: any(_are_named(columns, names) for columns in candidates)
    )
    named = [columns for columns in candidates if _are_named(columns, file.header or [])]
    criteo_shaped = dense == len(DENSE_COLUMNS) and len(candidates[0].features) == len(ID_COLUMNS)
    may_be_criteo = criteo_shaped or any({*columns.features} <= {*ID_COLUMNS} for columns in named)
    if id_format is None:
        raw_criteo = may_be_criteo and _has_hexadecimal_ids(file, named)
    else:
        raw_criteo = may_be_criteo and id_format == IdFormat.HEX
    only_criteo_names = all(columns.are_criteo and not columns.dense for columns in named)
    can_reread = path.is_file()  # A pipe cannot be read again.
    if raw_criteo and criteo_shaped and only_criteo_names and can_reread:
        yield from read_chunks(path, id_format)
        return
    if not named:
        raise _no_header(file, candidates)
    distinct = {_find_positions(file, columns, dense) for columns in named}
    if len(distinct) > 1:
        raise InputError(
            f"the model's versions read the columns of {path} in different orders; remove the "
            f"{LOG_COLUMNS}* lines of the versions that are not served from its config.pbtxt"
        )
    positions = distinct.pop()
    header = file.header or []
    if dense and not named[0].dense:
        names = ", ".join(header[position] for position in positions.dense)
        log.info("The dense values have no names in the model; reading them from %s.", names)
    rows = data_rows(file, {*positions.features, *positions.dense})
    if not (block := list(itertools.islice(rows, CHUNK_ROWS))):
        raise InputError(f"{path} has no rows")
    used = id_format or (IdFormat.HEX if raw_criteo else IdFormat.DECIMAL)
    report_format(path, used)
    if id_format is None and not raw_criteo:
        cells = (file.cells_of(row)[n] for row in block for n in positions.features)
        warn_if_doubtful(path, used, (token for cell in cells for token in _tokens(cell)))
    # In Criteo's own form an empty cell is the id 0; otherwise it is an empty bag.
    empty_bag = [0] if raw_criteo else []
    while block:
        chunk = _parse(file, positions, block, used, empty_bag)
        yield replace(chunk, features=named[0].features)
        block = list(itertools.islice(rows, CHUNK_ROWS))


def _column(feature: str, names: Sequence[str]) -> str:
    """Return the name of the column that a feature reads.

    `item@bias` reads the column `item`, since one column can feed several tables.
    """
    name = feature.strip().lower()
    return name if name in names else name.partition("@")[0]


def _are_named(columns: LogColumns, names: Sequence[str]) -> bool:
    """Tell whether a header's names include a column for every feature."""
    return bool(names) and all(_column(feature, names) in names for feature in columns.features)


def _no_header(file: TabularFile, candidates: Sequence[LogColumns]) -> InputError:
    """Make the error for a log with no header, which cites the line that comes closest."""
    if not any(any(cells) for _, cells in file.head):
        return InputError(f"{file.path} has no rows")
    features = candidates[0].features

    def lacking(cells: list[str]) -> list[str]:
        names = [cell.lower() for cell in cells]
        return [feature for feature in features if _column(feature, names) not in names]

    number, cells = min(file.head, key=lambda row: len(lacking(row[1])))
    return InputError(
        f"{file.path}, line {number}: expected a header that names the model's features, "
        f"but it lacks {short_list(lacking(cells), 30)}"
    )


def _has_hexadecimal_ids(file: TabularFile, named: Sequence[LogColumns]) -> bool:
    """Tell whether ids are Criteo's hexadecimal ones, rather than decimal codes made from them."""
    header = file.header or []
    half = len(ID_COLUMNS) // 2  # With no header, a row's last cells are taken for ids.
    wanted = {header.index(_column(name, header)) for c in named for name in c.features}
    cells = [
        cell.lower()
        for _, row in file.head[1:] or file.head
        for position, cell in enumerate(row)
        if cell and (position in wanted if wanted else position >= len(row) - half)
    ]
    return sum(bool(layout.SURELY_AN_ID.fullmatch(cell)) for cell in cells) > len(cells) / 3


def _find_positions(file: TabularFile, columns: LogColumns, dense: int) -> _Positions:
    """Find a model's columns in the header. Dense values with no names are the columns left."""
    header = file.header or []
    features = [_column(feature, header) for feature in columns.features]
    values = [name.strip().lower() for name in columns.dense]
    if len({name.strip().lower() for name in columns.features}) < len(features):
        raise InputError("the model has features whose names differ only in case")
    rest = [name for name in header if name not in (*features, *values)]
    label = next((name for name in layout.LABEL_NAMES if name in rest), None)
    if absent := [name for name in values if name not in header]:
        raise InputError(f"{file.path}: the header lacks {short_list(absent, 30)}")
    if dense and not values:
        values = [name for name in rest if name not in (label, *layout.ROW_NUMBER_NAMES)]
        if len(values) != dense:
            raise InputError(
                f"{file.path}: the model takes {dense} dense values, and the columns that are "
                f"not features or a label are {short_list(values, 30)}. Keep just those {dense}, "
                "or convert the model with their names as `columns` under [dense] in its spec"
            )
        if len({name.rstrip("0123456789") for name in values}) == 1:
            values.sort(key=natural_key)
    for name in (*features, *values, label):
        if name and header.count(name) > 1:
            raise InputError(f"{file.path}: the header names {name} more than once")
    return _Positions(
        features=tuple(map(header.index, features)),
        dense=tuple(map(header.index, values)),
        label=header.index(label) if label else None,
    )


def _parse(
    file: TabularFile,
    positions: _Positions,
    rows: Sequence[Row],
    id_format: IdFormat,
    empty_bag: list[int],
) -> Log:
    labels, dense, lengths, ids = [], [], [], []
    bracketed = []
    for row in rows:
        cells = file.cells_of(row)
        position = 0  # of the cell being parsed, for the error
        try:
            for position in positions.features:
                cell = cells[position].lower()
                bag = empty_bag if cell in layout.MISSING else _bag(cell, id_format)
                if _BRACKETED.fullmatch(cell):
                    bracketed.append((row[0], cell))
                lengths.append(len(bag))
                ids += bag
            for position in positions.dense:
                dense.append(file.number(cells[position]))
            if positions.label is not None:
                position = positions.label
                cell = cells[position].lower()
                labels.append(_LABELS[cell] if cell in _LABELS else file.number(cell))
                if labels[-1] not in (0, 1):
                    raise ValueError("is not 0 or 1")
        except ValueError as error:
            name = (file.header or [])[position]
            raise file.refusal(row[0], name, cells[position], error) from error
    if bracketed:
        log.warning(
            "warning: %s, line %d: %s is read as a bag of one id; if it is a spreadsheet's "
            "negative number, write it with a minus sign",
            file.path,
            *bracketed[0],
        )
    sizes = np.array(lengths, np.int32).reshape(len(rows), -1)
    totals = sizes.sum(axis=1)
    padded = np.zeros((len(rows), max(1, totals.max())), np.int64)
    padded[np.arange(padded.shape[1]) < totals[:, None]] = np.array(ids, np.uint64).view(np.int64)
    with np.errstate(over="ignore"):  # the model refuses an infinity, and names its row
        values = np.array(dense, np.float32).reshape(len(rows), len(positions.dense))
    return Log(np.array(labels, np.float32) if labels else None, values, padded, sizes)


def _bag(cell: str, id_format: IdFormat) -> list[int]:
    """Parse a lower-case cell into unsigned ids."""
    try:
        return [parse_id(token, id_format) for token in _tokens(cell)]
    except ValueError as error:
        if re.search(r"[,;^:/]", cell):
            raise ValueError(f"{error}; a bag's ids are separated by spaces or |") from error
        raise


def _tokens(cell: str) -> list[str]:
    """Split a cell into the text of each of its ids."""
    if cell[:1] + cell[-1:] in ("[]", "()"):
        cell = cell[1:-1].replace(",", " ")
    return [token for token in re.split(r"[ |]", cell) if token]
