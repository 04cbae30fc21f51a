"""A small Linear whose three products each round their own factors, and nothing else."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tightfit.precision.derivatives import LinearDerivatives
from tightfit.precision.points import BackwardPoints, PointPair
from tightfit.precision.products import Factors, product_gradients
from tightfit.precision.small.points import CallPoint, has_layout, may_run_prepared, prepared_point
from tightfit.precision.small.stand_ins import apply_with_stand_ins, expanded_zero, in_place_of
from tightfit.storage.saved import savings_are_on


class _ForwardPoints(NamedTuple):
    input: CallPoint
    weight: CallPoint
    tokens: CallPoint  # the input again, for the weight's gradient


class SmallProducts:
    """What all calls share that have the same points and shapes. Their tensors are contiguous."""

    def __init__(
        self, x: Tensor, weight: Tensor, pairs: Sequence[PointPair], again: BackwardPoints
    ):
        self.derivatives = LinearDerivatives(x, weight, accumulator=None)
        self.dtype, self.input_shape, self.weight_shape = x.dtype, x.shape, weight.shape
        tokens = x.shape[:-1].numel()
        self.gradient_shape = torch.Size([tokens, len(weight)])
        self.backward = again

        points = pairs[0].forward, pairs[1].forward, again.input
        shapes = x.shape, weight.shape, torch.Size([tokens, x.size(-1)])
        self.forward = _ForwardPoints(*map(CallPoint, points))
        self.prepared_forward = _ForwardPoints(*map(prepared_point, [x.dtype] * 3, points, shapes))
        self.zero = expanded_zero(shapes[2], x.dtype)

        def prepared(name: str, shape: torch.Size) -> Any:
            return prepared_point(x.dtype, getattr(again, name), shape)

        self.prepared_backward = BackwardPoints(
            gradient_for_input=prepared("gradient_for_input", self.gradient_shape),
            weight=prepared("weight", weight.shape),
            gradient_for_weight=prepared("gradient_for_weight", self.gradient_shape),
        )

    def run(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        saves = torch.is_grad_enabled()
        return apply_with_stand_ins(_SmallProducts, x, weight, bias, x, self, saves)


class _SmallProducts(torch.autograd.Function):
    """The input comes twice, so that autograd adds up its first and second derivatives."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        _: Tensor,
        call: SmallProducts,
        saves: bool,
    ) -> tuple[Tensor, Tensor]:
        points = call.prepared_forward if may_run_prepared(x) and savings_are_on() else call.forward
        output = F.linear(points.input.values(x), points.weight.values(weight), bias)
        needs_input, needs_weight = ctx.needs_input_grad[:2]
        tokens = call.derivatives.batched_input(x)
        of_tokens: Sequence[Tensor] = ()
        if saves and needs_weight:
            of_tokens, ctx.load_tokens = points.tokens.save_input(tokens)

        stand_in = call.zero.detach()
        ctx.save_for_backward(stand_in, weight if needs_input else None, *of_tokens)
        ctx.set_materialize_grads(False)
        ctx.call = call
        return output, stand_in

    @staticmethod
    def backward(
        ctx: Any, incoming: Tensor | None, second_order: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        call: SmallProducts = ctx.call
        for_input = for_weight = None
        if incoming is not None:
            gradient = call.derivatives.batched_gradient(incoming)
            stand_in, master, *of_tokens = ctx.saved_tensors
            is_bare = may_run_prepared(gradient)
            tokens = ctx.load_tokens(of_tokens, is_bare) if of_tokens else None
            if torch.is_grad_enabled():
                tokens = in_place_of(stand_in, tokens)
            points = call.backward
            weight_suits = master is None or has_layout(master, call.weight_shape, call.dtype)
            if is_bare and weight_suits and has_layout(gradient, call.gradient_shape, call.dtype):
                points = call.prepared_backward
            saved = Factors(tokens, master)
            for_input, for_weight = product_gradients(call.derivatives, points, gradient, saved)
        if second_order is not None:
            second_order = second_order.reshape(call.input_shape)
        for_bias = incoming if ctx.needs_input_grad[2] else None
        return for_input, for_weight, for_bias, second_order, None, None
