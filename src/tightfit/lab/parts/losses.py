"""Applies `loss=`. Without it, the loss is the cross-entropy."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

from tightfit.lab.errors import UsageError
from tightfit.lab.schema import Choice
from tightfit.lab.targets import WithTarget, building, makes_its_part, offering

LossFunction = Callable[[Tensor, Tensor], Tensor]


class Loss(Choice):
    def build(self, model: nn.Module) -> LossFunction:
        raise NotImplementedError


@dataclass(kw_only=True)
class CustomLoss(WithTarget, Loss):
    names = ("custom",)

    def build(self, model: nn.Module) -> LossFunction:
        make = offering(self.target("loss"), {"model": model})
        with building("loss"):
            loss: LossFunction = make() if makes_its_part(make) else make
        if not callable(loss):
            raise UsageError(
                "loss: its _target_ must be, or make, a function of outputs and targets"
            )
        return loss


def are_classes(outputs: Tensor, targets: Tensor) -> bool:
    """Whether each target is the number of a class, and `outputs` has a row of logits for it."""
    is_fitting = outputs.dim() > 1 and outputs.shape[:-1] == targets.shape
    return is_fitting and not targets.is_floating_point()
