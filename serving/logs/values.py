"""Cells as NumPy arrays of numbers, ids, labels or strings.

Plain text takes one Arrow cast. Only a column that fails it is tidied and checked cell by cell,
which Arrow does too. No id passes through a float.
"""

import binascii
import contextlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike

from embedding_backend.base.arrays import Array, Floats
from serving.logs.cells import Cells, contains, joined, mask, matches, offsets
from serving.logs.ids import ID_PATTERNS, IdFormat, not_an_id
from serving.logs.layout import CLICKS

log = logging.getLogger(__name__)

_NUMBER = r"[-+]?(\d+[.,]?\d*|\.\d+)(e[-+]?\d+)?"
_INFINITY = r"[-+]?inf(inity)?"
_INEXACT = "was saved as a floating-point number, which loses an id's last digits"
_TILE_ROWS = 4096  # of a matrix, which stay in the processor's cache while its columns are filled
_TRIAL = 16  # A cast goes on, slowly, after a failure. So it is first tried on a few values.


def is_numeric(cells: Cells) -> bool:
    return bool(pa.types.is_integer(cells.values.type) or pa.types.is_floating(cells.values.type))


def side_by_side(columns: Sequence[Array], rows: int, dtype: DTypeLike) -> Array:
    """Make a matrix [rows, columns]. A number that is too large for it becomes an infinity."""
    matrix = np.empty((rows, len(columns)), dtype)
    with np.errstate(over="ignore"):
        for start in range(0, rows, _TILE_ROWS):
            span = slice(start, start + _TILE_ROWS)
            for place, column in enumerate(columns):
                matrix[span, place] = column[span]
    return matrix


def numbers(cells: Cells, *, infinite: bool = False, grouping_delimiters: str = ";") -> Array:
    """Read numbers, with NaN for a missing one, and 1 for true. `infinite` allows infinities.

    1,234 is always ambiguous. So is 1.234 in a file with one of `grouping_delimiters`: the locales
    that use semicolons write a decimal comma, and put points between thousands.
    """
    values: Array
    if is_numeric(cells):
        values = cells.values.to_numpy(zero_copy_only=False)
        if values.dtype.kind == "f" and not infinite:
            cells.refuse(np.isinf(values), "is not a plain number")
        return values
    points = cells.delimiter is not None and cells.delimiter in grouping_delimiters
    if cells.is_text and not (points and contains(cells.values, ".")):
        with contextlib.suppress(pa.ArrowInvalid):
            values = _cast(cells.values, pa.float64()).to_numpy(zero_copy_only=False)
            if np.isfinite(values).sum() == len(values) - cells.values.null_count:
                return values
    text = cells.words()
    if contains(text, "tf"):  # pandas makes one-hot columns of booleans.
        text = pc.replace_substring_regex(text, "^true$", "1")
        text = pc.replace_substring_regex(text, "^false$", "0")
    valid = matches(text, f"{_NUMBER}|{_INFINITY}" if infinite else _NUMBER)
    cells.refuse(mask(text.is_valid()) & ~valid, "is not a plain number")
    grouped = matches(text, rf"[-+]?[1-9]\d{{0,2}}[,{'.' * points}]\d{{3}}")
    cells.refuse(grouped, "may be a fraction or thousands; write it without separators")
    return np.asarray(pc.replace_substring(text, ",", ".").cast(pa.float64()).to_numpy(False))


def truths(cells: Cells) -> Floats:
    """Read 0 or false, and 1 or true. Anything else is NaN."""
    values = None
    if is_numeric(cells) or cells.is_text or pa.types.is_boolean(cells.values.type):
        with contextlib.suppress(pa.ArrowInvalid):
            values = _cast(cells.values, pa.float64()).to_numpy(zero_copy_only=False)
    if values is None:
        text = pc.replace_substring(cells.words(), ",", ".")
        values = pc.if_else(matches(text, _NUMBER), text, None).cast(pa.float64()).to_numpy(False)
        values = np.select([matches(text, "true"), matches(text, "false")], [1, 0], values)
    return np.where((values == 0) | (values == 1), values, np.nan).astype(np.float32)


class LabelReader:
    """The reader of one log's labels, which must be 0 or 1.

    A column named `clk` may instead count clicks. From then on, the log has no labels.
    """

    def __init__(self) -> None:
        self._are_counts = False

    def read(self, cells: Cells) -> Floats | None:
        if self._are_counts:
            return None
        labels = truths(cells)
        if (bad := np.isnan(labels)).any() and cells.name == CLICKS:
            self._are_counts = True
            log.warning(
                "warning: %s is not 0 or 1, so it is no label", cells.cite(int(bad.argmax()))
            )
            return None
        cells.refuse(bad, "is not 0 or 1")
        return labels


def strings(cells: Cells, warn: Callable[..., None]) -> Array:
    """Read text exactly as it is written, as an array of `str`. A missing value is empty."""
    kind = cells.values.type
    if pa.types.is_floating(kind) or pa.types.is_boolean(kind) or pa.types.is_timestamp(kind):
        cause = "is not text, and may have been spelt in several ways; save the column as strings"
        cells.refuse(mask(cells.values.is_valid()), cause)
    encoded = cells.text().dictionary_encode()  # Equal strings share one Python object.
    distinct, places = encoded.dictionary, encoded.indices.to_numpy()
    if cells.delimiter is not None and contains(distinct, " \ufffd"):
        replaced = mask(pc.match_substring(distinct, "\ufffd"))
        cells.refuse(replaced[places], "is not UTF-8 text; save the file as UTF-8")
        if (padded := mask(pc.not_equal(distinct, pc.ascii_trim(distinct, " ")))).any():
            form = "%s and any others like it keep the spaces around their text"
            warn(form, cells.cite(int(padded[places].argmax())))
    return np.asarray(distinct.to_numpy(zero_copy_only=False).take(places))


