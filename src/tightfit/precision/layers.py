"""A low-precision layer: torch's operator between two autograd Functions that round.

    input, weight, bias -> RoundOperands -> operator -> RoundResult -> output

Going back, `RoundResult` rounds the incoming gradient and `RoundOperands` the three outgoing ones.
The operator keeps its own derivative, so every argument of every layer works as it does in torch.
It saves values that are on the grid, so they are stored as codes with no further loss.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tightfit.formats.layout import is_dense
from tightfit.formats.quantize import Quantizer, draw_seed, quantize, round_in_place, round_with
from tightfit.memory.codes import codes_are_smaller, store_codes
from tightfit.memory.saved import Store, Stored, savings_are_on, storing
from tightfit.memory.views import View, is_plain
from tightfit.precision.recipe import Recipe
from tightfit.torch_private import version_of


class _LastRounded(threading.local):
    """A layer often reads what the one before has just rounded, which then needs no second pass."""

    _mark: tuple[weakref.ref[Tensor], int, Quantizer] | None = None

    def note(self, tensor: Tensor, quantizer: Quantizer) -> Tensor:
        self._mark = weakref.ref(tensor), version_of(tensor), quantizer
        return tensor

    def is_on_grid(self, tensor: Tensor, quantizer: Quantizer) -> bool:
        return bool(
            self._mark is not None
            and self._mark[0]() is tensor
            and self._mark[1:] == (version_of(tensor), quantizer)
            and not tensor.is_inference()
            and tensor.storage_offset() == 0
            and is_dense(tensor)
        )


_last_rounded = _LastRounded()


def _round_gradient(
    gradient: Tensor | None, quantizer: Quantizer | None, own: bool
) -> Tensor | None:
    if gradient is None or quantizer is None:
        return gradient
    if torch.is_grad_enabled():  # a backward that will itself be differentiated
        return quantize(gradient, quantizer.format, quantizer.rounding, quantizer.overflow)
    if own:
        return _last_rounded.note(round_in_place(gradient, quantizer), quantizer)
    return _Operand(quantizer, None, draw_seed(quantizer)).rounded(gradient)


@dataclass(frozen=True, slots=True)
class _Operand:
    forward: Quantizer | None
    backward: Quantizer | None
    seed: Tensor | None

    def rounded(self, tensor: Tensor) -> Tensor:
        if self.forward is None or _last_rounded.is_on_grid(tensor, self.forward):
            return tensor.detach()
        return round_with(tensor.detach(), self.forward, self.seed)


class RoundOperands(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operands: list[_Operand], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.quantizers = [operand.backward for operand in operands]
        rounded = [o.rounded(t) for o, t in zip(operands, tensors, strict=True)]
        needed = ctx.needs_input_grad[1:]
        ctx.mark_non_differentiable(*(r for r, n in zip(rounded, needed, strict=True) if not n))
        return tuple(rounded)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        # The input's gradient is the operator's own. A bias's may be the incoming gradient itself.
        return None, *(
            _round_gradient(gradient, quantizer, own=position == 0)
            for position, (gradient, quantizer) in enumerate(
                zip(gradients, ctx.quantizers, strict=True)
            )
        )


class RoundResult(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recipe: Recipe, result: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.quantizer = recipe.activation_gradients
        # In place, since nobody else holds the result: these operators do not save theirs.
        result = result.detach()
        if recipe.activations is not None:
            _last_rounded.note(round_in_place(result, recipe.activations), recipe.activations)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, Tensor | None]:
        return None, _round_gradient(gradient, ctx.quantizer, own=False)


@dataclass(slots=True)
class _RoundedAgain:
    """A weight takes no memory of its own: the same seed rounds it to the same values."""

    master: Stored
    operand: _Operand
    view: View

    def load(self) -> Tensor:
        return self.view.over(self.operand.rounded(self.master.load()))


class _Packing:
    """The stage that stores what one operator saves."""

    def __init__(self, operands: list[_Operand], given: list[Tensor], rounded: tuple[Tensor, ...]):
        self._operands, self._given, self._rounded = operands, given, rounded

    def release(self) -> None:
        self._given, self._rounded = [], ()

    def __call__(self, tensor: Tensor, beneath: Store) -> Stored:
        if not is_plain(tensor) or not tensor.is_floating_point() or tensor.numel() == 0:
            return beneath(tensor)
        storage = tensor.untyped_storage()
        for position, (operand, rounded) in enumerate(
            zip(self._operands, self._rounded, strict=True)
        ):
            if operand.forward is not None and storage is rounded.untyped_storage():
                if position > 0:
                    return _RoundedAgain(beneath(self._given[position]), operand, View.of(tensor))
                if codes_are_smaller(tensor, operand.forward):
                    return store_codes(rounded, operand.forward, self._given[0], beneath, tensor)
        # The operator's own copy of the input (padded, contiguous or cast), or something else.
        quantizer = self._operands[0].forward
        if (
            quantizer is not None
            and codes_are_smaller(tensor, quantizer)
            and tensor.numel() >= self._rounded[0].numel()
            and is_dense(tensor)
            and torch.equal(quantize(tensor.detach(), quantizer.format), tensor)
        ):
            return store_codes(tensor, quantizer, self._given[0], beneath)
        return beneath(tensor)


def run_rounded(operator: Callable[..., Tensor], tensors: list[Tensor], recipe: Recipe) -> Tensor:
    """`operator(*tensors)`, rounded at every point. The first tensor is the layer's input."""
    roles = [(recipe.activations, recipe.activation_gradients)]
    roles += [(recipe.weights, recipe.weight_gradients)] * (len(tensors) - 1)
    operands = [_Operand(f, b, None if f is None else draw_seed(f)) for f, b in roles]
    rounded = RoundOperands.apply(operands, *tensors)

    packing = _Packing(operands, tensors, rounded)
    try:
        with storing(packing) if savings_are_on() else nullcontext():
            result = operator(*rounded)
    finally:
        packing.release()
    del rounded
    output: Tensor = RoundResult.apply(recipe, result)
    return output
