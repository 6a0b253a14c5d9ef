"""Tables among named arrays, for containers that give their arrays no roles.

Each floating-point matrix is a table. `item`, `item.weight` and `item_values` all name the table
`item`, whose ids are `item.ids` or `item_keys`, and whose counts are `item.counts`.
"""

import re
from collections.abc import Iterator, Mapping
from functools import partial

from embedding_backend.base.errors import InputError
from embedding_backend.formats.options import FormatOptions
from embedding_backend.formats.parts import TablePart, table_of
from embedding_backend.formats.source import FoundTable, SourceTable, short_list
from embedding_backend.formats.stored import StoredArray

ID_NAMES = ("ids", "id", "keys", "key")
COUNT_NAMES = ("counts", "count", "freqs", "freq", "frequency")
ROW_NAMES = (
    "values",
    "value",
    "rows",
    "vectors",
    "vector",
    "weights",
    "weight",
    "embeddings",
    "embedding",
    "emb_vector",
)
ROLES = ROW_NAMES + ID_NAMES + COUNT_NAMES
OPTIONS = ("ids", "counts")
NONE = "none"  # as an option's value: the table has no such array


def stem(name: str, roles: tuple[str, ...]) -> str | None:
    """Return `name` without the role that it ends in, or None if it ends in none of `roles`."""
    match = re.fullmatch(rf"(?i)(?:(.*?)[-_./])??(?:{'|'.join(roles)})", name)
    if match is None:
        return None
    return match[1] or ""


def find(
    arrays: Mapping[str, StoredArray], default_name: str, options: FormatOptions
) -> Iterator[FoundTable]:
    """Find the tables among some arrays. One named only by its role is called `default_name`."""
    matrices = [name for name, array in arrays.items() if array.is_matrix]
    stems = {matrix: _table_stem(matrix) for matrix in matrices}
    others = [name for name in arrays if name not in stems]

    def companion(matrix: str, option: str, roles: tuple[str, ...]) -> str | None:
        """Return the name of the array that holds a matrix's ids or counts, if one does."""
        if (given := options.text(option)) is not None:
            if given != NONE and given not in arrays:
                raise InputError(
                    f"--option {option} names {given!r}, but the arrays are "
                    f"{short_list(arrays, 10)}"
                )
            return None if given == NONE else given
        prefixes = [matrix, stems[matrix]]
        if len(matrices) == 1:  # A bare `ids` can then belong to no other matrix.
            prefixes.append("")
        found = [name for name in others if stem(name, roles) in prefixes]
        if len(found) > 1:
            raise InputError(
                f"{arrays[matrix].path}: the {option} of {matrix} could be {' or '.join(found)}; "
                f"give --option {option}=NAME"
            )
        return found[0] if found else None

    def table(name: str, matrix: str) -> SourceTable:
        rows = arrays[matrix]
        ids = companion(matrix, "ids", ID_NAMES)
        counts = companion(matrix, "counts", COUNT_NAMES)
        if ids is None and options.text("ids") is None:
            claimed = {companion(other, "ids", ID_NAMES) for other in matrices}
            for other in others:
                array = arrays[other]
                free = other not in claimed and stem(other, COUNT_NAMES) is None
                if free and array.dtype.kind in "iuSU" and array.shape[:1] == rows.shape[:1]:
                    raise InputError(
                        f"{array.path}: {other} may hold the ids of {matrix}. Give --option "
                        f"ids={other}, or --option ids={NONE} if an id is a row number"
                    )
        part = TablePart(rows, arrays[ids] if ids else None, arrays[counts] if counts else None)
        return table_of(name, [part])

    for matrix, table_stem in stems.items():
        is_unique = list(stems.values()).count(table_stem) == 1
        name = (table_stem or default_name) if is_unique else matrix
        is_layer = matrix.endswith("weight") and matrix.removesuffix("weight") + "bias" in arrays
        yield FoundTable(name, partial(table, name, matrix), auxiliary=is_layer, arrays=(matrix,))


def _table_stem(matrix: str) -> str:
    found = stem(matrix, ROW_NAMES)
    return matrix if found is None else found
