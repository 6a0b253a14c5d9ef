"""The option that the commands which read a click log share."""

from typing import Annotated

import typer

from serving.logs.ids import IdFormat

Ids = Annotated[
    IdFormat | None,
    typer.Option(
        "--ids",
        metavar="hex|decimal",
        help="How the log writes its ids. [default: hex for Criteo's text and whole hashes, "
        "else decimal]",
    ),
]
