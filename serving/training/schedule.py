"""The learning rate over a run: linear warm-up, a plateau, then polynomial decay."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LearningRateSchedule:
    """The shape of a run's learning rate.

    Steps count from 1. With no decay steps the plateau never ends.
    """

    warmup_steps: int
    decay_start: int
    decay_steps: int
    power: float = 2.0
    floor: float = 0.0

    def factor(self, step: int) -> float:
        """Return the share of the base rate to use at `step`."""
        if step < self.warmup_steps:
            return step / self.warmup_steps
        if step <= self.decay_start or not self.decay_steps:
            return 1.0
        # Unclamped, an even power would make the rate rise again after the decay's end.
        remaining = max(self.decay_start + self.decay_steps - step, 0) / self.decay_steps
        return max(float(remaining**self.power), self.floor)
