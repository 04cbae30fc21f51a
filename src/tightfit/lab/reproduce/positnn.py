"""The network, loss and update of PositNN (Raposo, Tomás and Roma 2021), as parts for the lab.

`emulate` rounds the layers. The loss and the update each have a format of their own, and round
after every operation. A sum or a fused multiply-add counts as one, as it does with a quire.

The mean over the batch is taken late: the loss hands back each sample's whole gradient, and the
update divides. That keeps the gradients nearer to 1, where a posit is finest.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

import tightfit

# The lab divides the pixels by their own deviation, and the paper's example by 0.33.
_TO_THE_PAPERS_SCALE = 0.353 / 0.33


class LeNet5(nn.Sequential):
    def __init__(self, classes: int):
        super().__init__(
            *(nn.Conv2d(1, 6, 5, padding=2), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Conv2d(6, 16, 5), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Conv2d(16, 120, 5), nn.ReLU(), nn.Flatten()),
            *(nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, classes)),
        )

    def forward(self, input: Tensor) -> Any:
        return super().forward(input * _TO_THE_PAPERS_SCALE)  # type: ignore[no-untyped-call]


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, format: str) -> Tensor:
        def rounded(x: Tensor) -> Tensor:
            return tightfit.quantize(x, format)

        logits, targets = rounded(logits), targets[:, None]
        shifted = rounded(logits - logits.amax(1, keepdim=True))
        least = torch.finfo(logits.dtype).tiny  # a posit never underflows to zero
        powers = rounded(shifted.exp().clamp(min=least))
        total = rounded(powers.sum(1, keepdim=True))
        # The gradient is the softmax, less 1 at the target, where it is one fused operation.
        at_target = (powers.gather(1, targets) - total) * rounded(1 / total)
        gradient = (powers / total).scatter(1, targets, at_target)
        ctx.save_for_backward(rounded(gradient))
        losses = rounded(total.log()) - shifted.gather(1, targets)
        return rounded(losses).mean()

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, None, None]:
        (gradient,) = ctx.saved_tensors
        return gradient * incoming, None, None


def cross_entropy(logits: Tensor, targets: Tensor, format: str) -> Tensor:
    """The mean loss, whose gradient is that of the sum."""
    loss: Tensor = _CrossEntropy.apply(logits, targets, format)
    return loss


class PositSGD(torch.optim.Optimizer):
    """Holds weights and momentum in `format`. It first divides each gradient, in the layers'."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        momentum: float,
        format: str,
        layer_format: str,
        divisor: int,
    ):
        super().__init__(params, {"lr": lr, "momentum": momentum})
        self._format, self._layer_format, self._divisor = format, layer_format, divisor
        for group in self.param_groups:
            for weight in group["params"]:
                weight.detach().copy_(self._rounded(weight.detach()))

    def _rounded(self, x: Tensor) -> Tensor:
        return tightfit.quantize(x, self._format)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                gradient = tightfit.quantize(weight.grad / self._divisor, self._layer_format)
                state = self.state[weight]
                velocity = group["momentum"] * state.get("velocity", 0) + gradient
                state["velocity"] = velocity = self._rounded(velocity)
                weight.copy_(self._rounded(weight - group["lr"] * velocity))
