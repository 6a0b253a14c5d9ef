"""Check serving, speed and the tests on a GPU within ten minutes, and write one report.

Run it in the root of a checkout.
"""

import argparse
import os
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec

from loadtests.gpu_check.machine import Machine
from loadtests.gpu_check.process import GRACE_SECONDS, Run, run_within
from loadtests.gpu_check.report import report, summary
from loadtests.gpu_check.sections import NAMES, Section, run_sections, sections_for

TOTAL_SECONDS = 560  # The rest of ten minutes is for unpacking the bundle.
DESCRIBE_SECONDS = 90


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m loadtests.gpu_check", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(NAMES)}; by default, all")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses")
    parser.add_argument("--report", type=Path, default=Path("report/gpu-check.md"))
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(NAMES):
        parser.error(f"there is no section {min(unknown)}; choose from {', '.join(NAMES)}")
    deadline = time.monotonic() + TOTAL_SECONDS
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the section is stopped
    try:
        arguments.report.unlink(missing_ok=True)  # An older one would be taken for this run's.
        machine = _describe(arguments.device)
        sections = sections_for(machine, arguments.sections or NAMES)
        passed = check(machine, sections, arguments.report, deadline)
    except KeyboardInterrupt:
        sys.exit(130)
    sys.exit(0 if passed else 1)


def check(
    machine: Machine,
    sections: Sequence[Section],
    path: Path,
    deadline: float,
    grace_seconds: float = GRACE_SECONDS,
) -> bool:
    """Run the sections, and write the report again after each.

    Returns whether at least one ran, and all that ran passed.
    """
    runs: dict[str, Run] = {}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(report(machine, sections, runs), encoding="utf-8")
    for section, run in run_sections(sections, deadline, grace_seconds):
        runs[section.title] = run
        path.write_text(report(machine, sections, runs), encoding="utf-8")
    print(f"\n{summary(machine, sections, runs)}\n\nThe whole report is in {path}.")
    return {run.status for run in runs.values()} == {0}


def _describe(device: str) -> Machine:
    command = [sys.executable, "-m", "loadtests.gpu_check.machine", device]
    run = run_within(command, DESCRIBE_SECONDS, os.environ)
    if run.status is None:
        sys.exit(f"error: torch did not describe this machine within {DESCRIBE_SECONDS} s")
    if run.status:
        sys.exit(run.errors.strip() or f"error: importing torch ended with status {run.status}")
    return msgspec.json.decode(run.output, type=Machine)


if __name__ == "__main__":
    main()
