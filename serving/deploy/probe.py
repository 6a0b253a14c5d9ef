"""The pod's probes. Neither sends an inference, which an overloaded server would refuse."""

import argparse
import sys
import time
from pathlib import Path

from embedding_backend.base.errors import Error
from serving.deploy.calls import call, model_route
from serving.protocol import environment, heartbeat
from serving.protocol.status import lacking_models, served_versions, status_folder

NOTICE_SECONDS = 2  # in which the supervisor sees a backend's fault, and withdraws its model


def check_live(status: Path, address: str, stall_seconds: int) -> None:
    """Fail only for a fault that the supervisor has not noticed.

    The supervisor withdraws its list of models while it restarts Triton, and exits if that does not
    help.
    """
    if not status.is_dir():
        raise Error(f"no server has started: there is no folder {status}")
    if served_versions(status) is not None:
        _check_backends(status, stall_seconds)
        call(address, "/v2/health/live", timeout=stall_seconds)


def check_ready(status: Path, address: str, stall_seconds: int) -> None:
    """Fail unless Triton and the served models are making progress and are ready.

    A model that goes down does not fail the probe, as that would cut off the pod's other models.
    One that the server has never served does, so that a bad upgrade stops at its first pod.
    """
    if served_versions(status) is None:
        raise Error("the server is loading its models, restarting or stopped")
    if lacking := lacking_models(status):
        raise Error(f"the server has not been able to load {', '.join(lacking)}; see its log")
    call(address, "/v2/health/live", timeout=stall_seconds)
    try:
        _check_models(status, address, stall_seconds)
    except Error:
        time.sleep(NOTICE_SECONDS)
        _check_models(status, address, stall_seconds)


def _check_models(status: Path, address: str, stall_seconds: int) -> None:
    models = served_versions(status)
    if not models:
        raise Error("every model is down or has been retired")
    _check_backends(status, stall_seconds)
    for model in models:
        call(address, model_route(model, "ready"), timeout=stall_seconds)


def _check_backends(status: Path, stall_seconds: int) -> None:
    if faults := heartbeat.faults(status, stall_seconds):
        raise Error("; ".join(map(str, faults)))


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
