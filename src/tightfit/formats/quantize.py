"""Rounding a tensor to a format, and storing it in that format's bits."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tightfit.core.names import check_choice
from tightfit.core.torch_private import dispatcher_has_work, no_function_modes
from tightfit.formats import operators
from tightfit.formats.format import (
    DTYPES,
    OVERFLOWS,
    ROUNDINGS,
    ComputedFormat,
    Format,
    ScaledFormat,
)
from tightfit.formats.kernels.cpu import integer_groups, mx_blocks
from tightfit.formats.kernels.reference import scale_of_each
from tightfit.formats.layout import Blocks, Scaling, dense, flat, is_dense, working_dtype
from tightfit.formats.names import parse_format
from tightfit.formats.scales import choose_scales, scale_values, tensor_maximum
from tightfit.formats.shards import is_dtensor, map_shards

MAX_HISTORY = 2**16  # steps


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


_quantizer = functools.lru_cache(Quantizer)  # checks each combination once


def can_pack(quantizer: Quantizer) -> bool:
    """Whether each result has a code. The elements of a block always saturate."""
    format = parse_format(quantizer.format)
    is_in_blocks = isinstance(format, ScaledFormat) and format.block is not None
    has_infinity = format.element.infinity_code is not None
    return quantizer.overflow != "infinity" or is_in_blocks or has_infinity


def draw_seed(quantizer: Quantizer) -> Tensor | None:
    """The seed of one stochastic rounding, from torch's CPU generator on every device."""
    if quantizer.rounding != "stochastic":
        return None
    if not torch.compiler.is_compiling():
        operators.refuse_to_capture_a_seed()
    return torch.randint(2**63 - 1, (), device="cpu")


