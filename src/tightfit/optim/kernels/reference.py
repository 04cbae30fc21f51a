"""The update with 8-bit state in plain torch: its definition, and the path for other devices.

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

The Numba and Triton kernels give the same bits. All compute in float32, with no fused products.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tightfit.optim.spans import equal_spans, piece_size

BLOCK = 64
STRIDE, _WORD = 0x61C88647, 2**32  # 2 minus the golden ratio, in 32 bits
NOISE_BITS = 16  # so that the last code plus its noise is exact, and below the next
LEAST_MAXIMUM = 2.0**-90  # keeps the value of code 1 a normal number
LEAST_MAXIMUM_BITS = (127 - 90) << 23


class Coding(NamedTuple):
    shift: int  # the level's bits rise 2^shift times as fast as the code's
    knee: int  # the bits of 2^shift
    top: float  # the level of the last code


FIRST = Coding(shift=1, knee=0x40000000, top=63 * 2.0**7)  # for codes from -127 to 127
SECOND = Coding(shift=2, knee=0x40800000, top=63 * 2.0**20)  # from 1 to 255


class Moment(NamedTuple):
    codes: Tensor  # int8 for a first moment, and uint8 for a second
    maxima: Tensor

    @property
    def coding(self) -> Coding:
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


class Coefficients(NamedTuple):
    keep: float  # of the first moment
    take: float  # of the gradient, into the first moment
    rate: float
    decay: float
    sign: float = 1.0  # of SGD's gradient; AdamW has it in `take`
    keep_square: float = 0.0
    take_square: float = 0.0
    root_correction: float = 0.0
    eps: float = 0.0


def _root(x: Tensor) -> Tensor:
    """A CPU's float32 root may be wrong in its last bit, unlike that of the other back ends."""
    return x.sqrt() if x.is_mps else x.double().sqrt_().float()


def _blocks(vector: Tensor) -> Tensor:
    return F.pad(vector, (0, -len(vector) % BLOCK)).view(-1, BLOCK)


def unpack(moment: Moment, times: float = 1.0) -> Tensor:
    (shift, knee, top), codes = moment.coding, _blocks(moment.codes.float())
    bits = codes.abs().view(torch.int32)
    bits += (bits - knee).clamp_(min=0).mul_(2**shift - 1)
    scales = moment.maxima[:, None] * (1 / top) * times
    values = bits.view(torch.float32).copysign_(codes).mul_(scales)
    return values.view(-1)[: len(moment.codes)]


def pack(moment: Moment, values: Tensor, noise: Tensor) -> None:
    (shift, knee, top), sizes = moment.coding, _blocks(values.abs())
    moment.maxima.copy_(sizes.amax(1).clamp_(min=LEAST_MAXIMUM))
    factors = torch.full_like(moment.maxima, top).div_(moment.maxima)
    levels = sizes.mul_(factors[:, None]).view(-1)[: len(values)]
    # Rounding may put a level one float above the top. The shift drops that excess.
    bits = levels.nan_to_num_(0).clamp_(min=0 if moment.coding is FIRST else 1).view(torch.int32)
    codes = bits.minimum(((bits - knee) >> shift) + knee).view(torch.float32).add_(noise).floor_()
    moment.codes.copy_(codes.copysign_(values) if moment.coding is FIRST else codes)


def update(
    target: Tensor,
    weights: Tensor,
    gradient: Tensor,
    moments: Sequence[Moment],
    rule: str,
    coefficients: Coefficients,
    offset: int,
) -> None:
    """Advances the moments. If `target` is `weights` it is updated, or else it gets the change.

    `rule` is "sgd", "nesterov", "adamw" or "amsgrad". All tensors are contiguous vectors. Weights
    that are updated may have 16 bits; otherwise they and `target` are float32.
    """
    size = piece_size(weights.device) // 4  # since this takes many more copies than an update does
    for span in equal_spans(len(weights), size, BLOCK):
        where = slice(span.start, span.stop)
        values, parts = weights[where].float(), [moment.part(span) for moment in moments]
        noise = noise_of(span, offset, weights.device)
        change = _change(values, gradient[where].float(), parts, rule, coefficients, noise)
        target[where] = change.add_(values) if target is weights else change


def _change(
    values: Tensor,
    gradient: Tensor,
    moments: Sequence[Moment],
    rule: str,
    c: Coefficients,
    noise: Tensor,
) -> Tensor:
    is_sgd = rule in ("sgd", "nesterov")
    if is_sgd:
        gradient = (gradient * c.sign).add_(values * c.decay)
    mean = unpack(moments[0], c.keep).add_(gradient * c.take)
    pack(moments[0], mean, noise)
    if is_sgd:
        return (mean if rule == "sgd" else mean.mul_(c.keep).add_(gradient)).mul_(c.rate)
    square = unpack(moments[1], c.keep_square).add_((gradient * c.take_square).mul_(gradient))
    pack(moments[1], square, noise)
    if rule == "amsgrad":
        square = unpack(moments[2]).maximum(square)
        pack(moments[2], square, noise)
    size = _root(square).mul_(c.root_correction).add_(c.eps)
    return mean.div_(size).mul_(c.rate).add_(values * c.decay)
