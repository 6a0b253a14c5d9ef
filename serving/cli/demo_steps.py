"""The steps of `ctrserve demo`, and what it prints."""

import contextlib
import json
import math
import shlex
import tempfile
import time
from http.client import HTTPConnection
from pathlib import Path

import numpy as np

from embedding_backend.base.arrays import Array, Floats
from embedding_backend.base.errors import Error, InputError
from serving.cli.console import out, print_table
from serving.cli.train import train_with_progress
from serving.client import Client
from serving.convert.pipeline import convert, read_source
from serving.convert.spec import Spec
from serving.logs.criteo import Log, read_log
from serving.protocol.metrics_page import lookup_totals
from serving.protocol.packed import DENSE, IDS, SCORE
from serving.protocol.settings import Settings
from serving.quality import auc, log_loss
from serving.supervisor.ports import on_free_ports
from serving.supervisor.server import Server
from serving.tools.score_log import score_log
from serving.training.checkpoint import save_checkpoint
from serving.training.synthetic import write_synthetic_log

NAME = "demo"
CACHE = "10%"
SYNTHETIC_ROWS = 50_000
HELD_OUT_EVERY = 5
TIMED_REQUESTS = 200
TOLERANCE = 1e-5


def run_demo(data: Path | None, repository: Path) -> None:
    """Train on a log, or a synthetic one, publish the model, and serve and query it."""
    with tempfile.TemporaryDirectory(prefix="ctrserve-demo-") as name:
        scratch = Path(name)
        train, held_out = _split(data, scratch)
        out.print(f"1. Training a DLRM on {len(train):,} rows of {data or 'a synthetic log'}")
        checkpoint = train_with_progress(train).checkpoint
        save_checkpoint(checkpoint, scratch / "checkpoint")

        folder = convert(read_source(scratch / "checkpoint", None), Spec(), repository, NAME).folder
        rows = sum(len(table.ids) for table in checkpoint.tables)
        out.print(f"2. Converted to {folder}: {len(checkpoint.tables)} tables, {rows:,} rows")

        out.print(f"3. Starting Triton, with a cache for {CACHE} of the rows")
        (scratch / "served").mkdir()  # this model alone, whatever else the repository holds
        (scratch / "served" / NAME).symlink_to(folder.parent.resolve())
        settings = on_free_ports(Settings(parameters={"cache": CACHE}))
        with Server(scratch / "served", settings):
            out.print(f"4. Scoring the {len(held_out):,} held-out rows")
            _query(settings, held_out, checkpoint.predict(held_out.dense, held_out.ids)[:, 0])
            score = _curl_score(settings, held_out)

    out.print("\nThe server has stopped. To start it again and ask for a score:\n")
    out.print(f"  ctrserve serve {shlex.quote(str(repository))} --cache {CACHE}")
    out.print(
        f"  curl 127.0.0.1:{Settings.http_port}/v2/models/{NAME}/infer -d '{_body(held_out)}'"
    )
    out.print(f"\nThat request scores {score:.4f}.")


def _split(data: Path | None, scratch: Path) -> tuple[Log, Log]:
    """Read or generate the log, and return its training rows and its held-out rows."""
    if data is None:
        data = scratch / "synthetic.tsv"
        write_synthetic_log(data, SYNTHETIC_ROWS, seed=0)
    log = read_log(data)
    labels = log.labels
    if labels is None:
        raise InputError(f"{data} has no label column, and the demo needs one to train")
    if len(log) < HELD_OUT_EVERY:
        raise InputError(f"{data} has {len(log)} rows; the demo needs {HELD_OUT_EVERY} or more")

    def part(chosen: Array) -> Log:
        return Log(labels[chosen], log.dense[chosen], log.ids[chosen])

    held_out = np.arange(len(log)) % HELD_OUT_EVERY == HELD_OUT_EVERY - 1
    return part(~held_out), part(held_out)


def _query(settings: Settings, log: Log, expected: Floats) -> None:
    """Score the log over HTTP and gRPC, check the scores, and print the figures."""
    assert log.labels is not None
    lines = []
    totals = None
    for label, port in (("HTTP", settings.http_port), ("gRPC", settings.grpc_port)):
        with Client(settings.address(port), NAME, label.lower()) as client:
            scores = score_log(client, log)
            if not totals:  # Only the first pass counts: repeated rows would flatter the cache.
                totals = _lookup_totals(settings, log.ids.size)
            error = float(np.abs(scores - expected).max())
            if not error <= TOLERANCE:
                raise Error(f"the scores over {label} differ from torch's by {error:.1e}")
            area = auc(log.labels, scores)
            lines.append(
                (
                    label,
                    "n/a" if math.isnan(area) else f"{area:.4f}",
                    f"{log_loss(log.labels, scores):.4f}",
                    f"{error:.0e}",
                    f"{_median_seconds(client, log, 1) * 1e3:.2f} ms",
                    f"{_median_seconds(client, log, 256) * 1e3:.2f} ms",
                )
            )
    print_table(("", ">AUC", ">log loss", ">off torch by", ">p50, 1 row", ">p50, 256 rows"), lines)
    assert totals is not None
    known = totals["hits"] + totals["misses"]
    out.print(
        f"\nCache hit rate {totals['hits'] / max(1, known):.1%} of {known:,} known ids; "
        f"{totals['unknown']:,} unknown ids read the default vector."
    )


def _lookup_totals(settings: Settings, sent: int) -> dict[str, int]:
    """Wait until the metrics page, which is updated on a timer, counts all the ids sent."""
    for _ in range(300):
        totals = lookup_totals(settings.address(settings.metrics_port), NAME)
        if sum(totals.values()) == sent:
            return totals
        time.sleep(0.1)
    raise Error(f"the server's metrics count {sum(totals.values()):,} of {sent:,} ids")


def _median_seconds(client: Client, log: Log, rows: int) -> float:
    seconds = []
    for request in range(TIMED_REQUESTS):
        chosen = np.arange(request * rows, (request + 1) * rows) % len(log)
        dense, ids = log.dense[chosen], log.ids[chosen]
        start = time.perf_counter()
        client.predict(dense, ids)
        seconds.append(time.perf_counter() - start)
    return float(np.median(seconds))


def _body(log: Log) -> str:
    """Write the log's first row as a JSON request, short enough to print."""
    values = np.nan_to_num(log.dense[0]).tolist()  # JSON has no NaN, and log1p reads it as 0.
    counts = [int(value) if value.is_integer() else value for value in values]
    ids = log.ids[0].tolist()
    body = {
        "inputs": [
            {"name": DENSE, "datatype": "FP32", "shape": [1, len(counts)], "data": counts},
            {"name": IDS, "datatype": "INT64", "shape": [1, len(ids)], "data": ids},
        ],
        "outputs": [{"name": SCORE}],
    }
    return json.dumps(body, separators=(",", ":"))


def _curl_score(settings: Settings, log: Log) -> float:
    """Send the very text that the printed curl line holds."""
    connection = HTTPConnection(settings.address(settings.http_port), timeout=30)
    with contextlib.closing(connection):
        connection.request("POST", f"/v2/models/{NAME}/infer", _body(log))
        return float(json.load(connection.getresponse())["outputs"][0]["data"][0])
