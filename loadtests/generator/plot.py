"""A capacity search as a picture: latency against throughput, and the hit rate of each step."""

import math
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter, StrMethodFormatter

from embedding_backend.base.files import atomic_write
from loadtests.generator.outcome import Verdict
from loadtests.generator.report import Report


def write_plot(report: Report, path: Path) -> None:
    """Draw a report's two charts into a PNG file."""
    figure = Figure(figsize=(11, 4.4), layout="constrained")
    workload = report.workload
    title = f"{workload.model} over {workload.protocol}, {workload.size}"
    figure.suptitle(title, parse_math=False)
    _plot_latency(figure.add_subplot(1, 2, 1), report)
    _plot_hit_rate(figure.add_subplot(1, 2, 2), report)
    with atomic_write(path) as temporary:
        figure.savefig(temporary, format="png", dpi=110)


def _plot_latency(axes: Axes, report: Report) -> None:
    runs = sorted((step.outcome for step in report.steps), key=lambda run: run.schedule.rate)
    valid = [run for run in runs if run.verdict is not Verdict.GENERATOR]
    rates = [run.requests_per_second for run in valid]
    axes.plot(rates, [run.p99_ms for run in valid], "o-", label="p99")
    axes.plot(rates, [run.p50_ms for run in valid], "o-", label="p50", markersize=4)
    target = runs[0].schedule.p99_ms
    axes.axhline(target, color="tab:red", linestyle="--", label=f"target, {target:g} ms")
    finite = [ms for run in runs for ms in (run.p99_ms, run.p50_ms) if ms < math.inf]
    top = 2 * max([target, *finite])  # where an infinite latency is drawn
    behind = [run for run in runs if run.verdict is Verdict.GENERATOR]
    failing = [run for run in valid if run.p99_ms == math.inf]
    for marked, style, label in (
        (behind, "kx", Verdict.GENERATOR),
        (failing, "r^", "over 1% failed"),
    ):
        if marked:
            heights = [min(run.p99_ms, top) for run in marked]
            axes.plot([run.requests_per_second for run in marked], heights, style, label=label)
    if best := report.best:
        label = f"holds at {report.rate:,.0f} offered/s"
        axes.axvline(
            best.outcome.requests_per_second, color="tab:green", linestyle=":", label=label
        )
    axes.set(title="Latency against throughput", xlabel="requests answered a second")
    axes.set(ylabel="ms from the time due", yscale="log", xlim=(0, None))
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)
    axes.legend()


def _plot_hit_rate(axes: Axes, report: Report) -> None:
    steps = report.steps
    axes.set(title="Cache hit rate", xlabel="requests offered a second, in the order run")
    axes.set(ylim=(-0.03, 1.03), xlim=(-0.5, len(steps) - 0.5))
    labels = [f"{step.outcome.schedule.rate:,.0f}" for step in steps]
    axes.set_xticks(range(len(steps)), labels, rotation=45 if len(steps) > 9 else 0)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    if all(step.unknown_share is None for step in steps):
        axes.text(0.5, 0.5, "not measured: see --metrics", ha="center", transform=axes.transAxes)
        return
    for shares, label, colour in (
        ([step.hit_rate for step in steps], "hits, of known ids", "tab:green"),
        ([step.unknown_share for step in steps], "unknown, of all ids", "tab:gray"),
    ):
        axes.plot([math.nan if s is None else s for s in shares], "o-", label=label, color=colour)
    axes.grid(alpha=0.3)
    axes.legend()
