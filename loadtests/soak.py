"""A steady, checked load through version swaps and large deltas; then three times capacity.

It makes its own model and server on loopback. Requests go out on a schedule, and latency counts
from the time that each was due. Every reply is compared with the state that it names.
"""

import argparse
import contextlib
import functools
import itertools
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import tritonclient.grpc as triton

from embedding_backend.base.arrays import Floats
from embedding_backend.base.errors import Error
from embedding_backend.store.history import DELTAS
from embedding_backend.store.schema import Feature, Table
from embedding_backend.store.writer import Chunk
from loadtests.fixtures.models import random_weights
from loadtests.fixtures.traces import raw_ids, zipf_rows
from serving.convert.pipeline import convert
from serving.convert.source import Source, SourceTable
from serving.convert.spec import Spec
from serving.protocol import access, packed
from serving.repository.layout import DENSE_GRAPH, versions
from serving.scoring.dense import run_on_host
from serving.scoring.onnx_cpu import OnnxCpuExecutor
from serving.supervisor.ports import free_ports

NAME = "soak"
TABLE_ROWS, WIDTH, FEATURES, DENSE = 500_000, 16, 26, 13
DELTA_ROWS = 100_000
RATE, REQUEST_ROWS = 50, 64  # requests a second, and rows in each
OVERLOAD_ROWS, OVERLOAD_SECONDS = 256, 10
DELTAS_PER_VERSION = 2
TOLERANCE = 1e-5

_DISTINCT_REQUESTS = 32
_TIMEOUT_SECONDS = 30
_AFTERMATH_SECONDS = 1  # an event includes this much after its first reply: the old state's end
_CTRSERVE = str(Path(sys.executable).parent / "ctrserve")

State = tuple[int, int]  # version and delta


