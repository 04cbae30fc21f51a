"""Rounds weights that are applied outside any product, for recipes that round every point.

`weight * x`, as in a hand-written RMSNorm, is a layer with an input, a weight and an output. In any
other call, such as `x + positions`, the weight is rounded as a bias is.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tightfit.core.nested import substitute, tensors_in
from tightfit.precision import coverage, origins
from tightfit.precision.layer_calls import SCALING, check_operand
from tightfit.precision.layers import round_operand
from tightfit.precision.origins import Origin
from tightfit.precision.scope import ScaledByWeight, Scope

_MULTIPLYING = frozenset({"mul", "multiply", "rmul", "imul"})
# A mask's huge values must not go through the weights' format, so the weight is rounded before.
_MASKING = frozenset({"add", "radd", "iadd", "masked_fill", "where"})
# These need the parameter itself.
_BOOKKEEPING = frozenset({"grad", "backward", "set", "equal", "allclose", "foreach_copy"})


def apply_weights(scope: Scope, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`function(*args, **kwargs)`, with each weight rounded that it applies."""
    operands = origins.operands_of(function, args, kwargs)
    if len(operands) < 2:
        return function(*args, **kwargs)
    weights = origins.weights_among(operands)
    if not (weights and _applies_them(function, args, operands)):
        return function(*args, **kwargs)
    if origins.name_of_function(function) in _MULTIPLYING and len(args) == 2 and not kwargs:
        x = args[0] if args[1] is weights[0] else args[1]
        if x.is_floating_point():
            return _scale(scope, function, x, weights[0], target=args[0])

    weights = tensors_in(weights)  # each once
    rounded = [_rounded(scope, function, weight) for weight in weights]
    if origins.works_in_place(function) and args[0] is weights[0]:
        weights.pop(0).copy_(rounded.pop(0))
    args, kwargs = substitute((args, kwargs), weights, rounded)
    result = function(*args, **kwargs)
    if origins.deciding_origin(function, operands) is Origin.WEIGHT:
        origins.mark_output(result, operands)
    return result


def scale_if_usual(scope: Scope, function: Any, args: Sequence[Any]) -> Tensor | None:
    """Makes and follows `weight * x` as a hand-written norm has it, without the general rules."""
    if len(args) != 2:
        return None
    x, weight = args if type(args[0]) is Tensor else args[::-1]
    if type(weight) is not nn.Parameter or type(x) is not Tensor:
        return None
    if weight.dim() != 1 or not x.is_floating_point():
        return None
    if (row := origins.row_of_activation(x)) is None:
        return None
    result = _scale(scope, function, x, weight, target=args[0])
    origins.mark_scaled(result, x, row, weight)
    coverage.follow_scores(args, result)
    return result


def _applies_them(function: Any, args: Sequence[Any], operands: list[Tensor]) -> bool:
    """If not, the call only makes a new weight, which is rounded where it is applied."""
    name = origins.name_of_function(function)
    targets = tensors_in(args[:1]) if origins.works_in_place(function) else []
    if name in _BOOKKEEPING or any(origins.mark_of(target).is_stored for target in targets):
        return False
    if origins.deciding_origin(function, operands) is not Origin.WEIGHT:
        return True
    masks = (x for x in operands if x.dim() and origins.origin_of(x) is Origin.CONSTANT)
    return name in _MASKING and next(masks, None) is not None


def _rounded(scope: Scope, function: Any, weight: Tensor) -> Tensor:
    site = scope.site_of(weight)
    if not site.rounds(is_product=False) or not (weight.is_floating_point() or weight.is_complex()):
        return weight
    scope.check_backward(function, site)
    check_operand(weight, "weight", site)
    return round_operand(weight, site.points("bias", -1))


def _scale(scope: Scope, function: Any, x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    site, in_place = scope.site_of(weight), origins.works_in_place(function)
    if site.rounds(is_product=False):
        scope.check_backward(function, site)
        # The product may save an operand, which must then not be written over.
        tensors = {"input": x, "weight": weight}
        if in_place:
            tensors["weight" if target is weight else "input"] = target.clone()
        result = SCALING.run(torch.mul, tensors, site, {})
        if in_place:
            result = target.copy_(result)
    else:
        result = function(target, x if target is weight else weight)
    if not in_place:
        scope.scaling = ScaledByWeight(weakref.ref(result), x, weight)
    return result
