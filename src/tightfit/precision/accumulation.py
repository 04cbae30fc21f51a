"""Sums in a low-precision accumulator, which is rounded after every addition.

A long sum stalls once its total dwarfs each term. Adding up short chunks first, and then their
totals, puts that off (Wang et al. 2018).
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from tightfit.core.torch_private.modes import no_function_modes
from tightfit.core.torch_private.tensors import dispatcher_has_work
from tightfit.formats import operators
from tightfit.formats.format import ScaledFormat
from tightfit.formats.kernels.cpu import rounded_sums
from tightfit.formats.layout import working_dtype
from tightfit.formats.names import MAX_BLOCK, parse_format
from tightfit.formats.quantize import check_tensor, round_in_place, straight_through
from tightfit.formats.rounder import SEEDS, Quantizer, checked_quantizer
from tightfit.formats.shards import is_dtensor

_ELEMENTS_AT_ONCE = 1 << 20  # bounds the memory of the chunks that are added up side by side


@dataclass(frozen=True)
class Accumulator:
    """A low-precision format to add in. In a `Recipe`, Linear uses it for its sums.

    Each addition is done in float32, or in float64 for float64 tensors, and then rounded.

    Args:
        format: A format with no scale, such as "e6m9".
        rounding: As for `quantize`.
        overflow: As for `quantize`.
        chunk: Terms are added in chunks of this many, up to 2,147,483,647, and then the chunks'
            totals are. With None, all terms go into one running total.

    Example:
        >>> import torch, tightfit
        >>> tightfit.Accumulator("e5m2", chunk=None).sum(torch.ones(16)).item()  # stalls
        8.0
        >>> tightfit.Accumulator("e5m2", chunk=4).sum(torch.ones(16)).item()
        16.0
    """

    format: str
    rounding: str = "nearest"
    overflow: str = "nonfinite"
    chunk: int | None = 64

    def __post_init__(self) -> None:
        Quantizer(self.format, self.rounding, self.overflow)
        if isinstance(parse_format(self.format), ScaledFormat):
            raise ValueError(f"an accumulator needs a format with no scale, not {self.format}")
        chunk = 1 if self.chunk is None else self.chunk
        if not isinstance(chunk, int) or not 1 <= chunk <= MAX_BLOCK:
            raise ValueError(
                f"chunk must be None or a whole number from 1 to {MAX_BLOCK:,}, not {chunk!r}"
            )

    def sum(self, x: Tensor, dim: int | None = None) -> Tensor:
        """Like `x.sum(dim)`, adding the terms in order. The gradient is that of a plain sum.

        Args:
            x: A float tensor.
            dim: The dimension to sum over, or None for all.
        """
        check_tensor(x, "x", dim or 0)
        if is_dtensor(x):
            raise TypeError("an Accumulator cannot sum a DTensor; pass its full_tensor()")
        terms = x.flatten() if dim is None or x.dim() == 0 else x.movedim(dim, -1)
        rows = terms.detach().reshape(terms.shape[:-1].numel(), terms.shape[-1])
        ones = rows.new_ones(rows.shape[1], 1)
        total = accumulated_product(self, rows.T, ones).view(terms.shape[:-1])
        return straight_through(terms.sum(-1), lambda _: total.clone())


def accumulated_product(accumulator: Accumulator, left: Tensor, right: Tensor) -> Tensor:
    """`left.T @ right`."""
    quantizer = checked_quantizer(accumulator.format, accumulator.rounding, accumulator.overflow)
    dtype, terms = left.dtype, len(left)
    chunk = max(min(accumulator.chunk or terms, terms), 1)

    def in_chunks(side: Tensor) -> Tensor:
        side = side.to(working_dtype(dtype))
        if missing := -terms % chunk:
            side = F.pad(side, (0, 0, 0, missing))
        return torch.unflatten(side, 0, (-(-terms // chunk), chunk))

    left, right = in_chunks(left), in_chunks(right)
    at_once = max(_ELEMENTS_AT_ONCE // max(left.size(2) * right.size(2), 1), 1)
    add_up = _in_one_kernel if _has_a_kernel(quantizer, left, right) else _term_by_term
    return add_up(quantizer, left, right, at_once).to(dtype)


def _has_a_kernel(quantizer: Quantizer, left: Tensor, right: Tensor) -> bool:
    for side in (left, right):
        if dispatcher_has_work(side) or not operators.runs_on_numba(side):
            return False
        if side.dtype is not torch.float32 or side.numel() == 0:
            return False
    format = parse_format(quantizer.format)
    return format is format.element and rounded_sums.is_supported(
        format.element, quantizer.overflow
    )


def _in_one_kernel(quantizer: Quantizer, left: Tensor, right: Tensor, at_once: int) -> Tensor:
    """It draws the seeds that `_term_by_term` would, and gives the same bits."""
    (chunks, chunk, _), seeds = left.shape, None
    how = parse_format(quantizer.format).element, quantizer.rounding, quantizer.overflow
    with no_function_modes():
        if quantizer.rounding == "stochastic":
            seeds = torch.randint(SEEDS, (-(-chunks // at_once) * chunk + chunks,), device="cpu")
        return rounded_sums.product(left, right, how, seeds, at_once)


def _term_by_term(quantizer: Quantizer, left: Tensor, right: Tensor, at_once: int) -> Tensor:
    # Built from both sides, so that a subclass of either survives.
    total = left.new_zeros(left.shape[2], 1) + right.new_zeros(right.shape[2])
    for lefts, rights in zip(left.split(at_once), right.split(at_once), strict=True):
        partials = total.new_zeros(len(lefts), *total.shape)
        for term in range(left.size(1)):
            partials += lefts[:, term, :, None] * rights[:, term, None, :]
            round_in_place(partials, quantizer)
        for partial in partials:
            round_in_place(total.add_(partial), quantizer)
    return total
