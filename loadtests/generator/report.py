"""What a capacity search found: a conclusion, a table, and the files that hold them."""

import html
import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path

from embedding_backend.base.files import atomic_write
from loadtests.generator.outcome import Outcome, Verdict
from loadtests.generator.workload import Workload

HEADINGS = ("offered/s", "answered/s", "rows/s", "p50 ms", "p99 ms", "lag ms", "hits", "verdict")
PLOT = "capacity.png"
EXIT_STATUS = {Verdict.HELD: 0, Verdict.MISSED: 1, Verdict.WRONG: 1, Verdict.GENERATOR: 3}
EXIT_ERROR = 2

_FEW_REQUESTS = 500


@dataclass(frozen=True)
class Step:
    """One rate that the search tried, with the server's count of its lookups."""

    outcome: Outcome
    hit_rate: float | None = None  # of known ids; None when the server's metrics did not say
    unknown_share: float | None = None

    def cells(self) -> tuple[str, ...]:
        """Format the step as a row under `HEADINGS`."""
        outcome = self.outcome
        rates = (outcome.schedule.rate, outcome.requests_per_second, outcome.rows_per_second)
        return (
            *(f"{rate:,.0f}" for rate in rates),
            *(f"{time:,.1f}" for time in (outcome.p50_ms, outcome.p99_ms, outcome.lag_p99_ms)),
            "-" if self.hit_rate is None else f"{self.hit_rate:.1%}",
            outcome.verdict,
        )


@dataclass(frozen=True)
class Report:
    """A whole capacity search."""

    workload: Workload
    steps: list[Step]  # in the order run
    rate: float  # the highest that held, or 0
    needed: float  # the rate that must hold: --min-rate

    @property
    def best(self) -> Step | None:
        """The step at the highest rate that held, if any did."""
        return next((step for step in self.steps if step.outcome.schedule.rate == self.rate), None)

    @property
    def limit(self) -> Outcome | None:
        """The run that ended the search: one with wrong replies, or the slowest not to hold."""
        failed = [step.outcome for step in self.steps if step.outcome.verdict is not Verdict.HELD]
        wrong = [outcome for outcome in failed if outcome.verdict is Verdict.WRONG]
        return min(wrong or failed, key=lambda outcome: outcome.schedule.rate, default=None)

    @property
    def exit_status(self) -> int:
        if self.rate and self.rate >= self.needed:
            return 0
        return EXIT_STATUS[self.limit.verdict if self.limit else Verdict.MISSED]

    def conclusion(self) -> list[str]:
        """Say what the search found, and any reason to doubt it, in a sentence a line."""
        best, limit = self.best, self.limit
        target = f"a p99 of {self.steps[0].outcome.schedule.p99_ms:g} ms"
        lines = [f"No rate held {target}."]
        if limit and limit.verdict is Verdict.WRONG:
            lines = ["The server gave wrong replies, so no rate counts."]
        if best:
            bound = "" if limit and limit.verdict is Verdict.MISSED else ", and perhaps more"
            lines = [
                f"The server holds {target} at {self.rate:,.0f} requests/s "
                f"({best.outcome.rows_per_second:,.0f} rows/s){bound}."
            ]
        if limit:
            lines.append(f"At {limit.schedule.rate:,.0f} requests/s: {limit.explanation()}.")
        else:
            lines.append("The search stopped at --max-rate.")
        if best and self.rate < self.needed:
            lines.append(f"That is short of the {self.needed:,g} requests/s of --min-rate.")
        if best and best.outcome.requests < _FEW_REQUESTS:
            lines.append(f"That p99 rests on {best.outcome.requests} requests; raise --seconds.")
        unknown = (best or self.steps[-1]).unknown_share
        if unknown is not None and unknown > self.workload.unknown + 0.5:
            advice = "--repository sends its own ids"
            if self.workload.log:
                advice = "check the log, and how --ids reads it"
            elif self.workload.kind != "packed":
                advice = "--log sends real ones"
            lines.append(
                f"{unknown:.0%} of the ids were unknown to the model and cost no row read; "
                f"{advice}."
            )
        return lines


def write_report(report: Report, folder: Path) -> Path:
    """Write report.json and the page, which shows PLOT, and return the page's path."""
    figures = {
        "workload": asdict(report.workload),
        "rate": report.rate,
        "conclusion": report.conclusion(),
        "steps": [_figures(step) for step in report.steps],
    }
    page = folder / "report.html"
    for path, text in (
        (folder / "report.json", json.dumps(figures, indent=2)),
        (page, _page(report)),
    ):
        with atomic_write(path) as temporary:
            temporary.write_text(text + "\n", encoding="utf-8", errors="replace")
    return page


def _figures(step: Step) -> dict[str, object]:
    """Return a step as report.json holds it: with the schedule as `plan`, and no infinity."""
    outcome = asdict(step.outcome)
    schedule = outcome.pop("schedule")
    finite = {key: None if value == math.inf else value for key, value in outcome.items()}
    lookups = {"hit_rate": step.hit_rate, "unknown_share": step.unknown_share}
    return {"verdict": step.outcome.verdict, "plan": schedule, **finite, **lookups}


def _page(report: Report) -> str:
    def tags(tag: str, texts: tuple[str, ...] | list[str]) -> str:
        return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

    title = [f"Capacity of {report.workload.model}"]
    rows = "\n".join(f"<tr>{tags('td', step.cells())}</tr>" for step in report.steps)
    return f"""\
<!doctype html>
<meta charset="utf-8">
{tags("title", title)}
<style>
body {{ font-family: sans-serif; max-width: 70em; margin: 2em auto }}
img {{ width: 100% }}
td, th {{ text-align: right; padding: 0.2em 0.8em }}
</style>
{tags("h1", title)}
{tags("p", [*report.conclusion(), f"Traffic: {report.workload}."])}
<img src="{PLOT}" alt="Latency against throughput, and the hit rate of each step">
<table>
<tr>{tags("th", HEADINGS)}</tr>
{rows}
</table>
<p>Latency runs from the time a request was due, and is infinite for one that failed or was
skipped. Lag is the 99th percentile of how late the generator sent.</p>"""
