"""A rounding point is one place where a layer rounds, such as its input or a gradient."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from tightfit.core.torch_private.tensors import is_a_batch_of_gradients
from tightfit.formats.format import ScaledFormat
from tightfit.formats.layout import dense
from tightfit.formats.names import parse_format
from tightfit.formats.packed import Packed
from tightfit.formats.quantize import pack_with_seed, round_with_seed, straight_through
from tightfit.formats.rounder import Quantizer, Rounder, draw_seed, stored_as
from tightfit.formats.scales import tensor_maximum


@dataclass(slots=True)
class History:
    """Delayed scaling for one call. Its parts, such as experts or time steps, make one entry."""

    maxima: Tensor  # of earlier steps, newest first
    advances: bool  # whether this step enters them
    _earlier: Tensor | None = None

    def maximum_for(self, values: Tensor) -> Tensor:
        current = tensor_maximum(values)
        if self._earlier is None:
            self._earlier = self.maxima.amax()
            if self.advances:
                self.maxima.copy_(torch.cat([current, self.maxima[:-1]]))
        elif self.advances:
            self.maxima[:1] = self.maxima[:1].maximum(current)
        earlier = self._earlier.to(current.dtype)
        return torch.where(earlier > 0, earlier, current)


@dataclass(slots=True)
class SeededRounding:
    """Like a `Rounder`, for a rounding whose scales follow from the tensor alone."""

    quantizer: Quantizer
    seed: Tensor | None
    axis: int

    def values(self, x: Tensor) -> Tensor:
        return round_with_seed(x, self.quantizer, self.seed, self.axis)

    def packed(self, x: Tensor, may_wait: bool) -> Packed:
        return pack_with_seed(x, self.quantizer, self.seed, self.axis, may_wait)


@dataclass(slots=True)
class RoundingPoint:
    quantizer: Quantizer
    axis: int
    observe: Callable[[Tensor, Tensor, Rounder], None] | None
    history: History | None = None
    own: Callable[[Tensor, int], Tensor] | None = None  # the user's rounding, along an axis

    def round(self, x: Tensor) -> tuple[Tensor, Rounder | SeededRounding]:
        """`x` rounded, and the way to round it again alike."""
        seed = draw_seed(self.quantizer)
        if self.observe is None and self.history is None and _may_choose_again(x, self.quantizer):
            rounded = round_with_seed(x, self.quantizer, seed, self.axis)
            return rounded, SeededRounding(self.quantizer, seed, self.axis)
        return self.round_with_fixed_scales(x, seed)

    def round_with_fixed_scales(
        self, x: Tensor, seed: Tensor | None, in_place: bool = False
    ) -> tuple[Tensor, Rounder]:
        values = dense(x).detach()
        maximum = None if self.history is None else self.history.maximum_for(values)
        rounder = Rounder(values, self.quantizer, seed, self.axis, maximum)
        if self.observe is None:
            rounded = rounder.in_place(values) if in_place else rounder.values(values)
            return rounded, rounder
        rounded = rounder.values(values)
        self.observe(values, rounded, rounder)
        return rounded, rounder

    def values(self, x: Tensor, in_place: bool = False) -> Tensor:
        """`x` rounded, with no gradient. `in_place` allows it to be written over."""
        if is_a_batch_of_gradients(x):
            raise RuntimeError(
                "an emulated model cannot round a batch of gradients. Leave is_grads_batched and "
                "vectorize at False"
            )
        if self.own is not None:
            with torch.no_grad():
                x, point = after_own(self, x.detach())
            return point.values(x, in_place=True)
        seed = draw_seed(self.quantizer)
        if self.observe is not None or self.history is not None:
            return self.round_with_fixed_scales(x, seed, in_place)[0]
        if in_place:
            return round_with_seed(
                dense(x), self.quantizer, seed, self.axis, in_place=True
            ).detach()
        return round_with_seed(x, self.quantizer, seed, self.axis)


def _may_choose_again(x: Tensor, quantizer: Quantizer) -> bool:
    """An accelerator would spend launches on its scales, and a user's rule may not repeat."""
    format = parse_format(quantizer.format)
    return not isinstance(format, ScaledFormat) or (x.is_cpu and format.scale is None)


PointT = TypeVar("PointT", bound=RoundingPoint | None)


def after_own(point: PointT, x: Tensor) -> tuple[Tensor, PointT]:
    """Runs a point's own rounding, with its gradient, and gives the point that stores the result.

    A custom Function of ours would hide that gradient, so this runs before any. Other points, and
    their tensors, come back as they are.
    """
    if point is None or point.own is None:
        return x, point
    result = point.own(x, point.axis)
    storing = RoundingPoint(stored_as(point.quantizer), point.axis, None)
    if point.observe is not None:
        values = dense(x).detach()
        rounder = Rounder(values, point.quantizer, None, point.axis)
        point.observe(values, storing.values(result), rounder)
    return result, cast(PointT, storing)


def rounded_at(point: RoundingPoint | None, x: Tensor) -> Tensor:
    """`x`, rounded if there is a point, with the gradient of the identity."""
    if point is None:
        return x
    return straight_through(x, point.values) if torch.is_grad_enabled() else point.values(x)


class PointPair(NamedTuple):
    """Where a tensor is rounded in the forward, and where its gradient is in the backward."""

    forward: RoundingPoint | None
    backward: RoundingPoint | None
    operand: str


class BackwardPoints(NamedTuple):
    """Where the backward's two products round their operands. `BackwardProducts` has the names."""

    gradient_for_input: RoundingPoint | None = None
    weight: RoundingPoint | None = None
    gradient_for_weight: RoundingPoint | None = None
    input: RoundingPoint | None = None
    hadamard: int | None = None


class LayerPoints(NamedTuple):
    """Where one call of a layer rounds."""

    operands: list[PointPair]
    result: PointPair
    again: BackwardPoints | None  # if the backward's products round their own operands
    has_own_rounding: bool  # of the user's, for any operand
    rounds_only_factors: bool  # and neither the result nor an operand's gradient
