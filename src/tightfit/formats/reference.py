"""The kernels in plain torch: the definition of every result, and the path for other devices.

Each function takes and returns one-dimensional tensors. `cpu.py` gives the same bits, faster.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from tightfit.formats.format import Format

# Odd multipliers that spread each input bit over the whole word.
HASH_MULTIPLIERS = (0x9E3779B1, 0x7FEB352D, 0x846CA68B)
RANDOM_BITS = 24  # all that a float32 holds


def round_values(x: Tensor, format: Format, rounding: str, overflow: str, seed: int) -> Tensor:
    magnitude = x.to(torch.promote_types(x.dtype, torch.float32)).abs()
    binade = _binade(magnitude, format)
    steps = _in_steps(magnitude, binade, format)
    whole = steps.floor()
    fraction = steps - whole

    outward = torch.full_like(x, rounding != "truncate", dtype=torch.bool)
    if rounding == "nearest":
        is_odd = _code(whole, binade, format) % 2 == 1
        next_step = (fraction > 0.5) | ((fraction == 0.5) & is_odd)
    elif rounding == "nearest_away":
        next_step = fraction >= 0.5
    elif rounding == "stochastic":
        next_step = fraction > _uniform(seed, x.numel(), x.device)
    else:
        if rounding != "truncate":
            outward = x.signbit() == (rounding == "down")
        next_step = outward & (fraction > 0)
    rounded = _from_steps(whole + next_step, binade, format)

    outward_result, inward_result = format.overflow_results(overflow, x.dtype)
    overflowed = rounded > format.largest_in(x.dtype)
    rounded = rounded.masked_fill(overflowed, inward_result)
    rounded = rounded.masked_fill(overflowed & (outward | x.isinf()), outward_result)
    return rounded.copysign(x).to(x.dtype)


def encode(x: Tensor, format: Format, rounding: str, overflow: str, seed: int) -> Tensor:
    """The code of each rounded value. One that has no code gets that of zero."""
    rounded = round_values(x, format, rounding, overflow, seed)
    magnitude = rounded.to(torch.promote_types(x.dtype, torch.float32)).abs()
    binade = _binade(magnitude, format)
    codes = _code(_in_steps(magnitude, binade, format), binade, format)
    codes = codes.masked_fill(rounded.isinf(), format.infinity_code or 0)
    codes = codes.masked_fill(rounded.isnan(), format.nan_code or 0)
    return (codes + x.signbit() * format.sign_code).to(format.code_dtype)


def decode(codes: Tensor, format: Format, dtype: torch.dtype) -> Tensor:
    unsigned = codes.long() & (format.sign_code - 1)
    binade = ((unsigned >> format.mantissa_bits) - 1).clamp(min=0)
    steps = unsigned - (binade << format.mantissa_bits)
    values = _from_steps(steps.to(torch.promote_types(dtype, torch.float32)), binade, format)
    values = values.masked_fill(unsigned > format.max_code, math.nan)
    if format.infinity_code is not None:
        values = values.masked_fill(unsigned == format.infinity_code, math.inf)
    return torch.where(codes.long() & format.sign_code != 0, -values, values).to(dtype)


def pack_bits(codes: Tensor, width: int) -> Tensor:
    """Byte codes of `width` bits laid end to end, lowest bit first; eight fill `width` bytes."""
    bits = _split(torch.nn.functional.pad(codes, (0, -codes.numel() % 8)), width)
    return _join(bits, 8)


def unpack_bits(packed: Tensor, width: int, count: int) -> Tensor:
    return _join(_split(packed, 8), width)[:count]


def positive_mask(x: Tensor) -> Tensor:
    """One bit per element: whether a ReLU with this output passes its gradient (NaN does)."""
    return pack_bits((~(x <= 0)).to(torch.uint8), 1)


def apply_mask(x: Tensor, mask: Tensor) -> Tensor:
    return x.masked_fill(unpack_bits(mask, 1, x.numel()) == 0, 0)


def _binade(magnitude: Tensor, format: Format) -> Tensor:
    """How many times the spacing of the grid has doubled at this magnitude."""
    normal = magnitude.nan_to_num().clamp(min=2.0**format.min_exponent, max=2.0**127)
    return torch.frexp(normal).exponent.long() - 1 - format.min_exponent


def _binade_start(binade: Tensor, format: Format) -> Tensor:
    """Built from its bits, because `pow` and `ldexp` are not exact on every device."""
    return ((binade + format.min_exponent + 127) << 23).int().view(torch.float32)


def _in_steps(magnitude: Tensor, binade: Tensor, format: Format) -> Tensor:
    # Scaling up first keeps a subnormal input from vanishing, where it cannot overflow.
    start, per_binade = _binade_start(binade, format), 1 << format.mantissa_bits
    return torch.where(
        magnitude < 1, magnitude * per_binade / start, magnitude / start * per_binade
    )


def _from_steps(steps: Tensor, binade: Tensor, format: Format) -> Tensor:
    return steps / (1 << format.mantissa_bits) * _binade_start(binade, format)


def _code(steps: Tensor, binade: Tensor, format: Format) -> Tensor:
    return (binade << format.mantissa_bits) + steps.long()


def _uniform(seed: int, count: int, device: torch.device) -> Tensor:
    """A number in [0, 1) for each index, which depends on nothing but the seed and the index."""
    word = 0xFFFFFFFF
    first, second, third = HASH_MULTIPLIERS
    bits = (torch.arange(count, device=device) * first + (seed & word)) & word
    bits = ((bits ^ (bits >> 16)) * second & word) ^ (seed >> 32)
    bits = (bits ^ (bits >> 15)) * third & word
    return ((bits ^ (bits >> 16)) >> (32 - RANDOM_BITS)).float() / (1 << RANDOM_BITS)


def _split(values: Tensor, width: int) -> Tensor:
    places = torch.arange(width, dtype=torch.uint8, device=values.device)
    return ((values[:, None] >> places) & 1).flatten()


def _join(bits: Tensor, width: int) -> Tensor:
    places = torch.arange(width, dtype=torch.uint8, device=bits.device)
    return (bits.view(-1, width) << places).sum(1, dtype=torch.uint8)
