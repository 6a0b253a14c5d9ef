"""The sections of the check, and how they share its time.

Each runs in a process of its own, since a kernel that faults kills its CUDA context.
"""

import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from loadtests.gpu_check.machine import Machine
from loadtests.gpu_check.process import GRACE_SECONDS, Run, run_within

NAMES = ("serving", "onnxruntime", "benchmark", "tests")


@dataclass(frozen=True)
class Section:
    """A command whose output is a part of the report, and which passes if its status is 0."""

    title: str
    arguments: Sequence[str]  # of Python
    share: float  # of the time, in proportion to the other sections' shares
    prints_markdown: bool = True
    environment: Mapping[str, str] = field(default_factory=dict)
    why_skipped: str | None = None


def sections_for(machine: Machine, chosen: Sequence[str]) -> list[Section]:
    """List every section, with a reason to skip those that cannot run or were not chosen."""
    device = "cpu" if machine.card is None else "cuda"
    no_card = "a rehearsal uses no GPU" if machine.card is None else None
    no_provider = "this ONNX Runtime has no CUDA provider; onnxruntime-gpu is too large to bundle"
    serve = ["-m", "loadtests.gpu_check.through_triton", device]
    sections = (
        Section("Through Triton, with the compiled dense part", [*serve, "compiled"], 200),
        Section(
            "Through Triton, with ONNX Runtime's CUDA provider",
            [*serve, "onnxruntime"],
            60,
            why_skipped=no_card or (None if machine.has_cuda_provider else no_provider),
        ),
        Section("Benchmark", ["-m", "loadtests.bench.gpu"], 210, why_skipped=no_card),
        Section(
            "Tests",
            pytest_arguments(),
            140,
            prints_markdown=False,
            # The machine's other plugins may import packages that need NumPy 2.
            environment={"OMP_NUM_THREADS": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
            why_skipped=no_card,
        ),
    )
    return [
        section if name in chosen else replace(section, why_skipped="it was not asked for")
        for name, section in zip(NAMES, sections, strict=True)
    ]


def pytest_arguments() -> list[str]:
    """Return Python's arguments for the tests that use a GPU when there is one."""
    return [
        *("-m", "pytest", "-q", "--tb=short", "-p", "xdist", "-p", "timeout"),
        *("-n", "auto", "--maxprocesses", "12"),
        "tests/embedding_backend",
        "--ignore=tests/embedding_backend/formats",
        "--ignore=tests/embedding_backend/remote",
        "tests/serving/compiler/gpu",
        *sorted(map(str, Path("tests/serving/scoring").glob("test_gpu*.py"))),
    ]


def run_sections(
    sections: Sequence[Section], deadline: float, grace_seconds: float = GRACE_SECONDS
) -> Iterator[tuple[Section, Run]]:
    """Run those that are not skipped, so that the last ends by a `time.monotonic` deadline.

    Each may take its share of the time that is left, so what one does not use goes to the rest.
    """
    # With this variable, kernels would run in the interpreter, and pass with no GPU.
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    wanted = [section for section in sections if section.why_skipped is None]
    for place, section in enumerate(wanted):
        fraction = section.share / sum(later.share for later in wanted[place:])
        seconds = fraction * (deadline - time.monotonic()) - grace_seconds
        print(f"{section.title}: running for up to {seconds:.0f} s", file=sys.stderr, flush=True)
        command, environment = [sys.executable, *section.arguments], dict(section.environment)
        yield section, run_within(command, seconds, inherited | environment, grace_seconds)
