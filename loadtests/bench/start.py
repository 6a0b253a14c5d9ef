"""How long a new server takes to be ready, with and without an image's compiled kernels.

    python -m loadtests.bench.start REPO

Outside an image, it first compiles the kernels as a build does.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from embedding_backend.native.precompiled import KERNELS
from loadtests.bench.rounds import print_markdown, processor, ratio
from serving.supervisor.ports import free_ports

ROUNDS = 3


def start_seconds(repository: str, kernels: str) -> tuple[float, float]:
    """Start a server with an empty numba cache. Returns the elapsed and the processor seconds."""
    http, grpc, metrics = free_ports(3)
    ports = [f"--http-port={http}", f"--grpc-port={grpc}", f"--metrics-port={metrics}"]
    program = Path(sys.executable).with_name("ctrserve")
    command = [str(program), "serve", repository, *ports, "--device=cpu", "--cache=10%"]
    with tempfile.TemporaryDirectory() as scratch:
        variables = os.environ | {KERNELS: kernels, "NUMBA_CACHE_DIR": f"{scratch}/cache"}
        started = time.perf_counter()
        with subprocess.Popen(
            command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as server:
            assert server.stdout is not None
            try:
                if not any("Ready:" in line for line in server.stdout):
                    sys.exit(f"`ctrserve serve {repository}` does not start")
                elapsed, supervisor = time.perf_counter() - started, psutil.Process(server.pid)
                times = [each.cpu_times() for each in (supervisor, *supervisor.children(True))]
            finally:
                server.terminate()
                server.communicate()
    return elapsed, sum(t.user + t.system + t.children_user + t.children_system for t in times)


def main(repository: str) -> None:
    print(f"Starting on {repository}, with {processor()}.")
    with tempfile.TemporaryDirectory() as scratch:
        if not (kernels := os.environ.get(KERNELS)):
            kernels = f"{scratch}/kernels"
            variables = os.environ | {KERNELS: kernels, "NUMBA_CACHE_DIR": kernels}
            for module in ("embedding_backend.precompile", "serving.compiler.library"):
                subprocess.run([sys.executable, "-m", module], env=variables, check=True)
        rounds = [
            [start_seconds(repository, each) for each in (kernels, "")] for _ in range(ROUNDS)
        ]
    ready, cold = np.transpose(rounds, (1, 2, 0))  # each [clock, round]
    print_markdown(
        ("seconds", "with the kernels", "without", "faster by"),
        (
            (clock, f"{np.median(ours):.1f}", f"{np.median(peer):.1f}", ratio(ours, peer))
            for clock, ours, peer in zip(("elapsed", "processor"), ready, cold, strict=True)
        ),
    )


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
