"""What a plan's work costs on one device, beside the times of the kernels themselves."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch

from tightfit.budget.runtime.instructions import Instruction, Program, Treatment
from tightfit.budget.runtime.tape import Tape
from tightfit.core.devices import clock
from tightfit.core.torch_private.modes import no_dispatch_modes, no_function_modes

_LAYERS, _REPEATS = 16, 5  # of the step that measures the overheads
_WARM_SHARE = 0.2  # of the time that Python takes with empty caches, when they are warm


class Costs(NamedTuple):
    """Times are in seconds."""

    per_operator: float  # the host's time for an operator under the tape
    per_call: float  # the host's time to run an operator again; recording one takes half that
    latency: float  # what waiting for the device adds to the timing of one kernel
    bytes_per_second: float
    multiplications_per_second: float
    is_queued: bool  # whether the host goes on while a kernel runs
    cache_bytes: int = 0  # a kernel that touches so many empties the caches that Python runs in

    def share_around(self, touched_bytes: int) -> float:
        """The share of `per_operator` and `per_call` that they take around such a kernel."""
        if touched_bytes >= self.cache_bytes:
            return 1.0
        return _WARM_SHARE + (1 - _WARM_SHARE) * touched_bytes / self.cache_bytes

    def together(self, kernel: float, host: float) -> float:
        return max(kernel, host) if self.is_queued else kernel + host


# Round figures for a slow CPU, and for a data-centre GPU with 16-bit tensor cores. Only their
# ratios matter.
_CPU = Costs(
    per_operator=80e-6,
    per_call=250e-6,
    latency=0,
    bytes_per_second=4e9,
    multiplications_per_second=6e10,
    is_queued=False,
    cache_bytes=2**20,
)
_ACCELERATOR = Costs(
    per_operator=20e-6,
    per_call=40e-6,
    latency=0,
    bytes_per_second=1e12,
    multiplications_per_second=1.5e14,
    is_queued=True,
)


def assumed_costs(device: torch.device) -> Costs:
    """Fixed figures, so that every process that uses them makes the same plan."""
    return _CPU if device.type == "cpu" else _ACCELERATOR


@functools.cache
def measured_costs(device: torch.device) -> Costs:
    """The host's overheads are timed once, so in none of the caller's contexts."""
    with (
        no_function_modes(),
        no_dispatch_modes(),
        torch.autograd.set_detect_anomaly(False),
        torch.enable_grad(),
    ):
        return _costs_of_an_empty_step(device)


def _costs_of_an_empty_step(device: torch.device) -> Costs:
    """One whose kernels have nothing to do."""
    x = torch.ones(1, device=device, requires_grad=True)

    def one_kernel() -> float:
        start = clock([device])
        x.detach().neg()
        return clock([device]) - start

    def step(*treatments: Treatment) -> tuple[float, float]:
        """The time for each operator in the forward, and for each layer in the whole step."""
        layer = [
            Instruction("aten::mul.Tensor", 1, False, treatments),
            Instruction("aten::sin", 1, False),
        ]
        tape = Tape(Program(layer * _LAYERS), None, may_pause=True)  # a first step has more to do
        start, y = clock([device]), x
        with tape:
            for _ in range(_LAYERS):
                y = (y * x).sin()
        forward = clock([device]) - start
        torch.autograd.grad(y, x)
        return forward / (len(layer) * _LAYERS), (clock([device]) - start) / _LAYERS

    recompute = Treatment(0, builds=1, is_packed=False, as_mask=False)
    forward, keeping = map(min, zip(*(step() for _ in range(_REPEATS)), strict=True))
    recomputing = min(step(recompute)[1] for _ in range(_REPEATS))
    costs = assumed_costs(device)
    warm = costs.share_around(0)
    return costs._replace(
        per_operator=forward / warm,
        per_call=max((recomputing - keeping) / 1.5, forward) / warm,
        latency=min(one_kernel() for _ in range(_LAYERS)) if costs.is_queued else 0,
    )
