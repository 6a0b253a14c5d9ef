"""What to send and where, and the command-line options that say so."""

import argparse
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Literal, Self, TypeVar

from embedding_backend.base.errors import InputError
from loadtests.fixtures.traces import ZIPF
from serving.logs.ids import IdFormat

Number = TypeVar("Number", int, float)
Kind = Literal["packed", "batched", "unbatched"]  # The last two are named models.


@dataclass(frozen=True)
class Workload:
    """What to send and where. It holds only plain values, since it is sent to the workers."""

    url: str
    model: str
    protocol: str = "grpc"
    rows: str = "100-700"
    repository: str = ""
    log: str = ""
    ids: int = 0  # 0: all that a table has
    skew: float = ZIPF
    drift: float = 0.0
    unknown: float = 0.0
    seed: int = 0
    id_format: str = ""  # of the log: an `IdFormat`, or empty for its default
    kind: Kind = "packed"  # which the workers learn from the server

    def __post_init__(self) -> None:
        host, _, port = self.url.rpartition(":")
        if not re.fullmatch(r"[^/\s]+", host) or not port.isdecimal() or int(port) >= 1 << 16:
            raise InputError(f"the server's address must be HOST:PORT, not {self.url!r}")
        if not self.model:
            raise InputError("--model is required")
        well_formed = re.fullmatch(r"\d+(-\d+)?", self.rows)
        if not well_formed or not 1 <= self.row_range[0] <= self.row_range[1]:
            raise InputError(f"--rows must be like 1 or 100-700, not {self.rows!r}")
        if self.log and self.shapes_ids:
            raise InputError("--log is sent as it is: drop --ids N, --skew, --drift and --unknown")
        if self.id_format and not self.log:
            raise InputError(f"--ids {self.id_format} says how a log writes its ids: give --log")

    @classmethod
    def from_options(cls, url: str, options: argparse.Namespace) -> Self:
        """Make a workload from a URL and the options that `add_workload_options` adds."""
        names = {field.name for field in fields(cls)} - {"url", "id_format", "kind"}
        given = {name: getattr(options, name) for name in names}
        if isinstance(options.ids, str):
            given |= {"ids": 0, "id_format": options.ids}
        return cls(url.removeprefix("http://").rstrip("/"), **given)

    @property
    def shapes_ids(self) -> bool:
        """Whether any option says how ids are to be made up."""
        return bool(self.ids or self.drift or self.unknown or self.skew != ZIPF)

    @property
    def log_ids(self) -> IdFormat | None:
        """How the log writes its ids, or None to leave that to its reader."""
        return IdFormat(self.id_format) if self.id_format else None

    @property
    def log_is_pipe(self) -> bool:
        return Path(self.log).is_fifo()

    @property
    def row_range(self) -> tuple[int, int]:
        """The least and the most rows in a request."""
        least, _, most = self.rows.partition("-")
        return int(least), int(most or least)

    @property
    def size(self) -> str:
        """The size of a request, in words."""
        if self.kind == "unbatched":
            return "whole requests, each counted as one row"
        return f"{self.rows} {'row' if self.row_range[1] == 1 else 'rows'} a request"

    def __str__(self) -> str:
        source = "the model's own ids" if self.repository else "made-up ids"
        made = f"{source} (Zipf {self.skew:g}, drift {self.drift:g}, {self.unknown:.1%} unknown)"
        if self.kind != "packed":
            made = "its example over and over, which any cache holds (give --log for real traffic)"
        return f"{self.model} at {self.url} over {self.protocol}, {self.size}, {self.log or made}"


def between(low: Number, high: float = math.inf) -> Callable[[str], Number]:
    """Make an argparse type for a finite number in a range, of the same type as `low`."""

    def number(text: str) -> Number:
        value = type(low)(text)
        if not low <= value <= high or value == math.inf:
            span = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
            raise argparse.ArgumentTypeError(f"must be {span}, not {text}")
        return value

    return number


def count_or_format(text: str) -> int | str:
    """Parse --ids, which is a number of ids to draw from, or the format of a log's."""
    return text if text in list(IdFormat) else between(0, 1 << 48)(text)


def add_option(
    parser: argparse.ArgumentParser,
    flag: str,
    metavar: str,
    kind: Callable[[str], object],
    default: object,
    meaning: str,
) -> None:
    """Add an option, whose help shows the default unless that is 0 or empty."""
    shown = f" (default: {default})".replace("%", "%%") if default else ""
    parser.add_argument(flag, metavar=metavar, type=kind, default=default, help=meaning + shown)


def add_workload_options(parser: argparse.ArgumentParser) -> None:
    """Add an option for each field of `Workload` but the URL."""
    add_option(parser, "--model", "NAME", str, "", "the model to ask")
    parser.add_argument(
        "--protocol",
        choices=("http", "grpc"),
        default=Workload.protocol,
        help=f"it must match the port (default: {Workload.protocol})",
    )
    for flag, metavar, kind, meaning in (
        ("--rows", "N|LEAST-MOST", str, "rows in a request"),
        ("--repository", "PATH", str, "draw from the model's own ids, in this repository"),
        ("--log", "FILE", str, "replay any log that `ctrserve predict` reads, instead"),
        ("--ids", "N|hex|decimal", count_or_format, "the most ids a table; or the log's format"),
        ("--skew", "S", between(0.0, 5), "the Zipf exponent; 0 is uniform"),
        ("--drift", "SHARE", between(0.0, 600), "the share of ranks that change id each minute"),
        ("--unknown", "SHARE", between(0.0, 1), "the share of ids that no table has"),
        ("--seed", "N", between(0, 1 << 32), "the seed of arrival times, sizes and ranks"),
    ):
        add_option(parser, flag, metavar, kind, getattr(Workload, flag.removeprefix("--")), meaning)
