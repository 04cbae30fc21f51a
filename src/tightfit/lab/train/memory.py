"""Measures what a run's memory is compared with, and what it needs beside its step peak."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import tightfit
from tightfit.core.torch_private.profiler import profiler_is_running
from tightfit.lab.data.batches import Batch
from tightfit.replay.trial import Trial
from tightfit.storage.saved import SavedBytes, storing

# The user has asked for a saving, so the step without it may be too large to run.
MOST_ACTIVATION_BYTES = 2**30
_FEWEST_SAMPLES = 2  # BatchNorm needs them


class StepMemory(NamedTuple):
    peak_bytes: int  # the step peak: the gradients are there already, and do not count
    with_new_gradients: int  # the peak of a step that makes them, as after `zero_grad`
    is_estimated: bool = False


def measure_baseline(
    objective: nn.Module,
    loss: Callable[[Tensor, Tensor], Tensor],
    batch: Batch,
    most_activations: int,
) -> StepMemory:
    """The step peak of a model that has not got its savings yet.

    A step with over `most_activations` bytes of activations is not run. Its peak is extrapolated
    from two smaller batches, or if even those are too large, taken to be its activations.
    """

    def peaks_with(samples: int) -> StepMemory:
        def peak() -> int:
            inputs, targets = batch[0][:samples].clone(), batch[1][:samples]
            with trial.run():
                return tightfit.measure(
                    lambda: loss(inputs, targets).backward(), inputs.device
                ).peak_bytes

        objective.zero_grad()
        with_new_gradients = peak()
        return StepMemory(peak(), with_new_gradients)

    count = len(batch[0])
    with Trial(objective) as trial:
        trial.exits.callback(objective.zero_grad)
        # A forward that counts its activations, and keeps none of them.
        with trial.run(), storing(_dropping), SavedBytes() as activations:
            loss(batch[0].clone(), batch[1])
        fitting = count * most_activations // max(activations.total, 1)  # samples
        if fitting < min(count, 2 * _FEWEST_SAMPLES):
            return StepMemory(activations.total, activations.total, is_estimated=True)
        if fitting >= count:
            return peaks_with(count)
        low, high = peaks_with(fitting // 2), peaks_with(fitting)

    def extrapolated(low_peak: int, high_peak: int) -> int:
        for_each_sample = (high_peak - low_peak) / (fitting - fitting // 2)
        return max(round(high_peak + for_each_sample * (count - fitting)), activations.total)

    return StepMemory(
        peak_bytes=extrapolated(low.peak_bytes, high.peak_bytes),
        with_new_gradients=extrapolated(low.with_new_gradients, high.with_new_gradients),
        is_estimated=True,
    )


def _dropping(*_: object) -> Any:
    return None


class Scratch:
    """The memory that an update holds beside the optimiser's state.

    A trial would need a copy of the weights, so this measures the run's first real updates. The
    second one counts, since the first also allocates the state.
    """

    _UPDATES = 2

    def __init__(self) -> None:
        self.bytes = 0
        self.measured = 0  # updates so far

    @property
    def is_wanted(self) -> bool:
        """Measuring takes the profiler, which a callback may be using."""
        return self.measured < self._UPDATES and not profiler_is_running()

    def note(self, scratch_bytes: int) -> None:
        self.bytes = scratch_bytes
        self.measured += 1


def measure_scratch(
    update: Callable[[], None], state_bytes: Callable[[], int], device: torch.device | str
) -> int:
    """Runs the update under the profiler. Any state that it makes is no scratch."""
    before = state_bytes()
    peak = tightfit.measure(update, device).peak_bytes
    new_state = state_bytes() - before
    return max(0, peak - new_state)
