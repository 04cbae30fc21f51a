"""How a scaled format chooses its scales, and stores them. All back ends share this.

With m a block's largest finite magnitude, L the element format's `full_scale`, which for a float
is its largest value, and e the exponent of L, the rules are:

- "floor": 2^(floor(log2 m) - e), as the OCP's MX formats. The largest elements may saturate.
- "ceil": 2^(ceil(log2 m) - e).
- "fit": the least power of two s with m / s <= L.
- "absmax": m / L, as a float.
- "two_level": m / L rounded to E4M3, under one float for the tensor, as NVFP4.

A power of two is stored as one byte, from 2^-127 to 2^127.

A user's rule gives each block a *wanted* scale, which takes the place of m / L. Under "two_level"
the tensor's float is then doubled as often as the largest wanted scale needs, which keeps the grid
of scales that the rule can count on.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tightfit.formats import operators
from tightfit.formats.format import POWER_RULES, ScaledFormat
from tightfit.formats.kernels.constants import E4M3_LARGEST, E4M3_SMALLEST, LEAST_TENSOR_SCALE
from tightfit.formats.kernels.reference import scale_of_each
from tightfit.formats.layout import Blocks, Scaling

_E4M3_STILL_LARGEST = 464.0  # half a step beyond
_LEAST_POWER_ABOVE = "q2.0_scaled"  # its largest value is 1
_PIECE = 4096  # a whole tensor's maximum is found in pieces, which threads can share


def tensor_maximum(x: Tensor) -> Tensor:
    """The largest finite magnitude of a dense tensor, with shape (1,)."""
    maxima: Tensor = operators.block_maxima(x, Blocks(max(x.numel(), 1), 1, _PIECE))
    if (pieces := maxima.numel()) <= 1:
        return maxima.abs_() if pieces else maxima.new_zeros(1)
    maximum: Tensor = operators.block_maxima(maxima, Blocks(pieces, 1, pieces))
    return maximum


def choose_scales(
    maxima: Tensor, format: ScaledFormat, wanted: Tensor | None = None
) -> tuple[tuple[Tensor, ...], Tensor]:
    """The scales as they are stored, and as floats. `maxima` may have signs, and lose them."""
    largest = format.element.full_scale or 1
    if format.rule in POWER_RULES:
        maxima = maxima if wanted is None else wanted * largest
        exponents, scales = operators.power_scales(maxima, format.name)
        return (exponents,), scales

    # Constants are multiplied by, never divided by, which devices do in different ways.
    scales = maxima.abs_() * (1 / largest) if wanted is None else wanted
    if format.rule == "absmax":
        scales = scales.clamp_(min=2.0**-149)
        return (scales,), scales
    overall = maxima.amax(0, keepdim=True) if len(maxima) else maxima.new_zeros(1)
    overall = (overall * (1 / (largest * E4M3_LARGEST))).clamp_(min=LEAST_TENSOR_SCALE)
    if wanted is not None and len(wanted):
        excess = wanted.amax() / overall * (1 / _E4M3_STILL_LARGEST)
        _, doubling = operators.power_scales(excess.clamp_(min=1), _LEAST_POWER_ABOVE)
        overall = overall * doubling
    relative = (scales / overall).clamp_(min=E4M3_SMALLEST)
    stored = operators.encode(relative, "e4m3", "nearest", "saturate", None, None, ()), overall
    return stored, scale_values(stored, format, maxima.dtype)


def scale_values(stored: Sequence[Tensor], format: ScaledFormat, dtype: torch.dtype) -> Tensor:
    """The scales as floats of `dtype`."""
    if format.rule == "absmax":
        return stored[0]
    if format.rule == "two_level":
        codes, overall = stored
        relative: Tensor = operators.decode(codes, "e4m3", codes.shape, (1,), dtype, None, ())
        return relative.mul_(overall)
    scales: Tensor = operators.powers_of_two(stored[0], dtype)
    return scales


def for_each_row(scales: Tensor, across: Sequence[int] | None) -> Tensor:
    """The kernels know only blocks of one row, so each row of a larger block gets its scale."""
    return scale_of_each(Scaling(scales, Blocks(*across))) if across else scales
