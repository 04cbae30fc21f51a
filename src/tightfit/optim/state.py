"""One state of one weight, such as its momentum, read and written piece by piece in any format."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tightfit.formats.format import ComputedFormat, ScaledFormat
from tightfit.formats.names import parse_format
from tightfit.formats.packed import unpack_vector
from tightfit.formats.quantize import pack_vector
from tightfit.formats.rounder import checked_quantizer
from tightfit.formats.scales import tensor_maximum
from tightfit.optim.kernels import reference

EIGHT_BIT = "8bit"


def alignment_of(format: str | None) -> int:
    """Pieces that start at multiples of this share no byte and no block."""
    parsed = None if format in (None, EIGHT_BIT) else parse_format(format)
    return math.lcm(reference.BLOCK, getattr(parsed, "block", None) or 1)


def has_tensor_scale(format: str | None) -> bool:
    """Whether packing a piece needs the largest magnitude of the whole tensor."""
    parsed = None if format in (None, EIGHT_BIT) else parse_format(format)
    return isinstance(parsed, ScaledFormat) and (parsed.block is None or parsed.rule == "two_level")


def needs_the_whole(format: str | None) -> bool:
    """Blocks of several rows need the tensor's shape, and a user's function may read all of it."""
    parsed = None if format in (None, EIGHT_BIT) else parse_format(format)
    is_own = isinstance(parsed, ComputedFormat) or getattr(parsed, "scale", None) is not None
    return is_own or getattr(parsed, "rows", 1) > 1


def _extents(format: str, count: int) -> list[int | None]:
    """The lengths of the tensors that pack `count` elements. None is a scale for them all.

    One more tensor may follow these, with a bit for each element that is set if it is NaN.
    """
    parsed = parse_format(format)
    codes = count if parsed.element.bits >= 8 else -(-count // 8) * parsed.element.bits
    if not isinstance(parsed, ScaledFormat):
        return [codes]
    if parsed.block is None:
        return [codes, None]
    return [codes, -(-count // parsed.block), *[None] * (parsed.rule == "two_level")]


def _part(tensors: list[Tensor], format: str, span: range) -> list[Tensor]:
    """The views of packed tensors that hold the elements in `span`."""
    starts = *_extents(format, span.start), span.start // 8
    stops = *_extents(format, span.stop), -(-span.stop // 8)
    return [tensor[a:b] for tensor, a, b in zip(tensors, starts, stops, strict=False)]


class StateVector:
    """`held` is a flat tensor, a list of packed tensors, or None for zeros.

    Pieces are written over the old ones where the format is the same. `written` is what to hold
    once all have been.
    """

    def __init__(self, held: Any, format: str | None, like: Tensor, count: int):
        self.held, self._format, self._like, self._count = held, format, like, count
        # The group's format may have changed since the state was packed.
        self.held_format = vars(held[0]).get("format", format) if isinstance(held, list) else None
        self._new: Any = None
        self._has_pieces = False
        self.maximum: Tensor | None = None  # of all the pieces, if the format needs it

    def read(self, span: range) -> Tensor:
        held, format = self.held, self.held_format
        if held is None:
            return self._like.new_zeros(len(span))
        if format is None:
            return held[span.start : span.stop].to(self._like.dtype)  # type: ignore[no-any-return]
        if format == EIGHT_BIT:
            return reference.unpack(reference.Moment(*held).part(span)).to(self._like.dtype)
        parts = held if len(span) == self._count else _part(held, format, span)
        return unpack_vector(parts, format, len(span), self._like.dtype)

    def write(
        self, span: range, value: Tensor, rounding: str, seed: Tensor | None, floor: float = 0
    ) -> None:
        """No value is written below `floor` times the largest that shares its scale."""
        format, is_whole = self._format, len(span) == self._count
        if format is None:
            if is_whole:
                self._new = value
                return
            if self._new is None:
                fits = isinstance(self.held, Tensor) and self.held.dtype is value.dtype
                self._new = self.held if fits else value.new_empty(self._count)
            self._new[span.start : span.stop] = value
            return
        if format == EIGHT_BIT:
            assert seed is not None
            self._write_eight_bit(span, value, int(seed))
            return
        if floor:
            value = self._with_floor(value, format, floor)
        if self.maximum is not None:  # one more block gives the piece the whole tensor's scale
            value = torch.cat([F.pad(value, (0, -len(span) % alignment_of(format))), self.maximum])
        packed = pack_vector(value, checked_quantizer(format, rounding), seed, may_wait=is_whole)
        if is_whole:
            self._new = packed
        else:
            self._write_packed(span, _part(packed, format, range(len(span))), format)

    def _with_floor(self, value: Tensor, format: str, floor: float) -> Tensor:
        block = getattr(parse_format(format), "block", None)
        if block is None:
            largest = tensor_maximum(value) if self.maximum is None else self.maximum
            return value.maximum(largest * floor)
        blocks = F.pad(value, (0, -len(value) % block)).view(-1, block)
        largest = blocks.nan_to_num(0, 0, 0).amax(1, keepdim=True)
        return blocks.maximum(largest * floor).view(-1)[: len(value)]

    def _write_eight_bit(self, span: range, value: Tensor, offset: int) -> None:
        """For a first moment whose update no kernel does."""
        if self._new is None:
            blocks = -(-self._count // reference.BLOCK)
            self._new = (
                self.held
                if self.held_format == EIGHT_BIT
                else [
                    value.new_empty(self._count, dtype=torch.int8),
                    value.new_empty(blocks, dtype=torch.float32),
                ]
            )
        noise = reference.noise_of(span, offset, value.device)
        reference.pack(reference.Moment(*self._new).part(span), value.float(), noise)

    def _write_packed(self, span: range, packed: list[Tensor], format: str) -> None:
        extents = _extents(format, self._count)
        if self._new is None:
            self._has_pieces = True
            # A scale for the whole tensor is never overwritten, since later pieces still read it.
            old = self.held if self.held_format == format else None
            self._new = [
                part if length is None else part.new_empty(length) if old is None else old[number]
                for number, (part, length) in enumerate(zip(packed, extents, strict=False))
            ]
        if len(packed) > len(self._new):
            self._new.append(packed[-1].new_zeros(-(-self._count // 8)))
        for target, part in zip(_part(self._new, format, span), packed, strict=False):
            target.copy_(part)

    def written(self) -> Any:
        new, format = self._new, self._format
        if new is None or format is None:
            return new
        if self._has_pieces and len(new) > len(_extents(format, self._count)) and not new[-1].any():
            new.pop()  # on an accelerator each piece has a mask, so that the host waits just once
        vars(new[0])["format"] = format
        return new
