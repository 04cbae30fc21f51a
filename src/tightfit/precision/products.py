"""Runs a layer as three separate products: its output, and the gradients of its input and weight.

Hardware rounds both operands of each product along the axis that the product sums over. So the
layer saves its input in blocks along the tokens, and rounds its weight and the incoming gradient
again in the backward.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tightfit.core.views import is_plain
from tightfit.formats.layout import dense
from tightfit.formats.quantize import pack_with_seed, round_with_seed, straight_through
from tightfit.formats.rounder import can_pack, draw_seed
from tightfit.precision.derivatives import Derivatives
from tightfit.precision.hadamard import hadamard_transform
from tightfit.precision.operand_store import is_narrower
from tightfit.precision.points import BackwardPoints, after_own, rounded_at
from tightfit.storage.compact import from_packed
from tightfit.storage.saved import Store, Stored, savings_are_on, storing
from tightfit.storage.shared_codes import shared

Operator = Callable[..., Tensor]
_TOKENS, _MASTER = range(2)  # among the saved tensors


class _ThreeProducts(torch.autograd.Function):
    """`tokens` and `master` stand for the input and the weight in the backward.

    They get no gradient here. They are arguments so that a second derivative reaches them.
    """

    @staticmethod
    def forward(
        ctx: Any,
        operator: Operator,
        derivatives: Derivatives,
        points: BackwardPoints,
        tokens: Tensor | None,
        master: Tensor,
        *operands: Tensor,
    ) -> Tensor:
        ctx.derivatives, ctx.points = derivatives, points
        ctx.save_for_backward(tokens, master if ctx.needs_input_grad[5] else None)
        return operator(*operands).detach()  # a view that a Function returns may not be changed

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        derivatives, points = ctx.derivatives, ctx.points
        gradient = derivatives.batched_gradient(incoming)
        # Each step pops its tensor, so that it is freed before the other step runs.
        saved = dict(enumerate(ctx.saved_tensors))
        has_tokens, has_master = saved[_TOKENS] is not None, saved[_MASTER] is not None
        for_input = for_weight = None
        # The larger operand goes first, so that it is never held beside its own gradient.
        if has_master and has_tokens and saved[_MASTER].numel() > saved[_TOKENS].numel():
            for_input = _gradient_of_input(derivatives, points, gradient, saved)
        if has_tokens:
            mixed = hadamard_transform(gradient, points.hadamard)
            mixed = _cast(rounded_at(points.gradient_for_weight, mixed), gradient.dtype)
            for_weight = derivatives.of_weight(mixed, _cast(saved.pop(_TOKENS), gradient.dtype))
            del mixed
        if has_master and for_input is None:
            for_input = _gradient_of_input(derivatives, points, gradient, saved)
        for_bias = [derivatives.of_bias(incoming) if b else None for b in ctx.needs_input_grad[7:]]
        return None, None, None, None, None, for_input, for_weight, *for_bias


def _gradient_of_input(
    derivatives: Derivatives, points: BackwardPoints, gradient: Tensor, saved: dict[int, Tensor]
) -> Tensor:
    weight = _cast(rounded_at(points.weight, saved.pop(_MASTER)), gradient.dtype)
    return derivatives.of_input(rounded_at(points.gradient_for_input, gradient), weight)


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype is dtype else x.to(dtype)


def reusing_operands(operator: Operator, derivatives: Derivatives, *operands: Tensor) -> Tensor:
    """`operator(*operands)`, whose backward reads the input and weight that the forward did."""
    x, weight = operands[:2]
    tokens = derivatives.batched_input(x) if weight.requires_grad else None
    output: Tensor = _ThreeProducts.apply(
        operator, derivatives, BackwardPoints(), tokens, weight, *operands
    )
    return output


def rounding_again(
    operator: Operator,
    derivatives: Derivatives,
    points: BackwardPoints,
    x: Tensor,
    weight: Tensor,
    *operands: Tensor,
) -> Tensor:
    """`operator(*operands)`, whose backward rounds the unrounded `x` and `weight` for itself."""
    run = partial(_ThreeProducts.apply, operator, derivatives, points)
    point = points.input
    # Drawn in any grad mode, for torch's reentrant checkpoint runs its first forward without.
    seed = None if point is None else draw_seed(point.quantizer)
    if not (weight.requires_grad and torch.is_grad_enabled()):
        return run(None, weight, *operands)  # type: ignore[no-any-return]
    tokens = hadamard_transform(derivatives.batched_input(x), points.hadamard)
    if point is None:
        return run(tokens, weight, *operands)  # type: ignore[no-any-return]

    values = dense(tokens).detach()
    if point.own is not None:
        with torch.no_grad():
            values, point = after_own(point, values)
    quantizer = point.quantizer
    if point.observe is not None:
        point.round_with_fixed_scales(values, seed)
    is_worth_packing = savings_are_on() and is_narrower(quantizer, values)
    if not (is_worth_packing and is_plain(values) and can_pack(quantizer)):
        rounded = straight_through(tokens, lambda _: round_with_seed(values, quantizer, seed, 0))
        return run(rounded, weight, *operands)  # type: ignore[no-any-return]

    pending = [pack_with_seed(values, quantizer, seed, 0, may_wait=False)]
    repeats = seed is None and point is points.input  # the user's own rounding may not
    share = partial(shared, x, (quantizer, points.hadamard, "tokens") if repeats else None)

    def codes_for_tokens(saved: Tensor, beneath: Store) -> Stored:  # the tokens are saved first
        return from_packed(pending.pop(), beneath, share) if pending else beneath(saved)

    with storing(codes_for_tokens):
        return run(tokens, weight, *operands)  # type: ignore[no-any-return]
