"""The check's part inside the cluster. It reads a step's name a line, and answers each in JSON."""

import argparse
import json
import sys
from pathlib import Path

from loadtests.cluster.callers import Callers
from loadtests.cluster.model import Repository

FIRST, SECOND, UPDATED = 1, 2, 3  # checkpoints: two versions, and a delta to the second


def _follow_steps(repository: Repository, host: str) -> None:
    repository.add_version(FIRST)
    print("{}", flush=True)
    sys.stdin.readline()  # The release is installed.
    callers = Callers(f"{host}:8000", f"{host}:8001", FIRST)
    print("{}", flush=True)
    for step in map(str.strip, sys.stdin):
        if step == "version":
            callers.allow(SECOND)
            repository.add_version(SECOND)
        elif step == "delta":
            callers.allow(UPDATED)
            repository.add_delta(UPDATED)
        elif step == "rollback":
            callers.allow(FIRST)
            repository.roll_back()
        callers.settle()
        if step == "last":
            callers.stop()
        print(json.dumps(vars(callers.take_tally())), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the repository")
    parser.add_argument("host", help="the release's Service")
    parser.add_argument("--s3-url", default="")
    parser.add_argument("--s3-endpoint", default="")
    arguments = parser.parse_args()
    repository = Repository(arguments.folder, arguments.s3_url, arguments.s3_endpoint)
    try:
        _follow_steps(repository, arguments.host)
    finally:
        repository.remove_uploads()


if __name__ == "__main__":
    main()
