"""Which lines with nothing in them are rows. Dropping a row would shift every later score."""

import logging
from collections.abc import Collection, Iterator

from serving.logs.tabular import Row, TabularFile

log = logging.getLogger(__name__)

READ = "read as missing values; delete such lines if they are not rows"
SKIPPED = "skipped, with no score; if they are rows, write NA as an input, and fill in any label"


def data_rows(
    file: TabularFile, inputs: Collection[int], *, text_first: bool = False
) -> Iterator[Row]:
    """Yield the rows to score, given the positions of the model's inputs in the header.

    The first line that may be either a row or a gap gets a warning. `text_first` is passed to
    `TabularFile.rows`.
    """
    width = len(file.header or [])
    warned = False
    for number, cells in file.rows(text_first=text_first):
        if any(cells) or file.is_parquet:
            is_row, is_doubtful = True, False
        elif file.has_one_column:  # `""` is an empty cell, but some programs write a blank line.
            is_row, is_doubtful = bool(cells), not cells
        else:
            is_doubtful = len(cells) >= width
            is_row = is_doubtful and len(inputs) == width
        if is_doubtful and not warned:
            warned = True
            log.warning(
                "warning: %s: line %d and any others of only empty fields are %s",
                file.path,
                number,
                READ if is_row else SKIPPED,
            )
        if is_row:
            yield number, cells
