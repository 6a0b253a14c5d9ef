"""The load tests of `make install-check`, in a folder that holds `venv` and the demo's `repo`."""

import subprocess
import sys
from pathlib import Path

from tests.support.servers import serve

COMMANDS = (
    "capacity --p99-ms=60000 --warm-up=0 --seconds=1 --start-rate=10 --max-rate=10 --out=report",
    "run --headless --only-summary --p99-ms=60000 --seconds=1 --rate=10",
    "perf-input --requests=2 --out=input.json",
)

if __name__ == "__main__":
    work = Path(sys.argv[1])
    program = work / "venv/bin/ctrserve"
    with serve("repo", program=program, cwd=work) as server:
        for command in COMMANDS:
            flags = [f"--url={server.grpc}", "--model=demo", "--repository=repo"]
            words = [program, "loadtest", *command.split(), *flags]
            subprocess.run(words, cwd=work, stdin=subprocess.DEVNULL, check=True, timeout=300)
