"""QuEST (Panferov et al. 2025): 4 bits after a Hadamard transform, and no gradient where it clips.

tightfit.register_format("quest", function=QuEST)
python train.py precision.weights=quest +precision.formats.quest=examples.quest.QuEST
"""

import math

import torch
from torch import Tensor

STEP = 0.3352  # with which 16 even levels err least on N(0, 1)


def mixed(x: Tensor) -> Tensor:
    """A Hadamard transform of up to 128 neighbours. It is its own inverse."""
    matrix = x.new_ones(1, 1)
    while len(matrix) < math.gcd(x.shape[-1], 128):
        matrix = torch.kron(x.new_tensor([[1, 1], [1, -1]]), matrix)
    return (x.unflatten(-1, (-1, len(matrix))) @ matrix).flatten(-2) / len(matrix) ** 0.5


class QuEST(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x: Tensor) -> Tensor:
        x = mixed(x)
        step = STEP * x.square().mean(-1, keepdim=True).sqrt().clamp(min=1e-12)
        ctx.save_for_backward((x / step).abs() <= 8)  # within half a step of a level
        return mixed(((x / step).floor().clamp(-8, 7) + 0.5) * step)

    @staticmethod
    def backward(ctx, gradient: Tensor) -> Tensor:
        (is_trusted,) = ctx.saved_tensors
        return mixed(mixed(gradient) * is_trusted)
