"""Rounding a tensor to a format, and storing it in that format's bits.

The first release's pickles look for `Packed` and `Quantizer` here, so both stay imported.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tightfit.core.torch_private.modes import no_function_modes
from tightfit.core.torch_private.tensors import dispatcher_has_work
from tightfit.formats import operators
from tightfit.formats.computed import own_rounding
from tightfit.formats.format import (
    DTYPES,
    AnyFormat,
    ComputedFormat,
    ScaledFormat,
)
from tightfit.formats.kernels.cpu import integer_groups, mx_blocks
from tightfit.formats.layout import Blocks, dense, is_dense
from tightfit.formats.names import parse_format
from tightfit.formats.packed import Packed
from tightfit.formats.prepared import prepared_for
from tightfit.formats.rounder import Quantizer, Rounder, checked_quantizer, draw_seed, stored_as
from tightfit.formats.shards import is_dtensor, map_shards


def _in_one_pass(
    x: Tensor, format: AnyFormat, rounding: str, seed: Tensor | None, axis: int, as_codes: bool
) -> tuple[Blocks, tuple[Tensor, Tensor]] | None:
    """The blocks, and the result with its scales, if a CPU has a one-pass kernel for this case."""
    if not isinstance(format, ScaledFormat) or format.rows > 1 or format.scale is not None:
        return None
    if dispatcher_has_work(x) or not operators.runs_on_numba(x):
        return None
    blocks = Blocks.of(x.shape, x.stride(), axis, format.block)
    if not blocks.are_regular or blocks.size != format.block:
        return None
    with no_function_modes():
        if format.rule == "absmax" and as_codes and rounding == "nearest":
            tensors = integer_groups.encode(x, format)
        else:
            tensors = mx_blocks.round_blocks(x, format, rounding, seed, as_codes)
    return None if tensors is None else (blocks, tensors)


def _rounded_copy(x: Tensor, quantizer: Quantizer, axis: int) -> Tensor:
    if is_dtensor(x):
        round_ = functools.partial(_rounded_copy, quantizer=quantizer, axis=axis)
        is_elementwise = not isinstance(parse_format(quantizer.format), ScaledFormat)
        return map_shards(round_, x, is_elementwise, is_random=quantizer.rounding == "stochastic")
    if not is_dense(x):
        return round_in_place(x.clone(), quantizer, axis)
    return round_with_seed(x, quantizer, draw_seed(quantizer), axis)


def round_with_seed(
    x: Tensor, quantizer: Quantizer, seed: Tensor | None, axis: int = -1, in_place: bool = False
) -> Tensor:
    """`x` rounded, with no gradient. To round it in place it must be dense, if there are scales."""
    format = parse_format(quantizer.format)
    if not torch.compiler.is_compiling():
        with no_function_modes():
            prepared = prepared_for(x, format, quantizer.rounding, quantizer.overflow, axis)
            if prepared is not None:
                rounded = prepared.values(x, 0 if seed is None else int(seed), in_place)
                if rounded is not None:
                    return rounded
    if in_place:
        Rounder(x.detach(), quantizer, seed, axis).in_place(x.detach())
        return x
    x = dense(x).detach()
    if found := _in_one_pass(x, format, quantizer.rounding, seed, axis, as_codes=False):
        _, (values, _) = found
        return values
    return Rounder(x, quantizer, seed, axis).values(x)


def round_in_place(x: Tensor, quantizer: Quantizer, axis: int = -1) -> Tensor:
    """`x` must be dense if the format is scaled."""
    return round_with_seed(x, quantizer, draw_seed(quantizer), axis, in_place=True)


class _StraightThrough(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, round_: Callable[[Tensor], Tensor]) -> Tensor:
        return round_(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """The gradient needs nothing from the forward."""

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def straight_through(x: Tensor, round_: Callable[[Tensor], Tensor]) -> Tensor:
    """`round_(x)`, with the gradient of the identity."""
    if not (x.requires_grad and torch.is_grad_enabled()):
        return round_(x)
    rounded: Tensor = _StraightThrough.apply(x, round_)
    return rounded


def quantize(
    x: Tensor, format: str, rounding: str = "nearest", overflow: str = "saturate", *, axis: int = -1
) -> Tensor:
    """Returns a copy of `x`, in the same dtype and layout, with values rounded to `format`.

    The gradient passes straight through, unless a format of your own has a backward. NaN stays NaN,
    and -0 stays -0 if the format has it. In a scaled format an infinity becomes NaN, and the other
    elements are scaled as if it were absent.

    Args:
        x: A float16, bfloat16, float32 or float64 tensor.
        format: A name such as "e5m2", "bf16", "q8.8", "mxfp4" or "int8".
        rounding: "nearest" (ties to even), "nearest_away", "truncate", "up", "down" or
            "stochastic".
        overflow: What a value beyond the range becomes. "saturate" gives the largest value, for
            an infinity too. "nonfinite" follows IEEE 754, with NaN if the format has no infinity.
            "infinity" gives infinity in every format and rounding, for loss scaling. The elements
            of a block always saturate.
        axis: The dimension along which a block format's blocks run.

    Example:
        >>> import torch, tightfit
        >>> tightfit.quantize(torch.tensor([1.3, 1000.0]), "e4m3").tolist()
        [1.25, 448.0]
    """
    check_tensor(x, "x", axis)
    quantizer = checked_quantizer(format, rounding, overflow)
    if isinstance(parsed := parse_format(format), ComputedFormat):
        round_ = functools.partial(own_rounding, parsed, axis=axis)
        if is_dtensor(x):
            x = map_shards(round_, x, is_elementwise=True, is_random=False)
        else:
            x = round_(x)
        quantizer = stored_as(quantizer)
    return straight_through(x, lambda x: _rounded_copy(x, quantizer, axis))


def pack(
    x: Tensor, format: str, rounding: str = "nearest", overflow: str = "saturate", *, axis: int = -1
) -> Packed:
    """Rounds `x` as `quantize` does, and stores it in the bits of `format`.

    Elements of up to 8 bits take exactly their width; wider ones take 2 or 4 bytes. A format with
    no code for NaN takes one more bit per element if the tensor holds one.

    Args:
        x: A float16, bfloat16, float32 or float64 tensor.
        format: As for `quantize`.
        rounding: As for `quantize`.
        overflow: As for `quantize`. "infinity" needs a format that has a code for it.
        axis: As for `quantize`.

    Example:
        >>> import torch, tightfit
        >>> tightfit.pack(torch.randn(64), "mxfp4").nbytes  # half a byte each, and two scales
        34
    """
    check_tensor(x, "x", axis)
    if is_dtensor(x):
        raise TypeError("pack cannot take a DTensor; pack its to_local() or its full_tensor()")
    return _pack(x, checked_quantizer(format, rounding, overflow), axis, may_wait=True)


def pack_without_waiting(x: Tensor, format: str, overflow: str = "saturate") -> Packed:
    """Like `pack`, but never waits for an accelerator, and so may store an empty NaN mask."""
    return _pack(x, checked_quantizer(format, "nearest", overflow), -1, may_wait=False)


def _pack(x: Tensor, quantizer: Quantizer, axis: int, may_wait: bool) -> Packed:
    return pack_with_seed(dense(x.detach()), quantizer, draw_seed(quantizer), axis, may_wait)


def pack_with_seed(
    x: Tensor, quantizer: Quantizer, seed: Tensor | None, axis: int, may_wait: bool
) -> Packed:
    """`x` must be dense, and need no gradient."""
    format = parse_format(quantizer.format)
    if not torch.compiler.is_compiling():
        with no_function_modes():
            prepared = prepared_for(x, format, quantizer.rounding, quantizer.overflow, axis)
            if prepared is not None and prepared.can_pack:
                tensors = prepared.packed(x, 0 if seed is None else int(seed))
                if tensors is not None:
                    layout = x.shape, x.dtype, x.stride(), prepared.blocks
                    return Packed(format.name, *layout, tensors)
    if found := _in_one_pass(x, format, quantizer.rounding, seed, axis, as_codes=True):
        return Packed(format.name, x.shape, x.dtype, x.stride(), *found)
    return Rounder(x, quantizer, seed, axis).packed(x, may_wait)


def pack_vector(
    x: Tensor, quantizer: Quantizer, seed: Tensor | None, may_wait: bool
) -> list[Tensor]:
    """The tensors that pack a contiguous one-dimensional tensor, with the given seed."""
    return list(pack_with_seed(x, quantizer, seed, -1, may_wait)._tensors)


def check_tensor(x: Tensor, what: str, axis: int = -1) -> None:
    """Refuses a tensor that cannot be rounded. `what` names it in the message."""
    if not isinstance(x, Tensor) or x.dtype not in DTYPES:
        found = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(
            f"{what} must be a float16, bfloat16, float32 or float64 tensor, not {found}"
        )
    if x.is_nested or x.layout is not torch.strided:
        kind = "a nested tensor" if x.is_nested else x.layout
        raise TypeError(f"{what} must be a dense tensor, not {kind}")
    if axis not in (-1, 0) and not -x.dim() <= operator.index(axis) < x.dim():
        raise IndexError(f"axis {axis} is out of range for a tensor of {x.dim()} dimensions")
