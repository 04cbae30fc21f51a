"""LSQ (Esser et al. 2020): integers whose step is trained with the weights.

tightfit.register_format("lsq", module=LearnedStep)
python train.py precision.format=lsq +precision.formats.lsq.module=examples.lsq.LearnedStep
"""

import torch
from torch import Tensor, nn


class LearnedStep(nn.Module):
    def __init__(self, bits: int = 4):
        super().__init__()
        self.highest = 2 ** (bits - 1) - 1
        # The first tensor sets the first step. In a buffer, DDP gives that to every replica.
        self.register_buffer("first", torch.zeros(1))
        self.learned = nn.Parameter(torch.zeros(1))

    def forward(self, x: Tensor) -> Tensor:
        guess = 2 * x.detach().abs().mean() / self.highest**0.5
        self.first.copy_(self.first.where(self.first > 0, guess))
        step = (self.first + self.learned).abs().clamp(min=1e-12)
        damping = (x.numel() * self.highest) ** -0.5  # of the step's gradient
        step = step.detach() + damping * (step - step.detach())
        steps = (x / step).clamp(-self.highest - 1, self.highest)
        return (steps.round().detach() + (steps - steps.detach())) * step
