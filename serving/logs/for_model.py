"""The reader of a log for any model.

The log's header names the model's features, and a cell may hold a bag of ids.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from embedding_backend.base.arrays import Array, Int32s, Int64s
from embedding_backend.base.errors import InputError
from embedding_backend.formats.source import natural_key, short_list
from serving.logs import layout, values
from serving.logs.cells import Cells, contains, mask
from serving.logs.columns import LogColumns
from serving.logs.criteo import Log, read_chunks
from serving.logs.ids import IdFormat, default_format, report_format
from serving.logs.layout import DENSE_COLUMNS, ID_COLUMNS
from serving.logs.lists import NumberLists, holds_lists, ranges
from serving.logs.tabular import TabularFile
from serving.protocol.options import LOG_COLUMNS

log = logging.getLogger(__name__)

CHUNK_ROWS = 4096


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
    With no `id_format`, ids are decimal unless they are plainly hexadecimal.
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
    can_reread = path.is_file() or path.is_dir()  # A pipe cannot be read again.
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
    used = id_format or (IdFormat.HEX if raw_criteo else None)
    used = used or default_format(path, [file.sample(n) for n in positions.features])
    lists = {position: NumberLists(bags=True) for position in positions.features}
    label_reader = values.LabelReader()
    batches = file.batches([*positions.features, *positions.dense], positions.label)
    for number, batch in enumerate(batches):
        if not number:
            report_format(path, used)
        rows = len(batch[positions.features[0]])
        # In Criteo's own form an empty cell is the id 0; otherwise it is an empty bag.
        bags = {n: _bags(batch[n], lists[n], used, raw_criteo) for n in lists}
        # The model refuses a number that is too large, and names its row.
        numbers = [values.numbers(batch[n]) for n in positions.dense]
        matrix = values.side_by_side(numbers, rows, np.float32)
        labels = None if positions.label is None else label_reader.read(batch[positions.label])
        for n, (ids, lengths) in enumerate(_packed([bags[n] for n in positions.features], rows)):
            span = slice(n * CHUNK_ROWS, (n + 1) * CHUNK_ROWS)
            own = None if labels is None else labels[span]
            yield Log(own, matrix[span], ids, lengths, named[0].features)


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

    def lacking(names: list[str]) -> list[str]:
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
        cell
        for _, row in file.head[1:] or file.head
        for position, cell in enumerate(row)
        if cell and (position in wanted if wanted else position >= len(row) - half)
    ]
    return sum(bool(layout.SURELY_AN_ID.fullmatch(cell)) for cell in cells) > len(cells) / 3


def _find_positions(file: TabularFile, columns: LogColumns, dense: int) -> _Positions:
    """Find a model's columns in the header. Dense values with no names are the columns left."""
    header = file.header or []
    features = [_column(feature, header) for feature in columns.features]
    names = [name.strip().lower() for name in columns.dense]
    if len({name.strip().lower() for name in columns.features}) < len(features):
        raise InputError("the model has features whose names differ only in case")
    rest = [name for name in header if name not in (*features, *names)]
    label = next((name for name in layout.LABEL_NAMES if name in rest), None)
    if absent := [name for name in names if name not in header]:
        raise InputError(f"{file.path}: the header lacks {short_list(absent, 30)}")
    if dense and not names:
        names = [name for name in rest if name not in (label, *layout.ROW_NUMBER_NAMES)]
        if label == layout.CLICKS and len(names) == dense - 1:
            names, label = [name for name in rest if name not in layout.ROW_NUMBER_NAMES], None
        if len(names) != dense:
            raise InputError(
                f"{file.path}: the model takes {dense} dense values, and the columns that are "
                f"not features or a label are {short_list(names, 30)}. Keep just those {dense}, "
                "or convert the model with their names as `columns` under [dense] in its spec"
            )
        if len({name.rstrip("0123456789") for name in names}) == 1:
            names.sort(key=natural_key)
    return _Positions(
        features=tuple(map(header.index, features)),
        dense=tuple(map(header.index, names)),
        label=header.index(label) if label else None,
    )


def _bags(
    cells: Cells, lists: NumberLists, id_format: IdFormat, missing_is_zero: bool
) -> tuple[Int64s, Array | None]:
    """Return a column's ids, and the size of each cell's bag unless every size is 1."""
    if not holds_lists(cells) and not (cells.is_text and contains(cells.values, " \t\n|^,[(")):
        ids, missing = values.integers(cells, id_format)
        return (ids, None) if missing is None or missing_is_zero else (ids[~missing], ~missing)
    bags = lists.split(cells)
    ids, missing = values.integers(bags.items, id_format)
    if missing is not None:
        bags.items.refuse(missing, "is not a bag of ids, since one of them is missing")
    if bags.shapes is not None:
        cells.refuse(bags.sizes > 0, "is not a bag of ids, but a list of lists")
    if not missing_is_zero:
        return ids, bags.sizes
    missing = mask((cells.values if holds_lists(cells) else cells.words()).is_null())
    return np.insert(ids, bags.sizes.cumsum()[missing], 0), bags.sizes + missing


def _packed(
    bags: Sequence[tuple[Int64s, Array | None]], rows: int
) -> Iterator[tuple[Int64s, Int32s]]:
    """Yield `ids` and `lengths` for each CHUNK_ROWS rows, since a long bag pads the other rows."""
    if all(sizes is None for _, sizes in bags):
        for start in range(0, rows, CHUNK_ROWS):
            columns = [ids[start : start + CHUNK_ROWS] for ids, _ in bags]
            matrix = values.side_by_side(columns, len(columns[0]), np.int64)
            yield matrix, np.ones(matrix.shape, np.int32)
        return
    all_sizes = np.array([np.ones(rows, bool) if s is None else s for _, s in bags], np.int32)
    taken = [0] * len(bags)
    for start in range(0, rows, CHUNK_ROWS):
        sizes = all_sizes[:, start : start + CHUNK_ROWS]
        matrix = np.zeros((sizes.shape[1], max(1, sizes.sum(axis=0).max())), np.int64)
        free = np.arange(0, matrix.size, matrix.shape[1])  # where each row's next id goes
        for feature, (ids, own) in enumerate(bags):
            counts = sizes[feature]
            places = free if own is None else ranges(free, counts)
            matrix.reshape(-1)[places] = ids[taken[feature] :][: len(places)]
            taken[feature] += len(places)
            free += counts
        yield matrix, np.ascontiguousarray(sizes.T)
