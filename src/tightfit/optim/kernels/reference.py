"""The fused update in plain torch: its definition, and the path for other devices.

The Numba and Triton kernels give the same bits, since all round each product and each sum.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tightfit.formats import operators
from tightfit.formats.format import Format
from tightfit.formats.kernels.reference import seed_from
from tightfit.formats.layout import working_dtype
from tightfit.formats.names import parse_format
from tightfit.optim.kernels import eight_bit
from tightfit.optim.kernels.variant import EIGHT_BIT, Codec, Coefficients, Variant
from tightfit.optim.spans import equal_spans, piece_size

_COPIES = 4  # this takes that many times the scratch of other work on a piece


def can_round(name: str) -> bool:
    """Whether `update` rounds to this format, here and in Triton."""
    return isinstance(parse_format(name), Format)


def update(
    variant: Variant,
    coefficients: Coefficients,
    target: Tensor,
    weights: Tensor,
    gradient: Tensor,
    states: Sequence[Sequence[Tensor]],
    seeds: Sequence[int],
) -> None:
    """Advances the states in place, and fills `target`, which may be `weights`.

    All tensors are contiguous vectors. `states` has the tensors of each moment, and then those of
    what is owed. `seeds` has one for each moment, and then one for each rounding.
    """
    codecs = variant.moments if variant.owed is None else (*variant.moments, variant.owed)
    size = piece_size(weights.device) // _COPIES
    real = working_dtype(weights.dtype)
    for span in equal_spans(len(weights), size, eight_bit.BLOCK):
        where = slice(span.start, span.stop)
        values, slope = weights[where].to(real), gradient[where].to(real)
        parts = [_StateSpan(*each, span, real) for each in zip(codecs, states, strict=True)]
        change = _change(variant, coefficients, values, slope, parts, seeds)
        if variant.output == "change":
            target[where] = change
        elif variant.output == "weights":
            if variant.owed is not None:
                change += parts[-1].read()
            new = values + change
            for codec, seed in zip(variant.roundings, seeds[len(variant.moments) :], strict=True):
                new = operators.round_values(new, *_how(codec, seed, span))
            if variant.owed is not None:
                parts[-1].write(change - (new - values), seed=0)
            target[where] = new


def _change(
    variant: Variant,
    c: Coefficients,
    values: Tensor,
    slope: Tensor,
    moments: Sequence[_StateSpan],
    seeds: Sequence[int],
) -> Tensor:
    """Advances the moments that the variant lists."""
    count, is_sgd = len(variant.moments), variant.rule in ("sgd", "nesterov")
    if is_sgd:
        slope = (slope * c.sign).add_(values * c.decay)
    mean = slope
    if count > 0:
        mean = moments[0].read(c.keep).add_(slope * c.take)
        moments[0].write(mean, seeds[0])
    if variant.rule == "nesterov":
        return mean.mul_(c.keep).add_(slope).mul_(c.rate)
    if count < 2:
        return mean.mul_(c.rate)
    square = moments[1].read(c.keep_square).add_((slope * c.take_square).mul_(slope))
    moments[1].write(square, seeds[1])
    if count > 2:
        square = moments[2].read().maximum(square)
        moments[2].write(square, seeds[2])
    size = _root(square).mul_(c.root_correction).add_(c.eps)
    return mean.div_(size).mul_(c.rate).add_(values * c.decay)


def _root(x: Tensor) -> Tensor:
    """A CPU's float32 root may be wrong in its last bit, unlike that of the other back ends."""
    return x.sqrt() if x.is_mps else x.double().sqrt().to(x.dtype)


def _how(codec: Codec, seed: int, span: range) -> tuple[object, ...]:
    """The arguments of the formats' operators."""
    own_seed = torch.tensor(seed_from(seed, span.start), device="cpu")
    return codec.format, codec.rounding, codec.overflow, own_seed, None, ()


class _StateSpan:
    """One span of a state."""

    def __init__(self, codec: Codec, tensors: Sequence[Tensor], span: range, real: torch.dtype):
        self._codec, self._tensors, self._span, self._real = codec, tensors, span, real
        self._stored = tensors[0][span.start : span.stop]

    def read(self, times: float = 1.0) -> Tensor:
        format, values = self._codec.format, self._stored
        if format == EIGHT_BIT:
            return eight_bit.unpack(eight_bit.Moment(*self._tensors).part(self._span), times)
        if format is not None:
            values = operators.decode(values, format, values.shape, (1,), self._real, None, ())
        return values * times

    def write(self, values: Tensor, seed: int) -> None:
        if self._codec.format == EIGHT_BIT:
            noise = eight_bit.noise_of(self._span, seed, values.device)
            eight_bit.pack(eight_bit.Moment(*self._tensors).part(self._span), values, noise)
        elif self._codec.format is None:
            self._stored.copy_(values)
        else:
            self._stored.copy_(operators.encode(values, *_how(self._codec, seed, self._span)))
