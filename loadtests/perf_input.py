"""Write the load generator's requests as a file for perf_analyzer's --input-data."""

import argparse
import base64
import contextlib
import json
import logging
import shlex
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from embedding_backend.base.errors import Error, InputError
from embedding_backend.base.files import atomic_write
from loadtests.generator.named_traffic import NamedRows
from loadtests.generator.report import EXIT_ERROR
from loadtests.generator.targets import open_target
from loadtests.generator.wire import Tensors, Traffic, as_bytes
from loadtests.generator.workload import Workload, add_workload_options, between
from serving.client import RETRIES, TIMEOUT_SECONDS
from serving.connection import Connection
from serving.logs.tabular import refuse_overwriting
from serving.protocol import packed
from serving.protocol.named import rows_of
from serving.protocol.signature import Signature

log = logging.getLogger("loadtests")

# Before it starts, each of perf_analyzer's threads lists a whole batch from every entry on, at
# about 20 bytes for each row of each input. So its memory grows with the square of the batch size.
_BYTES_PER_LISTED_ROW = 20
_THREAD_BYTES = 128 << 20  # what the default number of requests may take
_MOST_REQUESTS = 10_000  # by default
_WHOLE_REQUESTS = 100  # by default, where an entry is a request, and may be of any size


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ctrserve loadtest perf-input", description=__doc__)
    parser.add_argument("--url", required=True, metavar="HOST:PORT", help="the server")
    parser.add_argument("--out", required=True, type=Path, metavar="FILE.json", help="to write")
    parser.add_argument(
        "--requests",
        type=between(1),
        metavar="N",
        help="how many requests the file holds (default: as many as perf_analyzer loads quickly)",
    )
    add_workload_options(parser)
    return parser


def write_input(workload: Workload, count: int | None, out: Path) -> list[str]:
    """Write so many requests, and return the perf_analyzer command that sends them."""
    if workload.drift:
        raise InputError("perf_analyzer repeats its file, so ids cannot drift: drop --drift")
    if workload.log:
        refuse_overwriting(Path(workload.log), out)
    if out.exists() and not out.is_file():
        raise InputError(f"--out {out} must be a file")
    config = _config(workload)
    target = open_target(config, workload)
    rows = sum(workload.row_range) // 2  # perf_analyzer has one batch size
    traffic = target.open_traffic(0, 1)
    # Where the config has a batch axis, an entry is a row, and perf_analyzer joins consecutive
    # ones. It does so from every entry on, and so all must have the same shapes.
    joins = Signature.from_config(config).batched
    if joins and rows > 1 and isinstance(traffic, NamedRows):
        traffic = _of_one_shape(traffic)
    requests = [traffic(rows, 0)]
    count = _joined_count(count, rows, len(requests[0])) if joins else count or _WHOLE_REQUESTS
    requests += [traffic(rows, 0) for _ in range(count - 1)]
    if target.kind == "packed":
        requests = _equally_wide(requests)
    _write(_rows(requests) if joins else requests, out)
    sent = replace(workload, kind=target.kind, rows=str(rows))
    log.info("Wrote %s requests to %s, for %s. Send them with:", f"{count:,}", out, sent)
    command = ["perf_analyzer", "-m", workload.model, "-u", workload.url, "-i", workload.protocol]
    return [*command, "-b", str(rows if joins else 1), "--input-data", str(out), "--percentile=99"]


def _config(workload: Workload) -> dict[str, Any]:
    """Ask for the model's config without the generator's own connections, which need locust."""
    connection = Connection(
        workload.url,
        workload.model,
        workload.protocol,
        timeout=TIMEOUT_SECONDS,
        retries=RETRIES,
        api_key=None,
        tls_ca=None,
    )
    with contextlib.closing(connection):
        return connection.config(None)


def _joined_count(asked: int | None, rows: int, inputs: int) -> int:
    """Return how many requests to write, and warn if perf_analyzer will be slow to load them."""
    request_bytes = rows * rows * inputs * _BYTES_PER_LISTED_ROW
    count = asked or max(1, min(_MOST_REQUESTS, _THREAD_BYTES // request_bytes))
    if count * request_bytes > _THREAD_BYTES:
        log.warning(
            "warning: perf_analyzer will be slow to start, and take about %s MiB for each request "
            "in flight. Half the --rows would take a quarter of that.",
            f"{count * request_bytes >> 20:,}",
        )
    return count


def _of_one_shape(traffic: NamedRows) -> Traffic:
    kept = traffic.of_one_shape()
    if len(kept) < len(traffic):
        shapes = (f"{name} {list(array.shape[1:])}" for name, array in kept(0, 0).items())
        log.warning(
            "warning: perf_analyzer joins only rows of one shape, so the file draws on the %s of "
            "%s rows that have %s. With --rows 1, it has every shape.",
            f"{len(kept):,}",
            f"{len(traffic):,}",
            ", ".join(shapes),
        )
    return kept


def _equally_wide(requests: list[Tensors]) -> list[Tensors]:
    """Pad a packed model's ids, which changes no score, since `lengths` tells the real ones."""
    width = max(request[packed.IDS].shape[1] for request in requests)
    for request in requests:
        ids = request[packed.IDS]
        request[packed.IDS] = np.pad(ids, ((0, 0), (0, width - ids.shape[1])))
    return requests


def _rows(requests: Iterable[Tensors]) -> Iterator[Tensors]:
    for request in requests:
        for row in range(rows_of(request)):
            yield {name: array[row] for name, array in request.items()}


def _write(entries: Iterable[Tensors], out: Path) -> None:
    """Write values in base64, since perf_analyzer's plain lists cannot hold FP16 or NaN."""
    out.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(out.resolve()) as temporary, temporary.open("w", encoding="ascii") as file:
        file.write('{"data": [')
        for number, entry in enumerate(entries):
            tensors = {
                name: {"b64": base64.b64encode(as_bytes(array)).decode(), "shape": array.shape}
                for name, array in entry.items()
            }
            file.write((",\n" if number else "\n") + json.dumps(tensors))
        file.write("\n]}\n")


def main() -> int:
    options = _parser().parse_args()
    logging.basicConfig(format="%(message)s")
    for package in ("loadtests", "serving"):
        logging.getLogger(package).setLevel(logging.INFO)
    try:
        workload = Workload.from_options(options.url, options)
        print(shlex.join(write_input(workload, options.requests, options.out)))
    except (Error, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return EXIT_ERROR
    return 0


if __name__ == "__main__":
    sys.exit(main())
