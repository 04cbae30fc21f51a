"""Runs a user's own rounding, and gives it the gradient that the user meant.

A module is differentiated as any other. So is a function that is, or calls, a custom autograd
Function, since that is how an estimator is written. Any other function would have a gradient of
zero wherever it rounds, and so its gradient passes straight through.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tightfit.core.torch_private.graph import inside_a_custom_function
from tightfit.formats.format import ComputedFormat

Rounding = Callable[[Tensor], Tensor]

# Whether each format's function has a backward of its own, once a call has shown that.
_has_backward = weakref.WeakKeyDictionary[ComputedFormat, bool]()


def as_function(given: Any) -> Any:
    """A custom Function may be given as its class."""
    is_class = isinstance(given, type) and issubclass(given, torch.autograd.Function)
    return given.apply if is_class else given


def own_rounding(
    format: ComputedFormat, x: Tensor, axis: int, module: Rounding | None = None
) -> Tensor:
    """The results, in the layout and dtype of `x`. `module` is the instance for this tensor."""
    function = module if format.function is None else format.function
    if function is None:
        raise ValueError(
            f"the format {format.name!r} is a module, with state for each tensor of a model, so "
            "only emulate can round to it"
        )
    if format.function is None or not torch.is_grad_enabled() or _has_backward.get(format):
        rounded = _call(format, function, x, axis)
    elif format in _has_backward or inside_a_custom_function():
        with torch.no_grad():
            rounded = _call(format, function, x, axis)
    else:
        rounded = _first_call(format, function, x, axis)
    if rounded.requires_grad or not (x.requires_grad and torch.is_grad_enabled()):
        return rounded
    straight_through = x.clone()
    straight_through.detach().copy_(rounded)
    return straight_through


def _call(format: ComputedFormat, function: Rounding, x: Tensor, axis: int) -> Tensor:
    """The function gets `axis` as the last."""
    rows = x.movedim(axis, -1)
    result = function(rows.clone())  # it may work in place
    if not isinstance(result, Tensor) or result.shape != rows.shape:
        found = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise TypeError(
            f"the {'function' if format.function else 'module'} of the format {format.name!r} "
            f"must return a tensor of its argument's shape {tuple(rows.shape)}, not {found}"
        )
    rounded = torch.empty_like(x).copy_(result.movedim(-1, axis))
    rounded.detach().masked_fill_(x.isnan(), math.nan)  # detached, so that no mask is saved
    return rounded


def _first_call(format: ComputedFormat, function: Rounding, x: Tensor, axis: int) -> Tensor:
    """Runs without gradients, which any function can; and again with them, if it needs them."""
    watch, on_cpu = _FunctionWatch(), torch.get_rng_state()
    accelerator = None if x.is_cpu or x.is_meta else torch.get_device_module(x.device)
    on_device = None if accelerator is None else accelerator.get_rng_state(x.device)
    with torch.no_grad(), watch:
        rounded = _call(format, function, x, axis)
    _has_backward[format] = watch.saw_one or _is_apply(function)
    if not _has_backward[format]:
        return rounded
    torch.set_rng_state(on_cpu)  # so that this call draws what any later one would
    if accelerator is not None:
        accelerator.set_rng_state(on_device, x.device)
    return _call(format, function, x, axis)


def _is_apply(function: Rounding) -> bool:
    """The watch misses a Function whose forward calls nothing of torch's."""
    owner = getattr(function, "__self__", None)
    return isinstance(owner, type) and issubclass(owner, torch.autograd.Function)


class _FunctionWatch(TorchFunctionMode):
    saw_one = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.saw_one |= inside_a_custom_function()
        return func(*args, **kwargs or {})
