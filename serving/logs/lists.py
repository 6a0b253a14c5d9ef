"""Cells that hold lists: Parquet's own, those that JSON or Python print, or joined values."""

import ast
import json
import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedding_backend.base.arrays import Array, Int64s
from serving.logs.cells import Cells, contains, mask, matches, offsets, spaced, split_at
from serving.logs.parquet import plain
from serving.logs.rows import warn_once

_SPACES = " \t\n\r"
_HINT = "put a list in [brackets], or separate it by spaces or |"
_NUMPY_SCALAR = r"np\.\w+\(([^()]*)\)"  # as NumPy 2 prints the items of a list
_NUMBER = r"[^\s,\[\]()]+"
_QUOTED = r"""(?s)b?'(?:[^'\\]|\\.)*'|b?"(?:[^"\\]|\\.)*\""""
_THOUSANDS = r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?"
_DECIMAL_COMMA = r"[-+]?\d+,\d+(e[-+]?\d+)?"
_WHOLE_WITH_COMMA = r"[-+]?\d+,00?"  # 7.0, where the comma is decimal


@dataclass(frozen=True)
class Lists:
    """The items of a column's cells, in order, and how many each cell has."""

    items: Cells
    sizes: Int64s  # [rows]
    shapes: Int64s | None = None  # [rows, depth] if any list is nested; -1 pads a shallower one


def ranges(starts: Array, sizes: Array) -> Int64s:
    """Return `sizes[n]` consecutive numbers from each `starts[n]`, joined."""
    ends = sizes.cumsum()
    return np.asarray(np.repeat(starts - ends + sizes, sizes) + np.arange(sizes.sum()))


def holds_lists(cells: Cells) -> bool:
    return hasattr(cells.values.type, "value_field")


def parquet_lists(cells: Cells) -> Lists:
    """Flatten a Parquet column of lists, in which a null is an empty list."""
    sizes = pc.list_value_length(cells.values).fill_null(0).to_numpy().astype(np.int64)
    shapes, items = [sizes], cells.parts(plain(cells.values.flatten()), sizes)
    while holds_lists(items):
        lengths = pc.list_value_length(items.values).fill_null(0).to_numpy()
        rows = np.repeat(np.arange(len(cells)), sizes)
        axis = np.full(len(cells), -1, np.int64)  # An empty list shows no inner length.
        axis[rows] = lengths
        items.refuse(axis[rows] != lengths, "is not a list of lists of one length")
        shapes.append(axis)
        sizes = sizes * axis
        items = cells.parts(plain(items.values.flatten()), sizes)
    return Lists(items, sizes, np.stack(shapes, axis=1) if len(shapes) > 1 else None)


