"""Rounds products of two activations, such as attention's scores and its weighted values."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tightfit.precision.points import RoundingPoint, after_own, rounded_at
from tightfit.precision.sites import CallSite

_OPERAND, _GRADIENT = "attention operand", "attention gradient"


class _RoundedMatmul(torch.autograd.Function):
    """Each of the three products rounds its operands along the axis that it sums over.

    The forward reads `factors`, which have had any rounding of the user's own, and they get the
    gradients. The backward reads `left` and `right`.
    """

    @staticmethod
    def forward(
        ctx: Any,
        site: CallSite,
        points: Sequence[RoundingPoint | None],
        left: Tensor,
        right: Tensor,
        *factors: Tensor,
    ) -> Tensor:
        activations, gradients = site.recipe.activations, site.recipe.activation_gradients
        later = functools.partial(site.point, in_backward=True)
        ctx.gradient_points = [later(gradients, _GRADIENT, axis) for axis in (-1, -2)]
        ctx.operand_points = [later(activations, _OPERAND, axis) for axis in (-1, -2)]
        ctx.save_for_backward(left, right)
        return torch.matmul(*map(rounded_at, points, factors))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        left, right = ctx.saved_tensors
        for_left = for_right = None
        needs_left, needs_right = ctx.needs_input_grad[-2:]
        if needs_left:
            right = rounded_at(ctx.operand_points[0], right).to(gradient.dtype)
            for_left = rounded_at(ctx.gradient_points[0], gradient) @ right.mT
        if needs_right:
            left = rounded_at(ctx.operand_points[1], left).to(gradient.dtype)
            for_right = left.mT @ rounded_at(ctx.gradient_points[1], gradient)
        return None, None, None, None, for_left, for_right


def rounded_matmul(site: CallSite, left: Tensor, right: Tensor) -> Tensor:
    rows, columns = (site.point(site.recipe.activations, _OPERAND, axis) for axis in (-1, -2))
    factors, points = zip(after_own(rows, left), after_own(columns, right), strict=True)
    product: Tensor = _RoundedMatmul.apply(site, points, left, right, *factors)
    return product.clone()  # a custom Function's result may be a view, which may not be changed


def rounded_attention(
    matmul: Callable[[Tensor, Tensor], Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`F.scaled_dot_product_attention`, step by step, since a fused kernel cannot round within."""
    if enable_gqa:
        key, value = (t.repeat_interleave(query.size(-3) // t.size(-3), -3) for t in (key, value))
    scale = query.size(-1) ** -0.5 if scale is None else scale
    scores = matmul(query, key.mT) * scale
    if is_causal:
        is_later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill(is_later, -math.inf)
    if attn_mask is None:
        weights = scores.softmax(-1)
    else:
        if attn_mask.dtype is torch.bool:
            scores = scores.masked_fill(~attn_mask, -math.inf)
        else:
            scores = scores + attn_mask
        sees_nothing = scores.isneginf().all(-1, keepdim=True)  # torch gives such a row zeros
        weights = scores.masked_fill(sees_nothing, 0).softmax(-1).masked_fill(sees_nothing, 0)
    return matmul(F.dropout(weights, dropout_p), value)
