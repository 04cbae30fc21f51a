"""How a scaled format chooses its scales, and stores them. All back ends share this.

With m a block's largest finite magnitude, e the element format's largest exponent and L its
largest value, the rules are:

- "floor": 2^(floor(log2 m) - e), as the OCP's MX formats. The largest elements may saturate.
- "ceil": 2^(ceil(log2 m) - e).
- "fit": the least power of two s with m / s <= L.
- "absmax": m / L, as a float.
- "two_level": m / L rounded to E4M3, under one float for the tensor, as NVFP4.

A power of two is stored as one byte, from 2^-127 to 2^127.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from tightfit.formats import operators
from tightfit.formats.format import ScaledFormat
from tightfit.formats.layout import Blocks

POWER_RULES = ("floor", "ceil", "fit")
_E4M3_LARGEST, _E4M3_SMALLEST = 448.0, 2.0**-9
_PIECE = 4096  # a whole tensor's maximum is found in pieces, which threads can share


def tensor_maximum(x: Tensor) -> Tensor:
    """The largest finite magnitude of a dense tensor, with shape (1,)."""
    maxima: Tensor = operators.block_maxima(x, Blocks(max(x.numel(), 1), 1, _PIECE))
    return maxima.abs_().amax(0, keepdim=True) if x.numel() else maxima.new_zeros(1)


def carry_of(format: ScaledFormat, places: int) -> tuple[float, int]:
    """A threshold, and what carries into a float's exponent once its mantissa passes that."""
    fitting = math.frexp(format.element.largest)[0] * 2
    threshold = {"floor": 2.0, "ceil": 1.0, "fit": fitting}[format.rule]
    return threshold, max(int((2 - threshold) * 2**places) - 1, 0)


def choose_scales(maxima: Tensor, format: ScaledFormat) -> tuple[Tensor, ...]:
    """The scales as they are stored."""
    largest = format.element.largest
    # Constants are multiplied by, never divided by, which devices do in different ways.
    if format.rule == "absmax":
        return ((maxima * (1 / largest)).clamp_(min=2.0**-149),)
    if format.rule == "two_level":
        overall = maxima.amax(0, keepdim=True) if len(maxima) else maxima.new_zeros(1)
        overall = (overall * (1 / (largest * _E4M3_LARGEST))).clamp_(min=2.0**-126 / _E4M3_SMALLEST)
        relative = (maxima * (1 / largest) / overall).clamp_(min=_E4M3_SMALLEST)
        return operators.encode(relative, "e4m3", "nearest", "saturate", None, None, ()), overall

    wide = maxima.dtype == torch.float64
    bits, places, bias = (
        (maxima.view(torch.int64), 52, 1023) if wide else (maxima.view(torch.int32), 23, 127)
    )
    threshold, carry = carry_of(format, places)
    if carry:  # a subnormal's mantissa is not one to compare
        bits = (bits + carry).masked_fill_(maxima <= threshold * 2.0**-127, 0)
    exponents = bits >> places
    return (
        exponents.sub_(bias - 127 + format.element.max_exponent).clamp_(0, 254).to(torch.uint8),
    )


def scale_values(stored: tuple[Tensor, ...], format: ScaledFormat, dtype: torch.dtype) -> Tensor:
    """The scales as floats of `dtype`."""
    if format.rule == "absmax":
        return stored[0]
    if format.rule == "two_level":
        codes, overall = stored
        relative: Tensor = operators.decode(codes, "e4m3", codes.shape, (1,), dtype, None, ())
        return relative.mul_(overall)
    # 2^-127 is the subnormal with only its top mantissa bit set.
    return stored[0].int().bitwise_left_shift_(23).clamp_(min=1 << 22).view(torch.float32).to(dtype)