class NumberLists:
    """The splitter of one column's lists of numbers, which hold `size` each if that is fixed.

    A comma may be decimal or mark thousands, so commas join a list only in a column where some
    cell cannot be one number. A packed model's `bags` also keep the freedoms that they have always
    had: 7,0 is one id, (7) is a list, and separators may be doubled.
    """

    def __init__(
        self, size: int | None = None, *, floats: bool = False, bags: bool = False
    ) -> None:
        self._size, self._bags = size, bags
        self._one_number = f"{_THOUSANDS}|{_DECIMAL_COMMA if floats else _WHOLE_WITH_COMMA}"
        if size is not None and (size > 2 or not floats):
            self._one_number = r"[-+]?[1-9]\d{0,2},\d{3}"
        self._commas_join: bool | None = None
        self._warn = warn_once()

    def split(self, cells: Cells) -> Lists:
        if holds_lists(cells):
            return parquet_lists(cells)
        if not cells.is_text:  # A Parquet column of numbers has one in each cell, or none.
            filled = mask(pc.invert(cells.values.is_null(nan_is_null=True)))
            return Lists(cells.only(filled), filled.astype(np.int64))
        text = cells.words().fill_null("")
        if contains(text, "("):
            text = pc.replace_substring_regex(text, _NUMPY_SCALAR, r"\1")
        bracketed = self._bracketed(cells, text)
        inner = text
        if bracketed.any():
            inner = pc.if_else(bracketed, pc.utf8_slice_codeunits(text, 1, -1), text)
        shapes = None
        if not self._bags and contains(inner, "[("):
            nested = bracketed & matches(inner, r".*[\[(].*")
            outlines = pc.replace_substring_regex(pc.if_else(nested, text, "[]"), _NUMBER, "''")
            shapes = _shapes(cells, outlines, "numbers")
            inner = pc.if_else(nested, spaced(inner, "[]()"), inner)
        separators = _SPACES + "|^,"
        if contains(text, ",") and (kept := self._commas_in_numbers(cells, text, bracketed)).any():
            inner = pc.if_else(kept, pc.replace_substring(inner, ", ", " "), spaced(inner, ","))
            separators = _SPACES + "|^"
        items, sizes = split_at(inner, separators)
        # There is no gap if just one character stands between each two items, and none elsewhere.
        between = np.ptp(offsets(inner)) - np.ptp(offsets(items))
        if not self._bags and between > len(items) - np.count_nonzero(sizes):
            gaps = mask(pc.match_substring_regex(text, r"(^|[|^,])\s*[|^,]|[|^,]$"))
            cells.refuse(gaps, "has a gap in its list; write each value")
        if contains(items, "'\""):  # as in a list of ids that pandas held as strings
            items = pc.ascii_trim(items, "'\"")
        if shapes is not None:
            shapes[~nested, 0] = sizes[~nested]
        return Lists(cells.parts(items, sizes), sizes, shapes)

    def _bracketed(self, cells: Cells, text: pa.Array) -> Array:
        """Mark the lists in brackets. A spreadsheet writes -5 as (5)."""
        bracketed = _between(text, "[", "]")
        if not contains(text, "("):
            return bracketed
        lone = matches(text, r"\([^,\s]+\)")
        if self._bags and (doubtful := matches(text, r"\(\d+\)")).any():
            self._warn(
                "%s is read as a bag of one id; if it is a spreadsheet's negative number, write it "
                "with a minus sign",
                cells.cite(int(doubtful.argmax())),
            )
        return np.asarray(bracketed | (_between(text, "(", ")") & (self._bags | ~lone)))

    def _commas_in_numbers(self, cells: Cells, text: pa.Array, bracketed: Array) -> Array:
        """Mark the cells whose commas, but for those before a space, separate nothing."""
        if not self._bags and bracketed.any() and contains(text, " "):
            mixed = bracketed & matches(text, r".*\d,\d.*")
            if mixed.any():
                cause = "has both commas and spaces between numbers; write a decimal point"
                cells.refuse(mixed & matches(text, r".*\w\s+[-\w].*"), cause)
        if bracketed.all():
            return ~bracketed
        has_comma = ~bracketed & mask(pc.match_substring(text, ","))
        only_commas = has_comma & ~matches(text, r".*[\s|^].*")
        doubtful = only_commas & matches(text, self._one_number)
        if (lists := only_commas & ~doubtful).any():
            if self._commas_join is False:
                cells.refuse(lists, f"is a list, but earlier commas were read as decimal; {_HINT}")
            self._commas_join = True
        if self._commas_join:
            return np.asarray(has_comma & ~only_commas)
        whole = doubtful & self._bags & matches(text, _WHOLE_WITH_COMMA)
        cells.refuse(doubtful & ~whole, f"has a comma, and may be one number or a list; {_HINT}")
        if whole.any():
            self._commas_join = False
            if cells.delimiter != ";":
                form = f"%s is read as one id with a decimal comma; if it is two, {_HINT}"
                self._warn(form, cells.cite(int(whole.argmax())))
        return np.asarray(has_comma)


