"""Runs a BatchNorm again without moving its running statistics, and if possible quickly."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tightfit.core.nested import tensors_of
from tightfit.replay.operators import Arguments, Operator

_LAYOUTS = torch.contiguous_format, torch.channels_last, torch.channels_last_3d


def moved_statistics(args: Arguments) -> list[Tensor]:
    """The running statistics that a call writes to, which its schema does not say."""
    _, _, _, mean, variance, training, *_ = args
    return tensors_of((mean, variance)) if training else []


def batch_norm_again(
    operator: Operator, args: Arguments, result: Any
) -> tuple[Callable[..., Any], Arguments]:
    """A function and its arguments, which give the first output of this call again."""
    x, weight, bias, _, _, training, *rest = args
    if not training:
        return operator.call, args
    _, mean, inverse_deviation = result[:3]
    if (
        x.is_cpu
        and mean.dtype in (torch.float32, torch.float64)
        and any(x.is_contiguous(memory_format=layout) for layout in _LAYOUTS)
        and _statistics_give_the_same_bits()
    ):
        return _from_statistics, (x, weight, bias, mean, inverse_deviation)
    return operator.call, (x, weight, bias, None, None, True, *rest)


def _from_statistics(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, inverse_deviation: Tensor
) -> Tensor:
    """Normalises with the batch statistics that autograd saved. Finding them is most of the work.

    Torch's CPU kernel folds them into one factor and one offset per channel. In eval mode, with a
    variance of one, it does the same arithmetic.
    """
    factor = inverse_deviation if weight is None else inverse_deviation * weight
    return torch.native_batch_norm(x, factor, bias, mean, torch.ones_like(mean), False, 0, 0)[0]


@functools.cache
def _statistics_give_the_same_bits() -> bool:
    """Tries `_from_statistics` once, because no version of torch promises that arithmetic."""
    x = torch.arange(2100.0, device="cpu").sin().view(3, 20, 5, 7) * 3 + 1
    weight, bias = x.flatten()[:40].view(2, 20)
    for layout in _LAYOUTS[:2]:
        x = x.contiguous(memory_format=layout)
        y, *statistics = torch.native_batch_norm(x, weight, bias, None, None, True, 0, 1e-5)
        if not torch.equal(y, _from_statistics(x, weight, bias, *statistics)):
            return False
    return True