class Rounder:
    """Rounds one tensor, with its seed and scales fixed so that it can be rounded again alike.

    `x` must be dense if the format is scaled. `maximum` replaces the whole tensor's own.
    """

    __slots__ = (
        *("_across", "_axis", "_how", "_quantizer", "_signs", "_stored_scales"),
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
            self._stored_scales, scales = choose_scales(maxima, format)
            self.scales = _for_each_row(scales, self._across)
        name = format.name if self.repeats else format.element.name
        self._how = name, quantizer.rounding, overflow, seed, self.scales, self.blocks

    @property
    def repeats(self) -> bool:
        """Whether rounding a tensor again is sure to give the same bits."""
        return not isinstance(self.format, ComputedFormat)

    def _computed(self, x: Tensor) -> Tensor:
        return self.format.apply(x, self._axis) if isinstance(self.format, ComputedFormat) else x

    def values(self, x: Tensor) -> Tensor:
        rounded: Tensor = operators.round_values(self._computed(x), *self._how)
        return rounded

    def in_place(self, x: Tensor) -> Tensor:
        operators.round_in_place(x if self.repeats else x.copy_(self._computed(x)), *self._how)
        return x

    def _may_give_nan(self, x: Tensor) -> bool:
        """A quick test on a CPU, so that most tensors need no mask to be computed."""
        if self._signs is not None:
            return bool(self._signs < 0)
        return self._how[2] == "nonfinite" or not x.sum().isfinite()

    def _nan_mask(self, x: Tensor) -> Tensor:
        """One bit for each element, set if it rounds to NaN."""
        if self._how[2] == "nonfinite":  # only the rounding itself can tell what overflows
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


def _for_each_row(scales: Tensor, across: Sequence[int] | None) -> Tensor:
    """The kernels know only blocks of one row, so each row of a larger block gets its scale."""
    return scale_of_each(Scaling(scales, Blocks(*across))) if across else scales


def _in_one_pass(
    x: Tensor, quantizer: Quantizer, seed: Tensor | None, axis: int, as_codes: bool
) -> tuple[Blocks, tuple[Tensor, Tensor]] | None:
    """The blocks, and the result with its scales, if a CPU has a one-pass kernel for this case."""
    format = parse_format(quantizer.format)
    if not isinstance(format, ScaledFormat) or format.rows > 1:
        return None
    if dispatcher_has_work(x) or not operators.runs_on_numba(x):
        return None
    blocks = Blocks.of(x.shape, x.stride(), axis, format.block)
    if not blocks.are_regular or blocks.size != format.block:
        return None
    with no_function_modes():
        if format.rule == "absmax" and as_codes and quantizer.rounding == "nearest":
            tensors = integer_groups.encode(x, format)
        else:
            tensors = mx_blocks.round_blocks(x, format, quantizer.rounding, seed, as_codes)
    return tensors and (blocks, tensors)


def _rounded_copy(x: Tensor, quantizer: Quantizer, axis: int) -> Tensor:
    if is_dtensor(x):
        round_ = functools.partial(_rounded_copy, quantizer=quantizer, axis=axis)
        is_elementwise = not isinstance(parse_format(quantizer.format), ScaledFormat)
        return map_shards(round_, x, is_elementwise, is_random=quantizer.rounding == "stochastic")
    if not is_dense(x):
        return round_in_place(x.clone(), quantizer, axis)
    return round_with_seed(x, quantizer, draw_seed(quantizer), axis)


def round_with_seed(x: Tensor, quantizer: Quantizer, seed: Tensor | None, axis: int = -1) -> Tensor:
    """A rounded copy of a dense tensor, with the given seed."""
    if isinstance(format := parse_format(quantizer.format), Format):  # nothing to choose first
        how = format.name, quantizer.rounding, quantizer.overflow, seed, None, ()
        return operators.round_values(x, *how)  # type: ignore[no-any-return]
    if found := _in_one_pass(x, quantizer, seed, axis, as_codes=False):
        return found[1][0]
    return Rounder(x, quantizer, seed, axis).values(x)


def round_in_place(x: Tensor, quantizer: Quantizer, axis: int = -1) -> Tensor:
    """`x` must be dense if the format is scaled."""
    return Rounder(x, quantizer, draw_seed(quantizer), axis).in_place(x)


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

    The gradient passes straight through. NaN stays NaN, and -0 stays -0 if the format has it. In a
    scaled format an infinity becomes NaN, and the other elements are scaled as if it were absent.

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
    quantizer = _quantizer(format, rounding, overflow)
    return straight_through(x, lambda x: _rounded_copy(x, quantizer, axis))


@dataclass(frozen=True, eq=False)
class Packed:
    """A tensor held as the codes of a format. `pack` makes one.

    `format` is the format's name. `shape` and `dtype` are those of the tensor that was packed.

    Example:
        >>> import torch, tightfit
        >>> packed = tightfit.pack(torch.tensor([1.3, -2.0]), "e2m1")
        >>> packed.shape, packed.unpack().tolist()
        (torch.Size([2]), [1.5, -2.0])
    """

    format: str
    shape: torch.Size
    dtype: torch.dtype
    _strides: tuple[int, ...]
    _blocks: Sequence[int]  # one `Blocks`, and a second if a block has several rows
    # The codes; any scales; and a mask of the NaNs, if there may be any and they have no code.
    _tensors: tuple[Tensor, ...]

    @property
    def nbytes(self) -> int:
        """The memory that the codes, scales and any NaN mask take."""
        return sum(tensor.nbytes for tensor in self._tensors)

    def unpack(self) -> Tensor:
        """Returns what `quantize` gives for the tensor that was packed, with no gradient."""
        format, count = parse_format(self.format), self.shape.numel()
        is_scaled = isinstance(format, ScaledFormat)
        end_of_scales = 1 + is_scaled + (getattr(format, "rule", None) == "two_level")
        (codes, *scales), nan_mask = self._tensors[:end_of_scales], self._tensors[end_of_scales:]
        if format.element.bits < 8:
            codes = operators.unpack_bits(codes, format.element.bits, count)
        sizes = self._blocks or ()  # a pickle of the first release has None if there is no scale
        floats, blocks, across = None, sizes[:3], sizes[3:]
        if isinstance(format, ScaledFormat):
            floats = _for_each_row(scale_values(scales, format, working_dtype(self.dtype)), across)
        layout = self.shape, self._strides, self.dtype
        values: Tensor = operators.decode(codes, self.format, *layout, floats, blocks)
        if nan_mask:
            del codes  # the mask's bytes can then take their place
            is_nan = operators.unpack_bits(*nan_mask, 1, count).view(torch.bool)
            flat(values).masked_fill_(is_nan, math.nan)
        return values

    def __repr__(self) -> str:
        return f"Packed({self.format}, shape={tuple(self.shape)}, nbytes={self.nbytes})"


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
    return _pack(x, _quantizer(format, rounding, overflow), axis, may_wait=True)


def pack_without_waiting(x: Tensor, format: str, overflow: str = "saturate") -> Packed:
    """Like `pack`, but never waits for an accelerator, and so may store an empty NaN mask."""
    return _pack(x, _quantizer(format, "nearest", overflow), -1, may_wait=False)


def _pack(x: Tensor, quantizer: Quantizer, axis: int, may_wait: bool) -> Packed:
    return pack_with_seed(dense(x.detach()), quantizer, draw_seed(quantizer), axis, may_wait)


def pack_with_seed(
    x: Tensor, quantizer: Quantizer, seed: Tensor | None, axis: int, may_wait: bool
) -> Packed:
    if found := _in_one_pass(x, quantizer, seed, axis, as_codes=True):
        return Packed(parse_format(quantizer.format).name, x.shape, x.dtype, x.stride(), *found)
    return Rounder(x, quantizer, seed, axis).packed(x, may_wait)


def take_apart(packed: Packed) -> tuple[tuple[Tensor, ...], Callable[..., Tensor]]:
    """The tensors that `packed` holds, and a function that unpacks them."""
    header = packed.format, packed.shape, packed.dtype, packed._strides, packed._blocks
    return packed._tensors, lambda *tensors: Packed(*header, tensors).unpack()


def pack_vector(
    x: Tensor, quantizer: Quantizer, seed: Tensor | None, may_wait: bool
) -> list[Tensor]:
    """The tensors that pack a contiguous one-dimensional tensor, with the given seed."""
    return list(pack_with_seed(x, quantizer, seed, -1, may_wait)._tensors)


def unpack_vector(tensors: Sequence[Tensor], format: str, count: int, dtype: torch.dtype) -> Tensor:
    """Unpacks a one-dimensional tensor from what `pack_vector` gave."""
    parsed = parse_format(format)
    blocks = Blocks.of((count,), (1,), 0, parsed.block) if isinstance(parsed, ScaledFormat) else ()
    return Packed(format, torch.Size([count]), dtype, (1,), blocks, tuple(tensors)).unpack()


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