class StringLists:
    """The splitter of one column's lists of strings, which hold `size` each if that is fixed.

    A string may contain any character. So a column has one separator, and any but | gets a warning.
    """

    def __init__(self, size: int | None) -> None:
        self._size = size
        self._separator: str | None = None

    def split(self, cells: Cells) -> Lists:
        if holds_lists(cells):
            return parquet_lists(cells)
        if not cells.is_text and cells.values.type not in (pa.binary(), pa.large_binary()):
            filled = mask(cells.values.is_valid())  # Each cell has one value, or none.
            return Lists(cells.only(filled), filled.astype(np.int64))
        text = cells.text()
        bracketed = matches(text, r"\s*(\[.*\]|\((.*[,\s].*)?\))\s*")
        bare = pc.if_else(bracketed | mask(pc.equal(text, "")), None, text)
        lists = pc.split_pattern_regex(bare, self._find_separator(cells, bare))
        items, sizes = lists.flatten(), pc.list_value_length(lists).fill_null(0).to_numpy()
        sizes = sizes.astype(np.int64)
        if not bracketed.any():
            return Lists(cells.parts(items, sizes), sizes)
        printed = pc.if_else(bracketed, text, "[]")
        shapes = _shapes(
            cells, pc.replace_substring_regex(printed, _QUOTED, "''"), "quoted strings"
        )
        counts = np.abs(shapes).prod(axis=1)
        # With a NUL on each side, the quoted strings are the only pieces that end in a quote.
        pieces = pc.split_pattern(pc.replace_substring_regex(printed, _QUOTED, "\0\\0\0"), "\0")
        cells.refuse(np.diff(pieces.offsets.to_numpy()) != 2 * counts + 1, "has a NUL character")
        quoted = pieces.flatten().filter(matches(pieces.flatten(), ".*['\"]"))
        items = pa.concat_arrays([items, _unquoted(cells.parts(quoted, counts))])
        rows = np.concatenate([np.repeat(np.arange(len(cells)), n) for n in (sizes, counts)])
        shapes[~bracketed, 0] = sizes[~bracketed]
        sizes += counts
        return Lists(cells.parts(items.take(np.argsort(rows, kind="stable")), sizes), sizes, shapes)

    def _find_separator(self, cells: Cells, bare: pa.Array) -> str:
        """Return the pattern between strings: |, ^, a comma, or spaces if the size says so."""
        cause = "may be one string or several; use | between them, or a JSON list"
        has = {mark: mask(pc.match_substring(bare, mark)) for mark in "|^"}
        separator = self._separator or next((mark for mark in has if has[mark].any()), None)
        if separator is None:
            loose = matches(bare, r".*[\s,].*")
            if not loose.any():
                return r"\|"
            commas = matches(bare, ".*,.*")
            separator = "," if commas.any() and not matches(bare, r".*,\s.*").any() else " "
            has[separator] = commas if separator == "," else loose
        for mark in "|^".replace(separator, ""):
            cells.refuse(
                has[mark],
                f"has {mark}, but {separator!r} joins this column's strings; write JSON lists",
            )
        if separator == ",":
            cells.refuse(matches(bare, r".*,\s.*"), cause)
        elif separator == " ":
            counts = pc.count_substring_regex(bare, r"[\s,]+").fill_null(0).to_numpy() + 1
            cells.refuse((counts > 1) & (counts != self._size), cause)
        if self._separator is None and separator != "|":
            warn_once()(
                "%s and the column's other cells are split at %r; if a string may contain that, "
                "write JSON lists",
                cells.cite(int(has[separator].argmax())),
                separator,
            )
        self._separator = separator
        return r"[\s,]+" if separator == " " else re.escape(separator)


def _between(text: pa.Array, first: str, last: str) -> Array:
    return mask(pc.and_(pc.starts_with(text, first), pc.ends_with(text, last)))


def _shapes(cells: Cells, outlines: pa.Array, kind: str) -> Int64s:
    """Find the shapes of printed lists, from outlines that have '' for each item. Few differ."""
    encoded = outlines.dictionary_encode()
    codes, shapes = encoded.indices.to_numpy(), []
    for code, outline in enumerate(encoded.dictionary.to_pylist()):
        outline = re.sub(_NUMPY_SCALAR, r"\1", outline).replace("(", "[").replace(")", "]")
        # NumPy writes no commas between items.
        commas = re.sub(r"(''|\])\s*,?", r"\1,", outline).strip().rstrip(",")
        try:
            if not re.fullmatch(r"[\s,\[\]']*", outline):
                raise ValueError(outline)
            shapes.append(np.shape(ast.literal_eval(commas)))
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            cells.refuse(codes == code, f"is not a list of {kind}, or of lists of one length")
    depth = max(map(len, shapes))
    padded = [[*shape, *[-1] * (depth - len(shape))] for shape in shapes]
    return np.asarray(np.array(padded, np.int64)[codes])


def _unquoted(quoted: Cells) -> pa.Array:
    """Take the quotes off strings. Only those with escapes need Python."""
    text = pc.utf8_slice_codeunits(quoted.values, 1, -1)
    escaped = matches(quoted.values, r"b.*|.*\\.*")
    if not escaped.any():
        return text
    literals = quoted.values.filter(escaped).dictionary_encode()
    strings = pa.array(map(_literal, literals.dictionary.to_pylist()), pa.string())
    text = pc.replace_with_mask(text, pa.array(escaped), strings.take(literals.indices))
    quoted.refuse(mask(text.is_null()), "is not a list of quoted strings in UTF-8")
    return text


def _literal(quoted: str) -> str | None:
    for parse in (json.loads, ast.literal_eval):
        try:
            value = parse(quoted)
            return (value if isinstance(value, bytes) else str.encode(value)).decode()
        except (SyntaxError, ValueError):
            continue
    return None
