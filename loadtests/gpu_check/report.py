"""The check's report, in Markdown."""

from collections.abc import Mapping, Sequence

from loadtests.gpu_check.machine import Machine
from loadtests.gpu_check.process import Run
from loadtests.gpu_check.sections import Section


def report(machine: Machine, sections: Sequence[Section], runs: Mapping[str, Run]) -> str:
    """Write the whole report. `runs` has the sections that have ended, by title."""
    parts = [summary(machine, sections, runs)]
    for section in sections:
        if run := runs.get(section.title):
            parts.append(f"## {section.title}")
            parts.append(run.output.strip() if section.prints_markdown else _verbatim(run.output))
            if run.errors.strip():
                opened = "" if run.status == 0 else " open"
                parts.append(f"<details{opened}><summary>Log</summary>")
                parts += [_verbatim(run.errors), "</details>"]
    return "\n\n".join(filter(None, parts)) + "\n"


def summary(machine: Machine, sections: Sequence[Section], runs: Mapping[str, Run]) -> str:
    """Write the head of the report: the machine, and a row for each section."""
    title = f"GPU check on {machine.card}" if machine.card else "GPU check: a rehearsal with no GPU"
    versions = ", ".join(f"{name} {version}" for name, version in machine.versions.items())
    lines = [f"# {title}", "", f"{machine.processor}. {versions}.", ""]
    lines += ["| section | result |", "|---|---|"]
    lines += [f"| {each.title} | {_result(each, runs.get(each.title))} |" for each in sections]
    return "\n".join(lines)


def _result(section: Section, run: Run | None) -> str:
    if section.why_skipped:
        return f"skipped: {section.why_skipped}"
    if run is None:
        return "**not finished**"
    if run.status == 0:
        return f"passed in {run.seconds:.0f} s"
    if run.status is None:
        return f"**timed out** after {run.seconds:.0f} s"
    how = f"signal {-run.status}" if run.status < 0 else f"exit status {run.status}"
    return f"**failed** after {run.seconds:.0f} s, with {how}"


def _verbatim(text: str) -> str:
    return f"````text\n{text.rstrip()}\n````"
