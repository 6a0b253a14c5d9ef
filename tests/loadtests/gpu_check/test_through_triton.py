"""The checks through Triton, on the CPU: they pass on a right server, and fail on wrong scores."""

import numpy as np
import pytest

from embedding_backend.base.errors import Error
from loadtests.bench.workloads import BenchModel
from loadtests.gpu_check.through_triton.__main__ import all_checks, run_checks, server_settings
from loadtests.gpu_check.through_triton.models import Models
from loadtests.gpu_check.through_triton.throughput import Load
from loadtests.gpu_check.through_triton.updates import StatedReply, judge
from serving import Engine
from serving.supervisor.server import Server


@pytest.mark.server
def test_every_check_passes_and_scores_that_are_slightly_off_fail(tmp_path, monkeypatch, capsys):
    models = Models(tmp_path, BenchModel(200, (8,), (8, 1)))
    settings = server_settings("cpu", "compiled")
    checks = all_checks(models, settings, Load(requests=2, seconds=0.05))
    infer = Engine.infer

    def with_last_score_moved(engine, inputs):
        outputs = infer(engine, inputs)
        for array in outputs.values():
            array[-1] += 3e-5
        return outputs

    with Server(models.repository, settings):
        assert run_checks(checks)
        assert capsys.readouterr().out.count("| passed |") == len(checks)
        monkeypatch.setattr(Engine, "infer", with_last_score_moved)
        repeatable = {title: check for title, check in checks.items() if "swap" not in title}
        assert not run_checks(repeatable)
        assert capsys.readouterr().out.count("| **failed** | a score is ") == len(repeatable)


OLD, NEW = np.full((2, 1), 0.25), np.full((2, 1), 0.5)


@pytest.mark.parametrize(
    ("state", "scores", "after_delta", "message"),
    [
        ((1, 1), OLD, NEW, "a score is 2.5e-01 from the CPU's"),
        ((1, 1), NEW * np.nan, NEW, "a score is nan"),
        ((1, 1), NEW[:1], NEW, "a reply has the shape"),
        ((1, 2), NEW, NEW, "do not exist"),
        ((1, 1), OLD, OLD, "a stale reply would pass"),
    ],
)
def test_a_reply_must_have_the_scores_of_the_state_that_it_names(
    state, scores, after_delta, message
):
    replies = [StatedReply(0, (1, 0), OLD), StatedReply(0, state, scores)]
    with pytest.raises(Error, match=message):
        judge(replies, {(1, 0): [OLD], (1, 1): [after_delta]})
