"""Serve three models through Triton, check them against the CPU, and print a Markdown table."""

import argparse
import secrets
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

from loadtests.bench.rounds import print_markdown
from loadtests.bench.workloads import MODELS
from loadtests.gpu_check.through_triton.models import DLRM, NAMED, RANKER, Models
from loadtests.gpu_check.through_triton.scores import check_scores
from loadtests.gpu_check.through_triton.throughput import Load, measure_throughput
from loadtests.gpu_check.through_triton.updates import check_updates
from serving.protocol.settings import Settings
from serving.supervisor.ports import on_free_ports
from serving.supervisor.server import Server

CACHE = "10%"

Checks = Mapping[str, Callable[[], str]]  # by title; each describes its result, or raises


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m loadtests.gpu_check.through_triton", description=__doc__
    )
    parser.add_argument("device", choices=("cuda", "cpu"))
    parser.add_argument("executor", choices=("compiled", "onnxruntime"))
    arguments = parser.parse_args()
    settings = server_settings(arguments.device, arguments.executor)
    print(
        f"One instance a model, with `--device {arguments.device} --cache {CACHE}` and "
        f"`dense_executor={arguments.executor}`. The DLRM is of Kaggle size."
    )
    with tempfile.TemporaryDirectory(prefix="ctrserve-gpu-check-") as folder:
        models = Models(Path(folder), MODELS["Kaggle"])
        with Server(models.repository, settings):
            passed = run_checks(all_checks(models, settings, Load()))
    sys.exit(0 if passed else 1)


def server_settings(device: str, executor: str) -> Settings:
    """Make the settings of a server on loopback, with the admin key that shared memory needs."""
    parameters = {"dense_executor": executor, "cache": CACHE}
    settings = Settings(device=device, parameters=parameters, admin_key=secrets.token_hex(16))
    return on_free_ports(settings)


def all_checks(models: Models, settings: Settings, load: Load) -> Checks:
    """List the checks of a running server. The updates come last, since they change the DLRM."""
    return {
        "a packed DLRM": partial(check_scores, models, settings, DLRM),
        "shared calls": partial(check_scores, models, settings, RANKER),
        "a named model": partial(check_scores, models, settings, NAMED),
        "the DLRM with shared memory": partial(measure_throughput, models, settings, load),
        "a delta and a swap under load": partial(check_updates, models, settings),
    }


def run_checks(checks: Checks) -> bool:
    """Print a row as each check ends, and return whether all passed."""
    failed = []

    def rows() -> Iterator[tuple[str, str, str]]:
        for title, check in checks.items():
            try:
                yield title, "passed", check()
            except Exception as error:  # The other checks may still pass.
                traceback.print_exc()
                failed.append(title)
                yield title, "**failed**", " ".join(str(error).replace("|", " ").split())

    print_markdown(("check", "result", "detail"), rows())
    return not failed


if __name__ == "__main__":
    main()
