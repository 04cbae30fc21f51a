"""One state of one weight, such as its momentum, read and written piece by piece in any format."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tightfit.formats.format import POWER_RULES, AnyFormat, ComputedFormat, ScaledFormat
from tightfit.formats.names import cached_by_name, parse_format
from tightfit.formats.packed import unpack_vector
from tightfit.formats.quantize import pack_vector
from tightfit.formats.rounder import checked_quantizer
from tightfit.formats.scales import tensor_maximum
from tightfit.optim.kernels import eight_bit
from tightfit.optim.kernels.variant import EIGHT_BIT, Codec

SQUARES = ("exp_avg_sq", "max_exp_avg_sq")


def _parsed(format: str | None) -> AnyFormat | None:
    """None for plain floats and for "8bit", which is no number format."""
    return None if format in (None, EIGHT_BIT) else parse_format(format)


def alignment_of(format: str | None) -> int:
    """Pieces that start at multiples of this share no byte and no block."""
    parsed = _parsed(format)
    return math.lcm(eight_bit.BLOCK, getattr(parsed, "block", None) or 1)


@cached_by_name
def has_tensor_scale(format: str | None) -> bool:
    """Whether packing a piece needs the largest magnitude of the whole tensor."""
    parsed = _parsed(format)
    return isinstance(parsed, ScaledFormat) and (parsed.block is None or parsed.rule == "two_level")


def needs_the_whole(format: str | None) -> bool:
    """Blocks of several rows need the tensor's shape, and a user's function may read all of it."""
    parsed = _parsed(format)
    is_own = isinstance(parsed, ComputedFormat) or getattr(parsed, "scale", None) is not None
    return is_own or getattr(parsed, "rows", 1) > 1


@cached_by_name
def needs_a_mask(format: str | None) -> bool:
    """Whether NaN has no code."""
    return format not in (None, EIGHT_BIT) and parse_format(format).element.nan_code is None


def add_mask_if_needed(packed: list[Tensor], mask: np.ndarray) -> None:
    """In `mask`, a CPU's kernel has marked the NaNs of a state that `needs_a_mask`."""
    if np.count_nonzero(mask):  # torch takes longer to make and search one
        packed.append(torch.tensor(mask, device="cpu"))


