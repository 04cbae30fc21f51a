"""A small Linear, or a scaling by a weight, whose backward reads what the forward rounded."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import FunctionCtx

from tightfit.core.torch_private.tensors import is_bare_cpu_tensor
from tightfit.precision.derivatives import LinearDerivatives
from tightfit.precision.points import PointPair
from tightfit.precision.small.points import CallPoint, Load, may_run_prepared, prepared_point
from tightfit.precision.small.stand_ins import apply_with_stand_ins, expanded_zero, in_place_of
from tightfit.precision.small.tiny import TinyLayer, is_tiny, loads_of_tiny
from tightfit.storage.saved import savings_are_on
from tightfit.storage.shared_codes import shared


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
        self.shapes = x.shape, weight.shape, self.shape_of_output(x, weight)
        self.zeros = expanded_zero(x.shape, x.dtype), expanded_zero(weight.shape, x.dtype)
        self.is_tiny, self._per_thread = is_tiny(self), threading.local()

    def tiny(self) -> TinyLayer:
        """This thread's, since it has the addresses of the thread's scratch."""
        try:
            found: TinyLayer = self._per_thread.tiny
        except AttributeError:
            found = self._per_thread.tiny = TinyLayer(self)
        return found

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

    def gradients_from(
        self, incoming: Tensor, x: Tensor, weight: Tensor
    ) -> Callable[[bool], Sequence[Any]]:
        """`gradients`, of whatever these three hold when it is called."""
        return partial(self.gradients, incoming, x, weight)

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
            for_bias = _gradient_of_bias(incoming, rows, x, weight)
        return [for_input, for_weight, for_bias]

    def gradients_from(
        self, incoming: Tensor, x: Tensor, weight: Tensor
    ) -> Callable[[bool], Sequence[Any]]:
        rows = self._derivatives.batched_gradient(incoming)
        columns, tokens = rows.t(), self._derivatives.batched_input(x)

        def gradients(needs_bias: bool) -> Sequence[Tensor | None]:
            for_bias = _gradient_of_bias(incoming, rows, x, weight) if needs_bias else None
            return incoming.matmul(weight), columns.mm(tokens), for_bias

        return gradients


def _gradient_of_bias(
    incoming: Tensor, rows: Tensor, x: Tensor | None, weight: Tensor | None
) -> Tensor:
    """In the order of the general way, where a layer that is mostly weight has its own."""
    is_mostly_weight = x is not None and weight is not None and weight.numel() > x.numel()
    terms = incoming if is_mostly_weight else rows
    return terms.sum(tuple(range(terms.dim() - 1)))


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
        needs_input, needs_weight, *_ = ctx.needs_input_grad
        ctx.loads = None  # how to rebuild the input and the weight, unless the layer ran as tiny
        if is_bare and call.is_tiny and saves and needs_input and needs_weight:
            output, codes = call.tiny().forward(x, weight, bias)
            saved: list[Any] = [weight, shared(x, None, codes)]
        else:
            points = call.prepared_forward if is_bare else call.forward
            output, of_input, of_weight, ctx.loads = _forward_by_points(
                call, points, x, weight, bias, saves_input=saves and needs_weight
            )
            saved = [of_weight if needs_input else None, *of_input]

        for_input, for_weight = call.zeros[0].detach(), call.zeros[1].detach()
        FunctionCtx.save_for_backward(ctx, for_input, for_weight, *saved)
        ctx.set_materialize_grads(False)
        ctx.call = call
        return output, for_input, for_weight

    @staticmethod
    def backward(
        ctx: Any, incoming: Tensor | None, *second_order: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        call: SmallLayer = ctx.call
        points = call.backward
        gradients: list[Tensor | None] = [None, None, None]
        if incoming is not None:
            saved, needs_bias = ctx.saved_tensors, ctx.needs_input_grad[2]
            is_first_order = second_order[0] is None and second_order[1] is None
            if ctx.loads is None and is_first_order and may_run_prepared(incoming):
                found = call.tiny().backward(incoming, saved[2], saved[3], needs_bias)
                if found is not None:
                    return *found, None, None
            if incoming.is_sparse:
                incoming = incoming.to_dense()
            is_bare = is_bare_cpu_tensor(incoming) and may_run_prepared(incoming)
            if is_bare and is_first_order and incoming.is_contiguous():
                points = call.prepared_backward
            x, weight = _factors(saved, ctx.loads or loads_of_tiny(call), is_bare)
            del saved
            incoming = points.output.gradient(incoming, False)
            gradients = call.gradients(incoming, x, weight, needs_bias)
            del x, weight
        for place, more in enumerate(second_order):
            if more is not None and ctx.needs_input_grad[place]:
                first = gradients[place]
                gradients[place] = more.clone() if first is None else more + first
        for place, gradient in enumerate(gradients):
            if gradient is not None:
                gradient = gradient if gradient.dtype is call.dtype else gradient.to(call.dtype)
                gradients[place] = points[place].gradient(gradient, True)
        return *gradients, None, None


def _forward_by_points(
    call: SmallLayer,
    points: _Points,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    saves_input: bool,
) -> tuple[Tensor, Sequence[Tensor], Tensor, tuple[Load | None, Load]]:
    """The output, what to save for the input and for the weight, and how to load those."""
    of_input: Sequence[Tensor] = ()
    load_input = None
    if saves_input:
        x, of_input, load_input = points.input.round_input(x)
    else:
        x = points.input.values(x)
    weight, (of_weight,), load_weight = points.weight.round_weight(weight)
    if bias is not None:
        bias = points.bias.values(bias)
    output = points.output.values(call.output(x, weight, bias), in_place=True)
    return output, of_input, of_weight, (load_input, load_weight)


def _factors(
    saved: Sequence[Any], loads: Sequence[Any], is_bare: bool
) -> tuple[Tensor | None, Tensor | None]:
    """The input and the weight as the forward rounded them, each if the other needs a gradient."""
    for_input, for_weight, of_weight, *of_input = saved
    load_input, load_weight = loads
    x = load_input(of_input, is_bare) if of_input else None
    weight = None if of_weight is None else load_weight([of_weight], is_bare)
    if torch.is_grad_enabled():
        return in_place_of(for_input, x), in_place_of(for_weight, weight)
    return x, weight
