"""The rounding points of a small call. A prepared one knows its tensor's layout in advance."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tightfit.core.torch_private.modes import calls_are_intercepted, inside_functorch, is_tracing
from tightfit.core.torch_private.tensors import is_bare_cpu_tensor
from tightfit.core.views import PLAIN_TYPES
from tightfit.formats import operators
from tightfit.formats.layout import dense
from tightfit.formats.names import parse_format
from tightfit.formats.packed import Packed, take_apart
from tightfit.formats.prepared import PreparedRounding, prepared_rounding
from tightfit.precision.layers import round_gradient
from tightfit.precision.operand_store import is_worth_packing
from tightfit.precision.points import RoundingPoint
from tightfit.storage.saved import savings_are_on
from tightfit.storage.shared_codes import shared

Load = Callable[[Sequence[Tensor], bool], Tensor]
"""Rebuilds a rounded operand from what was saved. The flag says if prepared loops may run."""
Rounded = tuple[Tensor, Sequence[Tensor], Load]
"""An operand's values, what to save for them, and how to load that."""


def may_run_prepared(x: Tensor) -> bool:
    """No mode or tracer would see the prepared loops, and autograd cannot follow them."""
    is_seen = calls_are_intercepted() or is_tracing() or inside_functorch()
    return not is_seen and operators.runs_on_numba(x)


def forms_of(tensors: Sequence[Tensor]) -> list[object] | None:
    """Each one's shape and dtype, if all hold their values contiguously in the CPU's memory."""
    forms: list[object] = []
    try:
        for x in tensors:
            if type(x) not in PLAIN_TYPES or not (x.is_cpu and x.data_ptr() and x.is_contiguous()):
                return None
            if x.is_neg():
                return None
            forms += x.shape, x.dtype
    except RuntimeError:  # a sparse tensor has no address, and a nested one no shape
        return None
    return forms


def _as_saved(saved: Sequence[Tensor], _: bool) -> Tensor:
    return saved[0]


class CallPoint:
    """For any CPU tensor. With no `point`, it rounds nothing."""

    def __init__(self, point: RoundingPoint | None):
        self.point = point

    def values(self, x: Tensor, in_place: bool = False) -> Tensor:
        return x if self.point is None else self.point.values(x, in_place)

    def gradient(self, gradient: Tensor, in_place: bool) -> Tensor:
        rounded = round_gradient(gradient, self.point, in_place)
        assert rounded is not None
        return rounded

    def round_input(self, x: Tensor) -> Rounded:
        """It is saved as codes."""
        if self.point is None:
            return x, [x], _as_saved
        values, rounder = self.point.round(x)
        if not (savings_are_on() and is_worth_packing(self.point.quantizer, x.dtype)):
            return values, [values], _as_saved
        (codes, *scales), unpack = take_apart(rounder.packed(dense(x.detach()), may_wait=False))
        return values, [shared(x, None, codes), *scales], lambda saved, _: unpack(*saved)

    def save_input(self, x: Tensor) -> tuple[Sequence[Tensor], Load]:
        """For a caller that has no use for the values."""
        return self.round_input(x)[1:]

    def round_weight(self, weight: Tensor) -> Rounded:
        """It is rounded again in the backward."""
        if self.point is None:
            return weight, [weight], _as_saved
        values, rounder = self.point.round(weight)
        if not savings_are_on():
            return values, [values], _as_saved
        return values, [weight], lambda saved, _: rounder.values(saved[0].detach())


class PreparedPoint(CallPoint):
    """For bare, contiguous tensors of one shape and dtype. The caller has checked that."""

    def __init__(
        self, point: RoundingPoint, loops: PreparedRounding, shape: torch.Size, dtype: torch.dtype
    ):
        super().__init__(point)
        self.loops, self._shape, self._dtype = loops, shape, dtype
        self.packs = loops.can_pack and is_worth_packing(point.quantizer, dtype)
        self._format = parse_format(point.quantizer.format).name

    def values(self, x: Tensor, in_place: bool = False) -> Tensor:
        rounded = self.loops.values(x, 0, in_place)
        return super().values(x, in_place) if rounded is None else rounded

    gradient = values  # type: ignore[assignment]

    def round_input(self, x: Tensor) -> Rounded:
        if (saved := self._codes_of(x)) is None:
            return super().round_input(x)
        return self.values(x), saved, self.unpack

    def save_input(self, x: Tensor) -> tuple[Sequence[Tensor], Load]:
        if (saved := self._codes_of(x)) is None:
            return super().save_input(x)
        return saved, self.unpack

    def _codes_of(self, x: Tensor) -> list[Tensor] | None:
        tensors = self.loops.packed(x, 0) if self.packs else None
        return None if tensors is None else [shared(x, None, tensors[0]), *tensors[1:]]

    def round_weight(self, weight: Tensor) -> Rounded:
        return self.values(weight), [weight], self.round_again

    def unpack(self, saved: Sequence[Tensor], is_bare: bool) -> Tensor:
        if is_bare and self.loops.can_unpack(saved):
            out = saved[0].new_empty(self._shape, dtype=self._dtype)
            self.loops.unpack(out, saved)
            return out
        layout = self._shape, self._dtype, _contiguous_strides(self._shape), self.loops.blocks
        return Packed(self._format, *layout, tuple(saved)).unpack()

    def round_again(self, saved: Sequence[Tensor], is_bare: bool) -> Tensor:
        (weight,) = saved
        if is_bare and has_layout(weight, self._shape, self._dtype):
            return self.values(weight)
        return super().values(weight.detach())


def has_layout(x: Tensor, shape: Sequence[int], dtype: torch.dtype) -> bool:
    """For a tensor in the backward. Even a weight may have been given other `.data` by then."""
    return is_bare_cpu_tensor(x) and x.dtype is dtype and x.shape == shape and x.is_contiguous()


def _contiguous_strides(shape: torch.Size) -> tuple[int, ...]:
    return tuple(shape[axis + 1 :].numel() for axis in range(len(shape)))


def prepared_point(
    dtype: torch.dtype, point: RoundingPoint | None, shape: torch.Size | None
) -> CallPoint:
    """A point that is watched, has a history or draws a seed is not prepared."""
    if point is None or shape is None or point.observe or point.history:
        return CallPoint(point)
    quantizer = point.quantizer
    if quantizer.rounding == "stochastic":
        return CallPoint(point)
    how = parse_format(quantizer.format), quantizer.rounding, quantizer.overflow, point.axis
    loops = prepared_rounding(*how, dtype, shape, _contiguous_strides(shape))
    return CallPoint(point) if loops is None else PreparedPoint(point, loops, shape, dtype)
