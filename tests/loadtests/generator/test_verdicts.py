"""From what the workers saw to a verdict, a rate and a report."""

import json
import math

import pytest

from loadtests.generator.outcome import Tally, Verdict, combine
from loadtests.generator.plot import write_plot
from loadtests.generator.report import Report, Step, write_report
from loadtests.generator.schedule import Schedule
from loadtests.generator.search import search
from loadtests.generator.workload import Workload

FAST, SLOW = [0.01] * 1000, [0.2] * 1000
TALLIES = {
    Verdict.HELD: Tally(FAST, FAST),
    Verdict.MISSED: Tally(SLOW, FAST),
    Verdict.GENERATOR: Tally(SLOW, SLOW),
    Verdict.WRONG: Tally(FAST, FAST, {"<b>NaN": 100}, wrong=100),
}


def outcome(*tallies, rate=100):
    return combine(Schedule(rate, 10, p99_ms=50), tallies)


@pytest.mark.parametrize(
    ("tally", "verdict"),
    [
        *((tally, verdict) for verdict, tally in TALLIES.items()),
        (Tally(FAST[:990] + SLOW[:10], FAST), Verdict.HELD),
        (Tally(FAST[:989] + SLOW[:11], FAST), Verdict.MISSED),
        (Tally(FAST, FAST, {"queue full": 1}), Verdict.MISSED),
        (Tally(FAST, FAST, skipped=1), Verdict.GENERATOR),
        (Tally(SLOW, [0.12] * 1000), Verdict.MISSED),
        (Tally([0.055] * 1000, FAST), Verdict.MISSED),
        (Tally(SLOW, FAST, cpu=0.97), Verdict.GENERATOR),
        (Tally(FAST, FAST, cpu=0.97), Verdict.HELD),
    ],
)
def test_verdict(tally, verdict):
    assert outcome(tally).verdict is verdict


def test_quick_refusals_do_not_flatter_the_latency():
    seen = outcome(Tally(FAST, FAST, seconds=20), Tally([], FAST, {"queue full": 500}))
    assert (seen.p50_ms, seen.p99_ms, seen.requests_per_second) == (10, math.inf, 50)
    assert seen.explanation() == "500 of 1,500 requests failed, most often: queue full"


@pytest.mark.parametrize("capacity", [1, 7, 49, 50, 333, 1000, 5000])
@pytest.mark.parametrize("needed", [0, 3, 330, 340])
def test_the_search_comes_within_a_tenth_and_settles_the_needed_rate(capacity, needed):
    tried = []

    def attempt(rate):
        tried.append(rate)
        assert len(tried) < 20
        return Verdict.HELD if rate <= capacity else Verdict.MISSED

    found = search(attempt, 50, 1000, needed)
    assert max(tried) <= 1000
    assert len(set(tried)) == len(tried)
    assert (found >= needed) == (capacity >= needed)
    assert found == 0 if capacity == 1 else min(capacity, 1000) / 1.1 <= found <= capacity


def test_a_wrong_reply_voids_the_rates_that_held():
    assert search(lambda rate: Verdict.HELD if rate < 100 else Verdict.WRONG, 50, 1000, 0) == 0


@pytest.mark.parametrize(
    ("last", "rate", "needed", "status", "words"),
    [
        (Verdict.MISSED, 50, 0, 0, "at 50 requests/s (0 rows/s). At 100"),
        (Verdict.MISSED, 50, 80, 1, "short of the 80 requests/s"),
        (Verdict.GENERATOR, 50, 0, 0, "and perhaps more. At 100 requests/s: the generator could"),
        (Verdict.GENERATOR, 50, 80, 3, "the generator could not keep its rate"),
        (Verdict.WRONG, 0, 0, 1, "wrong replies"),
    ],
)
def test_conclusion_and_exit_status(last, rate, needed, status, words):
    steps = [Step(outcome(TALLIES[Verdict.HELD], rate=50)), Step(outcome(TALLIES[last]))]
    report = Report(Workload("127.0.0.1:1", "m"), steps, rate, needed)
    assert report.exit_status == status
    assert words in " ".join(report.conclusion())


def test_users_text_stays_text_in_the_report(tmp_path):
    name = r"<b>$\bad$"
    steps = [Step(outcome(tally, rate=n + 1), 0.5, 0.1) for n, tally in enumerate(TALLIES.values())]
    report = Report(Workload("127.0.0.1:1", name, log="<b>.tsv"), steps, 0, 0)
    write_plot(report, tmp_path / "plot.png")  # as mathematics, the name would not parse
    page = write_report(report, tmp_path).read_text()
    assert "<b>" not in page
    assert "&lt;b&gt;NaN" in page
    figures = json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)
    assert figures["workload"]["model"] == name
    assert [step["p99_ms"] for step in figures["steps"]] == [10, 200, 200, None]
