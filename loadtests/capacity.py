"""Find the highest request rate at which a server holds a p99 latency, and write a report."""

import argparse
import contextlib
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import loadtests.generator.extra  # noqa: F401  # isort: split
from embedding_backend.base.errors import Error, InputError
from loadtests.generator.fleet import local_fleet
from loadtests.generator.lookup_counter import LookupCounter
from loadtests.generator.outcome import Verdict
from loadtests.generator.report import EXIT_ERROR, HEADINGS, PLOT, Report, Step, write_report
from loadtests.generator.schedule import Schedule
from loadtests.generator.search import search
from loadtests.generator.workload import Workload, add_option, add_workload_options, between
from serving.protocol.metrics_page import Scraper


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ctrserve loadtest capacity",
        description=__doc__,
        epilog="Exit status: 0 a rate held; 1 the target was missed or a reply was wrong; "
        "2 the test could not run; 3 the generator fell behind before the server did.",
    )
    parser.add_argument("--url", required=True, metavar="HOST:PORT", help="the server")
    parser.add_argument(
        "--p99-ms", required=True, type=between(0.001), metavar="N", help="the latency target"
    )
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="for the report")
    add_option(parser, "--metrics", "HOST:PORT", str, "", "the metrics port, for hit rates")
    add_workload_options(parser)
    add_option(parser, "--workers", "N", between(1, 256), 1, "generator processes, a core each")
    add_option(parser, "--seconds", "N", between(0.1), 10, "the length of each step")
    add_option(parser, "--warm-up", "N", between(0.0), 5, "seconds of load before the first step")
    add_option(parser, "--start-rate", "N", between(1.0, 1e6), 50, "requests/s of the first step")
    add_option(parser, "--max-rate", "N", between(1.0, 1e6), 100_000, "the most requests/s to try")
    add_option(parser, "--min-rate", "N", between(0.0, 1e6), 0, "fail unless this rate holds")
    return parser


def _print_row(cells: Sequence[str]) -> None:
    print(*(f"{cell:>10}" for cell in cells[:-1]), "", cells[-1], flush=True)


def _measure(workload: Workload, options: argparse.Namespace) -> Report:
    """Warm the server up, then search for its capacity, printing each step as it ends."""
    steps: list[Step] = []
    with contextlib.ExitStack() as stack:
        counter = None
        if options.metrics:
            scraper = stack.enter_context(contextlib.closing(Scraper(options.metrics)))
            counter = LookupCounter(scraper, workload.model)
        driver = stack.enter_context(local_fleet(workload, options.workers))

        def run(rate: float, seconds: float) -> Step:
            outcome = driver.run(Schedule(rate, seconds, options.p99_ms))
            return counter.step(outcome) if counter else Step(outcome)

        def attempt(rate: float) -> Verdict:
            steps.append(run(rate, options.seconds))
            _print_row(steps[-1].cells())
            return steps[-1].outcome.verdict

        print(*driver.notes, f"Testing {driver.workload}.\n", sep="\n", flush=True)
        if options.warm_up:
            run(min(options.start_rate, options.max_rate), options.warm_up)
        _print_row(HEADINGS)
        rate = search(attempt, options.start_rate, options.max_rate, options.min_rate)
    return Report(driver.workload, steps, rate, options.min_rate)


def _run(options: argparse.Namespace) -> int:
    """Measure, write the report, and return the exit status."""
    workload = Workload.from_options(options.url, options)
    if options.min_rate > options.max_rate:
        raise InputError("--min-rate is above --max-rate")
    options.out.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=options.out).close()  # fail now, not after the run
    report = _measure(workload, options)
    print("", *report.conclusion(), sep="\n", flush=True)

    from loadtests.generator.plot import write_plot  # matplotlib is slow to import

    write_plot(report, options.out / PLOT)
    print(f"Report: {write_report(report, options.out)}")
    return report.exit_status


def main() -> int:
    options = _parser().parse_args()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the workers die with this process
    try:
        return _run(options)
    except (Error, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return EXIT_ERROR


if __name__ == "__main__":
    sys.exit(main())
