"""Addition that subtraction undoes bit for bit, because both terms lie on one fixed grid."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tightfit.torch_private import version_of

SPACING = 2.0**-14

# What this module made, with its version then. Rounding it again would only take time.
_on_grid: Any = WeakIdKeyDictionary()


def exact_range(dtype: torch.dtype) -> float:
    """Below this magnitude, every point of the grid is a number of `dtype`."""
    return 2 * SPACING / torch.finfo(dtype).eps


def is_in_range(stream: Tensor) -> bool:
    if not stream.numel() or stream.is_meta:
        return True
    lowest, highest = stream.detach().aminmax()
    return bool(torch.maximum(-lowest, highest) < exact_range(stream.dtype))


def _in_spacings(update: Tensor, dtype: torch.dtype) -> Tensor:
    return (update.to(dtype) * (1 / SPACING)).round_()


def subtract_on_grid(stream: Tensor, update: Tensor) -> Tensor:
    """`add_on_grid` with a sign of -1, for the backward: with no graph, and one tensor less."""
    spacings = _in_spacings(update, stream.dtype)
    fits = (spacings.shape, spacings.stride()) == (stream.shape, stream.stride())
    return torch.sub(stream, spacings, alpha=SPACING, out=spacings if fits else None)


class _AddRounded(torch.autograd.Function):
    """`stream + sign * update`, with `update` rounded. The gradient passes straight through."""

    generate_vmap_rule = True

    @staticmethod
    def forward(stream: Tensor, update: Tensor, sign: int) -> Tensor:
        return torch.add(stream, _in_spacings(update, stream.dtype), alpha=sign * SPACING)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, int], output: Tensor) -> None:
        ctx.set_materialize_grads(False)
        ctx.sign = inputs[2]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, Tensor | None, None]:
        return gradient, -gradient if ctx.sign < 0 and gradient is not None else gradient, None


def add_on_grid(stream: Tensor, update: Tensor, sign: int = 1) -> Tensor:
    """`stream` must be on the grid. The sum is exact wherever it is within `exact_range`."""
    total: Tensor = _AddRounded.apply(stream, update, sign)
    if not torch.compiler.is_compiling() and not total.is_inference():
        _on_grid[total] = version_of(total)
    return total


def to_grid(stream: Tensor) -> Tensor:
    if not torch.compiler.is_compiling() and _on_grid.get(stream) == version_of(stream):
        return stream
    # Adding to zero also turns -0 into 0, which is what a subtraction gives back.
    return add_on_grid(stream.new_zeros(()), stream)
