"""The server under test, as a child process on loopback, and the resources that it holds."""

import contextlib
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass

import psutil

from embedding_backend.base.errors import Error
from loadtests.soak.load import RATE, CheckedLoad
from loadtests.soak.model import CTRSERVE, SoakModel
from serving.supervisor.ports import free_ports


@dataclass(frozen=True)
class ResourceUsage:
    """What the supervisor, Triton and the backends hold together, not counting mapped tables."""

    mebibytes: float
    descriptors: int


def usage(supervisor: psutil.Process) -> ResourceUsage:
    memory = descriptors = 0
    for process in (supervisor, *supervisor.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            info = process.memory_info()
            open_files = process.num_fds()
            memory += info.rss - info.shared
            descriptors += open_files
    return ResourceUsage(memory / (1 << 20), descriptors)


@contextlib.contextmanager
def served(model: SoakModel) -> Iterator[tuple[psutil.Process, CheckedLoad]]:
    """Serve the model, warm it up, and yield the supervisor's process and a client.

    The server's warnings are printed after it has stopped.
    """
    http, grpc, metrics = free_ports(3)
    ports = [f"--http-port={http}", f"--grpc-port={grpc}", f"--metrics-port={metrics}"]
    command = [CTRSERVE, "serve", str(model.repository), *ports, "--cache=10%", "--threads=1"]
    log = model.repository.with_name("server.log")
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as server:
        try:
            while "Ready:" not in log.read_text():
                if server.poll() is not None:
                    raise Error(f"the server did not start:\n{log.read_text()}")
                time.sleep(0.1)
            with contextlib.closing(CheckedLoad(f"127.0.0.1:{grpc}", model)) as load:
                load.run(RATE, 1)
                yield psutil.Process(server.pid), load
        finally:
            server.terminate()
    for line in log.read_text().splitlines():
        if "warning" in line:
            print(f"server: {line}")
