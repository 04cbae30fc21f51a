"""Computes a head's gradients during the forward, so that the backward needs no further product.

When one `nll_loss` sums over the logits, their gradient is known in the forward but for one factor.
The backward still builds its own formula. The early gradients are used only if that formula is
the expected one, so a hook or a second loss costs time and nothing else.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tightfit.logits.deferred import RowTable
from tightfit.logits.formulas import Applied, Formula, Merged, Tile, cast, padded
from tightfit.logits.sources import Product

aten = torch.ops.aten
NONE, MEAN, _SUM = range(3)  # torch's numbers for its reductions
_SCALINGS = aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar
_SHIFTS = aten.add.Tensor, aten.add.Scalar, aten.sub.Tensor, aten.sub.Scalar


class Seed(Formula):
    """The gradient of `nll_loss`, from torch's own kernel."""

    def __init__(
        self,
        logp: RowTable,
        gradient: Tensor,
        target: Tensor,
        weight: Tensor | None,
        reduction: int,
        ignore_index: int,
        total_weight: Tensor,
    ):
        super().__init__(logp.formula.width, logp.formula.dtype)
        spread = logp.selection.spread
        self._gradient = spread(gradient) if reduction == NONE else gradient.clone()
        self._target, self._total_weight = spread(target, ignore_index), total_weight
        self._weight = None if weight is None else weight.clone()
        self._reduction, self._ignore_index = reduction, ignore_index

    def compute(self, tile: Tile) -> Tensor:
        gradient = self._gradient[tile.rows] if self._reduction == NONE else self._gradient
        blank = self._total_weight.expand(tile.count, self.width)  # only its shape is read
        options = self._weight, self._reduction, self._ignore_index
        return aten.nll_loss_backward.default(  # type: ignore[no-any-return]
            gradient, blank, self._target[tile.rows], *options, self._total_weight
        )

    def factor(self) -> Tensor:
        """How many times it is the gradient of the plain sum."""
        gradient = self._gradient.to(torch.promote_types(self.dtype, torch.float32))
        if self._reduction != MEAN:
            return gradient
        # If every target is ignored, the mean is NaN but its gradient is zero.
        return torch.where(self._total_weight == 0, 0, gradient / self._total_weight)


def anticipate(
    logp: RowTable,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    visit: Callable[..., None],
) -> bool:
    """Returns whether it has swept over `logp` for `visit`, and taken the gradients on the way."""
    origin, product = logp.origin, logp.formula.source
    if origin.outcome.nll_losses > 1:
        return False
    # In float16, a gradient without its loss scale would underflow.
    if not isinstance(product, Product) or not any(product.needs) or product.dtype == torch.float16:
        return False
    one = torch.ones((), dtype=logp.formula.dtype, device=origin.device)
    expected = _gradient_of_source(
        logp.formula, Seed(logp, one, target, weight, _SUM, ignore_index, one)
    )
    if expected is None:
        return False
    origin.anticipated = expected, None
    if not origin.anticipates:
        return False
    gradients = product.new_gradients()
    nbytes = sum(each.nbytes for each in gradients if each is not None)
    origin.ledger.note_extra_allocation(expected, nbytes, origin.device)
    add = functools.partial(product.add_to, gradients)
    origin.sweep("the loss", [logp.formula, expected], logp.selection, visit, finish=add)
    origin.anticipated = expected, gradients
    return True


def _gradient_of_source(formula: Formula, gradient: Formula) -> Formula | None:
    """The formula that torch's backward will build, if the way to the source is a usual one."""
    while isinstance(formula, Applied):
        input, *options = formula.args
        others = [each for each in options if isinstance(each, Formula)]
        if not isinstance(input, Formula) or any(each.source for each in others):
            return None
        function, kind = formula.function, (input.width, formula.dtype)
        if function is aten._log_softmax.default:
            args = gradient, formula, 1, input.dtype
            gradient = Applied(
                aten._log_softmax_backward_data.default, args, input.width, input.dtype
            )
        elif function is aten.tanh.default:
            gradient = Applied(aten.tanh_backward.default, (gradient, formula), *kind)
        elif function in _SCALINGS and isinstance(options[0], (int, float)):
            gradient = Applied(function, (gradient, options[0]), *kind)
        elif function is Tensor.narrow:
            gradient = padded(gradient, options[1], input.width)
        elif function is not Tensor.to and function not in _SHIFTS:
            return None
        formula, gradient = input, cast(gradient, input.dtype)
    return gradient


def seed_if_expected(found: Any, expected: Any) -> Seed | None:
    """The seed of the backward's formula, if that differs from the expected one in nothing else."""
    while True:
        if isinstance(found, Merged) and len(found.inputs) == 1:  # adds rows that have no target
            found = found.inputs[0]
        elif isinstance(found, Applied) and isinstance(expected, Applied):
            options = zip(found.args[1:], expected.args[1:], strict=False)
            if _name_of(found) != _name_of(expected) or found.kwargs:
                return None
            if any(isinstance(a, Tensor) or a != b for a, b in options):
                return None
            found, expected = found.args[0], expected.args[0]
        else:
            return found if isinstance(found, Seed) and isinstance(expected, Seed) else None


def _name_of(formula: Applied) -> object:
    """Equal for the overloads that take a number, and a tensor made of it."""
    return getattr(formula.function, "overloadpacket", formula.function)
