"""Runs a layer as three separate products: its output, and the gradients of its input and weight.

Hardware rounds both operands of each product along the axis that the product sums over. So the
layer saves its input in blocks along the tokens, and rounds its weight and the incoming gradient
again in the backward.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tightfit.core.torch_private.operators import apply_function
from tightfit.core.views import is_plain
from tightfit.formats.layout import dense
from tightfit.formats.quantize import pack_with_seed, round_with_seed, straight_through
from tightfit.formats.rounder import draw_seed
from tightfit.precision.derivatives import Derivatives
from tightfit.precision.hadamard import hadamard_transform
from tightfit.precision.operand_store import is_worth_packing
from tightfit.precision.points import BackwardPoints, after_own, rounded_at
from tightfit.storage.compact import from_packed
from tightfit.storage.saved import Store, Stored, savings_are_on, storing
from tightfit.storage.shared_codes import shared

Operator = Callable[..., Tensor]
_INPUT, _BIAS = 5, 7  # their places among the arguments of `_ThreeProducts`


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
        ctx.save_for_backward(tokens, master if ctx.needs_input_grad[_INPUT] else None)
        return operator(*operands).detach()  # a view that a Function returns may not be changed

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        derivatives = ctx.derivatives
        gradient = derivatives.batched_gradient(incoming)
        saved = Factors(*ctx.saved_tensors)
        for_input, for_weight = product_gradients(derivatives, ctx.points, gradient, saved)
        needs_bias = ctx.needs_input_grad[_BIAS:]
        for_bias = [derivatives.of_bias(incoming) if needed else None for needed in needs_bias]
        return *[None] * _INPUT, for_input, for_weight, *for_bias


@dataclass(slots=True)
class Factors:
    """What a backward reads. Each is dropped once it is used, so that its memory is freed."""

    tokens: Tensor | None  # the input, batched and rounded; None if the weight needs no gradient
    master: Tensor | None  # the weight, not yet rounded; None if the input needs no gradient


def product_gradients(
    derivatives: Derivatives, points: BackwardPoints, gradient: Tensor, saved: Factors
) -> tuple[Tensor | None, Tensor | None]:
    """Of the input and of the weight, from the batched gradient of the output."""
    for_input = for_weight = None
    if saved.tokens is not None:
        # The larger operand goes first, so that it is never held beside its own gradient.
        if saved.master is not None and saved.master.numel() > saved.tokens.numel():
            for_input = _gradient_of_input(derivatives, points, gradient, saved)
        mixed = hadamard_transform(gradient, points.hadamard)
        mixed = _cast(rounded_at(points.gradient_for_weight, mixed), gradient.dtype)
        saved.tokens = _cast(saved.tokens, gradient.dtype)
        for_weight = derivatives.of_weight(mixed, saved.tokens)
        saved.tokens = None
        del mixed
    if saved.master is not None:
        for_input = _gradient_of_input(derivatives, points, gradient, saved)
    return for_input, for_weight


def _gradient_of_input(
    derivatives: Derivatives, points: BackwardPoints, gradient: Tensor, saved: Factors
) -> Tensor:
    assert saved.master is not None
    weight = rounded_at(points.weight, saved.master)
    saved.master = None
    weight = _cast(weight, gradient.dtype)
    return derivatives.of_input(rounded_at(points.gradient_for_input, gradient), weight)


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype is dtype else x.to(dtype)


def reusing_operands(operator: Operator, derivatives: Derivatives, *operands: Tensor) -> Tensor:
    """`operator(*operands)`, whose backward reads the input and weight that the forward did."""
    x, weight = operands[:2]
    tokens = derivatives.batched_input(x) if weight.requires_grad else None
    output: Tensor = apply_function(
        _ThreeProducts, operator, derivatives, BackwardPoints(), tokens, weight, *operands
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
    run = partial(apply_function, _ThreeProducts, operator, derivatives, points)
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
    if not (savings_are_on() and is_worth_packing(quantizer, values.dtype) and is_plain(values)):
        rounded = straight_through(tokens, lambda _: round_with_seed(values, quantizer, seed, 0))
        return run(rounded, weight, *operands)  # type: ignore[no-any-return]

    pending = [pack_with_seed(values, quantizer, seed, 0, may_wait=False)]
    repeats = seed is None and point is points.input  # the user's own rounding may not
    share = partial(shared, x, (quantizer, points.hadamard, "tokens") if repeats else None)

    def codes_for_tokens(saved: Tensor, beneath: Store) -> Stored:  # the tokens are saved first
        return from_packed(pending.pop(), beneath, share) if pending else beneath(saved)

    with storing(codes_for_tokens):
        return run(tokens, weight, *operands)  # type: ignore[no-any-return]
