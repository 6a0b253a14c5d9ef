"""The real command line and the real server, as child processes on loopback."""

import contextlib
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from serving.protocol.metrics_page import samples
from serving.supervisor.ports import free_ports
from tests.support.running import RUNNING_LOGS

CTRSERVE = str(Path(sys.executable).parent / "ctrserve")


def ctrserve(*arguments, check=True, **options):
    """Run the command, and fail on a traceback or, with `check`, on any error."""
    done = subprocess.run(
        [CTRSERVE, *map(str, arguments)], capture_output=True, text=True, timeout=400, **options
    )
    assert "Traceback" not in done.stderr, done.stderr
    assert not check or done.returncode == 0, done.stderr
    return done


@dataclass
class RunningServer:
    """A `ctrserve serve` process, with its log and the HOST:PORT of each of its ports."""

    process: subprocess.Popen
    log: Path
    http: str
    grpc: str
    metrics: str

    def url(self, protocol):
        return {"http": self.http, "grpc": self.grpc}[protocol]

    def scrape(self):
        with urllib.request.urlopen(f"http://{self.metrics}/metrics", timeout=10) as reply:
            return reply.read().decode()

    def is_ready(self, model=None):
        route = f"models/{model}" if model else "health"
        try:
            urllib.request.urlopen(f"http://{self.http}/v2/{route}/ready", timeout=30).close()
        except OSError:
            return False
        return True

    def metric(self, name, model):
        """Sum a model's series of one of ctrserve's metrics."""
        series = samples(self.scrape(), f"ctrserve_{name}{{")
        return sum(sample.value for sample in series if sample.labels["model"] == model)

    def backends(self, model=""):
        """Return the running backends, or those of `model`, which is NAME or NAME/VERSION."""
        children = psutil.Process(self.process.pid).children(recursive=True)
        found = []
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                if child.name().startswith("triton_python") and f"/models/{model}" in str(
                    child.cmdline()
                ):
                    found.append(child)
        return found

    def wait_for(self, text, times=1):
        """Wait until the server's log holds `text` so many times."""
        try:
            eventually(lambda: self.log.read_text().count(text) >= times, 120)
        except AssertionError:
            pytest.fail(f"the server never said {text!r}:\n{self.log.read_text()}")


def port_flags(ports):
    names = ("http", "grpc", "metrics")
    return [f"--{name}-port={port}" for name, port in zip(names, ports, strict=True)]


def eventually(condition, seconds=30):
    """Wait for a true value, and return it. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return value


def interrupt(process):
    """Send Ctrl-C, and kill the process if that does not end it."""
    process.send_signal(signal.SIGINT)
    try:
        process.wait(60)
    finally:
        process.kill()


@contextlib.contextmanager
def serve(repository, *flags, program=CTRSERVE, **options):
    """Serve a repository on free ports, and yield the server once it is ready.

    The options are those of `subprocess.Popen`.
    """
    ports = free_ports(3)
    with tempfile.NamedTemporaryFile("w", suffix=".log") as file:
        log = Path(file.name)
        command = [program, "serve", str(repository), *port_flags(ports), *flags]
        process = subprocess.Popen(command, stdout=file, stderr=subprocess.STDOUT, **options)
        RUNNING_LOGS.add(log)
        try:
            eventually(lambda: "Ready:" in log.read_text() or process.poll() is not None, 300)
            if process.poll() is not None:
                pytest.fail(f"the server did not start:\n{log.read_text()}")
            yield RunningServer(process, log, *(f"127.0.0.1:{port}" for port in ports))
        finally:
            RUNNING_LOGS.remove(log)
            interrupt(process)
            print(log.read_text())  # pytest shows this if a test fails.
