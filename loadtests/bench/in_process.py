"""Whole models in process, beside ONNX Runtime, OpenVINO and torch.compile.

    python -m loadtests.bench.in_process [MODEL ...] [--threads N] [--peers PEER ...]

With CTRSERVE_REFERENCE_DATA, it adds a Kaggle-size DLRM that it trains on the real Criteo rows.
"""

import argparse
import importlib.util
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from embedding_backend.base.arrays import Array
from loadtests.bench import named
from loadtests.bench.peak import peak_multiplications
from loadtests.bench.peers import WholeModel, export_whole
from loadtests.bench.rounds import interleave, print_markdown, processor, ratio
from loadtests.bench.trained import trained
from loadtests.bench.workloads import MODELS, BenchModel
from serving.compiler.lowering import lower
from serving.compiler.targets import host_targets
from serving.convert.named.pipeline import convert_graph, read_graph_source
from serving.convert.spec import Spec
from serving.protocol.named import Tensors
from serving.repository.layout import DENSE_GRAPH
from serving.scoring.engine import Engine
from serving.scoring.onnx_cpu import CPU_PROVIDER, open_session

ROUNDS, ROUND_SECONDS, DISTINCT_ROWS = 21, 0.04, 16_384
TRAINED = "trained"
NAMED: dict[str, type[named.DeepFm | named.Din]] = {"DeepFM": named.DeepFm, "DIN": named.Din}
Score = Callable[[Tensors], Array]


@dataclass(frozen=True)
class Workload:
    """One model, in the form that each contender takes."""

    version: Path
    whole_graph: Path
    module: torch.nn.Module
    requests: Callable[[int, int], list[Tensors]]  # so many, of so many rows each


def _onnx_runtime(workload: Workload, threads: int) -> Score:
    session = open_session(workload.whole_graph, threads, [CPU_PROVIDER])
    outputs = [session.get_outputs()[0].name]
    return lambda request: session.run(outputs, request)[0]


def _openvino(workload: Workload, threads: int) -> Score:
    if importlib.util.find_spec("openvino_telemetry"):
        sys.exit("OpenVINO would report its use over the network; uninstall openvino-telemetry")
    import openvino

    options = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",  # It would otherwise use bfloat16 where it can.
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_CPU_PINNING": False,
    }
    call = (
        openvino.Core().compile_model(workload.whole_graph, "CPU", options).create_infer_request()
    )
    return lambda request: call.infer(request, share_inputs=True, share_outputs=True)[0]


def _torch_compile(workload: Workload, threads: int) -> Score:
    torch.set_num_threads(threads)
    torch.compiler.reset()
    compiled = torch.compile(workload.module.eval(), dynamic=False)

    @torch.inference_mode()
    def score(request: Tensors) -> Any:
        return compiled(*map(torch.from_numpy, request.values())).numpy()

    return score


PEERS = {"onnxruntime": _onnx_runtime, "openvino": _openvino, "torch.compile": _torch_compile}


def _workload(name: str, folder: Path) -> Workload:
    graph = folder / "whole.onnx"
    if name in NAMED:
        torch.manual_seed(0)
        module, rng = NAMED[name](), np.random.default_rng(0)
        named.export(module, graph)
        version = convert_graph(read_graph_source(graph, Spec()), Spec(), folder, name).folder
        return Workload(
            version, graph, module, lambda n, rows: [module.request(rng, rows) for _ in range(n)]
        )
    model: BenchModel = MODELS.get(name) or trained(
        MODELS["Kaggle"], Path(os.environ["CTRSERVE_REFERENCE_DATA"], "criteo/kaggle_labelled.tsv")
    )
    export_whole(model, graph)
    return Workload(model.publish(folder, name), graph, WholeModel(model), model.requests)


def _compare(
    name: str, workload: Workload, peers: Sequence[str], threads: int, peak: float
) -> Iterator[list[str]]:
    engine = Engine.load(workload.version, threads=threads, dense_executor="compiled")
    scorers: dict[str, Score] = {"ours": lambda request: engine.infer(request).popitem()[1]}
    scorers |= {peer: PEERS[peer](workload, threads) for peer in peers}
    products = lower(onnx.load(workload.version / DENSE_GRAPH), host_targets()[0]).multiplications
    for rows in (1, 16, 256, 2048) if name in ("Kaggle", TRAINED) else (1, 256):
        requests = workload.requests(DISTINCT_ROWS // max(8, rows), rows)
        for peer in peers:
            for request in requests[:4]:
                np.testing.assert_allclose(
                    scorers["ours"](request), scorers[peer](request), atol=2e-5
                )
        contenders: dict[str, Callable[[int], object]] = {
            label: lambda number, score=score, own=requests: score(own[number % len(own)])  # type: ignore[misc]
            for label, score in scorers.items()
        }
        once = interleave({"ours": contenders["ours"]}, 4, 3)["ours"].min()
        seconds = interleave(contenders, max(1, int(ROUND_SECONDS / once)), ROUNDS)
        ours = float(np.median(seconds["ours"]))
        ratios = [ratio(seconds["ours"], seconds[peer]) for peer in peers]
        share = rows * products / ours / peak / threads
        yield [f"{name}, {rows:,}", f"{ours * 1e6:,.0f}", f"{share:.0%}", *ratios]


def main() -> None:
    has_log = bool(os.environ.get("CTRSERVE_REFERENCE_DATA"))
    known = [*MODELS, *NAMED, *([TRAINED] if has_log else [])]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(known))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(known):
        parser.error(f"there is no model {min(unknown)}; choose from {', '.join(known)}")
    peak = peak_multiplications()
    print(f"{processor()}, {host_targets()[0].name}: a core's peak is {peak / 5e8:.0f} GFLOP/s.")

    def lines() -> Iterator[list[str]]:
        for name in arguments.models or known:
            with tempfile.TemporaryDirectory(prefix="ctrserve-bench-") as folder:
                workload = _workload(name, Path(folder))
                yield from _compare(name, workload, arguments.peers, arguments.threads, peak)

    headings = ["model, rows a request", "µs", "of peak", *(f"vs {p}" for p in arguments.peers)]
    print_markdown(headings, lines())


if __name__ == "__main__":
    main()
