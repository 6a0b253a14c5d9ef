"""The pod's probes. Neither sends an inference, which an overloaded server would refuse."""

import argparse
import json
import sys
from pathlib import Path

from embedding_backend.errors import Error
from serving.deploy.calls import call, model_route
from serving.server import environment, heartbeat


def check_live(status: Path, address: str, stall_seconds: int) -> None:
    """Every model instance is making progress, and Triton answers."""
    if not status.is_dir():
        raise Error(f"no server has started: there is no folder {status}")
    if faults := heartbeat.faults(status, stall_seconds):
        raise Error("; ".join(faults))
    call(address, "/v2/health/live", timeout=stall_seconds)


def check_ready(status: Path, address: str, stall_seconds: int) -> None:
    """The server is live, and so is each model that it set out to serve."""
    try:
        models = json.loads((status / environment.SERVED_MODELS).read_bytes())
    except FileNotFoundError:
        raise Error("the server is loading its models, or has stopped") from None
    check_live(status, address, stall_seconds)
    for model in models:
        call(address, model_route(model, "ready"), timeout=stall_seconds)


def main() -> None:
    checks = {"live": check_live, "ready": check_ready}
    parser = argparse.ArgumentParser(prog="python3 -m serving.deploy.probe", description=__doc__)
    parser.add_argument("check", choices=checks)
    parser.add_argument("--http", default="127.0.0.1:8000", metavar="HOST:PORT")
    parser.add_argument(
        "--stall-seconds",
        type=int,
        default=heartbeat.STALL_SECONDS,
        metavar="N",
        help="how long a batch or a silence may last (default: %(default)s)",
    )
    arguments = parser.parse_args()
    if arguments.stall_seconds < 1:
        parser.error("--stall-seconds must be 1 or more")
    status = environment.status_folder()
    if status is None:
        parser.error(f"set {environment.STATUS_DIR} to one folder for the server and its probes")
    try:
        checks[arguments.check](status, arguments.http, arguments.stall_seconds)
    except (Error, OSError) as error:
        sys.exit(f"not {arguments.check}: {error}")


if __name__ == "__main__":
    main()
