"""A saving's step beside a baseline's: its peak, its time and its gradients."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from tightfit.lab.timing import time_ratio
from tightfit.lab.workload import Step, Workload

# Two repeats give only a rough idea of the noise, and may even agree by chance.
_NOISE_MARGIN = 10
_LEAST_NOISE_OF_A_DEVICE = 1e-6


class Agreement(NamedTuple):
    holds: bool
    text: str


class Cost(NamedTuple):
    peak_bytes: int
    peak_share: float
    time_ratio: float

    def __str__(self) -> str:
        return f"peak {self.peak_share:6.1%}  time {self.time_ratio:.2f}x"


class Comparison:
    """The baseline is the plain step of `work`, unless another is given."""

    def __init__(self, work: Workload, pairs: int, baseline: Step | None = None):
        self.work, self.pairs = work, pairs
        self.baseline = baseline or work.step

    @cached_property
    def baseline_peak(self) -> int:
        return self.work.peak_bytes(self.baseline)

    def time_ratio(self, step: Step) -> float:
        return time_ratio(step, self.baseline, self.pairs, self.work.device)

    def cost(self, step: Step) -> Cost:
        """`step` may be that of another model."""
        # The timing comes first, since it also allocates that model's gradients.
        ratio = self.time_ratio(step)
        peak = self.work.peak_bytes(step)
        return Cost(peak, peak / self.baseline_peak, ratio)

    @cached_property
    def noise(self) -> float:
        """How far the plain step's gradients vary from run to run, as they may on a GPU."""
        return max(self._distance(self.work.step) for _ in range(2))

    def agreement(self, step: Step) -> Agreement:
        """Whether `step` gives the workload's weights the gradients of its plain step."""
        distance = self._distance(step)
        if distance == 0:
            return Agreement(True, "bit-equal")
        least_noise = 0 if self.work.device.type == "cpu" else _LEAST_NOISE_OF_A_DEVICE
        if distance <= _NOISE_MARGIN * max(self.noise, least_noise):
            return Agreement(True, f"within the kernels' noise ({distance:.0e})")
        return Agreement(False, f"error {100 * distance:.3g}%")

    @cached_property
    def _plain_gradients(self) -> Tensor:
        return self.work.gradients(self.work.step)

    def _distance(self, step: Step) -> float:
        expected = self._plain_gradients
        return float((self.work.gradients(step) - expected).norm() / expected.norm())