def integers(
    cells: Cells, id_format: IdFormat, dtype: DTypeLike = np.int64, *, strict: bool = False
) -> tuple[Array, Array | None]:
    """Read integers, with 0 for a missing one, and mark the missing ones if there are any.

    In int64, an unsigned id keeps its bit pattern. `strict` allows only digits for a hexadecimal
    id, since 0x7 and 7.0 suggest that the format is not what it was assumed to be.
    """
    if pa.types.is_floating(cells.values.type):
        cells = replace(cells, values=_whole_numbers(cells))
    if id_format == IdFormat.HEX and is_numeric(cells):  # It has the digits that it would in text.
        cells = replace(cells, values=cells.values.cast(pa.string()))
    given, values = cells.values, _plain_integers(cells, id_format)
    if values is None:
        given = cells.words()
        values, negative = _any_integers(cells, given, id_format, strict)
    elif dtype != np.int64:
        negative = values < 0
    if dtype != np.int64:
        limits = np.iinfo(np.dtype(dtype).name)
        below, above = values.astype(np.int64) < limits.min, values.astype(np.uint64) > limits.max
        cells.refuse(
            np.where(negative, below, above), f"does not fit in {limits.dtype.name.upper()}"
        )
    missing = mask(given.is_null()) if given.null_count else None
    same_bits = values.dtype == np.uint64 and dtype == np.int64
    return values.view(np.int64) if same_bits else values.astype(dtype, copy=False), missing


def _cast(values: pa.Array, kind: pa.DataType) -> pa.Array:
    values[:_TRIAL].cast(kind)
    return values.cast(kind)


def _whole_numbers(cells: Cells) -> pa.Array:
    """Convert floats to integers, since pandas widens a column of those that has gaps."""
    values = cells.values.to_numpy(zero_copy_only=False)
    missing = np.isnan(values)
    values = np.where(missing, 0, values)
    cells.refuse(values != np.rint(values), "is not an id, since it has a fraction")
    cells.refuse(np.abs(values) >= 2.0 ** (np.finfo(values.dtype).nmant + 1), _INEXACT)
    return pa.array(values.astype(np.int64), mask=missing)


def _plain_integers(cells: Cells, id_format: IdFormat) -> Array | None:
    """Read integers, or text that has nothing but their digits. Returns None for anything else."""
    values = cells.values
    if cells.is_text:
        lengths = np.diff(offsets(values))
        if np.count_nonzero(lengths) < len(values) - values.null_count:
            return None
        try:
            if id_format == IdFormat.HEX:
                return _hexadecimal(values, lengths)
            signed = contains(values, "-") and not contains(values, "xX")
            values = _cast(values, pa.int64() if signed else pa.uint64())
        except ValueError:
            return None
    elif not is_numeric(cells):
        return None
    return np.asarray((values.fill_null(0) if values.null_count else values).to_numpy())


def _hexadecimal(text: pa.Array, lengths: Array) -> Array:
    """Read up to 16 hexadecimal digits each, where none is 0. Anything else is a ValueError."""
    if (longest := lengths.max(initial=0)) > 16:
        raise ValueError("too many digits")
    digits = 8 if longest <= 8 else 16
    filled = lengths > 0
    if lengths.sum() != digits * np.count_nonzero(filled):
        text = pc.ascii_lpad(text.filter(filled), digits, "0")
    parsed = np.frombuffer(binascii.unhexlify(joined(text)), f">u{digits // 2}").astype(np.uint64)
    if len(parsed) == len(lengths):
        return parsed
    values = np.zeros(len(lengths), np.uint64)
    values[filled] = parsed
    return values


def _any_integers(
    cells: Cells, words: pa.Array, id_format: IdFormat, strict: bool
) -> tuple[Array, Array]:
    """Read ids in any form that `ID_PATTERNS` allows, as bit patterns, and mark the negative."""
    text = words.fill_null("0")
    valid = matches(text, "[0-9a-f]{1,16}" if strict else ID_PATTERNS[id_format])
    cells.refuse(~valid, lambda place: not_an_id(text[place].as_py(), id_format))
    negative = mask(pc.starts_with(text, "-"))
    digits = pc.ascii_ltrim(text, "+-")
    rounded = matches(text, ".*[.,].*") if contains(text, ".,") else np.zeros(len(text), bool)
    if rounded.any():
        digits = pc.if_else(rounded, pc.ascii_rtrim(pc.ascii_rtrim(digits, "0"), ".,"), digits)
    if id_format == IdFormat.HEX:
        digits = pc.ascii_ltrim(digits, "0x")
        return _hexadecimal(digits, np.diff(offsets(digits))), negative
    largest = str((1 << 64) - 1)
    too_large = (np.diff(offsets(digits)) == len(largest)) & mask(pc.greater(digits, largest))
    cells.refuse(too_large, "does not fit in 64 bits")
    values = digits.cast(pa.uint64()).to_numpy()
    cells.refuse(rounded & (values >= np.uint64(1 << 53)), _INEXACT)
    cells.refuse(negative & (values > np.uint64(1 << 63)), "does not fit in 64 bits")
    return np.where(negative, -values, values), negative
