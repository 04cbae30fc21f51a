"""Addition that subtraction undoes bit for bit, because both terms lie on one fixed grid."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tightfit.core.nodes import attach
from tightfit.core.torch_private.modes import no_dispatch_modes, no_function_modes
from tightfit.core.torch_private.tensors import version_of
from tightfit.core.views import is_plain
from tightfit.replay.fingerprint import Fingerprint, fingerprint
from tightfit.reversible.assertions import require
from tightfit.reversible.grid_loop import SPACING, SumChecks, add_in_loop, exact_range, loop_format

_MOST_LOSS = 10  # thousandths, which inputs of about 0.002 lose

# The sums that this module made, each with its version. While unchanged, they need no rounding.
_on_grid: Any = WeakIdKeyDictionary()


def largest_magnitude(x: Tensor) -> Tensor | None:
    """NaN if any element is. None if there are no values."""
    with no_function_modes(), no_dispatch_modes():
        if not x.numel() or x.is_meta:
            return None
        largest: Tensor = torch.linalg.vector_norm(x.detach(), torch.inf)
        return largest


def is_in_range(x: Tensor) -> bool:
    if not x.numel() or x.is_meta:
        return True
    lowest, highest = x.detach().aminmax()  # on a CPU, several times as fast as the norm
    return bool(torch.maximum(-lowest, highest) < exact_range(x.dtype))


def _in_spacings(update: Tensor, dtype: torch.dtype) -> Tensor:
    return (update.to(dtype) * (1 / SPACING)).round_()


class _AddRounded(torch.autograd.Function):
    """`x + sign * update`, with `update` rounded. The gradient passes straight through."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, update: Tensor, sign: int) -> Tensor:
        return torch.add(x, _in_spacings(update, x.dtype), alpha=sign * SPACING)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, int], output: Tensor) -> None:
        ctx.set_materialize_grads(False)
        ctx.sign = inputs[2]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        return *_straight_through(ctx.sign, gradient), None


def _straight_through(sign: int, gradient: Tensor | None) -> list[Tensor | None]:
    return [gradient, -gradient if sign < 0 and gradient is not None else gradient]


def _add(x: Tensor, update: Tensor, sign: int) -> tuple[Tensor, SumChecks | None]:
    if torch.compiler.is_compiling():
        return _AddRounded.apply(x, update, sign), None
    if (format := loop_format(x, update)) is None:
        total, found = _AddRounded.apply(x, update, sign), None
    else:
        total, found = add_in_loop(x, update, sign, format)
        (total,) = attach([x, update], [total], functools.partial(_straight_through, sign))
    if not total.is_inference():
        _on_grid[total] = version_of(total)
    return total, found


def add_on_grid(x: Tensor, update: Tensor, sign: int = 1) -> Tensor:
    """`x` must be on the grid. The sum is exact wherever it is within `exact_range`."""
    return _add(x, update, sign)[0]


def add_and_inspect(x: Tensor, update: Tensor, checks: bool) -> tuple[Tensor, SumChecks]:
    """`add_on_grid`, which also tests the sum's range, and with `checks` fingerprints `update`."""
    total, found = _add(x, update, 1)
    if found is None:
        return total, SumChecks(fingerprint(update, True) if checks else None, is_in_range(total))
    return total, found if checks else found._replace(update=None)


def subtract_on_grid(x: Tensor, update: Tensor, checks: bool) -> tuple[Tensor, Fingerprint]:
    """Undoes `add_and_inspect` with no graph. With `checks` it also fingerprints `update`."""
    if (format := loop_format(x, update)) is not None:
        rest, found = add_in_loop(x, update, -1, format)
        return rest, found.update if checks else None
    spacings = _in_spacings(update, x.dtype)
    fits = (spacings.shape, spacings.stride()) == (x.shape, x.stride())
    rest = torch.sub(x, spacings, alpha=SPACING, out=spacings if fits else None)
    return rest, fingerprint(update, True) if checks else None


def rounding_losses(given: Sequence[Tensor], rounded: Sequence[Tensor]) -> list[Tensor]:
    """For each tensor that was not on the grid, the thousandths of its size that it has moved."""
    losses = []
    with no_function_modes(), no_dispatch_modes():
        for x, on_grid in zip(given, rounded, strict=True):
            if x is not on_grid and is_plain(x):
                losses.append(_thousandths_lost(x, on_grid).long().view(1))
    return losses


def _thousandths_lost(x: Tensor, on_grid: Tensor) -> Tensor:
    size = x.detach().to(on_grid.dtype).abs().sum()
    return (1000 * (on_grid.detach() - x.detach()).abs_().sum() / size).nan_to_num(0, 0)


def _too_small(loss: str) -> str:
    return (
        "an input of a Coupling is too small for its grid: rounding to multiples of 2^-14 changes "
        f"it by {loss}. Scale the hidden states to about 0.01 or more, or pass exact=False."
    )


def refuse_coarse_rounding(losses: list[list[int]]) -> None:
    """Takes the values of `rounding_losses`."""
    if (worst := max((loss for (loss,) in losses), default=0)) >= _MOST_LOSS:
        raise ValueError(_too_small(f"{worst / 1000:.0%}"))


def require_fine_rounding(x: Tensor, on_grid: Tensor) -> None:
    """The same test, where values cannot be read."""
    if x is not on_grid:
        require(_thousandths_lost(x, on_grid) < _MOST_LOSS, _too_small("1% or more"))


def to_grid(x: Tensor) -> Tensor:
    """Rounds to the grid, in float32 or wider."""
    x = x.float() if x.itemsize < 4 else x
    if not torch.compiler.is_compiling() and _on_grid.get(x) == version_of(x):
        return x
    # Adding to zero also turns -0 into 0, which is what a subtraction gives back.
    return add_on_grid(x.new_zeros(()), x)
