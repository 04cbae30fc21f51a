"""A low-precision layer: torch's operator between two autograd Functions that round.

    input, weight, bias -> RoundOperands -> operator -> RoundResult -> output

In the backward, `RoundResult` rounds the incoming gradient and `RoundOperands` the three outgoing
ones. The operator keeps its own derivative, so every argument of a layer works as it does in torch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from tightfit.core.views import PLAIN_TYPES
from tightfit.formats.quantize import straight_through
from tightfit.precision.operand_store import Operand, OperandStore
from tightfit.precision.points import PointPair, RoundingPoint, after_own
from tightfit.precision.tf32 import WithoutTF32
from tightfit.storage.saved import savings_are_on, storing

_NOTHING = nullcontext()


def round_gradient(
    gradient: Tensor | None, point: RoundingPoint | None, in_place: bool
) -> Tensor | None:
    if gradient is None or point is None:
        return gradient
    if gradient.is_sparse:  # an Embedding's
        gradient = gradient.coalesce()
        gradient.values().copy_(point.values(gradient.values()))
        return gradient
    if torch.is_grad_enabled():  # as it is in a double backward
        return straight_through(gradient, point.values)
    return point.values(gradient, in_place)


class RoundOperands(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        points: Sequence[PointPair],
        store: OperandStore | None,
        no_tf32: WithoutTF32 | None,
        *tensors: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.points, ctx.no_tf32 = points, no_tf32
        arguments = [] if store is None else store.arguments
        for (point, _, operand), tensor in zip(points, tensors, strict=True):
            if point is None:
                values = tensor.detach()
            elif store is None:
                values = point.values(tensor)
            else:
                values, rounder = point.round(tensor)
                store.rounded.append(Operand(tensor, values, point, rounder, operand == "input"))
            arguments.append(values)
        if not all(needed := ctx.needs_input_grad[3:]):
            pairs = zip(arguments, needed, strict=True)
            ctx.mark_non_differentiable(*(values for values, is_needed in pairs if not is_needed))
        return tuple(arguments)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.no_tf32 is not None:
            ctx.no_tf32.end_backward()
        # A bias's gradient may be the incoming gradient itself. The others are new.
        pairs = zip(gradients, ctx.points, strict=True)
        rounded = [round_gradient(g, p.backward, p.operand != "bias") for g, p in pairs]
        return None, None, None, *rounded


class RoundResult(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, points: PointPair, no_tf32: WithoutTF32 | None, in_place: bool, result: Tensor
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.point, ctx.no_tf32 = points.backward, no_tf32
        return points.forward.values(result, in_place) if points.forward else result.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, None, None, Tensor | None]:
        if ctx.no_tf32 is not None:
            ctx.no_tf32.start_backward()
        return None, None, None, round_gradient(gradient, ctx.point, in_place=False)


def _has_torch_function(tensor: Tensor) -> bool:
    """Whether it is a subclass that sees torch's functions, and holds its own values."""
    kind = type(tensor)
    return (
        kind not in PLAIN_TYPES
        and kind.__torch_function__ is not nn.Parameter.__torch_function__
        and kind.__torch_dispatch__ is Tensor.__torch_dispatch__
    )


def has_no_extras(tensor: Tensor) -> bool:
    """Whether it has no class or attributes that its rounded copy would have to get too."""
    return type(tensor) in PLAIN_TYPES and not vars(tensor)


def _plain(tensor: Tensor) -> Tensor:
    return tensor.as_subclass(Tensor) if _has_torch_function(tensor) else tensor


def _like(rounded: Tensor, original: Tensor) -> Tensor:
    """`rounded`, with the class and the Python attributes of the tensor that it stands for."""
    if _has_torch_function(original):
        rounded = rounded.as_subclass(type(original))
    if attributes := vars(original):
        vars(rounded).update(attributes | vars(rounded))  # a wrapper keeps its own contents
    return rounded


def with_own_rounding(tensor: Tensor, points: PointPair) -> tuple[Tensor, PointPair]:
    """`after_own`, for a tensor of any class and the forward one of its points."""
    if points.forward is None or points.forward.own is None:
        return tensor, points
    rounded, point = after_own(points.forward, _plain(tensor))
    return _like(rounded, tensor), points._replace(forward=point)


def round_result(
    result: Tensor, points: PointPair, no_tf32: WithoutTF32 | None, in_place: bool
) -> Tensor:
    result, points = with_own_rounding(result, points)
    if has_no_extras(result):
        return RoundResult.apply(points, no_tf32, in_place, result)  # type: ignore[no-any-return]
    return _like(RoundResult.apply(points, no_tf32, in_place, _plain(result)), result)


def round_operand(tensor: Tensor, points: PointPair) -> Tensor:
    """For an operator whose other arguments, and whose result, are not rounded."""
    tensor, points = with_own_rounding(tensor, points)
    (rounded,) = RoundOperands.apply([points], None, None, _plain(tensor))
    return _like(rounded, tensor)


def run_rounded(
    operator: Callable[..., Tensor],
    tensors: Sequence[Tensor],
    points: Sequence[PointPair],
    result: PointPair,
    no_tf32: WithoutTF32 | None = None,
    saves_operands: bool = True,
) -> Tensor:
    """`operator(*tensors)`, rounded at the points of each tensor and of the result.

    The tensors have had any rounding of the user's own.
    """
    store = OperandStore() if saves_operands and savings_are_on() else None
    is_bare = all(map(has_no_extras, tensors))
    plain = tensors if is_bare else map(_plain, tensors)
    rounded = RoundOperands.apply(points, store, no_tf32, *plain)
    if not is_bare:
        rounded = tuple(map(_like, rounded, tensors))
    with storing(store) if store else _NOTHING, no_tf32 or _NOTHING:
        output = operator(*rounded)
    del rounded, store
    # Torch's layer functions never save their result, but a subclass's own version may.
    in_place = is_bare or not any(map(_has_torch_function, tensors))
    return round_result(output, result, no_tf32, in_place)
