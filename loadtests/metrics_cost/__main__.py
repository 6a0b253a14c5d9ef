"""Measure what the metrics cost, by switching them on and off in one running server."""

import argparse
import itertools
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

import numpy as np
import psutil

from embedding_backend.base.arrays import Array
from embedding_backend.formats.source import SourceTable
from embedding_backend.store.schema import Table
from loadtests.fixtures.models import random_chunks, random_weights
from loadtests.fixtures.traces import zipf_rows
from loadtests.generator.workload import add_option, between
from loadtests.metrics_cost import (
    ENABLED,
    FIELD_COUNT,
    FLUSHING,
    RECORD_SECONDS,
    SHARED_FILE,
    THREAD_SECONDS,
)
from serving.client import Client
from serving.convert import pipeline
from serving.convert.source import Source
from serving.convert.spec import Spec
from serving.protocol.settings import Settings
from serving.supervisor.ports import on_free_ports
from serving.supervisor.server import Server

TABLES, TABLE_ROWS, WIDTH, DENSE = 26, 20_000, 16, 13
ROUND_SECONDS = 0.04  # short, so that both rounds of a pair meet the same machine
WARM_UP_SECONDS = 3
NAME = "cost"
HEADINGS = ("rows", "requests/s", "throughput lost", "CPU added", "in batches", "in the thread")


def _publish(repository: Path) -> Path:
    """Publish a random DLRM whose backend has switchable metrics, and return its folder."""
    tables = [Table(f"C{n + 1}", WIDTH, False, TABLE_ROWS) for n in range(TABLES)]
    source = Source(
        "random DLRM",
        tuple(SourceTable(table, random_chunks(table, n)) for n, table in enumerate(tables)),
        random_weights((DENSE, 512, 256, 64, WIDTH), TABLES, (512, 256, 1)),
        transform="none",
    )
    backend = "from loadtests.metrics_cost.backend import TritonPythonModel\n"
    with mock.patch.object(pipeline, "BACKEND_SOURCE", backend):
        folder = pipeline.convert(source, Spec(), repository, NAME).folder
    np.zeros(FIELD_COUNT).tofile(folder / SHARED_FILE)
    return folder


def _measure(client: Client, shared: Array, rows: int, pairs: int) -> tuple[str, ...]:
    """Alternate rounds with the metrics off and on, and return a row under `HEADINGS`."""
    rng = np.random.default_rng(0)
    dense = rng.random((rows, DENSE), np.float32)
    ids = zipf_rows(rng, TABLE_ROWS, (max(256, 32_768 // rows), rows, TABLES))
    ids[rng.random(ids.shape) < 0.02] = -1  # so that every counter of every table moves
    server = [child.pid for child in psutil.Process().children(recursive=True)]
    requests = itertools.cycle(ids)

    def run(enabled: int, seconds: float) -> tuple[float, float, float]:
        """Send requests for one round. Returns their count, the seconds and the CPU seconds."""
        shared[ENABLED] = enabled
        count = 0
        cpu, start = _cpu_seconds(server), time.perf_counter()
        # A round waits for a flush to end, which would otherwise be charged to the next round.
        while time.perf_counter() - start < seconds or shared[FLUSHING]:
            client.predict(dense, next(requests))
            count += 1
        return count, time.perf_counter() - start, _cpu_seconds(server) - cpu

    run(True, WARM_UP_SECONDS)
    shared[[RECORD_SECONDS, THREAD_SECONDS]] = 0
    rounds = np.empty((pairs, 2, 3))  # off or on; requests, seconds, CPU seconds
    for pair in rounds:
        for enabled in rng.permutation(2):  # a fixed order could fall in step with the flushes
            pair[enabled] = run(enabled, ROUND_SECONDS)
    off, on = rounds.sum(axis=0)
    # The margins are 95% intervals, from a bootstrap over the pairs.
    resampled = [_costs(rounds[rng.integers(pairs, size=pairs)]) for _ in range(1000)]
    margins = 1.96 * np.std(resampled, axis=0)
    return (
        str(rows),
        f"{off[0] / off[1]:,.0f}",
        *(f"{cost:.1%} ± {m:.1%}" for cost, m in zip(_costs(rounds), margins, strict=True)),
        *(f"{shared[field] / on[1]:.2%}" for field in (RECORD_SECONDS, THREAD_SECONDS)),
    )


def _costs(rounds: Array) -> tuple[float, float]:
    """Return the share of throughput lost, and the share of CPU time added to a request."""
    totals = rounds.sum(axis=0)
    off, on = totals[:, 1:] / totals[:, :1]
    return 1 - off[0] / on[0], on[1] / off[1] - 1


def _cpu_seconds(pids: list[int]) -> float:
    """Sum the CPU time of some processes, by their clocks: /proc counts only ticks of 10 ms."""
    # This is how Linux makes the id of a process's CPU clock, which counts nanoseconds.
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


def _print_row(cells: Sequence[str]) -> None:
    print(*(f"{cell:>15}" for cell in cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m loadtests.metrics_cost", description=__doc__)
    add_option(parser, "--pairs", "N", between(2), 800, "pairs of rounds for each request size")
    add_option(parser, "--cache", "SIZE", str, "10%", "as for `ctrserve serve`")
    options = parser.parse_args()
    parameters = {"cache": options.cache, "threads": "1"}
    settings = on_free_ports(Settings(device="cpu", parameters=parameters))
    address = settings.address(settings.grpc_port)
    with tempfile.TemporaryDirectory() as scratch:
        shared = np.memmap(_publish(Path(scratch)) / SHARED_FILE, np.float64, "r+")
        with Server(Path(scratch), settings), Client(address, NAME) as client:
            _print_row(HEADINGS)
            for rows in (1, 256):
                _print_row(_measure(client, shared, rows, options.pairs))


if __name__ == "__main__":
    main()