class Model:
    """Publishes versions and deltas, and works out each state's scores without the lookup."""

    def __init__(self, folder: Path, request_rows: int) -> None:
        self.repository, self._delta_file = folder / "repository", folder / "delta.parquet"
        self._rng = np.random.default_rng(0)
        self._numbers = zipf_rows(
            self._rng, TABLE_ROWS, (_DISTINCT_REQUESTS, request_rows, FEATURES)
        )
        self.ids = raw_ids(self._numbers)
        self.dense = self._rng.random((_DISTINCT_REQUESTS, request_rows, DENSE), np.float32)
        self.scores: dict[State, list[Floats]] = {}
        self.state = (0, 0)
        self.new_version()()

    def new_version(self) -> Callable[[], Path]:
        """Build it aside. What is returned publishes it, and gives its path."""
        number, staging = self.state[0] + 1, self.repository.with_name("staging")
        self._rows = self._random_rows(TABLE_ROWS)
        chunk = Chunk(self._rows, raw_ids(np.arange(TABLE_ROWS)))
        table = SourceTable(Table("all", WIDTH, True, TABLE_ROWS), [chunk])
        weights = random_weights((DENSE, 512, 256, WIDTH), FEATURES, (512, 256, 1), seed=number)
        spec = Spec("log1p", features=tuple(Feature(f"C{n}", "all") for n in range(FEATURES)))
        place = staging if number > 1 else self.repository
        folder = convert(Source(NAME, (table,), weights), spec, place, NAME).folder
        self._graph = OnnxCpuExecutor(folder / DENSE_GRAPH, 1)
        self._enter((number, 0))
        for old in versions(self.repository / NAME)[:-1]:
            shutil.rmtree(old)
        return lambda: folder.rename(self.repository / NAME / str(number))

    def new_delta(self) -> Callable[[], Path]:
        numbers = self._rng.choice(TABLE_ROWS, DELTA_ROWS, replace=False)
        self._rows[numbers] = rows = self._random_rows(DELTA_ROWS)
        vectors = pa.FixedSizeListArray.from_arrays(rows.reshape(-1), WIDTH)
        pq.write_table(pa.table({"id": raw_ids(numbers), "embedding": vectors}), self._delta_file)
        self._enter((self.state[0], self.state[1] + 1))
        return self._update

    def _update(self) -> Path:
        command = [_CTRSERVE, "update", str(self.repository / NAME), str(self._delta_file)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return self.repository / NAME / str(self.state[0]) / DELTAS / f"{self.state[1]}.delta"

    def _random_rows(self, count: int) -> Floats:
        return self._rng.random((count, WIDTH), np.float32) - np.float32(0.5)

    def _enter(self, state: State) -> None:
        self.state = state
        self.scores[state] = [
            run_on_host(self._graph, dense, self._rows[numbers].reshape(len(dense), -1))
            for dense, numbers in zip(self.dense, self._numbers, strict=True)
        ]


@dataclass(frozen=True, slots=True)
class Reply:
    due: float
    seconds: float
    outcome: str  # right, wrong, refused or failed


class Load:
    def __init__(self, url: str, model: Model) -> None:
        self.replies: list[Reply] = []
        self.first_seen: dict[State, float] = {}
        self._model, self._client = model, triton.InferenceServerClient(url)
        key = access.read_key(access.API_KEY)
        self._headers = access.key_headers(access.API_HEADER, key, "grpc")
        self._inputs = [
            [
                triton.InferInput(packed.DENSE, dense.shape, "FP32").set_data_from_numpy(dense),
                triton.InferInput(packed.IDS, ids.shape, "INT64").set_data_from_numpy(ids),
            ]
            for dense, ids in zip(model.dense, model.ids, strict=True)
        ]

    def run(self, rate: float, seconds: float, stop: threading.Event | None = None) -> list[Reply]:
        """Send at `rate`, and return the replies once all have come."""
        first, start, sent = len(self.replies), time.monotonic(), 0
        stop = stop or threading.Event()
        while sent < rate * seconds and not stop.wait(start + sent / rate - time.monotonic()):
            self._send(sent % _DISTINCT_REQUESTS, start + sent / rate)
            sent += 1
        while len(self.replies) < first + sent:
            time.sleep(0.01)
        return self.replies[first:]

    def close(self) -> None:
        self._client.close()

    def _send(self, number: int, due: float) -> None:
        self._client.async_infer(
            NAME,
            self._inputs[number],
            functools.partial(self._receive, number, due),
            client_timeout=_TIMEOUT_SECONDS,
            headers=self._headers,
        )

    def _receive(self, number: int, due: float, result: Any, error: Any) -> None:
        seconds = time.monotonic() - due
        if error is not None:
            outcome = "refused" if error.status() == "StatusCode.UNAVAILABLE" else "failed"
        else:
            version, deltas = (
                int(result.get_response().model_version),
                result.as_numpy(packed.DELTA),
            )
            state = (version, int(deltas[0, 0]))
            self.first_seen.setdefault(state, due + seconds)
            known = self._model.scores.get(state)
            right = (
                known and np.abs(result.as_numpy(packed.SCORE) - known[number]).max() <= TOLERANCE
            )
            outcome = "right" if right else "wrong"
        self.replies.append(Reply(due, seconds, outcome))


@dataclass(frozen=True)
class Usage:
    """Summed over the supervisor, Triton and the backends. Mapped tables are not counted."""

    mebibytes: float
    descriptors: int


def usage(supervisor: psutil.Process) -> Usage:
    memory = descriptors = 0
    for process in (supervisor, *supervisor.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            info = process.memory_info()
            memory, descriptors = memory + info.rss - info.shared, descriptors + process.num_fds()
    return Usage(memory / (1 << 20), descriptors)


@contextlib.contextmanager
def served(model: Model) -> Iterator[tuple[psutil.Process, Load]]:
    http, grpc, metrics = free_ports(3)
    ports = [f"--http-port={http}", f"--grpc-port={grpc}", f"--metrics-port={metrics}"]
    command = [_CTRSERVE, "serve", str(model.repository), *ports, "--cache=10%", "--threads=1"]
    log = model.repository.with_name("server.log")
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as server:
        try:
            while "Ready:" not in log.read_text():
                if server.poll() is not None:
                    raise Error(f"the server did not start:\n{log.read_text()}")
                time.sleep(0.1)
            with contextlib.closing(Load(f"127.0.0.1:{grpc}", model)) as load:
                load.run(RATE, 1)
                yield psutil.Process(server.pid), load
        finally:
            server.terminate()
    for line in log.read_text().splitlines():
        if "warning" in line:
            print(f"server: {line}")


def summary(replies: list[Reply]) -> str:
    if not replies:
        return "no request"
    p50, p99, most = np.percentile([reply.seconds * 1e3 for reply in replies], [50, 99, 100])
    return f"{len(replies):6,} requests, p50 {p50:6.1f} ms, p99 {p99:6.1f} ms, max {most:6.1f} ms"


def soak(folder: Path, minutes: float) -> bool:
    """Each period has two deltas and then a swap, so every line shows a fresh version."""
    model = Model(folder, REQUEST_ROWS)
    periods = max(1, round(minutes))
    gap = minutes * 60 / periods / (DELTAS_PER_VERSION + 2)
    steps = [("delta", model.new_delta)] * DELTAS_PER_VERSION + [("swap", model.new_version)]
    events: dict[str, list[tuple[float, float]]] = {"delta": [], "swap": []}
    with served(model) as (supervisor, load):
        print(f"{RATE} requests/s of {REQUEST_ROWS} rows; deltas of {DELTA_ROWS:,} rows")
        stop, start, peak = threading.Event(), time.monotonic(), 0.0
        sender = threading.Thread(target=load.run, args=(RATE, np.inf, stop))
        sender.start()
        try:
            for period in range(periods):
                first, opened = len(load.replies), start + period * gap * (len(steps) + 1)
                for place, (kind, prepare) in enumerate(steps, 1):
                    publish = prepare()
                    time.sleep(max(0, opened + place * gap - time.monotonic()))
                    # By its own time: a delta may be served before its publisher has exited.
                    published = publish().stat().st_ctime - time.time() + time.monotonic()
                    while model.state not in load.first_seen:
                        if time.monotonic() > published + 4 * _TIMEOUT_SECONDS:
                            raise Error(f"the server never reached {model.state}")
                        peak = max(peak, usage(supervisor).mebibytes)
                        time.sleep(0.1)
                    events[kind].append((published, load.first_seen[model.state]))
                    time.sleep(_AFTERMATH_SECONDS)
                time.sleep(max(0, opened + (len(steps) + 1) * gap - time.monotonic()))
                now = usage(supervisor)
                print(
                    f"{time.monotonic() - start:4.0f} s: {now.mebibytes:4.0f} MiB, "
                    f"{now.descriptors} descriptors, {summary(load.replies[first:])}",
                    flush=True,
                )
        finally:
            stop.set()
            sender.join()
    replies = quiet = [reply for reply in load.replies if reply.due >= start]
    for kind, spans in events.items():
        during = {r for r in replies if any(a <= r.due <= b + _AFTERMATH_SECONDS for a, b in spans)}
        quiet = [reply for reply in quiet if reply not in during]
        slowest = max(end - begin for begin, end in spans)
        print(
            f"{len(spans):3} {kind + 's':7}{summary(list(during))}; served within {slowest:.1f} s"
        )
    print(f"otherwise  {summary(quiet)}\nPeak memory {peak:.0f} MiB.")
    bad = {o: sum(r.outcome == o for r in replies) for o in ("wrong", "refused", "failed")}
    print(f"Of {len(replies):,} requests: " + ", ".join(f"{n} {o}" for o, n in bad.items()))
    return not any(bad.values())


def overload(folder: Path) -> bool:
    model = Model(folder, OVERLOAD_ROWS)
    with served(model) as (supervisor, load):
        for rate in (RATE * 2**doublings for doublings in itertools.count()):
            replies = load.run(rate, 2)  # until the server cannot keep up
            answered = [reply for reply in replies if reply.outcome == "right"]
            end = max(reply.due + reply.seconds for reply in answered)
            capacity = len(answered) / (end - min(reply.due for reply in replies))
            if capacity < 0.7 * rate:
                break
        print(f"Capacity: {capacity:.0f} requests/s of {OVERLOAD_ROWS} rows")
        for factor, seconds in ((0.5, 3), *[(3, OVERLOAD_SECONDS)] * 3, (0.5, 1), (0.5, 3)):
            replies = load.run(factor * capacity, seconds)
            print(
                f"{factor} x capacity for {seconds} s: {usage(supervisor).mebibytes:.0f} MiB after"
            )
            for outcome in sorted({reply.outcome for reply in replies}, reverse=True):
                print(f"  {outcome:8}{summary([r for r in replies if r.outcome == outcome])}")
    return all(reply.outcome in ("right", "refused") for reply in load.replies)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m loadtests.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=15, help="default: %(default)s")
    parser.add_argument("--overload", action="store_true", help="measure that instead; a minute")
    arguments = parser.parse_args()
    if not 0 < arguments.minutes <= 24 * 60:
        parser.error("--minutes must be above 0, and at most a day")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is stopped
    try:
        with tempfile.TemporaryDirectory(prefix="ctrserve-soak-") as name:
            folder = Path(name)
            passed = overload(folder) if arguments.overload else soak(folder, arguments.minutes)
    except Error as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
