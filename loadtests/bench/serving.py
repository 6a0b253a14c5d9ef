"""Rows a second and latency through one real Triton, beside TorchRec and a whole-model graph."""

import contextlib
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import grpc
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, StrMethodFormatter

from embedding_backend.base.arrays import Array
from loadtests.bench.peers import publish_peers
from loadtests.bench.rounds import Seconds, interleave, print_markdown, processor, rate, ratio
from loadtests.bench.triton_load import Burst, ClosedLoopClient, served
from loadtests.bench.workloads import MODELS, SHARED_FEATURES, TABLES, BenchModel
from serving.protocol import packed
from serving.protocol.metrics_page import Scraper
from serving.protocol.settings import Settings

CLIENTS, ROUNDS, BURST_SECONDS = 4, 9, 0.4
LABELS = {
    "fp32": "ctrserve",
    "int8": "ctrserve, int8",
    "torchrec": "TorchRec",
    "onnx": "one ONNX graph",
}
STAGES = ("validate", "lookup", "dense", "reply")
PLOT = Path("report/latency-throughput.png")


def interleaved_bursts(
    clients: Mapping[str, ClosedLoopClient], threads: int, rounds: int = ROUNDS
) -> dict[str, list[Burst]]:
    """Run a burst of each client in every round, and return all but the warm-up round's."""
    bursts: dict[str, list[Burst]] = {name: [] for name in clients}

    def run(name: str, _round: int) -> None:
        bursts[name].append(clients[name].burst(threads, BURST_SECONDS))

    interleave({name: partial(run, name) for name in clients}, 1, rounds)
    return {name: own[1:] for name, own in bursts.items()}


def per_request(bursts: Sequence[Burst]) -> Seconds:
    return np.array([burst.seconds_per_request for burst in bursts])


