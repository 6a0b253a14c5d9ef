"""The reader of a log for a named model: columns by input name, or an .npz file.

Nothing is ever padded, so rows whose sequences differ in length go into different requests. For an
unbatched model, each line is a whole request, and so is an .npz file.
"""

import itertools
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from embedding_backend.base.arrays import Array, Int64s
from embedding_backend.base.errors import InputError
from embedding_backend.formats.source import natural_key, short_list
from serving.logs.archive import array_names, is_archive, read_array
from serving.logs.cells import Cells
from serving.logs.ids import IdFormat, default_format
from serving.logs.layout import LABEL_NAMES, MISSING, ROW_NUMBER_NAMES
from serving.logs.lists import holds_lists
from serving.logs.named_cells import (
    Shape,
    TensorColumns,
    TensorRows,
    distinct_rows,
    find_columns,
    size_of,
)
from serving.logs.rows import warn_once
from serving.logs.tabular import Row, TabularFile, header_names
from serving.logs.values import truths
from serving.protocol.named import NamedSignature, Tensors, rows_of, take_rows
from serving.protocol.signature import ANY_SIZE, NUMPY_TYPES, TEXT

log = logging.getLogger(__name__)

CHUNK_ROWS = 1024


@dataclass(frozen=True)
class LoggedRequest:
    """A request, and the numbers of its rows in the log, from 0."""

    tensors: Tensors
    rows: Int64s | None  # None if it is an .npz file's, for an unbatched model


@dataclass(frozen=True)
class NamedChunk:
    """Some consecutive rows of a log, as requests."""

    requests: list[LoggedRequest]
    labels: Array | None  # in the log's order; None unless each is 0 or 1


def read_named(
    path: Path, signature: NamedSignature, id_format: IdFormat | None = None, rows: int = CHUNK_ROWS
) -> Iterator[NamedChunk]:
    """Yield a log's chunks, of up to so many rows."""
    if not is_archive(path):
        return _read_columns(path, signature, id_format, rows)
    if id_format is not None:
        raise InputError(f"--ids says how text writes its ids, but {path} holds arrays")
    return _read_arrays(path, signature, rows)


def _read_arrays(path: Path, signature: NamedSignature, rows: int) -> Iterator[NamedChunk]:
    names, inputs = array_names(path), [tensor.name for tensor in signature.inputs]
    if absent := [name for name in inputs if name not in names]:
        raise InputError(
            f"{path} has no array for the input {short_list(absent, 30)}; "
            f"it has {short_list(names, 30) or 'none'}"
        )
    arrays = {t.name: signature.from_wire(t, read_array(path, t.name)) for t in signature.inputs}
    label = next((name for name in LABEL_NAMES if name in names and name not in inputs), None)
    labels = read_array(path, label).reshape(-1) if label else None
    if labels is not None and not (labels.dtype.kind in "biuf" and np.isin(labels, (0, 1)).all()):
        labels = None
    try:
        batches = _fixed_batches(arrays, signature)
        requests = [signature.repeated(signature.check(part)) for part in batches]
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    if not signature.batched:
        yield NamedChunk([LoggedRequest(request, None) for request in requests], labels)
        return
    (tensors,) = requests
    numbers = np.arange(rows_of(tensors))
    for start in numbers[::rows]:
        span = slice(start, start + rows)
        own = labels[span] if labels is not None and len(labels) == len(numbers) else None
        yield NamedChunk([LoggedRequest(take_rows(tensors, span), numbers[span])], own)


def _fixed_batches(arrays: Tensors, signature: NamedSignature) -> list[Tensors]:
    """Split the arrays if the graph's batch size is fixed, and they hold several whole batches."""
    sizes = {tensor.shape[:1] for tensor in signature.inputs}
    given = {array.shape[:1] for array in arrays.values()}
    if len(sizes) == len(given) == 1 and all(sizes | given):
        (size,), (total,) = sizes.pop(), given.pop()
        if 0 < size < total and total % size == 0:
            return [take_rows(arrays, slice(n, n + size)) for n in range(0, total, size)]
    return [arrays]


def _read_columns(
    path: Path, signature: NamedSignature, id_format: IdFormat | None, rows: int
) -> Iterator[NamedChunk]:
    shapes = {tensor.name: tensor.shape[signature.batched :] for tensor in signature.inputs}
    taken = {name.strip().lower() for name in shapes}
    if len(taken) < len(shapes):
        raise InputError("the model has inputs whose names differ only in case; use an .npz file")

    def is_header(names: list[str]) -> bool:
        # Most lines are ruled out at once, since only one input may have no column of its name.
        lacking = (n for n, s in shapes.items() if not find_columns(n, size_of(s), names, taken))
        if len(names) < len(shapes) or len(list(itertools.islice(lacking, 2))) > 1:
            return False
        return all(_positions(shapes, names).values()) and (
            any(_named_positions(shapes, names).values()) or not _are_values(names, id_format)
        )

    file = TabularFile(path, is_header)
    if (header := file.header) is None:
        raise _no_header(file, shapes)
    positions, by_name = _positions(shapes, header), _named_positions(shapes, header)
    for name, named in by_name.items():
        if not named:
            listing = ", ".join(header[position] for position in positions[name])
            log.info("No column is named %s; reading it from %s, in that order.", name, listing)
    if [t.datatype for t in signature.inputs] == [TEXT] and not any(by_name.values()):
        log.warning(
            "warning: in %s, the line with %s is taken for the header; if it is a row, add one",
            path,
            short_list(header),
        )
    integers = [t.name for t in signature.inputs if NUMPY_TYPES[t.datatype].kind in "iu"]
    samples = (file.sample(position) for name in integers for position in positions[name])
    used = id_format or default_format(path, list(samples))
    if used == IdFormat.HEX:
        if not integers:
            raise InputError("--ids hex is for integer inputs, and this model has none")
        log.info("Reading %s as hexadecimal (--ids hex).", short_list(integers, 30))
    readers = {
        t.name: TensorColumns(positions[t.name], t.datatype, shapes[t.name], used)
        for t in signature.inputs
    }
    read = {position for found in positions.values() for position in found}
    unread = {name: position for position, name in enumerate(header) if position not in read}
    label = next((unread[name] for name in LABEL_NAMES if name in unread), None)
    text = [n for t in signature.inputs if t.datatype == TEXT for n in positions[t.name]]
    first, warn = 0, warn_once()
    for batch in file.batches(read, label, text=text):
        tensors = {name: reader.read(batch) for name, reader in readers.items()}
        labels = None if label is None else _labels(batch[label], warn)
        numbers = np.arange(len(batch[min(read)]))
        for start in range(0, len(numbers), rows):
            span = slice(start, start + rows)
            requests = _requests(tensors, numbers[span], first, batched=signature.batched)
            yield NamedChunk(requests, None if labels is None else labels[span])
        first += len(numbers)


