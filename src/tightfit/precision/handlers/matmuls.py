"""Matrix products, which are a Linear if a factor is a weight, and may be attention's if not."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from tightfit.core.torch_private.modes import without_own_dispatch
from tightfit.core.views import is_weight
from tightfit.precision import coverage, equations, origins
from tightfit.precision.attention import rounded_attention, rounded_matmul
from tightfit.precision.contraction import weight_of
from tightfit.precision.diagnostics import note_unrounded
from tightfit.precision.handlers.general import (
    other_call,
    with_weights,
)
from tightfit.precision.handlers.layers import call_linear
from tightfit.precision.origins import Origin
from tightfit.precision.recipe import NOTHING
from tightfit.precision.scope import (
    Arguments,
    Scope,
    refuse_torchs_checkpoint,
)
from tightfit.precision.sites import CallSite


def addmm(mode: Scope, func: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    """With a parameter as its last factor, this is GPT-2's Linear with a transposed weight."""
    if len(args) != 3 or kwargs or args[0].dim() != 1 or not is_weight(args[2]):
        return other_call(mode, func, args, kwargs)
    bias, x, weight = args
    return call_linear(mode, x, weight.T, bias)


def matmul_or_attention(mode: Scope, func: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    """Treats `x @ weight.T` as a Linear, because a tied head is often written that way."""
    if len(args) != 2 or kwargs or not isinstance(args[1], Tensor) or is_weight(args[0]):
        return other_call(mode, func, args, kwargs)
    left, right = args
    if is_weight(right) and right.dim() == 2 and (left.dim() == 2 or "matmul" in func.__name__):
        return call_linear(mode, left, right.T)
    if not _are_attentions(mode, left, right):
        return other_call(mode, func, args, kwargs)
    if not _rounds_attention(mode, func):
        return coverage.note_inner_product(args, func(*args))
    product = rounded_matmul(CallSite(mode.module, mode.recipe, None), left, right)
    return coverage.note_inner_product(args, product)


def _are_attentions(mode: Scope, *operands: Tensor) -> bool:
    if not coverage.is_inner_product(operands) or origins.weights_among(operands):
        return False
    equation = equations.equation_of("matmul", operands, {}) if mode.rounds_every_weight else None
    if equation is None:
        return True
    left, right = equation.factors
    return weight_of(left, right, equation.output) is None


def baddbmm(mode: Scope, func: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    given = dict(zip(("input", "batch1", "batch2"), args, strict=False)) | kwargs
    alpha, beta = given.pop("alpha", 1), given.pop("beta", 1)
    if given.keys() != {"input", "batch1", "batch2"}:
        return other_call(mode, func, args, kwargs)
    operands = given["batch1"], given["batch2"]
    if not _are_attentions(mode, *operands):
        return other_call(mode, func, args, kwargs)
    if not _rounds_attention(mode, func):
        return coverage.note_inner_product(operands, with_weights(mode, func, args, kwargs))
    product = rounded_matmul(CallSite(mode.module, mode.recipe, None), *operands) * alpha
    total = product  # a beta of 0 ignores even NaN
    if beta:
        total = with_weights(mode, torch.add, (product, given["input"]), {"alpha": beta})
    return coverage.note_inner_product(operands, total)


def fused_attention(mode: Scope, func: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    operands = [*args[:3], *(kwargs[name] for name in ("query", "key", "value") if name in kwargs)]
    found = {mark.origin for mark in origins.marks_of(operands)}
    is_generated = Origin.GENERATED in found and max(found) >= Origin.GIVEN
    has_weights = Origin.WEIGHT in found or is_generated  # such as learned queries
    if has_weights and mode.rounds_every_weight and mode.recipe != NOTHING:
        with mode:  # which then sees each of the two products
            return rounded_attention(torch.matmul, *args, **kwargs)
    if not _rounds_attention(mode, func):
        result = origins.call_if_usual(func, args, kwargs)
        return with_weights(mode, func, args, kwargs) if result is origins.UNUSUAL else result
    matmul = functools.partial(rounded_matmul, CallSite(mode.module, mode.recipe, None))
    return with_weights(mode, functools.partial(rounded_attention, matmul), args, kwargs)


def multi_head_attention(mode: Scope, func: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    """Runs the function's body under the mode, which then sees each projection's `F.linear`."""
    with mode:
        return without_own_dispatch(func)(*args, **kwargs)


def _rounds_attention(mode: Scope, func: Any) -> bool:
    if mode.recipe.attention:
        refuse_torchs_checkpoint(func)
    else:
        note_unrounded(mode.module, "attention's inner products")
    return mode.recipe.attention
