"""The training loss of a model, in its precision and under its plan."""

from __future__ import annotations

from contextlib import nullcontext

import torch.nn.functional as F
from torch import Tensor, nn

import tightfit
from tightfit.lab.parts.denominator import Denominator
from tightfit.lab.parts.losses import LossFunction, are_classes
from tightfit.lab.parts.model import logits_in
from tightfit.lab.parts.precision import Precision


class Objective(nn.Module):
    """This is a module so that DDP can wrap it. DDP's own operators then stay outside the plan."""

    def __init__(
        self,
        model: nn.Module,
        precision: Precision,
        own_loss: LossFunction | None,
        finds_denominator: bool = True,
    ):
        """Without `finds_denominator`, the loss is assumed to divide by the number of targets."""
        super().__init__()
        self.denominator, self._finds_denominator = Denominator(), finds_denominator
        self.model, self.precision, self.own_loss = model, precision, own_loss
        self.plan: tightfit.Plan | None = None

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        with self.plan or nullcontext():
            return self.mean_loss(self.logits(inputs), targets)

    def logits(self, inputs: Tensor) -> Tensor:
        with self.precision.autocast():
            return logits_in(self.model(inputs)).float()

    def mean_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The mean over the samples, or for a text over the tokens."""
        if are_classes(logits, targets):
            logits, targets = logits.flatten(0, -2), targets.flatten()
        elif logits.shape == (*targets.shape, 1) or targets.shape == (*logits.shape, 1):
            logits = logits.reshape(targets.shape)  # or each output would meet every target
        targets = targets.to(logits.device)
        if self.own_loss is None:
            return F.cross_entropy(logits, targets)
        with self.denominator.watching() if self._finds_denominator else nullcontext():
            return self.own_loss(logits, targets)

    def weights_of_loss(self) -> list[nn.Parameter]:
        """Those that the user's loss has beside the model's. They are trained too."""
        if not isinstance(self.own_loss, nn.Module):
            return []
        of_model = set(self.model.parameters())
        return [weight for weight in self.own_loss.parameters() if weight not in of_model]
