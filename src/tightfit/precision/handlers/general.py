"""Any function that has no handler of its own: it may apply a weight, or multiply by one."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from tightfit.core.torch_private.modes import no_function_modes
from tightfit.precision import coverage, equations, origins, recurrent
from tightfit.precision.contraction import contract, grouped_product
from tightfit.precision.elementwise import apply_weights
from tightfit.precision.origins import Origin
from tightfit.precision.scope import (
    Arguments,
    Scope,
)
from tightfit.storage.shared_codes import note_raw_access

# By name, since torch keeps some of these private, and transformers has its own grouped product.
_COMPOSITES: dict[str, Callable[..., Any]] = {
    "grouped_mm": grouped_product,
    "grouped_mm_fallback": grouped_product,
}
for _name, _gates in recurrent.GATES.items():
    _COMPOSITES[_name] = functools.partial(recurrent.run_layers, _gates)
    _COMPOSITES[f"{_name}_cell"] = functools.partial(recurrent.run_cell, _gates)


def simple_call(mode: Scope, func: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    """No product, and nothing in place. The mode itself runs those calls that read no weight."""
    result = with_weights(mode, func, args, kwargs)
    coverage.follow_scores(args, result)
    return result


def other_call(mode: Scope, func: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    """Any call that is not one of torch's usual layers."""
    if coverage.is_product(func) or coverage.is_foreign(func):
        return _product(mode, func, args, kwargs)
    result = with_weights(mode, func, args, kwargs)
    coverage.follow(mode.module, func, args, kwargs, result)
    return result


def with_weights(mode: Scope, func: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    if mode.rounds_every_weight:
        return apply_weights(mode, func, args, kwargs)
    return func(*args, **kwargs)


def _product(mode: Scope, func: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    """A product is rounded, or reads no weight, or is refused."""
    name = origins.name_of_function(func)
    equation, result = equations.equation_of(name, args, kwargs), None
    if _only_prepares_a_weight(mode, name, args):
        return func(*args, **kwargs)
    if mode.rounds_every_weight and equation is not None:
        result = contract(mode, func, equation)
    elif mode.rounds_every_weight and name in _COMPOSITES:
        result = _COMPOSITES[name](mode, func, *args, **kwargs)
    if result is not None:
        if origins.works_in_place(func):
            return args[0].copy_(result)
        out = kwargs.get("out")
        return result if out is None else out.resize_(result.shape).copy_(result)

    result = func(*args, **kwargs)  # first, so that a mistake in the call gets torch's own error
    if equation is None or not mode.rounds_every_weight:
        _refuse_any_weight(mode, name, origins.operands_of(func, args, kwargs))
    coverage.follow(mode.module, func, args, kwargs, result)
    return result


def _only_prepares_a_weight(mode: Scope, name: str, args: Arguments) -> bool:
    """As a parametrization does, or the power iteration of the older `spectral_norm`."""
    is_with_a_vector = name in ("mv", "dot", "vdot") and all(isinstance(x, Tensor) for x in args)
    if is_with_a_vector and {*map(origins.origin_of, args)} == {Origin.WEIGHT, Origin.CONSTANT}:
        return True
    return "parametrizations." in coverage.name_of(mode.module)


def _refuse_any_weight(mode: Scope, name: str, operands: list[Tensor]) -> None:
    with no_function_modes():
        matrices = [weight for weight in origins.weights_among(operands) if weight.dim() > 1]
    if matrices and max(map(origins.origin_of, operands)) > Origin.WEIGHT:
        layer = mode.site_of(matrices[0]).module
        coverage.note_product(layer)
        coverage.refuse(layer, f"it multiplies by its weight in {name}")


def sum_or_mean(mode: Scope, func: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    """`(x * weight).sum(-1)` is a product too, and is computed again as one."""
    given = dict(zip(("input", "dim", "keepdim"), args, strict=False)) | kwargs
    if mode.scaling is None or mode.scaling.result() is not given.get("input"):
        return simple_call(mode, func, args, kwargs)
    _, x, weight = mode.scaling
    plain = func(*args, **kwargs)
    if not x.dim() or "out" in given:
        return plain
    factors = x.to(plain.dtype), weight.to(plain.dtype)
    origins.follow(Tensor.to, (weight,), {}, factors[1])
    equation = equations.summed_product(*factors, given.get("dim"))
    product = contract(mode, func, equation) if _sums_over_both(equation) else None
    if product is None:
        return plain
    terms = given["input"].numel() // max(plain.numel(), 1)
    if origins.name_of_function(func) == "mean":
        product = product / terms
    return origins.mark_output(product.reshape(plain.shape).to(plain.dtype), (x, weight))


def _sums_over_both(equation: equations.Equation) -> bool:
    """A mean over the tokens, after a scale for each feature, does not."""
    x, weight = equation.factors
    summed = set(x.axes) & set(weight.axes) - set(equation.output)
    return math.prod(min(x.size(axis), weight.size(axis)) for axis in summed) > 1


def raw_access(mode: Scope, func: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    note_raw_access(args[0])
    return other_call(mode, func, args, kwargs)
