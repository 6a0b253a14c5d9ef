"""The pod's probes. Neither sends an inference, which an overloaded server would refuse."""

import argparse
import sys
from pathlib import Path

from embedding_backend.base.errors import Error
from serving.deploy.calls import call, model_route
from serving.protocol import environment, heartbeat
from serving.protocol.status import served_versions, status_folder


def check_live(status: Path, address: str, stall_seconds: int) -> None:
    """Fail only for a fault that the supervisor has not noticed.

    The supervisor withdraws its list of models while it restarts Triton, and exits if that does not
    help.
    """
    if not status.is_dir():
        raise Error(f"no server has started: there is no folder {status}")
    if served_versions(status) is not None:
        _check_progress(status, address, stall_seconds)


def check_ready(status: Path, address: str, stall_seconds: int) -> None:
    """Fail unless Triton and every instance are making progress, and each served model is ready."""
    models = served_versions(status)
    if models is None:
        raise Error("the server is loading its models, restarting or stopped")
    if not models:
        raise Error("every model has been retired")
    _check_progress(status, address, stall_seconds)
    for model in models:
        call(address, model_route(model, "ready"), timeout=stall_seconds)


def _check_progress(status: Path, address: str, stall_seconds: int) -> None:
    if faults := heartbeat.faults(status, stall_seconds):
        raise Error("; ".join(faults))
    call(address, "/v2/health/live", timeout=stall_seconds)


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
    status = status_folder()
    if status is None:
        parser.error(f"set {environment.STATUS_DIR} to one folder for the server and its probes")
    try:
        checks[arguments.check](status, arguments.http, arguments.stall_seconds)
    except (Error, OSError) as error:
        sys.exit(f"not {arguments.check}: {error}")


if __name__ == "__main__":
    main()
