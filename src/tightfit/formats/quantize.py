"""Rounding a tensor to a format, and storing it in that format's bits."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tightfit.formats import operators
from tightfit.formats.format import DTYPES, OVERFLOWS, ROUNDINGS, check_choice, parse_format
from tightfit.formats.layout import dense, flat


@dataclass(frozen=True)
class Quantizer:
    """A format, a rounding and an overflow rule, as `quantize` takes them."""

    format: str
    rounding: str = "nearest"
    overflow: str = "saturate"

    def __post_init__(self) -> None:
        parse_format(self.format)
        check_choice("rounding", self.rounding, ROUNDINGS)
        check_choice("overflow rule", self.overflow, OVERFLOWS)


_quantizer = functools.lru_cache(Quantizer)  # checks each combination once


def draw_seed(quantizer: Quantizer) -> Tensor | None:
    """The seed of one stochastic rounding, from torch's CPU generator on every device."""
    return (
        torch.randint(2**63 - 1, (), device="cpu") if quantizer.rounding == "stochastic" else None
    )


def round_with(x: Tensor, quantizer: Quantizer, seed: Tensor | None) -> Tensor:
    """A rounded copy of `x`, which must need no gradient."""
    how = quantizer.format, quantizer.rounding, quantizer.overflow
    rounded: Tensor = operators.round_values(x, *how, seed)
    return rounded


def round_in_place(x: Tensor, quantizer: Quantizer) -> Tensor:
    how = quantizer.format, quantizer.rounding, quantizer.overflow
    operators.round_in_place(x, *how, draw_seed(quantizer))
    return x


class _StraightThrough(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, quantizer: Quantizer) -> Tensor:
        return round_with(x, quantizer, draw_seed(quantizer))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """The gradient needs nothing from the forward."""

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def quantize(
    x: Tensor, format: str, rounding: str = "nearest", overflow: str = "saturate"
) -> Tensor:
    """A copy of `x`, in the same dtype and layout, whose values are on the grid of `format`.

    `rounding` is "nearest" (ties to even), "nearest_away", "truncate", "up", "down" or
    "stochastic". `overflow` is "saturate" (infinities too), "nonfinite" (as IEEE 754, with NaN
    where the format has no infinity) or "infinity" (in every format and rounding, for loss
    scaling). NaN stays NaN and -0 stays -0. The gradient passes straight through.
    """
    _check_tensor(x)
    quantizer = _quantizer(format, rounding, overflow)
    if x.requires_grad and torch.is_grad_enabled():
        rounded: Tensor = _StraightThrough.apply(x, quantizer)
        return rounded
    return round_with(x, quantizer, draw_seed(quantizer))


@dataclass(frozen=True, eq=False)
class Packed:
    """A tensor held as the codes of a format. `pack` makes one."""

    format: str
    shape: torch.Size
    dtype: torch.dtype
    _strides: tuple[int, ...]
    # The codes; then a mask of the NaNs, if there are any and the format has no code for them.
    _tensors: tuple[Tensor, ...]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors)

    def unpack(self) -> Tensor:
        """What `quantize` gives for the tensor that was packed."""
        codes, *nan_mask = self._tensors
        bits, count = parse_format(self.format).bits, self.shape.numel()
        if bits < 8:
            codes = operators.unpack_bits(codes, bits, count)
        values: Tensor = operators.decode(codes, self.format, self.shape, self._strides, self.dtype)
        if nan_mask:
            flat(values).masked_fill_(operators.unpack_bits(*nan_mask, 1, count).bool(), math.nan)
        return values

    def __repr__(self) -> str:
        return f"Packed({self.format}, shape={tuple(self.shape)}, nbytes={self.nbytes})"


def pack(x: Tensor, format: str, rounding: str = "nearest", overflow: str = "saturate") -> Packed:
    """Rounds `x` as `quantize` does, and stores it in the bits of `format`.

    Formats of up to 8 bits take exactly their width per element; wider ones take 2 or 4 bytes.
    A format with no code for NaN takes one more bit per element if the tensor holds one.
    """
    _check_tensor(x)
    quantizer, parsed = _quantizer(format, rounding, overflow), parse_format(format)
    if overflow == "infinity" and parsed.infinity_code is None:
        raise ValueError(f"{format} has no code for infinity; pack it with another overflow rule")
    x, seed = dense(x.detach()), draw_seed(quantizer)
    codes = operators.encode(x, format, rounding, overflow, seed)
    if parsed.bits < 8:
        codes = operators.pack_bits(codes, parsed.bits)

    tensors = [codes]
    # The sum is a quick way to rule out NaNs, which spares most tensors a second rounding.
    if parsed.nan_code is None and (overflow == "nonfinite" or x.sum().isnan()):
        is_nan = flat(round_with(x, quantizer, seed)).isnan()
        if is_nan.any():
            tensors.append(operators.pack_bits(is_nan.view(torch.uint8), 1))
    return Packed(parsed.name, x.shape, x.dtype, x.stride(), tuple(tensors))


def take_apart(packed: Packed) -> tuple[tuple[Tensor, ...], Callable[..., Packed]]:
    """The tensors that `packed` holds, and a function that rebuilds it from them."""
    header = packed.format, packed.shape, packed.dtype, packed._strides
    return packed._tensors, lambda *tensors: Packed(*header, tensors)


def _check_tensor(x: Tensor) -> None:
    if not isinstance(x, Tensor) or x.dtype not in DTYPES:
        found = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"expected a float16, bfloat16, float32 or float64 tensor, not {found}")
    if x.layout != torch.strided:
        raise TypeError(f"expected a dense tensor, not {x.layout}; call to_dense() first")