def checked_clients(
    channel: grpc.Channel, model: BenchModel, rows: int
) -> dict[str, ClosedLoopClient]:
    """Make a client for each of `LABELS`, and check that their scores agree with TorchRec's."""
    requests = model.requests(max(8, min(4000, 50_000 // rows)), rows)
    clients = {name: ClosedLoopClient(channel, name, requests) for name in LABELS}
    expected = clients["torchrec"].first_scores()
    for name, client in clients.items():
        error = np.abs(client.first_scores() - expected)
        # For int8 this only catches a broken model; `quantised` measures its accuracy.
        if not (error.mean() < 0.1 if name == "int8" else error.max() < 1e-4):
            sys.exit(f"{name} scores up to {error.max():.1e} away from TorchRec")
    return clients


def throughput(channel: grpc.Channel, model: BenchModel) -> Iterator[Sequence[object]]:
    """Yield a row for each request size: every contender's rows a second, and the ratios."""
    for rows in (1, 256, 2048):
        slow = rows == 2048 and model.bottom[-1] > 16  # a burst then takes seconds
        bursts = interleaved_bursts(
            checked_clients(channel, model, rows), CLIENTS, 3 if slow else ROUNDS
        )
        seconds = {name: per_request(own) for name, own in bursts.items()}
        pairs = (("fp32", "torchrec"), ("fp32", "onnx"), ("int8", "torchrec"))
        yield (
            f"{rows:,}",
            *(rate(rows, seconds[name]) for name in LABELS),
            *(ratio(seconds[ours], seconds[peer]) for ours, peer in pairs),
        )


def one_row(channel: grpc.Channel, model: BenchModel) -> Iterator[Sequence[object]]:
    """Yield each contender's median latency for one row, beside an empty Python model's."""
    requests = model.requests(4000, 1)
    bursts = interleaved_bursts(
        {name: ClosedLoopClient(channel, name, requests) for name in ("empty", *LABELS)}, 1, 15
    )
    medians = {
        name: np.array([np.median(b.latencies) for b in own]) for name, own in bursts.items()
    }
    for name, own in medians.items():
        label = LABELS.get(name, "an empty Python model")
        yield label, f"{np.median(own) * 1e6:,.0f} µs", ratio(medians["empty"], own)


def shared_calls(channel: grpc.Channel, model: BenchModel) -> Iterator[Sequence[object]]:
    """Yield one row that compares shared inputs sent once with the same inputs broadcast."""
    rows = 256
    once = []
    broadcast = model.requests(200, rows)
    for request in broadcast:
        dense, ids = request[packed.DENSE], request[packed.IDS]
        dense[:] = dense[0]
        ids[:, :SHARED_FEATURES] = ids[0, :SHARED_FEATURES]
        common: dict[str, Array] = {
            packed.SHARED_DENSE: dense[0],
            packed.SHARED_IDS: ids[0, :SHARED_FEATURES],
        }
        once.append(
            {
                packed.IDS: ids[:, SHARED_FEATURES:],
                **{k: packed.padded_to_rows(v, rows) for k, v in common.items()},
            }
        )
    clients = {
        "once": ClosedLoopClient(channel, "shared", once),
        "broadcast": ClosedLoopClient(channel, "shared", broadcast),
    }
    error = np.abs(clients["once"].first_scores() - clients["broadcast"].first_scores()).max()
    if not error < 1e-5:
        sys.exit(f"a shared call scores {error:.1e} away from the same rows broadcast")
    seconds = [per_request(own) for own in interleaved_bursts(clients, CLIENTS).values()]
    yield *(rate(rows, own) for own in seconds), ratio(*seconds), f"{error:.0e}"


def stages(
    settings: Settings, channel: grpc.Channel, model: BenchModel
) -> Iterator[Sequence[object]]:
    """Yield a row for each request size: the microseconds that a request spends in each stage."""

    def totals() -> dict[str, float]:
        time.sleep(3)  # metrics are sent on a timer
        with contextlib.closing(Scraper(settings.address(settings.metrics_port))) as scraper:
            own = [s for s in scraper.samples() if s.labels.get("model") == "fp32"]
        return {s.labels["stage"]: s.value for s in own if s.name == "ctrserve_stage_seconds_total"}

    for rows in (1, 256, 2048):
        client = ClosedLoopClient(channel, "fp32", model.requests(100, rows))
        before = totals()
        latencies = client.burst(1, 2).latencies
        after = totals()
        spent = [(after[stage] - before[stage]) / len(latencies) for stage in STAGES]
        times = (*spent, latencies.mean() - sum(spent), latencies.mean())
        yield f"{rows:,}", *(f"{seconds * 1e6:,.0f}" for seconds in times)


def plot(channel: grpc.Channel, model: BenchModel) -> None:
    """Measure latency against throughput as clients are added, and draw it into `PLOT`."""
    rows = 256
    counts = (1, 2, 4, 8, 16)
    runs = [
        interleaved_bursts(checked_clients(channel, model, rows), threads, 3) for threads in counts
    ]
    figure = Figure(figsize=(7.5, 4.4), layout="constrained")
    axes = figure.add_subplot()
    for name, label in LABELS.items():
        rates = [rows / np.median(per_request(bursts[name])) for bursts in runs]
        p50 = [1e3 * np.median(np.concatenate([b.latencies for b in r[name]])) for r in runs]
        axes.plot(rates, p50, "o-", label=label)
    axes.set(xlabel="rows a second", ylabel="p50 latency, ms", yscale="log", xlim=(0, None))
    axes.set_title(
        f"Kaggle-size DLRM, {rows} rows a request, {', '.join(map(str, counts))} clients"
    )
    axes.xaxis.set_major_formatter(EngFormatter())
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower left")
    PLOT.parent.mkdir(exist_ok=True)
    figure.savefig(PLOT, dpi=110)
    print(f"\nWrote {PLOT}.")


def main() -> None:
    print(f"Serving on {processor()}: gRPC, {CLIENTS} clients, one thread a model.")
    for name in sys.argv[1:] or MODELS:
        model = MODELS[name]
        with tempfile.TemporaryDirectory() as scratch:
            repository = Path(scratch, "repository")
            model.publish(repository, "fp32")
            model.publish(repository, "int8", int8=True)
            publish_peers(repository, name)
            if name == "Kaggle":
                model.publish(repository, "shared", shared=True)
            with served(repository, unlimited_queue=name != "Kaggle") as (settings, channel):
                print(f"\n{name}: {TABLES} tables x {model.rows:,}.")
                ratios = ("vs TorchRec", "vs one graph", "int8 vs TorchRec")
                print_markdown(("rows", *LABELS.values(), *ratios), throughput(channel, model))
                if name != "Kaggle":
                    continue
                print_markdown(("one row, one client", "p50", "of empty"), one_row(channel, model))
                headings = ("shared call, rows/s", "broadcast", "ratio", "scores differ by")
                print_markdown(headings, shared_calls(channel, model))
                headings_us = ("rows", *STAGES, "Triton, gRPC and client", "total, µs")
                print_markdown(headings_us, stages(settings, channel, model))
                plot(channel, model)


if __name__ == "__main__":
    main()
