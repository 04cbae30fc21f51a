"""A choice of format and rounding, and one tensor's rounding under it."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tightfit.core.names import check_choice
from tightfit.formats import operators
from tightfit.formats.computed import own_rounding
from tightfit.formats.format import (
    OVERFLOWS,
    ROUNDINGS,
    ComputedFormat,
    ScaledFormat,
)
from tightfit.formats.layout import Blocks
from tightfit.formats.names import parse_format
from tightfit.formats.own_scales import wanted_scales
from tightfit.formats.packed import Packed
from tightfit.formats.scales import choose_scales, for_each_row, tensor_maximum

MAX_HISTORY = 2**16  # steps
SEEDS = 2**63 - 1  # a seed is drawn from below this


@dataclass(frozen=True)
class Quantizer:
    """How a `Recipe` rounds one kind of tensor.

    Args:
        format: As for `quantize`.
        rounding: As for `quantize`.
        overflow: As for `quantize`.
        history: Delayed scaling, for a "_scaled" format. The scale fits the largest magnitude of
            this many earlier steps, up to 65,536. With 0 it fits the tensor itself.

    Example:
        >>> import tightfit
        >>> recipe = tightfit.Recipe(activations=tightfit.Quantizer("e4m3_scaled", history=16))
    """

    format: str
    rounding: str = "nearest"
    overflow: str = "saturate"
    history: int = field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        format = parse_format(self.format)
        check_choice("rounding", self.rounding, ROUNDINGS)
        check_choice("overflow rule", self.overflow, OVERFLOWS)
        if not isinstance(self.history, int) or not 0 <= self.history <= MAX_HISTORY:
            raise ValueError(
                f"history must be a whole number from 0 to {MAX_HISTORY:,}, not {self.history!r}"
            )
        if self.history and not (isinstance(format, ScaledFormat) and format.block is None):
            raise ValueError(f"history needs a format such as e4m3_scaled, not {self.format}")
        if isinstance(format, ComputedFormat) and self.rounding != "nearest":
            raise ValueError(
                f"the format {self.format!r} rounds by its own function, so the rounding cannot "
                f"be {self.rounding!r}"
            )


checked_quantizer = functools.lru_cache(Quantizer)  # checks each combination once


def stored_as(quantizer: Quantizer) -> Quantizer:
    """What takes the results of a user's own rounding to the values that they are stored as."""
    element = parse_format(quantizer.format).element
    return checked_quantizer(element.name, "nearest", quantizer.overflow)


def can_pack(quantizer: Quantizer) -> bool:
    """Whether each result has a code. The elements of a block always saturate."""
    if quantizer.overflow != "infinity":
        return True
    format = parse_format(quantizer.format)
    is_in_blocks = isinstance(format, ScaledFormat) and format.block is not None
    return is_in_blocks or format.element.infinity_code is not None


def draw_seed(quantizer: Quantizer) -> Tensor | None:
    """The seed of one stochastic rounding, from torch's CPU generator on every device."""
    if quantizer.rounding != "stochastic":
        return None
    if not torch.compiler.is_compiling():
        operators.refuse_to_capture_a_seed()
    return torch.randint(SEEDS, (), device="cpu")


class Rounder:
    """Rounds one tensor, with its seed and scales fixed so that it can be rounded again alike.

    `x` must be dense if the format is scaled. `maximum` replaces the whole tensor's own.
    """

    __slots__ = (
        *("_across", "_axis", "_how", "_overflow", "_quantizer", "_signs", "_stored_scales"),
        *("blocks", "format", "scales"),
    )

    def __init__(
        self,
        x: Tensor,
        quantizer: Quantizer,
        seed: Tensor | None,
        axis: int = -1,
        maximum: Tensor | None = None,
    ):
        self.format = format = parse_format(quantizer.format)
        self._quantizer, self._axis, overflow = quantizer, axis, quantizer.overflow
        self._across: Blocks | None = None
        self.scales: Tensor | None = None
        self.blocks: Blocks | tuple[()] = ()
        self._stored_scales: tuple[Tensor, ...] = ()
        self._signs: Tensor | None = None  # on a CPU, negative if any block is not finite
        if isinstance(format, ScaledFormat):
            wanted = None
            self.blocks = Blocks.of(x.shape, x.stride(), axis, format.block)
            if format.block is None:
                maxima = tensor_maximum(x) if maximum is None else maximum
            else:
                maxima = operators.block_maxima(x, self.blocks)
                if format.element.nan_code is None and x.is_cpu and x.numel():
                    integer = torch.int64 if maxima.itemsize == 8 else torch.int32
                    self._signs = maxima.view(integer).min()
                overflow = "saturate"  # the scale rules assume it
                self._across = self.blocks.across(x.shape, x.stride(), axis, format.rows)
                if self._across is not None:
                    maxima = operators.block_maxima(maxima, self._across)
                if format.scale is not None:
                    wanted = wanted_scales(format, x, self.blocks, self._across, maxima)
            self._stored_scales, scales = choose_scales(maxima, format, wanted)
            self.scales = for_each_row(scales, self._across)
        name = format.element.name if isinstance(format, ComputedFormat) else format.name
        self._overflow = overflow
        self._how = name, quantizer.rounding, overflow, seed, self.scales, self.blocks

    def _computed(self, x: Tensor) -> Tensor:
        if not isinstance(self.format, ComputedFormat):
            return x
        with torch.no_grad():
            return own_rounding(self.format, x, self._axis)

    def values(self, x: Tensor) -> Tensor:
        rounded: Tensor = operators.round_values(self._computed(x), *self._how)
        return rounded

    def in_place(self, x: Tensor) -> Tensor:
        computed = self._computed(x)
        if computed is not x:
            x.copy_(computed)
        operators.round_in_place(x, *self._how)
        return x

    def _may_give_nan(self, x: Tensor) -> bool:
        """A quick test on a CPU, so that most tensors need no mask to be computed."""
        if self._signs is not None:
            return bool(self._signs < 0)
        return self._overflow == "nonfinite" or not x.sum().isfinite()

    def _nan_mask(self, x: Tensor) -> Tensor:
        """One bit for each element, set if it rounds to NaN."""
        if self._overflow == "nonfinite":  # only the rounding itself can tell what overflows
            mask: Tensor = operators.nan_mask(operators.round_values(x, *self._how), False)
        else:  # under a scale, an infinity becomes NaN too
            mask = operators.nan_mask(x, self.scales is not None)
        return mask

    def packed(self, x: Tensor, may_wait: bool = True) -> Packed:
        """`x` must be dense, and need no gradient.

        A format with no code for NaN stores a mask if there is a NaN. To learn that, the host must
        wait for an accelerator. Unless it `may_wait`, the mask is always stored.
        """
        element = self.format.element
        if not can_pack(self._quantizer):
            raise ValueError(f"{element.name} has no code for infinity; use another overflow rule")
        x = self._computed(x)
        codes = operators.encode(x, *self._how)
        tensors = [operators.pack_bits(codes, element.bits) if element.bits < 8 else codes]
        tensors += self._stored_scales
        if element.nan_code is None and (not x.is_cpu or self._may_give_nan(x)):
            mask = self._nan_mask(x)
            if not (may_wait or x.is_cpu) or mask.any():
                tensors.append(mask)
        blocks = self.blocks if self._across is None else (*self.blocks, *self._across)
        return Packed(self.format.name, x.shape, x.dtype, x.stride(), blocks, tuple(tensors))
