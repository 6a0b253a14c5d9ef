"""The check's time limit and its report, with small programs for sections."""

import time
from dataclasses import replace

import psutil
import pytest

from loadtests.gpu_check.__main__ import check
from loadtests.gpu_check.machine import Machine
from loadtests.gpu_check.sections import NAMES, Section, sections_for
from tests.support.servers import eventually

MACHINE = Machine("Some Card", "Some Processor", {"torch": "2.11.0"}, has_cuda_provider=False)

# It ignores Ctrl-C, as does its child, which holds its output open.
STUBBORN = """
import os, signal, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
if child := os.fork():
    print("child", child)
time.sleep(100)
"""


def section(title, code, share=1, **options):
    return Section(title, ["-c", code], share, **options)


@pytest.fixture
def run(tmp_path):
    def run(*sections, seconds=100):
        path = tmp_path / "new/report.md"
        passed = check(MACHINE, sections, path, time.monotonic() + seconds, grace_seconds=0.5)
        return passed, path.read_text()

    return run


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_the_report_has_the_card_each_output_and_each_reason_to_skip(run, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    passed, report = run(
        section("Table", "import os; print('| interpreted |', 'TRITON_INTERPRET' in os.environ)"),
        section("Plain", "print('3 passed')", prints_markdown=False),
        section("Absent", "raise SystemExit(1)", why_skipped="it does not fit"),
    )
    assert passed
    assert report.startswith("# GPU check on Some Card\n\nSome Processor. torch 2.11.0.")
    assert "## Table\n\n| interpreted | False\n" in report
    assert "## Plain\n\n````text\n3 passed\n````" in report
    assert "| Absent | skipped: it does not fit |" in report


def test_a_failure_or_a_crash_fails_the_check_and_stops_no_other_section(run):
    passed, report = run(
        section("Failing", "raise SystemExit('a wrong score')"),
        section("Crashing", "import os; print('so far'); os.kill(os.getpid(), 9)"),
        section("Last", "pass"),
    )
    assert not passed
    for text in ("with exit status 1 |", "a wrong score", "with signal 9 |", "so far"):
        assert text in report
    assert "| Last | passed" in report


def test_a_section_that_hangs_is_killed_with_its_children_and_leaves_time_for_the_next(run):
    start = time.monotonic()
    passed, report = run(section("Hanging", STUBBORN), section("Last", "pass", 2), seconds=9)
    assert time.monotonic() < start + 9
    assert not passed
    assert "| Hanging | **timed out**" in report
    assert "| Last | passed" in report
    child = int(report.partition("child ")[2].split()[0])
    eventually(lambda: has_ended(child))


def test_the_report_is_there_before_the_check_ends(run, tmp_path):
    show = f"print(open({str(tmp_path / 'new/report.md')!r}).read())"
    _, report = run(section("First", "pass"), section("Second", show))
    earlier = report.partition("## Second")[2]
    assert "| First | passed" in earlier
    assert "| Second | **not finished** |" in earlier


def test_a_check_that_ran_nothing_does_not_pass(run):
    passed, _ = run(section("Absent", "pass", why_skipped="it was not asked for"))
    assert not passed


@pytest.mark.parametrize(
    ("machine", "chosen", "running"),
    [
        (replace(MACHINE, has_cuda_provider=True), NAMES, NAMES),
        (MACHINE, NAMES, ("serving", "benchmark", "tests")),
        (MACHINE, ["tests"], ("tests",)),
        (replace(MACHINE, card=None, has_cuda_provider=True), NAMES, ("serving",)),
    ],
)
def test_only_what_can_run_and_was_asked_for_is_run(machine, chosen, running):
    sections = dict(zip(NAMES, sections_for(machine, chosen), strict=True))
    assert tuple(name for name in NAMES if not sections[name].why_skipped) == running
    assert ("cuda" in sections["serving"].arguments) == (machine.card is not None)
