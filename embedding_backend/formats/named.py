"""Tables among named arrays, for containers that give their arrays no roles.

Each floating-point matrix is a table. `item`, `item.weight` and `item_values` all name the table
`item`, whose ids are `item.ids` or `item_keys`, and whose counts are `item.counts`.
"""

import re
from collections.abc import Iterator, Mapping
from functools import partial

from embedding_backend.base.errors import InputError
from embedding_backend.formats.options import FormatOptions
from embedding_backend.formats.source import Found, SourceTable, some
from embedding_backend.formats.stored import Part, Stored, table_of

ID_NAMES = ("ids", "id", "keys", "key")
COUNT_NAMES = ("counts", "count", "freqs", "freq", "frequency")
ROW_NAMES = (
    *("values", "value", "rows", "vectors", "vector", "weights", "weight"),
    *("embeddings", "embedding", "emb_vector"),
)
OPTIONS = ("ids", "counts")
NONE = "none"  # as an option's value: the table has no such array


def stem(name: str, roles: tuple[str, ...]) -> str | None:
    """`name` without the role that it ends in; None if it ends in none of them."""
    match = re.fullmatch(rf"(?i)(?:(.*?)[-_./])??(?:{'|'.join(roles)})", name)
    return match and (match[1] or "")


def find(
    arrays: Mapping[str, Stored], default_name: str, options: FormatOptions
) -> Iterator[Found]:
    matrices = [name for name, array in arrays.items() if array.is_matrix]
    stems = {name: name if (found := stem(name, ROW_NAMES)) is None else found for name in matrices}
    others = [name for name in arrays if name not in stems]

    def companion(matrix: str, option: str, roles: tuple[str, ...]) -> str | None:
        if (given := options.text(option)) is not None:
            if given != NONE and given not in arrays:
                raise InputError(
                    f"--option {option} names {given!r}, but the arrays are {some(arrays, 10)}"
                )
            return None if given == NONE else given
        owners = (matrix, stems[matrix], *([""] if len(matrices) == 1 else []))
        found = [name for name in others if stem(name, roles) in owners]
        if len(found) > 1:
            raise InputError(
                f"{arrays[matrix].path}: the {option} of {matrix} could be {' or '.join(found)}; "
                f"give --option {option}=NAME"
            )
        return found[0] if found else None

    def table(name: str, matrix: str) -> SourceTable:
        rows = arrays[matrix]
        ids, counts = companion(matrix, "ids", ID_NAMES), companion(matrix, "counts", COUNT_NAMES)
        if ids is None and options.text("ids") is None:
            owned = {companion(other, "ids", ID_NAMES) for other in matrices}
            for other in others:
                array, free = arrays[other], other not in owned and stem(other, COUNT_NAMES) is None
                if free and array.dtype.kind in "iuSU" and array.shape[:1] == rows.shape[:1]:
                    raise InputError(
                        f"{array.path}: {other} may hold the ids of {matrix}. Give --option "
                        f"ids={other}, or --option ids={NONE} if an id is a row number"
                    )
        return table_of(name, [Part(rows, *(arrays[n] if n else None for n in (ids, counts)))])

    for matrix, name in stems.items():
        name = name or default_name if list(stems.values()).count(name) == 1 else matrix
        is_layer = matrix.endswith("weight") and matrix.removesuffix("weight") + "bias" in arrays
        yield Found(name, partial(table, name, matrix), spare=is_layer)
