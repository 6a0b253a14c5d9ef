"""The learning rate's warm-up, plateau and decay."""

import pytest

from serving.training.schedule import LearningRateSchedule


def test_warm_up_plateau_and_clamped_decay():
    schedule = LearningRateSchedule(warmup_steps=4, decay_start=10, decay_steps=10)
    expected = {1: 0.25, 3: 0.75, 4: 1, 10: 1, 11: 0.81, 15: 0.25, 20: 0, 30: 0}
    assert {step: schedule.factor(step) for step in expected} == pytest.approx(expected)


def test_power_and_floor():
    schedule = LearningRateSchedule(0, 0, 10, power=1, floor=0.2)
    assert [schedule.factor(step) for step in (5, 9, 50)] == [0.5, 0.2, 0.2]


def test_no_warm_up_and_no_decay_is_constant():
    assert (
        LearningRateSchedule(0, 0, 0).factor(1) == LearningRateSchedule(0, 0, 0).factor(1000) == 1
    )