def _named_positions(shapes: dict[str, Shape], header: Sequence[str]) -> dict[str, list[int]]:
    taken = {name.strip().lower() for name in shapes}
    return {name: find_columns(name, size_of(s), header, taken) for name, s in shapes.items()}


def _positions(shapes: dict[str, Shape], header: Sequence[str]) -> dict[str, list[int]]:
    """Find each input's columns. One matrix with none takes those left, if they are as many."""
    positions = _named_positions(shapes, header)
    lacking = [name for name, found in positions.items() if not found]
    used = {position for found in positions.values() for position in found}
    rest = [
        position
        for position, name in enumerate(header)
        if position not in used and name not in (*LABEL_NAMES, *ROW_NUMBER_NAMES)
    ]
    are_names = all(header[position][0].isalpha() for position in rest)
    if are_names and len(lacking) == 1 and size_of(shapes[lacking[0]]) == len(rest) > 1:
        stems = {header[position].rstrip("0123456789_. []") for position in rest}
        if len(stems) == 1:
            rest.sort(key=lambda position: natural_key(header[position]))
        # With only some of its numbered columns, the others would be filled by unrelated ones.
        if len(stems) == 1 or lacking[0].strip().lower() not in stems:
            positions[lacking[0]] = rest
    return positions


def _are_values(names: Sequence[str], id_format: IdFormat | None) -> bool:
    """Tell a row from a header, though its values start with letters. C1, C2, ... are names."""
    if id_format == IdFormat.HEX and all(re.fullmatch("[0-9a-f]+", name) for name in names):
        return not find_columns(names[0].rstrip("0123456789"), len(names), names, ())
    return all(name in (*MISSING, "true", "false", "0", "1", "0.0", "1.0") for name in names)


def _no_header(file: TabularFile, shapes: dict[str, Shape]) -> InputError:
    """Make the error for a log with no header, which cites the line that comes closest."""
    if not any(any(cells) for _, cells in file.head):
        return InputError(f"{file.path} has no rows")

    def lacking(row: Row) -> list[str]:
        positions = _named_positions(shapes, header_names(row[1]))
        return [name for name, found in positions.items() if not found]

    row = min(file.head, key=lambda row: len(lacking(row)))
    hint = ""
    if wide := [name for name in lacking(row) if size_of(shapes[name]) != 1]:
        name = wide[0]
        count = "" if ANY_SIZE in shapes[name] else f"{size_of(shapes[name])} "
        hint = f". {name} is one column of lists, or {count}columns {name}_0, {name}_1, ..."
    return InputError(
        f"{file.path}, line {row[0]}: expected a header that names the model's inputs, "
        f"but it lacks {short_list(lacking(row), 30)}{hint}"
    )


def _requests(
    tensors: dict[str, TensorRows], rows: Int64s, first: int, *, batched: bool
) -> list[LoggedRequest]:
    """Make one request for each set of shapes in some rows or, if unbatched, for each row."""
    groups = [rows]
    if not batched:
        groups = list(rows[:, None])
    elif varying := [t.kinds[rows] for t in tensors.values() if len(t.shapes) > 1]:
        kinds = distinct_rows(varying)
        groups = np.split(rows[np.argsort(kinds, kind="stable")], np.bincount(kinds).cumsum()[:-1])
        groups.sort(key=lambda group: int(group[0]))
    requests = []
    for group in groups:
        span = slice(int(group[0]), int(group[-1]) + 1)
        taken = span if span.stop - span.start == len(group) else group  # A slice copies nothing.
        arrays = {name: tensor.take(taken) for name, tensor in tensors.items()}
        if not batched:
            arrays = {name: array[0, ...] for name, array in arrays.items()}
        requests.append(LoggedRequest(arrays, first + group))
    return requests


def _labels(cells: Cells, warn: Callable[..., None]) -> Array | None:
    """Read labels of 0 or 1. A named model may have been trained on others, which go unused."""
    if holds_lists(cells):
        return None
    labels = truths(cells)
    if (bad := np.isnan(labels)).any():
        warn("%s is not 0 or 1, so the log's labels go unused", cells.cite(int(bad.argmax())))
        return None
    return labels.astype(bool)
