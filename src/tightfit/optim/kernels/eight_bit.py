"""`state_format="8bit"` in plain torch, which is its definition.

A moment is a byte for each element, and the largest magnitude of each block as a float32. A code
stands for a *level*, and the last level for that maximum. Up to a knee, the level is the code.
From there on, doubling the code multiplies the level by 4 in a first moment, and by 16 in a second.
A first moment's codes 1, 2, 3, 4, 5 and 6 have the levels 1, 2, 4, 8, 12 and 16. So the levels are
dense near the maximum, and still reach far below it. Shifting a level's float32 bits gives its
code. That approximates a square root or a fourth root, and is much faster.

An average changes by much less than one code in a step, so rounding to nearest would stall it.
The rounding is stochastic instead. The map is linear between any two codes, so adding noise to the
code is right on average. A second moment never gets the code 0, which could make a step huge.

The noise of element i is the fraction of a random offset plus i times the golden ratio. It is
uniform, and independent from step to step, which is all that an average needs. So an element's
moments share it, and there is no hash, which would be slower.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 64
STRIDE, _WORD = 0x61C88647, 2**32  # 2 minus the golden ratio, in 32 bits
NOISE_BITS = 16  # so that the last code plus its noise is exact, and below the next
LEAST_MAXIMUM = 2.0**-90  # keeps the value of code 1 a normal number
LEAST_MAXIMUM_BITS = (127 - 90) << 23


class Levels(NamedTuple):
    shift: int  # the level's bits rise 2^shift times as fast as the code's
    knee: int  # the bits of 2^shift
    top: float  # the level of the last code


FIRST = Levels(shift=1, knee=0x40000000, top=63 * 2.0**7)  # for codes from -127 to 127
SECOND = Levels(shift=2, knee=0x40800000, top=63 * 2.0**20)  # from 1 to 255


class Moment(NamedTuple):
    codes: Tensor  # int8 for a first moment, and uint8 for a second
    maxima: Tensor

    @property
    def levels(self) -> Levels:
        return FIRST if self.codes.dtype is torch.int8 else SECOND

    def part(self, span: range) -> Moment:
        """`span` starts at a block."""
        maxima = self.maxima[span.start // BLOCK : -(-span.stop // BLOCK)]
        return Moment(self.codes[span.start : span.stop], maxima)


def offset_at(offset: int, place: int) -> int:
    """The offset, in 32 bits, of the noise of the elements from `place` on."""
    return (offset + place * STRIDE) % _WORD


def noise_of(span: range, offset: int, device: torch.device) -> Tensor:
    places = torch.arange(len(span), device=device)
    phases = (places * STRIDE + offset_at(offset, span.start)) % _WORD
    return (phases >> (32 - NOISE_BITS)).float() * 2.0**-NOISE_BITS


def _blocks(vector: Tensor) -> Tensor:
    return F.pad(vector, (0, -len(vector) % BLOCK)).view(-1, BLOCK)


def unpack(moment: Moment, times: float = 1.0) -> Tensor:
    (shift, knee, top), codes = moment.levels, _blocks(moment.codes.float())
    bits = codes.abs().view(torch.int32)
    bits += (bits - knee).clamp_(min=0).mul_(2**shift - 1)
    scales = moment.maxima[:, None] * (1 / top) * times
    values = bits.view(torch.float32).copysign_(codes).mul_(scales)
    return values.view(-1)[: len(moment.codes)]


def pack(moment: Moment, values: Tensor, noise: Tensor) -> None:
    (shift, knee, top), sizes = moment.levels, _blocks(values.abs())
    moment.maxima.copy_(sizes.amax(1).clamp_(min=LEAST_MAXIMUM))
    factors = torch.full_like(moment.maxima, top).div_(moment.maxima)
    levels = sizes.mul_(factors[:, None]).view(-1)[: len(values)]
    # Rounding may put a level one float above the top. The shift drops that excess.
    bits = levels.nan_to_num_(0).clamp_(min=0 if moment.levels is FIRST else 1).view(torch.int32)
    codes = bits.minimum(((bits - knee) >> shift) + knee).view(torch.float32).add_(noise).floor_()
    moment.codes.copy_(codes.copysign_(values) if moment.levels is FIRST else codes)