def _extents(format: str | None, count: int) -> list[int | None]:
    """The lengths of the tensors that hold `count` elements. None is a scale for them all.

    One more tensor may follow these, with a bit for each element that is set if it is NaN.
    """
    if format is None:
        return [count]
    if format == EIGHT_BIT:
        return [count, -(-count // eight_bit.BLOCK)]
    parsed = parse_format(format)
    codes = count if parsed.element.bits >= 8 else -(-count // 8) * parsed.element.bits
    if not isinstance(parsed, ScaledFormat):
        return [codes]
    if parsed.block is None:
        return [codes, None]
    blocks = -(-count // parsed.block)
    return [codes, blocks, None] if parsed.rule == "two_level" else [codes, blocks]


def part_of(tensors: list[Tensor], format: str | None, span: range) -> list[Tensor]:
    """The views of a state's tensors that hold the elements in `span`."""
    starts = *_extents(format, span.start), span.start // 8
    stops = *_extents(format, span.stop), -(-span.stop // 8)
    return [tensor[a:b] for tensor, a, b in zip(tensors, starts, stops, strict=False)]


@cached_by_name
def layout_of(format: str, count: int, is_square: bool) -> list[tuple[tuple[int], torch.dtype]]:
    """The shape and dtype of each tensor, for a format that the fused kernels write."""
    if format == EIGHT_BIT:
        dtypes = [torch.uint8 if is_square else torch.int8, torch.float32]
    else:
        parsed = parse_format(format)
        has_bytes = getattr(parsed, "rule", None) in (*POWER_RULES, "two_level")
        scales = torch.uint8 if has_bytes else torch.float32
        dtypes = [parsed.element.code_dtype, scales, torch.float32]
    lengths = (1 if length is None else length for length in _extents(format, count))
    return [((length,), dtype) for length, dtype in zip(lengths, dtypes, strict=False)]


def format_of_codes(packed: list[Tensor], default: str | None) -> str | None:
    """The codes name their format, unless they were stored without, or a trainer has moved them."""
    name: str | None = vars(packed[0]).get("format", default)
    return name


class StateVector:
    """`held` is a flat tensor, a list of packed tensors, or None for zeros.

    Pieces are written over the old ones where the format is the same. `written` is what to hold
    once all have been.
    """

    def __init__(self, held: Any, codec: Codec, like: Tensor, count: int, is_square: bool):
        self.held, self._codec, self._like, self._count = held, codec, like, count
        self._is_square = is_square
        # The group's format may have changed since the state was packed.
        self.held_format = format_of_codes(held, codec.format) if isinstance(held, list) else None
        self._new: Any = None
        self._has_pieces = False
        self.maximum: Tensor | None = None  # of all the pieces, if the format needs it

    def raise_maximum(self, found: Tensor) -> None:
        self.maximum = found if self.maximum is None else self.maximum.maximum(found)

    def read(self, span: range) -> Tensor:
        """A contiguous copy."""
        held, format, dtype = self.held, self.held_format, self._like.dtype
        if held is None:
            return self._like.new_zeros(len(span))
        if format is None:
            return self._like.new_empty(len(span)).copy_(held[span.start : span.stop])
        if format == EIGHT_BIT:
            return eight_bit.unpack(eight_bit.Moment(*held).part(span)).to(dtype)
        parts = held if len(span) == self._count else part_of(held, format, span)
        return unpack_vector(parts, format, len(span), dtype)

    def write(self, span: range, value: Tensor, seed: int) -> None:
        """`seed` is that of the span's first element."""
        format = self._codec.format
        if format is None:
            self._write_floats(span, value)
        elif format == EIGHT_BIT:
            self._write_eight_bit(span, value, seed)
        else:
            self._write_codes(span, value, format, seed)

    def _write_floats(self, span: range, value: Tensor) -> None:
        if len(span) == self._count:
            self._new = value
            return
        if self._new is None:
            self._new = value.new_empty(self._count)
        self._new[span.start : span.stop] = value

    def _write_codes(self, span: range, value: Tensor, format: str, seed: int) -> None:
        is_whole = len(span) == self._count
        if self._codec.floor:
            value = self._with_floor(value, format, self._codec.floor)
        if self.maximum is not None:  # one more block gives the piece the whole tensor's scale
            value = torch.cat([F.pad(value, (0, -len(span) % alignment_of(format))), self.maximum])
        quantizer = checked_quantizer(format, self._codec.rounding)
        packed = pack_vector(value, quantizer, torch.tensor(seed, device="cpu"), may_wait=is_whole)
        if self.maximum is not None:
            packed = part_of(packed, format, range(len(span)))
        if is_whole:
            self._new = packed
        else:
            self._write_packed(span, packed, format)

    def _with_floor(self, value: Tensor, format: str, floor: float) -> Tensor:
        block = getattr(parse_format(format), "block", None)
        if block is None:
            largest = tensor_maximum(value) if self.maximum is None else self.maximum
            return value.maximum(largest * floor)
        blocks = F.pad(value, (0, -len(value) % block)).view(-1, block)
        largest = blocks.nan_to_num(0, 0, 0).amax(1, keepdim=True)
        return blocks.maximum(largest * floor).view(-1)[: len(value)]

    def _write_eight_bit(self, span: range, value: Tensor, offset: int) -> None:
        if self._new is None:
            layout = layout_of(EIGHT_BIT, self._count, self._is_square)
            self._new = [value.new_empty(shape, dtype=dtype) for shape, dtype in layout]
        noise = eight_bit.noise_of(range(len(span)), offset, value.device)
        eight_bit.pack(eight_bit.Moment(*self._new).part(span), value, noise)

    def _write_packed(self, span: range, packed: list[Tensor], format: str) -> None:
        extents = _extents(format, self._count)
        if self._new is None:
            self._has_pieces = True
            # A scale for the whole tensor is never overwritten, since later pieces still read it.
            self._new = list(packed[: len(extents)])
            for number, length in enumerate(extents):
                if length is not None and self.held_format == format:
                    self._new[number] = self.held[number]
                elif length is not None:
                    self._new[number] = packed[number].new_empty(length)
        if len(packed) > len(self._new):
            self._new.append(packed[-1].new_zeros(-(-self._count // 8)))
        for target, part in zip(part_of(self._new, format, span), packed, strict=False):
            target.copy_(part)

    def written(self) -> Any:
        new, format = self._new, self._codec.format
        if new is None or format is None:
            return new
        if self._has_pieces and len(new) > len(_extents(format, self._count)) and not new[-1].any():
            new.pop()  # on an accelerator each piece has a mask, so that the host waits just once
        vars(new[0])["format"] = format
        return new
