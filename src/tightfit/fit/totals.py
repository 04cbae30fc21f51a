"""Total memory, part by part."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tightfit.core.nested import tensors_in
from tightfit.optim.needs import Needs, allocated, bytes_on

# For what no part counts: the loop's scalars, schedulers, and the constants of kernels.
_MARGIN_SHARE, _MARGIN_BYTES = 1 / 1000, 4096


class Totals(NamedTuple):
    """Bytes on one device."""

    weights: int
    gradients: int
    optimizer_state: int
    batch: int
    step_peak: int
    optimizer_scratch: int

    @property
    def total(self) -> int:
        return self.held + max(self.step_peak, self.optimizer_scratch)

    @property
    def held(self) -> int:
        return self.weights + self.gradients + self.optimizer_state + self.batch


def main_device(model: nn.Module) -> torch.device:
    """The accelerator that holds most of the weights, or else the CPU."""
    counts = Counter[torch.device]()
    for weight in model.parameters():
        counts[weight.device] += weight.numel()
    return max(counts, key=lambda d: (d.type != "cpu", counts[d]), default=torch.device("cpu"))


def _dense_bytes(device: torch.device, tensors: Sequence[Tensor]) -> int:
    return sum(allocated(t.numel() * t.itemsize, device) for t in tensors if t.device == device)


class Fixed(NamedTuple):
    """What a run holds whatever its plan."""

    device: torch.device
    weights: int
    gradients: int
    buckets: int  # how many of those are DDP's copies of the others
    needs: Needs

    @classmethod
    def of(cls, model: nn.Module, weights: Sequence[Tensor], needs: Needs, copies: int) -> Fixed:
        """`weights` may include others than the model's. DDP holds `copies` of the gradients."""
        device = main_device(model)
        attributes = [value for module in model.modules() for value in vars(module).values()]
        held = [*weights, *model.buffers(), *(x for x in attributes if isinstance(x, Tensor))]
        trained = [w for w in tensors_in(list(weights)) if w.requires_grad or w.grad is not None]
        gradients = _dense_bytes(device, trained)
        buckets = copies * gradients
        return cls(device, bytes_on(device, held), gradients + buckets, buckets, needs)

    @property
    def margin(self) -> int:
        return int(_MARGIN_SHARE * (self.weights + self.gradients)) + _MARGIN_BYTES

    def batch_bytes(self, batch: Sequence[Tensor]) -> int:
        """With the margin. Of a slice of a data set, only the slice counts."""
        return _dense_bytes(self.device, batch) + self.margin

    def plain(self, batch: int, step_peak: int) -> Totals:
        state, scratch = self.needs.state, self.needs.plain_scratch
        return Totals(self.weights, self.gradients, state, batch, step_peak, scratch)

    def fitted(self, batch: int, step_peak: int, carried: int, is_away: bool) -> Totals:
        """`carried` is the bytes of outputs that the loop still holds during the update."""
        needs = self.needs
        state = needs.state_that_stays if is_away else needs.state
        scratch = needs.scratch_with_offload if is_away else needs.scratch
        return Totals(self.weights, self.gradients, state, batch, step_peak, scratch + carried)
