"""Which lines with nothing in them are rows. Dropping a row would shift every later score."""

import logging
from collections.abc import Collection, Iterator

from embedding_backend.base.errors import InputError
from serving.logs.layout import ROW_NUMBER_NAMES
from serving.logs.tabular import Row, TabularFile

log = logging.getLogger(__name__)

READ = "read as missing values; delete such lines if they are not rows"
SKIPPED = "skipped, with no score; fill in the other columns of such lines if they are rows"


def data_rows(file: TabularFile, inputs: Collection[int], *, labelled: bool) -> Iterator[Row]:
    """Yield the rows to score, given the positions of the model's inputs in the header.

    A line that may be either a row or a gap is refused if rows follow it.
    """
    header = file.header or []
    others = [name for position, name in enumerate(header) if position not in inputs]
    # A row that had neither a label nor a number, where the others do, is a spreadsheet's gap.
    marks_rows = labelled or any(name in ROW_NUMBER_NAMES for name in others)
    first_doubtful = None
    warned = False
    for number, cells in file.rows():
        if any(cells) or file.is_parquet:
            is_row = True
        elif file.has_one_column:  # `""` is an empty cell, but some programs write a blank line.
            is_row = bool(cells)
            if not is_row:
                first_doubtful = first_doubtful or number
        elif len(cells) < len(header) or not cells:
            is_row = False
        elif others and not marks_rows:
            is_row = False
            first_doubtful = first_doubtful or number
        else:
            is_row = not others
            if not warned:
                warned = True
                log.warning(
                    "warning: %s: line %d and any others of only empty fields are %s",
                    file.path,
                    number,
                    READ if is_row else SKIPPED,
                )
        if is_row:
            if first_doubtful:
                raise InputError(_row_or_gap(file, first_doubtful))
            yield number, cells
    if first_doubtful:
        log.warning("warning: %s. It gets no score.", _row_or_gap(file, first_doubtful))


def _row_or_gap(file: TabularFile, number: int) -> str:
    return (
        f"{file.path}, line {number}: this empty line may be a row of missing values or only a "
        "gap; write NA in a cell of each such row, and delete the gaps"
    )
