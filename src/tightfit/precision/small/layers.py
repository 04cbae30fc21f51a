"""A small Linear, or a scaling by a weight, whose backward reads what the forward rounded."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tightfit.core.torch_private.tensors import is_bare_cpu_tensor
from tightfit.precision.derivatives import LinearDerivatives
from tightfit.precision.points import PointPair
from tightfit.precision.small.points import CallPoint, may_run_prepared, prepared_point
from tightfit.precision.small.stand_ins import apply_with_stand_ins, in_place_of, stand_in_for
from tightfit.storage.saved import savings_are_on


class _Points(NamedTuple):
    input: CallPoint
    weight: CallPoint
    bias: CallPoint
    output: CallPoint


class SmallLayer:
    """What all calls share that have the same points and shapes. Their tensors are contiguous."""

    def __init__(self, tensors: Sequence[Tensor], pairs: Sequence[PointPair], result: PointPair):
        x, weight = tensors[:2]
        self.dtype, self.weight_shape = x.dtype, weight.shape
        bias_shape = tensors[2].shape if tensors[2:] else None
        shapes = x.shape, weight.shape, bias_shape, self.shape_of_output(x, weight)
        bias = pairs[2] if pairs[2:] else PointPair(None, None, "bias")
        forward = [pair.forward for pair in (*pairs[:2], bias, result)]
        backward = [pair.backward for pair in (*pairs[:2], bias, result)]
        self.forward = _Points(*map(CallPoint, forward))
        self.backward = _Points(*map(CallPoint, backward))
        prepare = partial(prepared_point, x.dtype)
        self.prepared_forward = _Points(*map(prepare, forward, shapes))
        self.prepared_backward = _Points(*map(prepare, backward, shapes))

    @staticmethod
    def shape_of_output(x: Tensor, weight: Tensor) -> torch.Size:
        raise NotImplementedError

    @classmethod
    def suits(cls, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
        """Whether the shapes are those for which `gradients` has the bits of torch's."""
        raise NotImplementedError

    def output(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        raise NotImplementedError

    def gradients(
        self, incoming: Tensor, x: Tensor | None, weight: Tensor | None, needs_bias: bool
    ) -> list[Tensor | None]:
        """Of the input, if given the weight; of the weight, if given the input; and of the bias."""
        raise NotImplementedError

    def run(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return apply_with_stand_ins(_RoundedLayer, x, weight, bias, self, torch.is_grad_enabled())


class SmallLinear(SmallLayer):
    def __init__(self, tensors: Sequence[Tensor], pairs: Sequence[PointPair], result: PointPair):
        super().__init__(tensors, pairs, result)
        self._derivatives = LinearDerivatives(tensors[0], tensors[1], accumulator=None)

    @staticmethod
    def shape_of_output(x: Tensor, weight: Tensor) -> torch.Size:
        return x.shape[:-1] + weight.shape[:1]

    @classmethod
    def suits(cls, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
        if x.dim() < 2 or weight.dim() != 2 or x.size(-1) != weight.size(1):
            return False
        return bias is None or bias.shape == weight.shape[:1]

    def output(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, weight, bias)

    def gradients(
        self, incoming: Tensor, x: Tensor | None, weight: Tensor | None, needs_bias: bool
    ) -> list[Tensor | None]:
        derivatives = self._derivatives
        rows = derivatives.batched_gradient(incoming)
        for_input = for_weight = for_bias = None
        if weight is not None:
            for_input = derivatives.of_input(rows, weight)
        if x is not None:
            for_weight = derivatives.of_weight(rows, derivatives.batched_input(x))
        if needs_bias:
            # In the order of the general way, where a layer that is mostly weight has its own.
            is_mostly_weight = x is not None and weight is not None and weight.numel() > x.numel()
            terms = incoming if is_mostly_weight else rows
            for_bias = terms.sum(tuple(range(terms.dim() - 1)))
        return [for_input, for_weight, for_bias]


class SmallScaling(SmallLayer):
    @staticmethod
    def shape_of_output(x: Tensor, weight: Tensor) -> torch.Size:
        return x.shape

    @classmethod
    def suits(cls, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
        return 0 < weight.dim() < x.dim() and x.shape[-weight.dim() :] == weight.shape

    def output(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return torch.mul(x, weight)

    def gradients(
        self, incoming: Tensor, x: Tensor | None, weight: Tensor | None, needs_bias: bool
    ) -> list[Tensor | None]:
        for_input = for_weight = None
        if x is not None:
            for_weight = (incoming * x).sum_to_size(self.weight_shape)
        if weight is not None:
            for_input = incoming * weight
        return [for_input, for_weight, None]


class _RoundedLayer(torch.autograd.Function):
    """A second derivative is added to the first before that is rounded."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, call: SmallLayer, saves: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        is_bare = may_run_prepared(x) and savings_are_on()
        points = call.prepared_forward if is_bare else call.forward
        needs_input, needs_weight = ctx.needs_input_grad[:2]
        of_input: Sequence[Tensor] = ()
        if saves and needs_weight:
            x, of_input, ctx.load_input = points.input.round_input(x)
        else:
            x = points.input.values(x)
        weight, (of_weight,), ctx.load_weight = points.weight.round_weight(weight)
        if bias is not None:
            bias = points.bias.values(bias)
        output = points.output.values(call.output(x, weight, bias), in_place=True)

        stand_ins = (
            stand_in_for(x),
            stand_in_for(weight),
        )
        ctx.save_for_backward(*stand_ins, of_weight if needs_input else None, *of_input)
        ctx.set_materialize_grads(False)
        ctx.call = call
        return output, *stand_ins

    @staticmethod
    def backward(
        ctx: Any, incoming: Tensor | None, *second_order: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        call: SmallLayer = ctx.call
        points = call.backward
        gradients: list[Tensor | None] = [None, None, None]
        if incoming is not None:
            if incoming.is_sparse:
                incoming = incoming.to_dense()
            is_bare = is_bare_cpu_tensor(incoming) and may_run_prepared(incoming)
            is_first_order = second_order[0] is None and second_order[1] is None
            if is_bare and is_first_order and incoming.is_contiguous():
                points = call.prepared_backward
            incoming = points.output.gradient(incoming, False)
            gradients = call.gradients(incoming, *_factors(ctx, is_bare), ctx.needs_input_grad[2])
        for place, more in enumerate(second_order):
            if more is not None and ctx.needs_input_grad[place]:
                first = gradients[place]
                gradients[place] = more.clone() if first is None else more + first
        for place, gradient in enumerate(gradients):
            if gradient is not None:
                gradient = gradient if gradient.dtype is call.dtype else gradient.to(call.dtype)
                gradients[place] = points[place].gradient(gradient, True)
        return *gradients, None, None


def _factors(ctx: Any, is_bare: bool) -> tuple[Tensor | None, Tensor | None]:
    """The input and the weight as the forward rounded them, each if the other needs a gradient."""
    for_input, for_weight, of_weight, *of_input = ctx.saved_tensors
    x = ctx.load_input(of_input, is_bare) if of_input else None
    weight = None if of_weight is None else ctx.load_weight([of_weight], is_bare)
    if torch.is_grad_enabled():
        return in_place_of(for_input, x), in_place_of(for_weight, weight)
    return x, weight
